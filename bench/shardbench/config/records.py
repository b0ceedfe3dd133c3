"""Reads the records of a JSON, JSON Lines or Parquet file, each with its position for error messages."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from shardbench.schema.errors import BadInput

Records = Iterator[tuple[str, dict[str, Any]]]
# Numbers stay as they are written. NaN is how pandas spells a missing value.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def _decoded(text: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = first_line + min(error.lineno - 1, text.rstrip().count("\n"))
        raise BadInput(f"line {line} is not valid JSON: {error.msg}") from error
    except RecursionError as error:
        raise BadInput(f"line {first_line} is not valid JSON: it is nested too deeply") from error


def _objects(placed: Iterable[tuple[str, Any]]) -> Records:
    for place, record in placed:
        if not isinstance(record, dict):
            raise BadInput(f"{place} is not a JSON object")
        yield place, record


def json_lines(lines: Iterable[str]) -> Records:
    return _objects((f"line {number}", _decoded(line, number)) for number, line in enumerate(lines, 1) if line.strip())


def json_document(text: str) -> Records:
    """The records of an array, or of an object that has one array of objects, as in {"data": [...]}."""
    whole = _decoded(text, 1)
    if isinstance(whole, dict):
        arrays = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(arrays) != 1:
            raise BadInput(f"it is one JSON object with {len(arrays)} arrays of records in it, and must have one")
        (whole,) = arrays
    return _objects((f"item {number}", item) for number, item in enumerate(whole, 1))


def parquet(path: Path) -> Records:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:  # under the user's own torchrun
        raise BadInput("reading Parquet needs pyarrow, which is not installed") from error
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            # Python cannot hold every time that Parquet can, and none is text to train on.
            columns = [each.name for each in table.schema_arrow if not pyarrow.types.is_temporal(each.type)]
            rows = (row for batch in table.iter_batches(1024, columns=columns) for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise BadInput(f"it is not valid Parquet: {error}") from error
