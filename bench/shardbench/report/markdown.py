"""Tables and text in Markdown, in which a user's words stay words."""

import re
from collections.abc import Mapping, Sequence

from shardbench.report.content.tables import as_text


def markdown_text(text: str) -> str:
    return re.sub(r"[\\|<>\[\]*`&~]", r"\\\g<0>", " ".join(text.split()))


def markdown_table(rows: Sequence[Mapping[str, object]]) -> str:
    def line(cells: list[object]) -> str:
        texts = (f"{cell:.6g}" if isinstance(cell, float) else as_text(cell) for cell in cells)
        return f"| {' | '.join(map(markdown_text, texts))} |\n"

    return line(list(rows[0])) + "|---" * len(rows[0]) + "|\n" + "".join(line(list(row.values())) for row in rows)
