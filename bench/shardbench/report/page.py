"""report.html: one file, with its charts and their library inside, that works with no network."""

import contextlib
import itertools
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import get_args

import jinja2
import vl_convert

from shardbench.analysis.comparisons import by_model, grouped
from shardbench.report import holders, tables, units, verdict
from shardbench.report.answer_charts import answer_charts
from shardbench.report.answers import answers
from shardbench.report.charts import ENGINE_COLOURS, MOST_LINES, Chart, Charts
from shardbench.schema.declare import AUTO
from shardbench.schema.json_files import write_text
from shardbench.schema.naming import model_name
from shardbench.schema.paths import cache_dir
from shardbench.schema.records import Metrics
from shardbench.schema.results import CaseResult, DifferenceKind, RunInfo, Summary, is_ok


@dataclass(frozen=True)
class Section:
    model: str
    source: str
    hardware: str
    charts: list[Chart]


def _ran_on(cases: Iterable[CaseResult]) -> str:
    return " and ".join(dict.fromkeys(map(verdict.ran_on, cases)))


def sections(summary: Summary, curves: dict[str, list[Metrics]]) -> list[Section]:
    found = []
    for cases in by_model(summary.cases):
        hardware = _ran_on(cases)
        found.append(
            Section(model_name(cases[0].settings.model), cases[0].source, hardware, Charts(cases, curves).all())
        )
    return found


@dataclass(frozen=True)
class Memory:
    case: CaseResult
    charts: list[Chart]


def memory_sections(summary: Summary, curves: dict[str, list[Metrics]]) -> list[Memory]:
    """Cases that ran out come first. A long sweep has charts for only its first cases."""
    cases = [case for case in summary.cases if case.peak_holders or case.failed_allocation]
    found: list[Memory] = []
    for case in sorted(cases, key=lambda case: case.status != "oom"):
        steps = [row["step_memory"] for row in curves.get(case.id, []) if "step_memory" in row]
        drawn = sum(len(memory.charts) for memory in found) < MOST_LINES
        found.append(Memory(case, [holders.step_chart(case, step) for step in steps if drawn]))
    return found


def _stacks(cases: list[CaseResult]) -> list[tuple[str, str, str]]:
    ran = (case for case in cases if case.hardware)
    rows = (
        (
            "your own" if case.settings.env == AUTO else case.settings.env,
            verdict.ran_on(case) + (f", driver {driver}" if (driver := case.hardware.get("driver")) else ""),
            ", ".join(f"{name} {version}" for name, version in case.versions.items()),
        )
        for case in ran
    )
    return list(dict.fromkeys(rows))


def write_page(path: Path, summary: Summary, curves: dict[str, list[Metrics]], runs: list[RunInfo]) -> None:
    cases = {case.id: case for case in summary.cases if is_ok(case)}
    findings: dict[tuple[str, str, str], list[str]] = {}
    for case in summary.cases:
        for finding in case.findings:
            findings.setdefault((finding["code"], finding["message"], finding["advice"]), []).append(case.label)
    drawn, extra, kinds = sections(summary, curves), answer_charts(summary), get_args(DifferenceKind)
    memory = memory_sections(summary, curves)
    by_source = grouped((case for case in summary.cases if case.hardware), lambda case: case.source)
    parts: list[Section | Memory] = [*drawn, *memory]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("page.html.jinja").render(
        headline=verdict.headline(summary),
        ran_on={group[0].source: _ran_on(group) for group in by_source},
        cases=summary.cases,
        answers=answers(summary),
        answer_charts=extra,
        files=summary.plan.files if summary.plan else {},
        sections=drawn,
        memory=memory,
        holders=holders,
        specs=[chart.spec for chart in [*extra, *(chart for part in parts for chart in part.charts)]],
        verdicts=[
            (pair.fair, verdict.comparison(pair, cases[pair.a], cases[pair.b]))
            for pair in sorted(summary.comparisons, key=lambda pair: pair.fair)
        ],
        findings=findings,
        failures=[(verdict.failure(case), case.output) for case in summary.cases if case.status != "ok"]
        + [(f"{case_id}: the run stopped before all its launches were done", None) for case_id in summary.unfinished]
        + [(warning, None) for warning in summary.warnings],
        differences=sorted(tables.tables(summary)["differences"], key=lambda row: kinds.index(row["kind"])),
        stacks=_stacks(summary.cases),
        runs=[vars(run) | {"command": shlex.join(_without_out(run.command))} for run in runs],
        colours=ENGINE_COLOURS,
        units=units,
        vega=_vega().replace("</script", "<\\/script"),
    )
    write_text(path, page)


def _vega() -> str:
    """Bundling takes two seconds, so it is kept where the cache can be written."""
    kept = cache_dir() / f"vega-{metadata.version('vl-convert-python')}.js"
    with contextlib.suppress(OSError):
        return kept.read_text(encoding="utf-8")
    bundle = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
    with contextlib.suppress(OSError):
        write_text(kept, bundle)
    return bundle


def _without_out(command: list[str]) -> list[str]:
    """The folder is in use now, so a repeat needs another."""
    ours = list(itertools.takewhile("--".__ne__, command))
    kept = [word for last, word in itertools.pairwise(["", *ours]) if "--out" not in (last, word.partition("=")[0])]
    return kept + command[len(ours) :]
