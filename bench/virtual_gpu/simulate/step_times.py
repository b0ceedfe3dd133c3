"""A step's times, from the marks at the start of its phases."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from virtual_gpu.costs.cost_model import Cause
from virtual_gpu.simulate.clock import Mark

PHASES = ("data", "forward", "backward", "optimizer")


def _between(marks: Sequence[Mark]) -> dict[str, float]:
    """What follows any other mark than a phase's, such as an evaluation, is no part of the step."""
    seconds = defaultdict[str, float](float)
    for begin, end in itertools.pairwise(marks):
        if begin.name not in PHASES:
            continue
        seconds["kernels"] += end.kernels_s - begin.kernels_s
        for cause in Cause:
            for name in ("step", begin.name, cause.name.lower()):
                seconds[name] += end.stream[cause] - begin.stream[cause]
    return seconds


def step_times(marks: Sequence[Mark], micro_batches_left_out: int = 0) -> dict[str, Any]:
    """The last mark ends the step. Each micro-batch that was left out is taken to be as long as the second.

    `log_marks` lets the same step be found in the log again.
    """
    seconds = _between(marks)
    if micro_batches_left_out:
        _, second, third, *_ = (place for place, mark in enumerate(marks) if mark.name == PHASES[0])
        for name, took in _between(marks[second : third + 1]).items():
            seconds[name] += micro_batches_left_out * took
    names = ("step", "kernels", *PHASES, *(cause.name.lower() for cause in Cause))
    times = {f"time/{name}_s": seconds[name] for name in names} | {"time/step_s": max(seconds["step"], 1e-9)}
    return times | {"log_marks": [marks[0].number, marks[-1].number, micro_batches_left_out]}
