"""Reads a CSV file of runs on real GPUs. A row that cannot be predicted is kept, with the reason."""

import csv
import difflib
import itertools
import math
import re
from collections.abc import Collection
from pathlib import Path

from shardbench.accuracy.own_scripts import settings_by_script, settings_of_selfcheck
from shardbench.accuracy.ranges import Figure
from shardbench.accuracy.row_settings import SETTING_COLUMNS, Cells, settings_of
from shardbench.accuracy.scoring import RealRun
from shardbench.accuracy.sources import Source, sources_beside
from shardbench.config.text_files import SAMPLE_BYTES, encoding_of, top_lines
from shardbench.schema.errors import BadInput, check_among

NEEDED_COLUMNS = ("id", "model", "card", "gpus", "engine", "batch_per_gpu", "seq_len")
_THE_JOB = ("model", "card", "gpus", "seq_len", "adapter", "adapter_rank", "adapter_targets", "quantization")
_MEMORY_COLUMNS: dict[Figure, str] = {
    "peak_allocated_bytes": "peak_allocated_mib",
    "peak_reserved_bytes": "peak_reserved_mib",
}
_COLUMNS = (
    *SETTING_COLUMNS,
    *_MEMORY_COLUMNS.values(),
    "id",
    "source",
    "status",
    "step_time_s",
    "tokens_per_s_per_gpu",
)


def unread_columns(path: Path) -> list[str]:
    """The filled columns that we do not read, each with the missing column that it may be a typo of."""
    filled = dict.fromkeys(name for _, cells in _rows(path) for name, cell in cells.items() if cell)
    absent = [name for name in _COLUMNS if name not in filled]
    alike = {name: difflib.get_close_matches(name, absent, 1, 0.75) for name in filled if name not in _COLUMNS}
    return [f"'{name}' (did you mean '{ours[0]}'?)" if ours else f"'{name}'" for name, ours in alike.items()]


def read_real_runs(path: Path, by_scripts: bool = False) -> list[RealRun]:
    """Every row of the file. With `by_scripts`, a published row is predicted by its source's script if we know it."""
    rows, sources = _rows(path), sources_beside(path.parent)
    if not rows:
        raise BadInput(f"{path} has no rows.")
    first_line: dict[str, int] = {}
    runs = []
    for line, cells in rows:
        try:
            if not cells["id"] or first_line.setdefault(cells["id"], line) != line:
                raise BadInput(f"its id is that of line {first_line[cells['id']]}." if cells["id"] else "it has no id.")
            runs.append(_run(cells, path.parent, sources.get(cells.source, Source()), by_scripts))
        except BadInput as error:
            raise BadInput(f"{path}, line {line}: {error}") from error
    return runs


def chosen_runs(runs: list[RealRun], only: Collection[str]) -> list[RealRun]:
    """The runs whose id or source is in `only`, or all if it is empty."""
    for name in only:
        check_among("id or source", name, dict.fromkeys(each for run in runs for each in (run.id, run.source)))
    return [run for run in runs if not only or {run.id, run.source} & {*only}]


def _tidied(column: str, cell: str) -> tuple[str, str]:
    """Turn 16.0 back into 16, since pandas writes integers as floats in any column that has a blank."""
    return column, cell if column == "id" else re.sub(r"^(\d+)\.0$", r"\1", cell)


def _rows(path: Path) -> list[tuple[int, Cells]]:
    try:
        with path.open("rb") as raw:
            encoding = encoding_of(raw.read(SAMPLE_BYTES))
        with path.open(encoding=encoding, newline="") as file:
            header = max(top_lines(file), key=lambda line: len(line.names & {*NEEDED_COLUMNS}), default=None)
            above, dialect = header[:2] if header else (0, csv.excel)
            file.seek(0)
            table = csv.reader(itertools.islice(file, above, None), dialect, skipinitialspace=True, strict=True)
            filled = (cells for cells in table if "".join(cells).strip())
            lines = [(above + table.line_num, [cell.strip() for cell in cells]) for cells in filled]
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from error
    except (UnicodeError, csv.Error) as error:
        raise BadInput(f"{path} is not a CSV file in one encoding: {error}.") from error
    names = [name.lower() for name in lines[0][1]] if lines else []
    if missing := [name for name in NEEDED_COLUMNS if name not in names]:
        raise BadInput(f"{path} has no column '{missing[0]}'. docs/accuracy.md lists the columns.")
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise BadInput(f"{path} has the column '{twice[0]}' twice.")
    if longer := [line for line, cells in lines if any(cells[len(names) :])]:
        raise BadInput(f"{path}, line {longer[0]}: it has more cells than there are columns. Quote any with a comma.")
    return [(line, Cells(map(_tidied, names, cells))) for line, cells in lines[1:]]


def _figure(cells: Cells, column: str) -> float | None:
    if not cells[column]:
        return None
    try:
        value = float(cells[column])
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise BadInput(f"{column} must be blank or a positive number, as in 1234.5, not '{cells[column]}'.")
    return value


def _time_left_out(cells: Cells) -> str | None:
    if cells["attention"].lower() == "flex":
        return "its attention's mask followed the data, and is predicted as causal"
    if cells.cannot_be_compiled:
        return "it ran compiled, and is predicted uncompiled"
    return "its link's width is unknown, and is taken as PCIe 3 x8" if "slow PCIe" in cells["notes"] else None


def _run(cells: Cells, folder: Path, source: Source, by_script: bool) -> RealRun:
    figures: dict[Figure, float] = {
        figure: round(mib * 2**20) for figure, column in _MEMORY_COLUMNS.items() if (mib := _figure(cells, column))
    }
    seconds, speed = _figure(cells, "step_time_s"), _figure(cells, "tokens_per_s_per_gpu")
    if (status := cells["status"].lower()) not in ("ok", "oom", ""):
        raise BadInput(f"status must be ok, oom or blank, not '{cells['status']}'.")
    settings, left_out = None, None
    try:
        settings = (by_script and settings_by_script(cells)) or settings_of_selfcheck(cells)
        settings = settings or settings_of(cells, folder, source)
    except BadInput as error:
        left_out = str(error).removesuffix(".")
    if settings and speed and not seconds and not settings.command:
        seconds = settings.samples_per_step * int(settings.seq_len) / settings.layout.ranks / speed
    if seconds:
        figures["step_time_s"] = seconds
    return RealRun(
        id=cells["id"],
        source=cells.source,
        credit=cells["source"],
        card=cells["card"],
        gpus=int(cells["gpus"]) if re.fullmatch(r"\d{1,9}", cells["gpus"]) else None,
        status=status or ("ok" if figures else None),
        figures=figures,
        settings=settings,
        left_out=left_out,
        time_left_out=_time_left_out(cells) if seconds else None,
        rank=int(named[1]) if (named := re.search(r"\brank (\d{1,5})\b", cells["notes"])) else None,
        job=tuple(cells[column].lower() for column in _THE_JOB),
    )
