"""The step clock: a mark at the start of each phase, and one that closes the step."""

import itertools
import time
from typing import Any

import torch

from shardbench.schema.records import PHASES


class StepClock:
    """One step's marks, from the host's clock. Subclasses take them from a GPU, which no mark waits for."""

    def __init__(self) -> None:
        self.marks: list[tuple[str, Any]] = []

    def mark(self, phase: str) -> None:
        self.marks.append((phase, self._now(phase)))

    def _now(self, phase: str) -> Any:
        return time.perf_counter()

    def _seconds_between(self, begin: Any, end: Any) -> float:
        return end - begin

    def has_ended(self, wait: bool) -> bool:
        """Whether the device has passed every mark."""
        return True

    def times(self) -> dict[str, Any]:
        times = {f"time/{phase}_s": 0.0 for phase in PHASES}
        for (phase, begin), (_, end) in itertools.pairwise(self.marks):
            if phase in PHASES:
                times[f"time/{phase}_s"] += self._seconds_between(begin, end)
        return {"time/step_s": max(sum(times.values()), 1e-9), **times}


class CudaClock(StepClock):
    def _now(self, phase: str) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds_between(self, begin: Any, end: Any) -> float:
        return begin.elapsed_time(end) / 1000

    def has_ended(self, wait: bool) -> bool:
        for _, event in self.marks if wait else []:
            event.synchronize()
        return all(event.query() for _, event in self.marks)
