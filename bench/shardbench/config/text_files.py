"""Finds a text file's encoding, and a CSV file's header and dialect."""

import csv
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import chardet

SAMPLE_BYTES = 2**20
# A few accents in English text fit every Latin code page, so only the most common one is offered.
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1251 gb18030 cp932 cp949".split()
_MOST_TITLE_LINES, _MOST_SNIFFED = 20, 4096


def encoding_of(start: bytes) -> str:
    """The encoding of a file that begins with `start`. The rest of a file that starts as ASCII may be UTF-8."""
    found = chardet.detect(start, max_bytes=SAMPLE_BYTES, include_encodings=_ENCODINGS)["encoding"]
    return found if found and found != "ascii" else "utf-8"


class Header(NamedTuple):
    lines_above: int
    dialect: type[csv.Dialect]
    names: set[str]  # in lower case


def _as_header(lines_above: int, line: str) -> Header:
    try:
        dialect = csv.Sniffer().sniff(line[:_MOST_SNIFFED], ",;\t|")
        dialect.quotechar, dialect.doublequote = '"', True  # a header seldom shows how text is quoted
    except csv.Error:  # it has one column
        dialect = csv.excel
    cells = next(csv.reader([line.rstrip("\r\n")], dialect))
    return Header(lines_above, dialect, {cell.strip().lower() for cell in cells} - {""})


def top_lines(lines: Iterable[str]) -> list[Header]:
    """The lines that could be a CSV file's header, since a title may come before it."""
    top = itertools.islice(enumerate(lines), _MOST_TITLE_LINES + 1)
    return [header for number, line in top if line.strip() and (header := _as_header(number, line)).names]
