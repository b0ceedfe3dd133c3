"""Prints a scoreboard. scripts/accuracy.py puts the same tables in docs/accuracy.md."""

from rich.console import Console

from shardbench.accuracy.ranges import Figure
from shardbench.accuracy.scoring import Row, Score, Scoreboard, Spread, Tally, figure_cells
from shardbench.report import units
from shardbench.report.console import make_table

TITLES: dict[Figure, str] = {
    "peak_allocated_bytes": "peak allocated",
    "peak_reserved_bytes": "peak reserved",
    "step_time_s": "step time",
}


def _spread(spread: Spread | None) -> str:
    return f"{spread.median:.1%} ({spread.cases})" if spread else "-"


def _tally(count: Tally | None) -> str:
    return f"{count.hits} of {count.of}" if count and count.of else "-"


def _score_cells(score: Score) -> dict[str, str]:
    time = score.errors.get("step_time_s")
    return {
        "scored": f"{score.scored} of {score.rows}",
        "step": _spread(time),
        "90th": f"{time.percentile_90:.1%}" if time else "-",
        "bias": f"{time.bias:+.1%}" if time else "-",
        "allocated": _spread(score.errors.get("peak_allocated_bytes")),
        "reserved": _spread(score.errors.get("peak_reserved_bytes")),
        "fit or OOM": _tally(score.fit_or_oom),
    }


def score_rows(title: str, scores: dict[str, Score]) -> list[dict[str, str]]:
    return [{title: name, **_score_cells(score)} for name, score in scores.items()]


def coverage_rows(board: Scoreboard) -> list[dict[str, str]]:
    return [
        {"source": source, "step": _tally(hits.get("step_time_s")), "reserved": _tally(hits.get("peak_reserved_bytes"))}
        for source, hits in board.covered.items()
    ]


def _note(row: Row) -> str | None:
    if row.status not in ("ok", "oom"):
        return f"left out, as {row.status}: {row.reason}"
    if (row.measured_status, row.status) == ("ok", "oom"):
        return f"it ran, and is predicted not to fit: {row.reason}"
    if (row.measured_status, row.status) == ("oom", "ok"):
        return "it ran out of memory, and is predicted to fit"
    return row.time_left_out and f"the time is not scored, since {row.time_left_out}"


def print_scoreboard(board: Scoreboard, console: Console) -> None:
    console.print("Predicted on the virtual GPU, beside measurements from real GPUs", style="bold")
    for figure, title in TITLES.items():
        shown = [row for row in board.rows if figure in row.measured or not row.measured]
        if rows := [
            {title: row.id, "GPUs": f"{row.gpus or '-'} x {row.card}"} | figure_cells(row, figure) for row in shown
        ]:
            console.print("", make_table(rows, text_columns=2), crop=False)
        if spread := board.overall.errors.get(figure):
            console.print(
                f"Median error {spread.median:.2%}, worst {spread.worst:.2%}, over {units.count(spread.cases, 'run')}."
            )
    if board.overall.scored:
        console.print("\nMedian absolute error, with the number of runs in brackets", style="bold")
        console.print(
            "For step time, 90th is the 90th percentile, and a negative bias means that predictions are too fast."
        )
        groups = {"source": board.by_source, "card": board.by_card, "scale": board.by_scale}
        groups = {title: scores for title, scores in groups.items() if len(scores) > 1} | {"": {"all": board.overall}}
        for title, scores in groups.items():
            console.print("", make_table(score_rows(title, scores)), crop=False)
        console.print("\nReal figures inside ranges that were made without their own source\n", style="bold")
        console.print(make_table(coverage_rows(board)))
    notes = {row.id: note for row in board.rows if (note := _note(row))}
    for note in dict.fromkeys(notes.values()):
        names = ", ".join(name for name in notes if notes[name] == note)
        console.print(f"\n{names}: {note.removesuffix('.')}.", style="yellow")
    if blank := [row for row in board.rows if row.measured_status is None]:
        console.print(f"\n{units.count(len(blank), 'row')} had no results, and so no score.")
    console.print("Memory is the peak of torch's allocator. scoreboard.json credits each row's source.", style="dim")
