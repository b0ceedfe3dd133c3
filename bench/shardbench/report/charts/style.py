"""The colours and building blocks that all charts share."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from shardbench.schema.engines import ENGINES
from shardbench.schema.settings import SCRIPT

# Okabe and Ito's palette, which colour-blind readers can tell apart, in the order of ENGINES.
_PALETTE = ("#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#cc79a7", "#009e73", "#555555", "#b8a800", "#7a3b00")
ENGINE_COLOURS = {engine: _PALETTE[index % len(_PALETTE)] for index, engine in enumerate(ENGINES)}
ENGINE_COLOURS |= {"none": "#999999", SCRIPT: "#999999"}  # of a user's command
PART_COLOURS = ("#3b2f63", "#7a68b3", "#b9aee0", "#8c6d31", "#d9bf8c", "#b5b5b5", "#e0e0e0")
STYLE = {
    "view": {"stroke": None},
    "legend": {"orient": "bottom", "columns": 3, "labelLimit": 220},
    "axis": {"labelLimit": 420, "gridColor": "#eee"},
}
MOST_BARS = 20
MOST_LINES = 12

Vega = dict[str, Any]


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    note: str
    spec: Vega


def field(name: str, title: str | None = None, **more: object) -> Vega:
    return {"field": name, "type": "quantitative", "title": title, **more}


def category(name: str, **more: object) -> Vega:
    return {"field": name, "type": "nominal", "title": None, **more}


def coloured_by(name: str, colours: dict[str, str], used: Collection[str] | None = None) -> Vega:
    domain = [each for each in colours if used is None or each in used]
    return category(name, scale={"domain": domain, "range": [colours[each] for each in domain]})


def zoomable(spec: Vega, name: str = "zoom") -> Vega:
    """The chart with zooming and panning of its numeric axes. The wheel needs Ctrl, so that the page still scrolls."""
    if "vconcat" in spec:
        return spec | {"vconcat": [zoomable(panel, f"{name}{place}") for place, panel in enumerate(spec["vconcat"])]}
    first, *others = spec.get("layer", [spec])
    encoding = spec.get("encoding", {}) | first.get("encoding", {})
    axes = [axis for axis in "xy" if encoding.get(axis, {}).get("type") == "quantitative"]
    selection = {"type": "interval", "encodings": axes, "zoom": "wheel![event.ctrlKey]"}
    first = first | {"params": [{"name": name, "select": selection, "bind": "scales"}]}
    return spec | {"layer": [first, *others]} if "layer" in spec else first
