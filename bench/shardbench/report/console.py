"""rich consoles and tables, set up the same way for every command."""

import sys
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def make_console(stderr: bool = False) -> Console:
    """A console that never reads users' names and paths as markup, and never wraps lines in a pipe."""
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=10_000 if piped else None)


def make_table(rows: Sequence[Mapping[str, str | Text]], text_columns: int = 1) -> Table:
    """A table headed by the first row's keys. The first `text_columns` hold text, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for place, name in enumerate(rows[0] if rows else []):
        text = place < text_columns or name == "status"
        wraps = place == 0 and text_columns == 1
        table.add_column(Text(name), justify="left" if text else "right", overflow="fold", no_wrap=not wraps)
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row.values()))
    return table
