"""Writes and reads the JSON that crosses between processes."""

import json
import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import field, fields, is_dataclass
from pathlib import Path
from typing import Any

from shardbench.schema.settings import Settings


def optional() -> Any:
    """A field that is left out of the JSON while it is None."""
    return field(default=None, metadata={"optional": True})


def plain(value: Any) -> Any:
    """Convert a value for strict JSON: dataclasses become dicts, settings are flat, and NaN and infinity are None."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Settings):
        return plain(value.flat())
    if is_dataclass(value):
        items = ((each, getattr(value, each.name)) for each in fields(value))
        return {each.name: plain(item) for each, item in items if item is not None or "optional" not in each.metadata}
    return value


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(plain(value), indent=indent, default=lambda numpy_scalar: plain(numpy_scalar.item()))


def write_text(path: Path, text: str, durably: bool = False) -> None:
    """Replace the file in one step, so that a reader never sees half of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8", errors="replace") as file:
            file.write(text)
            if durably:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, durably: bool = False) -> None:
    write_text(path, to_json(value, indent=2) + "\n", durably)


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


class RecordWriter:
    """Appends one rank's records. Each line reaches the file at once, so it outlives a killed rank."""

    def __init__(self, path: Path, after_write: Callable[[], None] | None = None) -> None:
        self._after_write = after_write
        self._file = path.open("a", encoding="utf-8", buffering=1)

    def write(self, event: str, values: Mapping[str, object]) -> None:
        self._file.write(to_json({"event": event, "time": time.time(), **values}) + "\n")
        if self._after_write:
            self._after_write()


class RecordReader:
    """Follows one rank's file as it grows. A line that is not yet whole is left for the next call."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.torn = False

    def read(self) -> list[Any]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                *lines, unfinished = file.read().split(b"\n")
        except FileNotFoundError:
            return []
        self.torn = bool(unfinished)
        self._offset += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]
