"""The CUDA caching allocator's counters."""

from collections.abc import Mapping
from typing import Any

import torch

from shardbench.schema.records import phase_peak

_NOT_IN_EVERY_TORCH = ("requested_bytes",)


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def derive(stats: Mapping[str, int]) -> dict[str, Any]:
    """Figures that follow from `torch.cuda.memory_stats()`. One whose counter this torch lacks is None."""
    allocated, reserved = stats["allocated_bytes.all.current"], stats["reserved_bytes.all.current"]
    # Both of these still count a freed block while another stream uses it, which `allocated` does not.
    active, requested = stats["active_bytes.all.current"], stats.get("requested_bytes.all.current")
    return {
        "memory/allocated_bytes": allocated,
        "memory/reserved_bytes": reserved,
        "memory/fragmentation_frac": _ratio(stats["inactive_split_bytes.all.current"], reserved),
        "memory/rounding_overhead_frac": None if requested is None else _ratio(active - requested, requested),
        "memory/mean_segment_bytes": _ratio(reserved, stats["segment.all.current"]),
        "memory/mean_block_bytes": _ratio(allocated, stats["allocation.all.current"]),
        "memory/alloc_retries": stats["num_alloc_retries"],
    }


def limit_memory(device: torch.device, limit: int) -> None:
    """Limit the allocator to what a GPU of `limit` bytes would leave it, given what is now held outside it."""
    free, total = torch.cuda.mem_get_info(device)
    outside = total - free - torch.cuda.memory_reserved(device)
    torch.cuda.set_per_process_memory_fraction(min(1.0, max(1, limit - outside) / total), device)


class CudaMemoryMonitor:
    """Reads the allocator. Each reading resets its peaks, so a peak covers the time since the reading before."""

    def __init__(self) -> None:
        self._phase_peaks: dict[str, Any] = {}
        self.missing: list[str] = []
        self._earlier: dict[str, int] = {}

    def _take(self) -> dict[str, int]:
        stats = dict(torch.cuda.memory_stats())
        torch.cuda.reset_peak_memory_stats()
        return stats

    def _merge(self, stats: dict[str, int]) -> None:
        peaks = {key: max(value, stats[key]) for key, value in self._earlier.items() if key.endswith(".peak")}
        self._earlier = stats | peaks

    def end_phase(self, phase: str) -> None:
        stats = self._take()
        self._merge(stats)
        key = phase_peak(phase)
        self._phase_peaks[key] = max(self._phase_peaks.get(key, 0), stats["allocated_bytes.all.peak"])

    def read(self) -> dict[str, Any]:
        self._merge(self._take())
        stats, phase_peaks = self._earlier, self._phase_peaks
        self._earlier, self._phase_peaks = {}, {}
        self.missing = [name for name in _NOT_IN_EVERY_TORCH if f"{name}.all.current" not in stats]
        return {
            "memory/peak_allocated_bytes": stats["allocated_bytes.all.peak"],
            "memory/peak_reserved_bytes": stats["reserved_bytes.all.peak"],
            **phase_peaks,
            **derive(stats),
            **dict.fromkeys(f"allocator/{name}_all_{kind}" for name in self.missing for kind in ("current", "peak")),
            **{f"allocator/{key.replace('.', '_')}": value for key, value in stats.items()},  # W&B mishandles dots
        }
