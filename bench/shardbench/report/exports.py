"""The report's tables, charts and step series, in files for other tools."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import vl_convert

from shardbench.analysis import series
from shardbench.report.charts.answers import answer_charts
from shardbench.report.charts.cases import model_charts
from shardbench.report.charts.memory import memory_charts
from shardbench.report.content import tables
from shardbench.report.markdown import markdown_table
from shardbench.schema.json_files import write_text
from shardbench.schema.naming import safe_name
from shardbench.schema.records import Metrics
from shardbench.schema.results import Summary
from shardbench.store.folder import RunFolder


@dataclass(frozen=True)
class Reported:
    """One run folder or several, analysed afresh from their records."""

    folders: dict[str, RunFolder]  # by the prefix that keeps their ids apart
    summary: Summary
    curves: dict[str, list[Metrics]]


def _cell(value: object) -> object:
    """Escape text that starts like a formula, which a spreadsheet would run."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


def _csv(runs: Reported, out: Path) -> None:
    for name, rows in tables.tables(runs.summary).items():
        if rows:
            with (out / f"{name}.csv").open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
                csv.writer(file).writerows([map(_cell, rows[0]), *(map(_cell, row.values()) for row in rows)])


def _markdown(runs: Reported, out: Path) -> None:
    for name, rows in tables.tables(runs.summary).items():
        if rows:
            write_text(out / f"{name}.md", markdown_table(rows))


def _pictures(suffix: str) -> Callable[[Reported, Path], None]:
    def write(runs: Reported, out: Path) -> None:
        # Away from the page, a picture must say for itself what it shows.
        charts = [(chart.name, chart.title, chart.note, chart) for chart in answer_charts(runs.summary)]
        for n, part in enumerate(model_charts(runs.summary.cases, runs.curves), 1):
            where = f"{part.source} on {part.hardware}"
            charts += [(f"{n}-{part.model}-{c.name}", f"{part.model}: {c.title}", where, c) for c in part.charts]
        cases = {case.id: case for case in runs.summary.cases}
        for case_id, own in memory_charts(runs.summary.cases, runs.curves).items():
            charts += [(c.name, f"{cases[case_id].label}: {c.title}", cases[case_id].source, c) for c in own]
        for name, title, subtitle, chart in charts:
            spec = chart.spec | {"title": {"text": title, "subtitle": subtitle}}
            svg = suffix == "svg"
            picture = vl_convert.vegalite_to_svg(spec).encode() if svg else vl_convert.vegalite_to_png(spec, scale=2)
            (out / f"{safe_name(name)}.{suffix}").write_bytes(picture)

    return write


def _tensorboard(runs: Reported, out: Path) -> None:
    from tensorboardX import SummaryWriter

    for prefix, folder in runs.folders.items():
        for trial in folder.finished_trials():
            place = (
                out / "tensorboard" / trial.case.settings.source / f"{prefix}{trial.case.id}" / str(trial.repeat + 1)
            )
            for earlier in place.glob("events.out.tfevents.*"):  # or TensorBoard would show each step twice
                earlier.unlink()
            with SummaryWriter(str(place)) as writer:
                for row in series.rows(trial):
                    for name, value in row.items():
                        if value is not None and name != "step":
                            writer.add_scalar(name, value, row["step"])


_PICTURES = {suffix: _pictures(suffix) for suffix in ("svg", "png")}
EXPORTS = {"csv": _csv, "markdown": _markdown, **_PICTURES, "tensorboard": _tensorboard}
