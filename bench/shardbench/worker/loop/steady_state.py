"""Tells when a prediction's steps have begun to repeat, and writes the records of the rest without running them."""

import math
from collections.abc import Mapping
from typing import Any

import torch

Record = Mapping[str, Any]

# What a step did and left. Its time and its peaks also depend on how it found the allocator.
_MUST_REPEAT = ("time/kernels_s", "memory/allocated_bytes", "memory/reserved_bytes", "host/", "gemini/")
_SMALL_TENSORS = "allocator/allocated_bytes_small_pool_current"
_RUNNING_TOTALS = ("_allocated", "_freed", "alloc_retries")  # and the allocator's counts, whose names start with num_


def _is_a_total(name: str) -> bool:
    return name.endswith(_RUNNING_TOTALS) or name.startswith("allocator/num_")


def _layout() -> list[Any]:
    """The allocator's large blocks and whether each is in use, which decides all that it will do next.

    The pool for blocks of up to 1 MiB is left to the counters: in it, a step's loss and the last's take turns.
    """
    return [
        (segment["address"], segment["stream"], [(block["size"], block["state"]) for block in segment["blocks"]])
        for segment in torch.cuda.memory_snapshot()
        if segment["segment_type"] == "large"
    ]


def _alike(a: Any, b: Any) -> bool:
    """Compare floats with a tolerance, because differences of clock readings round more coarsely as time goes on."""
    return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-9) if type(a) is type(b) is float else bool(a == b)


class SteadyState:
    """The virtual GPU is deterministic, so a step that ends as an earlier one did is followed by the same steps."""

    def __init__(self) -> None:
        self._seen: list[tuple[Record, list[Any]]] = []
        self._cycle: list[Record] = []
        self._growth: dict[str, int] = {}  # of each total, in a cycle

    @property
    def reached(self) -> bool:
        return bool(self._cycle)

    def see(self, record: Record) -> None:
        """Note the record of a step that has just run. The first step is skipped, since it is unlike any other."""
        if not record["step"]:
            return
        layout, compared = _layout(), [name for name in record if name.startswith(_MUST_REPEAT)]
        self._seen.append((record, layout))
        for place, (earlier, then) in enumerate(self._seen[:-1], 1):
            since = [step for step, _ in self._seen[place:]]
            # Small tensors that come and go are garbage, which Python collects to a rhythm of its own.
            is_tidy = all(step[_SMALL_TENSORS] == earlier[_SMALL_TENSORS] for step in since)
            if then == layout and is_tidy and all(_alike(record[name], earlier[name]) for name in compared):
                self._cycle = since
                totals = (name for name in record if _is_a_total(name) and record[name] is not None)
                self._growth = {name: record[name] - earlier[name] for name in totals}

    def record_of(self, step: int) -> dict[str, Any]:
        """The record of a step that is not run, with the running totals that it would have had."""
        cycles, place = divmod(step - self._cycle[0]["step"], len(self._cycle))
        same = self._cycle[place]
        totals = {name: same[name] + cycles * growth for name, growth in self._growth.items()}
        return {**same, **totals, "step": step, "same_as_step": same["step"]}

    def after_step(self, step: int, counters: Record) -> dict[str, Any]:
        """Correct the running totals in later `counters`, as if every step up to `step` had been run."""
        missed = {name: self.record_of(step)[name] - self._cycle[-1][name] for name in self._growth}
        return {**counters, **{name: counters[name] + more for name, more in missed.items()}}
