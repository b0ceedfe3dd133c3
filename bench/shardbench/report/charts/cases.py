"""The charts of a model's cases: speed, memory, loss and sweeps. Measured and predicted cases are drawn apart."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardbench.analysis.comparisons import along, by_model, swept_work
from shardbench.analysis.memory_split import PARTS
from shardbench.report import units
from shardbench.report.charts.style import (
    ENGINE_COLOURS,
    MOST_BARS,
    MOST_LINES,
    PART_COLOURS,
    STYLE,
    Chart,
    Vega,
    category,
    coloured_by,
    field,
)
from shardbench.report.content.conditions import ran_on
from shardbench.schema.engines import ENGINES
from shardbench.schema.naming import model_name
from shardbench.schema.records import PHASES, Metrics
from shardbench.schema.results import CaseResult, OkCase

_CAUSES = {
    "compute": "matmuls and attention",
    "memory_traffic": "memory-bound kernels",
    "communication": "communication",
    "offload": "offload",
    "launch": "waiting for the host",
    "bubble": "pipeline bubble",
}


class Charts:
    """The charts for the cases of one model and source. `curves` has each case's memory over steps."""

    def __init__(self, cases: list[OkCase], curves: dict[str, list[Metrics]]) -> None:
        self._cases, self._in_order = sorted(cases, key=lambda case: -case.tokens_per_s), cases
        self._curves, self._predicted = curves, cases[0].source == "predicted"
        self._shared_words = set.intersection(*(set(case.label.split()) for case in cases)) - set(ENGINES)
        self._shared_words -= {case.label.split()[0] for case in cases if case.settings.command}
        self._speed = units.speed_unit(cases)
        # Where every label has the same keys and they would not fit, the keys are said once, in the note.
        keys = {tuple(word.partition("=")[0] for word in self._own_words(case) if "=" in word) for case in cases}
        crowded = max(len(" ".join(self._own_words(case))) for case in cases) > 32
        self._named_keys = keys.pop() if crowded and len(keys) == 1 else ()
        self._unit, self._bytes = units.unit_for(max(case.peak_allocated_bytes for case in cases))
        self._colour = coloured_by("engine", ENGINE_COLOURS, {case.engine for case in cases})
        self._line: Vega = {"type": "line", "tooltip": True, "opacity": 0.8}
        self._bar: Vega = {"type": "bar", "tooltip": True}
        if self._predicted:
            self._line |= {"strokeDash": [5, 3]}
            self._bar |= {"stroke": "#444", "strokeWidth": 0.7, "strokeDash": [3, 2]}

    def all(self) -> list[Chart]:
        charts = [self._throughput(), self._time_split(), self._split(), self._phases()]
        charts += [self._speed_against_memory()] * (len(self._cases) > 2)
        charts += [] if self._predicted else [self._memory_over_steps(), self._losses()]
        charts += [self._sweep(key) for key in swept_work(self._in_order)]
        return [chart for chart in charts if chart.spec["data"]["values"]]

    def _row(self, case: OkCase, **values: object) -> Vega:
        own = [word.partition("=")[2] or word if self._named_keys else word for word in self._own_words(case)]
        return {"case": " ".join(own), "engine": case.engine, **values}

    def _own_words(self, case: OkCase) -> list[str]:
        return [word for word in case.label.split() if word not in self._shared_words]

    def _chart(self, name: str, title: str, note: str, rows: list[Vega], shown: int = 0, **spec: object) -> Chart:
        if shown == MOST_BARS and self._named_keys:
            note += f" Labels give {', '.join(self._named_keys)}."
        if shown and len(self._cases) > shown:
            note += f" The {shown} fastest of {len(self._cases)} cases."
        whole = {"data": {"values": rows}, **({} if "vconcat" in spec else {"width": 360}), "config": STYLE, **spec}
        return Chart(name, f"{title} (predicted)" if self._predicted else title, note.strip(), whole)

    def _throughput(self) -> Chart:
        rows = []
        edge = 1.5 * self._cases[0].tokens_per_s  # two launches can give an interval that would dwarf the bars
        for case in self._cases[:MOST_BARS]:
            work, interval = case.tokens_per_s * case.step_time_s, case.tokens_per_s_interval
            times = case.step_time_s_interval or case.step_time_range_s
            low, high = interval or [work / seconds for seconds in reversed(times)]
            rows.append(
                self._row(case, speed=case.tokens_per_s, low=low, high=min(high, edge), interval=bool(interval))
            )
        colour = self._colour | {"legend": None}
        bars: Vega = {"mark": self._bar, "encoding": {"x": field("speed", self._speed), "color": colour}}
        bars["encoding"]["tooltip"] = [{"field": "case"}, field("speed", self._speed, format=",.0f")]
        dashes = {"condition": {"test": "datum.interval", "value": [1, 0]}, "value": [2, 2]}
        lines = {
            "mark": {"type": "rule", "color": "#111", "strokeWidth": 1.5},
            "encoding": {"x": field("low", self._speed), "x2": {"field": "high"}, "strokeDash": dashes},
        }
        note = "A solid line is the 95% interval. A dotted one is the range of a single launch's steps."
        if self._predicted:
            note = "The dotted line is the likely range on real GPUs." if self._cases[0].step_time_s_interval else ""
        spec = {"layer": [bars, lines], "encoding": {"y": category("case", sort=None)}, "height": {"step": 24}}
        return self._chart("throughput", "Throughput", note, rows, MOST_BARS, **spec)

    def _stacked(self, name: str, title: str, note: str, rows: list[Vega], axis: str, parts: Iterable[str]) -> Chart:
        colour = coloured_by("part", dict(zip(parts, PART_COLOURS, strict=False)), {row["part"] for row in rows})
        place: Vega = {"y": category("case", sort=None), "x": field("value", axis), "order": field("order")}
        place["tooltip"] = [{"field": "case"}, {"field": "part"}, field("value", axis, format=",.2f")]
        encoding = place | {"color": colour | {"legend": {"columns": 2}}}
        return self._chart(name, title, note, rows, MOST_BARS, mark=self._bar, encoding=encoding, height={"step": 24})

    def _split(self) -> Chart:
        rows = [
            self._row(case, part=PARTS[part], order=order, value=size / self._bytes)
            for case in self._cases[:MOST_BARS]
            if case.memory_split_bytes
            for order, (part, size) in enumerate(vars(case.memory_split_bytes).items())
            if size is not None
        ]
        note = "The worst rank, at its peak."
        return self._stacked("memory-split", "Where the memory goes", note, rows, self._unit, PARTS.values())

    def _time_split(self) -> Chart:
        rows = [
            self._row(case, part=_CAUSES[cause], order=order, value=1000 * seconds)
            for case in self._cases[:MOST_BARS]
            for order, (cause, seconds) in enumerate((case.step_time_split_s or {}).items())
            if seconds
        ]
        note = "What the GPU does, or waits for, during a step."
        return self._stacked("time-split", "Where the time goes", note, rows, "ms per step", _CAUSES.values())

    def _phases(self) -> Chart:
        rows = [
            self._row(case, part=phase, order=order, value=1000 * seconds)
            for case in self._cases[:MOST_BARS]
            for order, (phase, seconds) in enumerate(case.phase_times_s.items())
        ]
        return self._stacked("phases", "Time by phase", "", rows, "ms per step", PHASES)

    def _speed_and_memory(self, case: OkCase, **more: object) -> Vega:
        return self._row(case, speed=case.tokens_per_s, memory=case.peak_allocated_bytes / self._bytes, **more)

    def _speed_against_memory(self) -> Chart:
        rows = list(map(self._speed_and_memory, self._cases))
        x, size = field("memory", f"peak allocated, {self._unit}"), 90 if len(rows) < 30 else 35
        mark = {"type": "point", "filled": not self._predicted, "size": size, "tooltip": {"content": "data"}}
        spec = {"mark": mark, "encoding": {"x": x, "y": field("speed", self._speed), "color": self._colour}}
        note = "Up and to the left is better."
        return self._chart("speed-against-memory", "Speed against memory", note, rows, 0, **spec, height=220)

    def _lines(self, name: str, title: str, note: str, rows: list[Vega], **channels: object) -> Chart:
        x = field("step", "step", axis={"tickMinStep": 1})
        encoding = {"x": x, "color": self._colour, "detail": {"field": "case"}, **channels}
        return self._chart(name, title, note, rows, MOST_LINES, mark=self._line, encoding=encoding, height=220)

    def _memory_over_steps(self) -> Chart:
        on_cpu = self._cases[0].peak_reserved_bytes is None

        def counters(row: Metrics) -> dict[str, int]:
            if on_cpu:
                return {"resident": row["host/rss_bytes"]}
            return {"allocated": row["memory/peak_allocated_bytes"], "reserved": row["memory/peak_reserved_bytes"]}

        rows = [
            self._row(case, step=row["step"], counter=counter, value=size / self._bytes)
            for case in self._cases[:MOST_LINES]
            for row in self._curves[case.id]
            for counter, size in counters(row).items()
            if size
        ]
        width = {"field": "counter", "type": "ordinal", "title": None, "scale": {"range": [2.5, 1]}}
        note = "CPU ranks have no allocator, so this is the process's resident memory."
        note, y = note if on_cpu else "Each step's peak.", field("value", self._unit)
        return self._lines("memory-over-steps", "Memory over steps", note, rows, y=y, strokeWidth=width)

    def _losses(self) -> Chart:
        rows = [
            self._row(case, step=step, loss=loss)
            for case in self._cases[:MOST_LINES]
            for step, loss in enumerate(case.losses)
            if loss is not None
        ]
        note = "Cases that did the same work lie on one line."
        return self._lines("losses", "Loss", note, rows, y=field("loss", "loss", scale={"zero": False}))

    def _sweep(self, key: str) -> Chart:
        rows = [
            self._speed_and_memory(case, line=line, x=case.settings.flat().get(key))
            for line, group in enumerate(along(self._in_order, key))
            for case in group
        ]
        numeric = all(type(row["x"]) in (int, float) for row in rows)
        x = field("x", key) if numeric else category("x", title=key, sort=None, axis={"labelAngle": 0})
        encoding = {"x": x, "color": self._colour, "detail": {"field": "line"}}
        panel = {"mark": self._line | {"point": len(rows) < 60}, "width": 360, "height": 110}
        axes = (field("speed", self._speed), field("memory", f"peak, {self._unit}"))
        panels = [panel | {"encoding": encoding | {"y": y}} for y in axes]
        return self._chart(f"sweep-{key}", f"Sweep of {key}", "", rows, vconcat=panels)


@dataclass(frozen=True)
class ModelCharts:
    model: str
    source: str
    hardware: str
    charts: list[Chart]


def model_charts(cases: list[CaseResult], curves: dict[str, list[Metrics]]) -> list[ModelCharts]:
    return [
        ModelCharts(model_name(group[0].settings.model), group[0].source, ran_on(group), Charts(group, curves).all())
        for group in sorted(by_model(cases), key=lambda group: group[0].settings.device == "cpu")
    ]
