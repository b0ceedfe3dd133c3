"""A run's results as tables of raw values, for the exports and the Python API."""

import json
from collections.abc import Iterable

from shardbench.analysis.memory_split import PARTS
from shardbench.schema.declare import Source
from shardbench.schema.results import CaseResult, Interval, Result, Summary
from shardbench.schema.searches import ProbeResult

Cells = dict[str, object]


def as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def _figures(of: Result | ProbeResult) -> Cells:
    speed = {"tokens_per_s": of.tokens_per_s, "step_time_s": of.step_time_s}
    return {**speed, "peak_allocated_bytes": of.peak_allocated_bytes, "peak_reserved_bytes": of.peak_reserved_bytes}


def _interval_cells(name: str, interval: Interval | None) -> Cells:
    return dict(zip((f"{name}_low", f"{name}_high"), interval or (None, None), strict=True))


def _case(case: CaseResult, swept: Iterable[str]) -> Cells:
    settings = case.settings.flat()
    row: Cells = {"case": case.label, "model": case.settings.model, "engine": case.engine}
    row |= {key: settings.get(key) for key in swept} | {"source": case.source, "status": case.status}
    row |= _figures(case) | _interval_cells("tokens_per_s", case.tokens_per_s_interval)
    row |= {f"{part}_bytes": getattr(case.memory_split_bytes, part, None) for part in PARTS}
    return row | {
        "device": case.hardware.get("device_name"),
        "torch": case.versions.get("torch"),
        "reason": case.reason,
        **{name: getattr(case, name) for name in ("padding_frac", "train_time_s", "train_cost")},
        **_interval_cells("step_time_s", case.step_time_s_interval),
        **_interval_cells("peak_reserved_bytes", case.peak_reserved_bytes_interval),
        **{name: getattr(case, name) for name in ("peak_node_host_bytes", "job_time_s")},
    }


def _probe(label: str, key: str, source: Source, probe: ProbeResult) -> Cells:
    about = {"case": label, "key": key, "source": source, "value": probe.value}
    return {**about, "status": probe.status, "steps": probe.steps, **_figures(probe)}


def differences(summary: Summary) -> list[dict[str, str]]:
    labels = {case.id: case.label for case in summary.cases}
    return [
        {"a": labels[pair.a], "b": labels[pair.b], "key": each.key}
        | {"in_a": as_text(each.a), "in_b": as_text(each.b), "kind": each.kind}
        for pair in summary.comparisons
        for each in pair.differences
    ]


def tables(summary: Summary) -> dict[str, list[Cells]]:
    labels, plan = {case.id: case.label for case in summary.cases}, summary.plan
    swept = dict.fromkeys(key for case in summary.cases for key in case.variant)
    return {
        "cases": [_case(case, swept) for case in summary.cases],
        "comparisons": [
            {"a": labels[pair.a], "b": labels[pair.b], "fair": pair.fair, "faster": pair.faster and labels[pair.faster]}
            | {"speed_ratio": pair.speed_ratio, "memory_ratio": pair.memory_ratio, "whole_stacks": pair.whole_stacks}
            | {"reserved_ratio": pair.reserved_ratio, "rounds": pair.rounds}
            for pair in summary.comparisons
        ],
        "differences": [Cells(row) for row in differences(summary)],
        "probes": [_probe(s.label, s.key, s.source, probe) for s in summary.searches for probe in s.all_probes]
        + (
            [_probe(probe.candidate, "batch_size", plan.source_of(probe), probe) for probe in plan.probes]
            if plan
            else []
        ),
        "scaling": [
            {"case": labels[row.case], "source": entry.source}
            | {key: value for key, value in vars(row).items() if key != "case" and value is not row.parts_bytes}
            | {f"{part}_bytes": size for part, size in row.parts_bytes.items()}
            for entry in summary.scaling
            for row in entry.rows
        ],
        "break_even": [
            {"source": entry.source, **vars(row), "case": labels[row.case], "unsplit": labels[row.unsplit]}
            for entry in summary.break_even
            for row in entry.rows
        ],
        "holders": [
            {"case": case.label, "source": case.source, "status": case.status, **holder}
            for case in summary.cases
            for holder in case.peak_holders or []
        ],
        "remedies": [{"case": case.label, **vars(remedy)} for case in summary.cases for remedy in case.remedies or []],
        "findings": [{"case": case.label, **finding} for case in summary.cases for finding in case.findings],
    }
