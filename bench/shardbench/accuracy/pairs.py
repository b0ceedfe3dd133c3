"""Checks the ranges of ratios on pairs of real runs that differ only in their engine or its options."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardbench.accuracy.scoring import RealRun
from shardbench.analysis.comparisons import grouped, predicted_range
from shardbench.schema.results import CaseResult, Interval, is_ok


@dataclass(frozen=True)
class Pair:
    """The speed of `a` over that of `b`."""

    a: str
    b: str
    real_ratio: float
    predicted_ratio: float
    predicted_ratio_interval: Interval
    covered: bool
    same_report: bool  # or else they ran on other days, with other commits and perhaps on other machines


def _report(run: RealRun) -> str:
    return re.sub(r" (line|table) \d+.*", "", run.credit)


def pairs_of(runs: Sequence[RealRun], predicted: Mapping[str, CaseResult]) -> Iterator[Pair]:
    """Two runs are a pair if one source trained the same model on the same GPUs at the same length."""
    timed = (run for run in runs if "step_time_s" in run.figures and not run.time_left_out and run.id in predicted)
    for alike in grouped((run for run in timed if run.job), lambda run: (run.source, run.job)):
        for first, second in itertools.combinations(alike, 2):
            a, b = predicted[first.id], predicted[second.id]
            if is_ok(a) and is_ok(b) and bool(a.settings.command) == bool(b.settings.command):
                ratio = a.tokens_per_s / b.tokens_per_s
                too_slow = [case.step_time_s / run.figures["step_time_s"] for case, run in ((a, first), (b, second))]
                real, same_report = ratio * too_slow[0] / too_slow[1], _report(first) == _report(second)
                if interval := predicted_range(ratio, a, b):
                    yield Pair(
                        first.id, second.id, real, ratio, interval, interval[0] <= real <= interval[1], same_report
                    )
