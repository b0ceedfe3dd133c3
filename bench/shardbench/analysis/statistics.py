"""Statistics over launches. Steps of one launch are not independent, so each launch counts as one number."""

import math
import statistics
from collections.abc import Iterable
from typing import TypeVar

from shardbench.schema.results import Interval

LEVEL = 0.02  # speeds that surely lie this close are not worth telling apart
_Number = TypeVar("_Number", int, float)


def known(values: Iterable[_Number | None]) -> list[_Number]:
    return [value for value in values if value is not None]


def worst(values: Iterable[_Number | None]) -> _Number | None:
    return max(known(values), default=None)


def ratio_interval(a: list[float], b: list[float], confidence: float = 0.95) -> Interval | None:
    """Welch's interval for the ratio of a's geometric mean to b's. None with fewer than two launches of either."""
    if min(len(a), len(b)) < 2:
        return None
    from scipy.special import stdtrit  # slow to import

    logs = [[math.log(value) for value in values] for values in (a, b)]
    centre = statistics.fmean(logs[0]) - statistics.fmean(logs[1])
    variances = [statistics.variance(values) / len(values) for values in logs]
    half_width = 0.0
    if sum(variances):
        freedom = sum(variances) ** 2 / sum(v**2 / (len(x) - 1) for v, x in zip(variances, logs, strict=True))
        half_width = stdtrit(freedom, (1 + confidence) / 2) * math.sqrt(sum(variances))
    return math.exp(centre - half_width), math.exp(centre + half_width)


def paired_interval(ratios: list[float], planned: int, most: int) -> Interval | None:
    """The interval for the geometric mean of the rounds' ratios, when `planned` rounds may grow to `most`.

    Every look at an undecided comparison is another chance of a false winner, so the 5% is shared: half to
    the planned rounds, and the rest evenly to the later looks.
    """
    later_looks = most - planned
    risk = 0.05 if later_looks <= 0 else 0.025 if len(ratios) <= planned else 0.025 / later_looks
    return mean_interval(ratios, 1 - risk)


def is_open(interval: Interval | None) -> bool:
    """Whether more rounds could still show a difference worth having."""
    return interval is not None and not verdict_of(interval) and max(interval[1], 1 / interval[0]) > 1 + LEVEL


def mean_interval(values: list[float], confidence: float = 0.95) -> tuple[float, float] | None:
    """Student's interval for the geometric mean. None with one launch."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    logs = [math.log(value) for value in values]
    half_width = stdtrit(len(logs) - 1, (1 + confidence) / 2) * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(statistics.fmean(logs) - half_width), math.exp(statistics.fmean(logs) + half_width)


def verdict_of(interval: tuple[float, float] | None) -> int:
    """1 if a ratio is surely above 1, -1 if surely below, and 0 if that cannot be told."""
    return 0 if interval is None else (interval[0] > 1) - (interval[1] < 1)
