"""The failures that are explained in a sentence rather than a traceback."""

import difflib
from collections.abc import Collection, Iterable

from shardbench.schema.credentials import masked


class _Explained(Exception):
    """An error for the user. Its message may quote what they wrote, so credentials are masked."""

    def __init__(self, message: str) -> None:
        super().__init__(masked(message))


class BadInput(_Explained):
    """The user's settings or files are wrong. The command exits with status 2."""


class SetupFailed(_Explained):
    """An environment or a download could not be made ready. The command exits with status 1."""


class Unsupported(Exception):
    """The case cannot run here, or would run wrongly. That is an answer, and the sweep goes on."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that `word` most resembles, ignoring case."""
    return max(choices, key=lambda choice: difflib.SequenceMatcher(None, word.lower(), choice.lower()).ratio())


def check_among(what: str, word: str, choices: Collection[str]) -> None:
    if word not in choices:
        raise BadInput(f"there is no {what} '{word}'. Did you mean '{nearest(word, choices)}'?")
