"""Formats figures for people. An unknown figure is a dash."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a preview needs no result, and is the quicker for not defining them
    from shardbench.schema.results import Result


def size(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value / 2**30:.2f} GiB" if abs(value) >= 2**30 else f"{value / 2**20:.1f} MiB"


def unit_for(largest: int) -> tuple[str, int]:
    return ("GiB", 2**30) if largest >= 2**30 else ("MiB", 2**20)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def between(interval: tuple[float, float] | None, shown: Callable[[float], str]) -> str:
    return " to ".join(map(shown, interval)) if interval else "-"


def hours(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds / 3600:,.1f} h" if seconds >= 3600 else f"{seconds / 60:.1f} min"


def money(amount: float | None) -> str:
    """An amount in the currency of the user's prices."""
    return "-" if amount is None else f"{amount:,.2f}"


def rate(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number:,} {noun}{'es' if noun.endswith('ch') else 's'}"


def speed_unit(results: Iterable["Result"]) -> str:
    """Either tokens/s or samples/s, since a user's model may take no tokens."""
    seen = {result.effective.get("unit", "tokens") for result in results if result.status == "ok"}
    return f"{' or '.join(sorted(seen, reverse=True)) or 'tokens'}/s"


def short_path(path: Path) -> str:
    return min(str(path), os.path.relpath(path), key=len)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.12g}"


def first_few(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
