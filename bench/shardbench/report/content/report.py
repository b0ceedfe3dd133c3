"""Turns a run's summary into everything that its report says."""

from typing import get_args

from shardbench.analysis.comparisons import grouped
from shardbench.report import units
from shardbench.report.content import answer, sweeps, tables, verdict
from shardbench.report.content.conditions import conditions, details, ran_on
from shardbench.report.content.memory import memory_of
from shardbench.report.content.model import CaseEntry, CaseGroup, FindingEntry, Report, Row, Verdict
from shardbench.report.content.plan import plan_section
from shardbench.report.content.searches import search_section
from shardbench.schema.declare import chosen
from shardbench.schema.naming import MOST_KEYS_NAMED, model_name
from shardbench.schema.results import CaseResult, Comparison, DifferenceKind, OkCase, Summary, is_ok

# These qualify a figure or explain it. They would not change what a user does next.
_MINOR_FINDINGS = (
    "quirks",
    "kernels_approximated",
    "memory_from_other_costs",
    "overhead_outweighs_sharding",
    "power_capped",
)


def report_of(summary: Summary) -> Report:
    sections = [plan_section(summary.plan)] if summary.plan else []
    if not summary.plan and (with_ranges := [case for case in summary.cases if case.step_time_s_interval]):
        sections.append(sweeps.ranges_section(with_ranges))
    sections += map(search_section, grouped(summary.own_searches, lambda search: (search.source, search.key)))
    by_source = grouped(summary.cases, lambda case: case.source)
    by_source.sort(key=lambda cases: (all(case.settings.device == "cpu" for case in cases), cases[0].source))
    return Report(
        answer=answer.answer(summary),
        caveats=answer.caveats(summary),
        groups=[_group(cases, summary) for cases in by_source],
        sections=sections + sweeps.sweep_sections(summary),
        problems=_unfinished(summary.unfinished) + summary.warnings,
        differences=sorted(tables.differences(summary), key=lambda row: get_args(DifferenceKind).index(row["kind"])),
        stacks=[same[0] for same in grouped((_stack(case) for case in summary.cases if case.hardware), repr)],
    )


def _unfinished(case_ids: list[str]) -> list[str]:
    stopped = f"The run stopped with {units.count(len(case_ids), 'case')} unfinished: {units.first_few(case_ids, 6)}."
    return [stopped] if case_ids else []


def _stack(case: CaseResult) -> Row:
    return {
        "environment": chosen(case.settings.env, "your own"),
        "hardware": ran_on([case]) + (f", driver {driver}" if (driver := case.hardware.get("driver")) else ""),
        "versions": ", ".join(f"{name} {version}" for name, version in case.versions.items()),
    }


def _group(cases: list[CaseResult], summary: Summary) -> CaseGroup:
    source, ok = cases[0].source, {case.id: case for case in cases if is_ok(case)}
    labels: dict[tuple[str, str, str], list[str]] = {}
    for case in cases:
        for finding in answer.findings_to_read(case, summary):
            labels.setdefault((finding["code"], finding["message"], finding["advice"]), []).append(case.label)
    pairs = [pair for pair in summary.comparisons if pair.a in ok]
    return CaseGroup(
        source=source,
        ran_on=ran_on(cases),
        cases=_entries(cases),
        conditions=conditions(cases),
        details=details(cases),
        only_checks_losses=all(case.settings.device == "cpu" for case in cases) and bool(answer.loss_check(summary)),
        verdicts=[_verdict(pair, ok[pair.a], ok[pair.b]) for pair in pairs],
        findings=[FindingEntry(*finding, labels[finding], finding[0] not in _MINOR_FINDINGS) for finding in labels],
    )


def _verdict(pair: Comparison, a: OkCase, b: OkCase) -> Verdict:
    return Verdict(verdict.comparison(pair, a, b), verdict.comparison(pair, a, b, brief=True), pair.fair)


def _entries(cases: list[CaseResult]) -> list[CaseEntry]:
    swept = list(dict.fromkeys(key for case in cases for key in case.variant))
    commands = [case.id for case in cases if case.settings.command]
    by_label = len(swept) > MOST_KEYS_NAMED or commands
    reserved, speed = any(case.peak_reserved_bytes for case in cases), units.speed_unit(cases)
    torch_differs = len({case.versions["torch"] for case in cases if "torch" in case.versions}) > 1

    def entry(case: CaseResult) -> CaseEntry:
        names = {"model": model_name(case.settings.model), "engine": case.settings.engine}
        names |= {key: case.variant.get(key) or str(case.settings.flat().get(key, "")) for key in swept}
        torch = case.versions.get("torch", "-").partition("+")[0]
        is_lone_command = commands == [case.id] and is_ok(case)
        logs_matter = case.status in ("crashed", "timeout", "deadlock", "oom") or case.output or is_lone_command
        return CaseEntry(
            id=case.id,
            label=case.label,
            source=case.source,
            engine=case.engine,
            status=case.status,
            names={"case": case.label} if by_label else names,
            figures=_figures(case, reserved, speed) | ({"torch": torch} if torch_differs else {}),
            speed_interval=units.between(case.tokens_per_s_interval, units.rate),
            memory=memory_of(case),
            failure=None if is_ok(case) else _failure(case),
            output=case.output,
            logs=f"trials/{case.id}/{len(case.launches)}" if logs_matter else None,
        )

    return list(map(entry, cases))


def _failure(case: CaseResult) -> str:
    places = [f"{name} {number}" for name, number in (("rank", case.rank), ("step", case.step)) if number is not None]
    where = ", ".join(filter(None, [*places, case.phase]))
    return f"{case.label}: {case.status}{f' ({where})' if where else ''}: {case.reason}"


def _figures(case: CaseResult, reserved: bool, speed: str) -> dict[str, str]:
    loss = case.losses[-1] if is_ok(case) else None
    shown = {
        speed: units.rate(case.tokens_per_s),
        "step time": units.duration(case.step_time_s),
        "peak memory": units.size(case.peak_allocated_bytes),
        **({"reserved": units.size(case.peak_reserved_bytes)} if reserved else {}),
    }
    if case.source == "predicted":
        return shown | {"host RAM": units.size(case.peak_node_host_bytes if is_ok(case) else None)}
    return shown | {"final loss": "-" if loss is None else f"{loss:.4f}"}
