"""Gives the script and the recorder separate views of the allocator's peaks, since both read and reset them."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardbench.worker.patches import step_hooks
from shardbench.worker.record.cuda_memory import CudaMemoryMonitor


class Level(NamedTuple):
    """What the allocator holds now, in bytes but for `blocks`."""

    allocated: int
    requested: int  # before the allocator's rounding
    blocks: int
    peak: int  # since the recorder last read it


def _with_peaks_of(stats: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    def merged(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _with_peaks_of(value, earlier.get(key, {}))
        return max(value, earlier.get(key, value)) if key == "peak" else value

    return {key: merged(key, value) for key, value in stats.items()}


class SharedPeaks(CudaMemoryMonitor):
    def __init__(self) -> None:
        super().__init__()
        self._hidden: dict[str, Any] = {}  # the script's peaks, from before our resets
        self._is_ours = False
        step_hooks.share_peaks(self._for_the_script, self._before_a_reset)

    @contextlib.contextmanager
    def _ours(self) -> Iterator[None]:
        self._is_ours = True
        try:
            yield
        finally:
            self._is_ours = False

    def end_phase(self, phase: str) -> None:
        if torch.cuda.is_initialized():  # a script that trains on the CPU is refused only at its backward pass
            super().end_phase(phase)

    def read(self) -> dict[str, Any]:
        return super().read() if torch.cuda.is_initialized() else {}

    def level(self, gpu: int | None) -> Level:
        """A quick look, which resets nothing."""
        with self._ours():
            stats = torch.cuda.memory_stats_as_nested_dict(gpu)
        if not stats:
            return Level(0, 0, 0, 0)
        allocated = stats["allocated_bytes"]["all"]
        requested = stats.get("requested_bytes", stats["allocated_bytes"])["all"]["current"]
        if "requested_bytes" in stats:  # which still counts a freed block while another stream uses it
            requested -= stats["active_bytes"]["all"]["current"] - allocated["current"]
        peak = max(allocated["peak"], self._earlier.get("allocated_bytes.all.peak", 0))
        return Level(allocated["current"], requested, stats["allocation"]["all"]["current"], peak)

    def _take(self) -> dict[str, int]:
        self._hidden = torch.cuda.memory_stats_as_nested_dict()
        with self._ours():
            return super()._take()

    def _for_the_script(self, stats: dict[str, Any]) -> dict[str, Any]:
        return stats if self._is_ours or not self._hidden else _with_peaks_of(stats, self._hidden)

    def _before_a_reset(self) -> None:
        if not self._is_ours and torch.cuda.is_initialized():
            self._hidden = {}
            self._merge(dict(torch.cuda.memory_stats()))
