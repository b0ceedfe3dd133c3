"""Applies patches once, and remembers them so that results can name them."""

import functools
from collections.abc import Callable

_applied: list[str] = []


def patch(function: Callable[[], None]) -> Callable[[], None]:
    """Marks a function that changes a third-party library. Its docstring says why, and for which versions."""

    @functools.wraps(function)
    def apply() -> None:
        if function.__name__ not in _applied:
            function()
            _applied.append(function.__name__)

    return apply


def applied() -> list[str]:
    return sorted(_applied)
