"""The charts of one case: its memory through a step and by phase and rank, and its pipeline's schedule."""

from shardbench.analysis.memory_split import PARTS
from shardbench.report import units
from shardbench.report.charts.style import (
    MOST_BARS,
    MOST_LINES,
    PART_COLOURS,
    STYLE,
    Chart,
    category,
    coloured_by,
    field,
)
from shardbench.report.content.coverage import PHASE_NAMES, rank_names
from shardbench.schema.records import Metrics, Schedule, StepMemory
from shardbench.schema.results import CaseResult

_STACKED = ("parameters", "optimizer_state", "gradients", "gathered", "activations")  # the steadiest at the bottom


def memory_charts(cases: list[CaseResult], curves: dict[str, list[Metrics]]) -> dict[str, list[Chart]]:
    """Charts by case id. A long sweep gets only a few, starting with the cases that ran out of memory."""
    explained = [case for case in sorted(cases, key=lambda case: case.status != "oom") if case.peak_holders]

    def charts(case: CaseResult) -> list[Chart]:
        steps = [_step_chart(case, row["step_memory"]) for row in curves.get(case.id, []) if "step_memory" in row]
        steps += [_schedule_chart(case, row["schedule"]) for row in curves.get(case.id, []) if row.get("schedule")]
        phases = {PHASE_NAMES[each["name"]]: each["peak_allocated_bytes"] for each in case.phases or []}
        ranks = {rank_names(each.ranks): each.peak_allocated_bytes for each in case.ranks or []}
        by_phase = [_peak_chart(case, "phase", phases)] if case.settings.command else []
        differ_on_gpus = len(ranks) > 1 and case.settings.device != "cpu"
        by_rank = [_peak_chart(case, "rank", ranks)] if case.settings.command or differ_on_gpus else []
        return steps + [chart for chart in (*by_phase, *by_rank) if chart.spec["data"]["values"]]

    return {case.id: charts(case) for case in explained[:MOST_LINES]}


def _schedule_chart(case: CaseResult, schedule: Schedule) -> Chart:
    bars = [
        {"stage": f"stage {stage}", "phase": phase, "start": round(1000 * start, 3), "end": round(1000 * end, 3)}
        for stage, phase, start, end in schedule
    ]
    colours = {
        "forward": PART_COLOURS[2],
        "backward": PART_COLOURS[0],
        "optimizer": PART_COLOURS[3],
        "data": PART_COLOURS[5],
    }
    encoding = {"y": category("stage", sort=None), "x": field("start", "ms"), "x2": {"field": "end"}}
    encoding["color"] = coloured_by("phase", colours, {phase for _, phase, _, _ in schedule})
    mark = {"type": "bar", "tooltip": True, "stroke": "white", "strokeWidth": 0.5}
    spec = {"data": {"values": bars}, "mark": mark, "encoding": encoding, "width": 380, "config": STYLE}
    return Chart(
        f"schedule-{case.id}", "The pipeline's schedule (predicted)", "One step. The gaps are its bubble.", spec
    )


def _peak_chart(case: CaseResult, by: str, peaks: dict[str, int | None]) -> Chart:
    known = {name: size for name, size in peaks.items() if size}
    unit, unit_bytes = units.unit_for(max(known.values(), default=0))
    bars = [{by: name, "value": round(size / unit_bytes, 2)} for name, size in list(known.items())[:MOST_BARS]]
    encoding = {"y": category(by, sort=None), "x": field("value", f"{unit} allocated")}
    mark = {"type": "bar", "tooltip": True, "color": PART_COLOURS[1]}
    spec = {"data": {"values": bars}, "mark": mark, "encoding": encoding, "width": 300, "config": STYLE}
    title = f"Peak by {by}" + (" (predicted)" if case.source == "predicted" else "")
    note = "Up to the failure." if case.status == "oom" else "The worst rank's." if by == "phase" else "In any phase."
    return Chart(f"peak-by-{by}-{case.id}", title, note, spec)


def _step_chart(case: CaseResult, step: StepMemory) -> Chart:
    totals = list(map(sum, zip(*step["parts"].values(), strict=True)))
    (unit, unit_bytes), end = units.unit_for(max(totals)), max(1, *step["times"])
    areas = [
        {"at": time / end, "part": PARTS[part], "order": _STACKED.index(part), "value": round(size / unit_bytes, 4)}
        for part, sizes in step["parts"].items()
        for time, size in zip(step["times"], sizes, strict=True)
    ]
    starts = [0, *(time for _, time in step["phase_ends"])]
    phases = [
        {"at": start / end, "middle": (start + stop) / 2 / end, "phase": phase}
        for (phase, stop), start in zip(step["phase_ends"], starts, strict=False)
        if phase != "data"
    ]
    # With accumulation the passes are too narrow to name, so only the first and the optimizer are.
    first = {each["phase"]: each for each in reversed(phases)}
    names = [each | {"row": int(len(phases) > 3 and phase == "backward")} for phase, each in first.items()]
    colours = dict(zip(PARTS.values(), PART_COLOURS, strict=True))
    along = {"axis": {"labels": False, "ticks": False, "grid": False}, "scale": {"domain": [0, 1]}}
    x = field("at", "one step, in the order of its work", **along)
    colour = coloured_by("part", {PARTS[part]: colours[PARTS[part]] for part in _STACKED}) | {"legend": {"columns": 2}}
    stacked = {"x": x, "y": field("value", unit), "color": colour, "order": field("order")}
    label = {"type": "text", "y": -8, "dy": {"expr": "-12 * datum.row"}, "color": "#333"}
    label["align"] = {"expr": "datum.middle > 0.9 ? 'left' : 'center'"}
    layers = [
        {"mark": {"type": "area", "tooltip": True}, "encoding": stacked},
        {"data": {"values": phases}, "mark": {"type": "rule", "strokeDash": [3, 3]}, "encoding": {"x": x}},
        {
            "data": {"values": names},
            "mark": label,
            "encoding": {"x": x | {"field": "middle"}, "text": {"field": "phase"}},
        },
    ]
    spec = {"data": {"values": areas}, "layer": layers, "width": 380, "height": 240, "config": STYLE}
    title = "Memory through one step" + (" (predicted)" if case.source == "predicted" else "")
    return Chart(f"step-memory-{case.id}", title, "The worst rank's.", spec)
