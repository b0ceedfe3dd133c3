"""Renders a report as report.html: one file with its charts and their library inside, which needs no network."""

import contextlib
import itertools
import shlex
from importlib import metadata
from pathlib import Path

import jinja2
import vl_convert

from shardbench.report.charts.answers import answer_charts
from shardbench.report.charts.cases import model_charts
from shardbench.report.charts.memory import memory_charts
from shardbench.report.charts.style import ENGINE_COLOURS, zoomable
from shardbench.report.content.report import report_of
from shardbench.schema.json_files import write_text
from shardbench.schema.paths import cache_dir
from shardbench.schema.records import Metrics
from shardbench.schema.results import RunInfo, Summary


def write_page(path: Path, summary: Summary, curves: dict[str, list[Metrics]], runs: list[RunInfo]) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("page.html.jinja").render(
        report=report_of(summary),
        answer_charts=answer_charts(summary),
        model_charts=model_charts(summary.cases, curves),
        memory_charts=memory_charts(summary.cases, curves),
        runs=[vars(run) | {"command": shlex.join(_without_out(run.command))} for run in runs],
        colours=ENGINE_COLOURS,
        zoomable=zoomable,
        vega=_vega().replace("</script", "<\\/script"),
    )
    write_text(path, page)


def _vega() -> str:
    """The charting library's JavaScript. Bundling takes two seconds, so it is cached where possible."""
    kept = cache_dir() / f"vega-{metadata.version('vl-convert-python')}.js"
    with contextlib.suppress(OSError):
        return kept.read_text(encoding="utf-8")
    bundle = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
    with contextlib.suppress(OSError):
        write_text(kept, bundle)
    return bundle


def _without_out(command: list[str]) -> list[str]:
    """The command without `--out`, since repeating the run needs a new folder."""
    ours = list(itertools.takewhile("--".__ne__, command))
    kept = [word for last, word in itertools.pairwise(["", *ours]) if "--out" not in (last, word.partition("=")[0])]
    return kept + command[len(ours) :]
