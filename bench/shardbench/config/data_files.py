"""Reads the user's text, before any launch. Workers are given the rows."""

import contextlib
import csv
import functools
import gzip
import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from shardbench.config import records
from shardbench.config.chats import read_chat
from shardbench.config.columns import Columns, Row, choose_columns, header_keys
from shardbench.config.text_files import SAMPLE_BYTES, Header, encoding_of, top_lines
from shardbench.schema.declare import AUTO, chosen
from shardbench.schema.errors import BadInput
from shardbench.schema.settings import Settings
from shardbench.schema.spec import WINDOW

_LONGEST_LINE = 2**24
_ROWS_LOOKED_AT = 1000  # to choose the columns
_MOST_CHARACTERS_A_TOKEN = 8  # on average, under any usual tokenizer


@dataclass
class Rows:
    encoding: str
    kept: list[Row] = field(default_factory=list)
    without_input: int = 0
    without_target: int = 0
    title_lines: int = 0
    joined_lines: int = 0
    columns: Columns | None = None

    def __str__(self) -> str:
        """Say how the file was read, so that a wrong choice of column or encoding is seen."""
        text = f"read {len(self.kept):,} rows"
        if not self.encoding.lower().startswith("utf"):
            text += f" as {self.encoding} (encoding= chooses another)"
        if self.title_lines:
            text += f" below {self.title_lines} title line{'s' if self.title_lines > 1 else ''}"
        if self.columns:
            text += f", with {self.columns}"
        if self.without_target:
            text += f"; the target is empty in {self.without_target:,}"
        if self.joined_lines:
            text += f"; {self.joined_lines:,} hold tabs and line breaks in quotes, so check for a stray quote"
        return text + (f"; left out {self.without_input:,} with no input." if self.without_input else ".")


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    file: IO[Any] = opener(path, mode, **options)
    return file


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class Lines:
    """A file's lines. Each iteration starts from the top, and decodes only as far as it goes."""

    path: Path
    encoding: str

    def __iter__(self) -> Iterator[str]:
        with _open(self.path, "rt", encoding=self.encoding, newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
                if len(line) > _LONGEST_LINE:
                    raise BadInput(f"line {number} is longer than {_LONGEST_LINE:,} characters")
                if "\0" in line:
                    raise BadInput(f"line {number} holds a zero byte, so this is not text. Save it as UTF-8.")
                yield line.removeprefix("\ufeff")


def reading_of(settings: Settings) -> tuple[object, ...]:
    return settings.data, settings.encoding, settings.input_column, settings.target_column, _packed_length(settings)


def _packed_length(settings: Settings) -> int:
    return chosen(settings.seq_len, 512) if settings.packing else 0


def rows_needed(settings: Settings) -> int:
    return -(-settings.total_steps * settings.samples_per_step // WINDOW) * WINDOW


def check_data(cases: list[Settings]) -> list[str]:
    """Read each data file as far as its longest case needs, and say how it was read."""
    longest = {reading_of(case): case for case in sorted(cases, key=rows_needed) if case.data != "synthetic"}
    return [f"{Path(case.data).name}: {read_rows(Path(case.data), case)}" for case in longest.values()]


def read_rows(path: Path, settings: Settings) -> Rows:
    """The rows that the case trains on, or all of a file that has fewer."""
    readers = {".csv": _csv, ".tsv": _csv, ".json": _json, ".jsonl": _json, ".ndjson": _json, ".parquet": _parquet}
    reader = (readers | {".txt": _text, ".md": _text}).get(_kind(path))
    if reader is None:
        endings = f"{', '.join(readers)}, .txt or .md"
        raise BadInput(f"{path}: the name of a data file must end in one of {endings}, perhaps with .gz after it")
    try:
        with _open(path, "rb") as file:
            given = "utf-8" if reader is _parquet else settings.encoding
            lines = Lines(path, encoding_of(file.read(SAMPLE_BYTES)) if given == AUTO else given)
        rows = _read_csv(lines, settings) if reader is _csv else _read(lines, reader, settings)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"{path} is not valid gzip: {error}") from error
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeError as error:
        encoding = lines.encoding.removesuffix("-sig")
        raise BadInput(f"{path} is not {encoding} throughout. Save it as UTF-8, or give encoding=.") from error
    except (BadInput, csv.Error) as error:
        raise BadInput(f"{path}: {error}") from error
    if not rows.kept:
        raise BadInput(f"{path} holds no text to train on")
    return rows


def _read(lines: Lines, reader: Callable[[Lines, Settings, Rows], Iterator[Row]], settings: Settings) -> Rows:
    """Read as many rows as the case needs. With packing that is estimated from their characters."""
    rows, wanted, characters = Rows(lines.encoding), rows_needed(settings), 0
    enough = _MOST_CHARACTERS_A_TOKEN * _packed_length(settings) * settings.total_steps * settings.samples_per_step
    for row in reader(lines, settings, rows):
        if row.source:
            rows.kept.append(row)
            rows.without_target += row.target == ""
            texts = [row.source] if isinstance(row.source, str) else [message["content"] for message in row.source]
            characters += sum(map(len, texts)) + len(row.target or "")
        else:
            rows.without_input += 1
        if len(rows.kept) >= wanted and len(rows.kept) % WINDOW == 0 and characters >= enough:
            break
    return rows


class _BadQuoting(BadInput):
    pass


def _read_csv(lines: Lines, settings: Settings) -> Rows:
    try:
        return _read(lines, _csv, settings)
    except _BadQuoting:
        with contextlib.suppress(BadInput):  # most TSV has no quoting at all, so its quotes are text
            return _read(lines, functools.partial(_csv, quoting=csv.QUOTE_NONE), settings)
        raise


def _find_header(lines: Lines, settings: Settings) -> Header | None:
    """The first line that names the input column."""
    (sources, targets), top = header_keys(settings), top_lines(lines)
    for header, below in itertools.zip_longest(top, top[1:]):
        is_title = len(header.names) == 1 and below and below.names & sources and below.names & targets  # as "Text" is
        if header.names & sources and not is_title:
            return header
    # Otherwise the first line with several fields, so that the error lists the real columns.
    return max(top, key=lambda header: len(header.names) > 1, default=None)


def _csv(lines: Lines, settings: Settings, rows: Rows, quoting: Any = csv.QUOTE_MINIMAL) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_LINE)
    if not (found := _find_header(lines, settings)):
        return
    above, dialect, _ = found
    rows.title_lines = sum(bool(line.strip()) for line in itertools.islice(lines, above))
    table = csv.reader(itertools.islice(lines, above, None), dialect, strict=True, quoting=quoting)
    filled = (cells for cells in table if any(cell.strip() for cell in cells))
    try:
        header = next(filled)
        numbered = ((above + table.line_num, cells) for cells in filled)
        first = list(itertools.islice(numbered, _ROWS_LOOKED_AT))
        columns = choose_columns(header, [dict(itertools.zip_longest(header, cells)) for _, cells in first], settings)
        rows.columns = columns
        for line, cells in itertools.chain(first, numbered):
            if dialect.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                rows.joined_lines += 1
            row = dict(zip(header, cells, strict=False))
            if any(cell.strip() for cell in cells[len(header) :]) or not set(columns.names) <= row.keys():
                raise BadInput(f"line {line} has {len(cells)} fields, but the header has {len(header)}")
            yield columns.row(row)
    except csv.Error as error:
        may_be_unquoted = dialect.delimiter == "\t" or dialect.skipinitialspace
        kind = _BadQuoting if may_be_unquoted else BadInput
        raise kind(f"line {above + table.line_num} is not valid CSV: {error}") from error


