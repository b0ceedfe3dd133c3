"""The result of `compare` for other programs: JSON, Markdown for a pull request, and JUnit's XML."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from shardbench.analysis.regressions import Limits, Match, fails
from shardbench.report.content.two_runs import against_limits, side_by_side
from shardbench.report.markdown import markdown_table, markdown_text
from shardbench.schema.json_files import to_json
from shardbench.schema.results import CaseResult


@dataclass(frozen=True)
class Check:
    matches: list[Match]
    cases_in_b: int
    limits: Limits

    @property
    def passed(self) -> bool:
        return not fails(self.matches, self.limits)

    @property
    def conclusions(self) -> list[str]:
        return against_limits(self.matches, self.limits) if self.limits.are_set else []


def _figures(case: CaseResult | None) -> dict[str, Any] | None:
    names = ("id", "status", "tokens_per_s", "step_time_s", "peak_allocated_bytes", "peak_reserved_bytes")
    return {name: getattr(case, name) for name in names} if case else None


def _as_json(check: Check) -> str:
    def case(each: Match) -> dict[str, Any]:
        regression = each.regression(check.limits)
        ratios = ("fair", "speed_ratio", "speed_ratio_interval", "memory_ratio", "reserved_ratio")
        return {
            "label": each.before.label,
            "source": each.before.source,
            "passed": regression is None,
            "regression": regression,
            "before": _figures(each.before),
            "after": _figures(each.after),
            **{name: getattr(each.pair, name, None) for name in ratios},
        }

    cases = list(map(case, check.matches))
    return to_json({"passed": check.passed, "conclusions": check.conclusions, "cases": cases}, indent=2)


def _as_markdown(check: Check) -> str:
    rows, sentences = side_by_side(check.matches, check.cases_in_b, check.limits)
    title = "passed" if check.passed else "failed"
    heading = f"### shardbench: {title}" if check.limits.are_set else "### shardbench"
    return "\n\n".join(
        [heading, *map(markdown_text, check.conclusions), markdown_table(rows), *map(markdown_text, sentences)]
    )


def _as_junit(check: Check) -> str:
    suite = ElementTree.Element("testsuite", name="shardbench")
    for each in check.matches:
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"shardbench.{each.before.source}", name=each.before.label
        )
        if regression := each.regression(check.limits):
            ElementTree.SubElement(case, "failure", message=regression)
        elif not each.pair:
            ElementTree.SubElement(case, "skipped", message=f"it was {each.before.status} in the first run")
    if not check.passed and suite.find("*/failure") is None:
        case = ElementTree.SubElement(suite, "testcase", classname="shardbench", name="a case was compared")
        ElementTree.SubElement(case, "failure", message=" ".join(check.conclusions))
    counts = {"tests": "testcase", "failures": "*/failure", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    ElementTree.indent(suite)
    return ElementTree.tostring(suite, encoding="unicode", xml_declaration=True)


FORMATS: dict[str, Callable[[Check], str]] = {"json": _as_json, "markdown": _as_markdown, "junit": _as_junit}
