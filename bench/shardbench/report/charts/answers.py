"""Charts of searches and of scaling, as Vega-Lite specifications."""

from collections.abc import Mapping
from typing import get_args

from shardbench.analysis.scaling import PARTS
from shardbench.report import units
from shardbench.report.charts.style import (
    ENGINE_COLOURS,
    MOST_LINES,
    PART_COLOURS,
    STYLE,
    Chart,
    Vega,
    category,
    coloured_by,
    field,
)
from shardbench.schema.common_settings import VIRTUAL
from shardbench.schema.results import BreakEven, CaseResult, Scaling, ScalingPart, Summary, is_ok
from shardbench.schema.searches import Plan, Search
from shardbench.schema.settings import Settings


def answer_charts(summary: Summary) -> list[Chart]:
    searches = [s for s in summary.searches if any(probe.status == "ok" for probe in s.probes)]
    charts = [_search(number, search) for number, search in enumerate(searches[:MOST_LINES], 1)]
    if summary.plan and summary.plan.clusters and summary.plan.cheapest:
        charts.append(_time_and_cost(summary.plan))
    cases, sweeps = {case.id: case for case in summary.cases}, [e for e in summary.break_even if len(e.rows) > 1]
    charts += [_break_even(number, entry, cases) for number, entry in enumerate(sweeps[:MOST_LINES], 1)]
    return charts + [_scaling(number, entry) for number, entry in enumerate(summary.scaling[:MOST_LINES], 1)]


def _chart(name: str, title: str, source: str, note: str, layers: list[Vega]) -> Chart:
    return Chart(name, f"{title} ({source})", note, {"layer": layers, "width": 360, "height": 200, "config": STYLE})


def _time_and_cost(plan: Plan) -> Chart:
    points = [
        {"hours": (each.train_time_s or 0) / 3600, "cost": each.train_cost, "gpus": each.world_size}
        | {"card": (each.device or "").removeprefix(VIRTUAL), "set-up": each.candidate}
        for each in plan.best
    ]
    place = {"x": field("hours", "hours"), "y": field("cost", "cost", scale={"zero": False, "padding": 20})}
    card = {"color": category("card"), "tooltip": {"field": "set-up"}}
    dots = {"type": "point", "size": 70, "filled": plan.source == "measured"}
    layers: list[Vega] = [
        {"data": {"values": points}, "mark": dots, "encoding": place | card},
        {
            "data": {"values": points},
            "mark": {"type": "text", "dy": -11},
            "encoding": place | {"text": {"field": "gpus"}},
        },
    ]
    return _chart(
        "time-and-cost", "Time against cost", plan.source, "Each cluster's best, by its number of GPUs.", layers
    )


def _search(number: int, search: Search) -> Chart:
    tried = search.by_value
    fitting = [{"value": v, "speed": probe.tokens_per_s} for v, probe in tried.items() if probe.status == "ok"]
    failed = [{"value": value} for value, probe in tried.items() if probe.status == "oom"]
    x, colour = field("value", search.key), ENGINE_COLOURS[Settings.from_flat(search.settings).engine]
    dash = [5, 3] if search.source == "predicted" else [1, 0]
    line = {"type": "line", "point": {"color": colour}, "color": colour, "strokeDash": dash, "tooltip": True}
    layers = [{"data": {"values": fitting}, "mark": line, "encoding": {"x": x, "y": field("speed", search.speed_unit)}}]
    note = "Each point is a probe."
    if failed:
        wall = {"type": "rule", "color": "#b3261e", "tooltip": True}
        layers.append({"data": {"values": failed}, "mark": wall, "encoding": {"x": x}})
        note += " A red line ran out of memory."
    return _chart(f"search-{number}", search.label, search.source, note, layers)


def _scaling(number: int, entry: Scaling) -> Chart:
    unit, scale = units.unit_for(entry.rows[0].peak_allocated_bytes)
    parts = [
        {"ranks": row.world_size, "part": PARTS[part], "order": -order, "value": size / scale}
        for row in entry.rows
        for order, (part, size) in enumerate(row.parts_bytes.items())
    ]
    x = {"field": "ranks", "type": "ordinal", "axis": {"labelAngle": 0}}
    y = field("value", f"a rank's peak, {unit}")
    colours = {
        PARTS[part]: PART_COLOURS[index] for part, index in zip(get_args(ScalingPart), (2, 0, 3, 4), strict=True)
    }
    colour = coloured_by("part", colours) | {"legend": {"columns": 2}}
    bars = {
        "data": {"values": parts},
        "mark": {"type": "bar", "tooltip": True, "fillOpacity": 0.6 if entry.source == "predicted" else 1},
        "encoding": {"x": x, "y": y, "color": colour, "order": field("order")},
    }
    ideal = {
        "data": {"values": [{"ranks": row.world_size, "value": row.ideal_bytes / scale} for row in entry.rows]},
        "mark": {"type": "line", "point": {"color": "#111"}, "color": "#111", "tooltip": True},
        "encoding": {"x": x, "y": y},
    }
    return _chart(f"scaling-{number}", entry.label, entry.source, "The line is the ideal 1/N.", [bars, ideal])


def _break_even(number: int, entry: BreakEven, cases: Mapping[str, CaseResult]) -> Chart:
    sides = [
        (side, cases[name]) for row in entry.rows for side, name in (("split", row.case), ("unsplit", row.unsplit))
    ]
    unit, scale = units.unit_for(max(case.peak_allocated_bytes or 0 for _, case in sides))
    points = [
        {"seq_len": case.settings.seq_len, "side": side, "memory": case.peak_allocated_bytes / scale}
        | {"speed": case.tokens_per_s}
        for side, case in sides
        if is_ok(case)
    ]
    lengths = [row.seq_len for row in entry.rows]
    along = {"type": "log", "base": 2, "nice": False, "domain": [lengths[0], lengths[-1]]}
    x = field("seq_len", "seq_len", scale=along, axis={"values": lengths, "format": ",d"})
    colour = coloured_by("side", {"split": ENGINE_COLOURS[sides[0][1].engine], "unsplit": "#999999"})
    line = {"type": "line", "point": True, "tooltip": True, "strokeDash": [5, 3 * (entry.source == "predicted")]}
    panels = [
        {"mark": line, "width": 360, "height": 130, "encoding": {"x": x, "y": y, "color": colour}}
        for y in (field("memory", f"peak, {unit}"), field("speed", "tokens/s"))
    ]
    spec = {"data": {"values": points}, "vconcat": panels, "config": STYLE}
    return Chart(f"break-even-{number}", f"{entry.label} ({entry.source})", "A line ends where memory ran out.", spec)
