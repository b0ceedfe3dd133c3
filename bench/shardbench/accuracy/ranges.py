"""The likely range of a prediction, from our errors on the most similar real runs.

published/checked_runs.json holds our error on each run of the scoreboard. scripts/accuracy.py writes it.
"""

import functools
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from shardbench.schema.common_settings import VIRTUAL
from shardbench.schema.json_files import read_json
from shardbench.schema.records import Effective
from shardbench.schema.results import Interval
from shardbench.schema.settings import Settings
from virtual_gpu.costs.cards import virtual_cards
from virtual_gpu.costs.cost_model import REVISION

Figure = Literal["peak_allocated_bytes", "peak_reserved_bytes", "step_time_s"]
PUBLISHED = Path(__file__).with_name("published")
CHECKED_RUNS = PUBLISHED / "checked_runs.json"
COVERAGE = 0.9
_FEWEST_SIMILAR, _FEWEST_SOURCES = 20, 3  # one source's runs share its code and its machines, and so its errors
_UNCHECKED_WIDENING = 1.5  # of a step's range, in logarithms. Chosen by leaving out one source at a time
# Deviations of a ratio's logarithm that no draw shows, since only one side has them. See docs/accuracy.md.
_OWN_ERROR, _OWN_ERROR_OF_OTHER_KERNELS, _ERROR_OF_A_GAP = 0.03, 0.085, 0.15
_WAITS = ("communication", "offload", "launch")


@dataclass(frozen=True)
class CheckedRun:
    id: str
    source: str
    traits: list[str]
    waiting_frac: float
    errors: dict[Figure, float]


class Uncertainty(NamedTuple):
    """The factors within which the real step time and reserved memory are likely to lie."""

    step_time: float
    reserved: float
    unchecked: list[str]


@functools.cache
def checked_runs() -> list[CheckedRun]:
    return [CheckedRun(**run) for run in read_json(CHECKED_RUNS)]


def traits_of(settings: Settings, effective: Effective) -> list[str]:
    """The features of a case that decide which parts of the cost model it relies on, worded for a message."""
    card, layout = settings.device.removeprefix(VIRTUAL), settings.layout
    known = virtual_cards().get(card)
    attention = "cuDNN's" if effective.get("cudnn_attention") else effective.get("attention")
    engine = str(effective.get("engine", settings.engine))
    has = {
        f"the {card} GPU": True,
        f"the {engine} engine": engine != "none",
        f"{attention} attention": attention,
        "several nodes": layout.nodes > 1 or bool(known and layout.ranks > known.gpus_per_node),
        "over 256 GPUs": layout.ranks > 256,
        "over two GPUs on PCIe": bool(known and not known.has_nvlink and layout.ranks > 2),
        "offload": effective.get("offload", "none") != "none" or effective.get("placement_policy") == "auto",
        "tensor parallelism": effective.get("tensor_parallel", 1) > 1,
        "sequence parallelism": effective.get("sequence_parallel", 1) > 1,
        "a pipeline": effective.get("pipeline_parallel", 1) > 1,
        "expert parallelism": effective.get("expert_parallel", 1) > 1,
        "fp8": effective.get("compute_dtype") == "fp8",
        "experts": effective.get("even_routing"),
        "adapters": settings.adapter != "none",
        "4-bit weights": settings.quantization != "none",
        "torch.compile": settings.compile or effective.get("compiled"),
        "fp32 compute": effective.get("compute_dtype") == "fp32",
        "a user's own script": settings.command,
    }
    return [trait for trait, present in has.items() if present]


def waiting_frac(times_s: Mapping[Any, float]) -> float:
    """The share of a predicted step in which the GPU waits, for links or for the host."""
    waiting = sum(times_s.get(cause, 0) for cause in _WAITS)
    return waiting and waiting / (waiting + times_s["compute"] + times_s["memory_traffic"])


def _most_similar(traits: Collection[str], runs: Sequence[CheckedRun]) -> list[CheckedRun]:
    """The runs that differ in the fewest traits, widened until there are enough runs and sources."""
    found: list[CheckedRun] = []
    if "a pipeline" not in traits:  # a pipeline's errors come from its stages and schedule, which such a case lacks
        runs = [run for run in runs if "a pipeline" not in run.traits]
    for distance in sorted({len({*traits} ^ {*run.traits}) for run in runs}):
        found += [run for run in runs if len({*traits} ^ {*run.traits}) == distance]
        if len(found) >= _FEWEST_SIMILAR and len({run.source for run in found}) >= _FEWEST_SOURCES:
            break
    return found


def _bound(sizes: Sequence[float]) -> float:
    """The error that a new run stays under with probability COVERAGE, or the largest if the runs are too few."""
    return sorted(sizes)[min(len(sizes), math.ceil(COVERAGE * (len(sizes) + 1))) - 1]


def _waiting_penalty(waiting: float) -> float:
    """Widen the range of a step that waits, as links and hosts vary more than kernels. The slope is assumed."""
    return 1 + 4 * waiting


def _unchecked(traits: Collection[str], runs: Sequence[CheckedRun]) -> list[str]:
    timed = {trait for run in runs if "step_time_s" in run.errors for trait in run.traits}
    return [trait for trait in traits if trait not in timed]


def widths(traits: Collection[str], waiting: float, runs: Sequence[CheckedRun]) -> dict[Figure, float]:
    found: dict[Figure, float] = {}
    for figure in ("step_time_s", "peak_reserved_bytes"):
        scale = _waiting_penalty if figure == "step_time_s" else lambda waiting: 1
        if like := _most_similar(traits, [run for run in runs if figure in run.errors]):
            sizes = [abs(math.log1p(run.errors[figure])) / scale(run.waiting_frac) for run in like]
            widening = _UNCHECKED_WIDENING if figure == "step_time_s" and _unchecked(traits, runs) else 1
            found[figure] = math.exp(_bound(sizes) * scale(waiting) * widening)
    return found


def uncertainty_of(settings: Settings, effective: Effective, times_s: Mapping[Any, float]) -> Uncertainty | None:
    """A prediction's uncertainty. None for a measurement, and for a prediction by an earlier cost model."""
    if effective.get("cost_model") != REVISION or not checked_runs():
        return None
    traits = traits_of(settings, effective)
    found = widths(traits, waiting_frac(times_s), checked_runs())
    return Uncertainty(found["step_time_s"], found["peak_reserved_bytes"], _unchecked(traits, checked_runs()))


def around(value: float, width: float) -> Interval:
    return value / width, value * width


def width_of(interval: Interval) -> float:
    return math.sqrt(interval[1] / interval[0])


def ratio_range(ratio: float, a: Interval, b: Interval) -> Interval:
    """The range of a ratio of predictions whose errors are independent, as those for two kinds of GPU are."""
    return around(ratio, math.exp(math.hypot(math.log(width_of(a)), math.log(width_of(b)))))


def paired_range(ratio: float, a: Sequence[float], b: Sequence[float], same_kernels: bool) -> Interval:
    """The range of a ratio of predictions for one kind of GPU, from their step times under the same draws."""
    drawn = statistics.fmean(math.log(mine / theirs) ** 2 for mine, theirs in zip(a, b, strict=True))
    own = _OWN_ERROR if same_kernels else _OWN_ERROR_OF_OTHER_KERNELS
    deviation = math.sqrt(drawn + own**2 + (_ERROR_OF_A_GAP * math.log(ratio)) ** 2)
    return around(ratio, math.exp(statistics.NormalDist().inv_cdf((1 + COVERAGE) / 2) * deviation))