def _json(lines: Lines, settings: Settings, rows: Rows) -> Iterator[Row]:
    """Read JSON or JSON Lines, whatever the file's suffix. An array is read whole."""
    with _open(lines.path, "rt", encoding=lines.encoding) as file:
        start = file.read(4096).removeprefix("\ufeff")
        is_whole = re.match(r"\s*(\[\s*[]{]|[\[{][ \t]*\n)", start)
        array = list(records.json_document(start + file.read())) if is_whole else None
    return _rows_from_records(lambda: records.json_lines(lines) if array is None else iter(array), settings, rows)


def _parquet(lines: Lines, settings: Settings, rows: Rows) -> Iterator[Row]:
    if lines.path.suffix.lower() == ".gz":
        raise BadInput("Parquet is compressed inside, and cannot be read through gzip. Unpack it with gunzip.")
    return _rows_from_records(lambda: records.parquet(lines.path), settings, rows)


def _rows_from_records(read: Callable[[], records.Records], settings: Settings, rows: Rows) -> Iterator[Row]:
    needed = itertools.islice(read(), rows_needed(settings))
    names = dict.fromkeys(name for _, record in needed for name in record)  # any record may lack one
    if not names:
        return
    first = [record for _, record in itertools.islice(read(), _ROWS_LOOKED_AT)]
    columns = rows.columns = choose_columns(names, first, settings)
    for place, record in read():
        if not columns.holds_chats:
            yield columns.row({name: _as_text(record.get(name), place, name) for name in columns.names})
            continue
        chat = [message for name in columns.inputs for message in read_chat(record.get(name), name, place)]
        yield Row(chat if any(message["content"] for message in chat) else "", None)


def _as_text(value: Any, place: str, name: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise BadInput(f"{place} has no text under '{name}', but a list or an object")
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    return "" if is_missing else json.dumps(value) if isinstance(value, bool) else str(value)


def _text(lines: Lines, settings: Settings, rows: Rows) -> Iterator[Row]:
    return (Row(line.strip(), None) for line in lines if line.strip())
