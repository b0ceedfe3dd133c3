"""What holds a case's memory, in words and as a chart."""

from shardbench.analysis.memory_split import PARTS
from shardbench.report import units
from shardbench.report.charts import PART_COLOURS, STYLE, Chart, field
from shardbench.schema.records import SMALLER, Holder, StepMemory
from shardbench.schema.results import CaseResult

_MOST_IN_THE_TERMINAL = 3
_STACKED = ("parameters", "optimizer_state", "gradients", "gathered", "activations")  # the steadiest at the bottom


def size(count: int) -> str:
    return units.size(count) if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def _place(holder: Holder) -> str:
    module, where = holder["module"], holder["where"]
    within = "" if not module else f" {module}" if module.startswith("(") else f" in {module}"
    part = "gathered parameters or buffers" if holder["part"] == "gathered" else holder["part"].replace("_", " ")
    return f"{size(holder['bytes'])} of {part}{within}" + (f" at {where}" if where else "")


def moment(case: CaseResult) -> str:
    """When its holders held what they did."""
    if case.status == "oom" and case.settings.device != "cpu":
        return "when it ran out"
    return "at the peak, before the first step" if case.peak_in_setup else "at the peak"


def failed_allocation(case: CaseResult) -> str | None:
    what = "The allocation that made the peak" if case.out_of_memory == "limit" else "The allocation that failed"
    return case.failed_allocation and f"{what}: {_place(case.failed_allocation)}."


def remedies_heading(case: CaseResult) -> str:
    early = case.phase in ("setup", "data", "forward")
    low = ", which are low since it ran out before the step's peak" if early else ""
    return f"What would help (estimates{low}):"


def remedies(case: CaseResult) -> list[str]:
    return [f"{remedy.change} would save about {size(remedy.saves_bytes)}" for remedy in case.remedies or []]


def holder_lines(case: CaseResult) -> list[str]:
    """For the terminal, with no indent of their own but the lists'."""
    lines = list(filter(None, [failed_allocation(case)]))
    if holders := case.peak_holders:
        total = sum(holder["bytes"] for holder in holders)
        lines.append(f"The largest holders of the {size(total)} {moment(case)} ({case.source}):")
        named = [holder for holder in holders if holder["module"] != SMALLER]
        lines += [f"  {_place(holder)}" for holder in named[:_MOST_IN_THE_TERMINAL]]
    if case.remedies:
        lines += [remedies_heading(case), *(f"  {remedy}" for remedy in remedies(case))]
    return lines


def rows(case: CaseResult) -> list[dict[str, str]]:
    total = sum(holder["bytes"] for holder in case.peak_holders or [])
    return [
        {"part": holder["part"].replace("_", " "), "module": holder["module"] or "-", "line": holder["where"] or "-"}
        | {"size": size(holder["bytes"]), "share": f"{holder['bytes'] / total:.1%}"}
        for holder in case.peak_holders or []
    ]


def step_chart(case: CaseResult, step: StepMemory) -> Chart:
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
    titles = [PARTS[part] for part in _STACKED]
    scale = {"domain": titles, "range": [colours[title] for title in titles]}
    along = {"axis": {"labels": False, "ticks": False, "grid": False}, "scale": {"domain": [0, 1]}}
    x = field("at", "one step, in the order of its work", **along)
    colour = {"field": "part", "type": "nominal", "title": None, "scale": scale, "legend": {"columns": 2}}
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
