"""Counters of the rank's process and of its machine."""

import os
import resource
import time
from pathlib import Path
from typing import Any

try:
    import psutil
except ImportError:  # a user's own environment need not have it
    psutil = None  # type: ignore[assignment]

_BUSY = ("user", "nice", "system", "irq", "softirq", "steal")  # the last is other guests of a virtual machine's host


def resident_bytes() -> int:
    """The process's resident memory, read from /proc because psutil may not be installed."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


class HostMonitor:
    """Rates, times and context switches cover the time since the reading before."""

    def __init__(self) -> None:
        if psutil:
            self._process = psutil.Process()
            self._time = time.perf_counter()
            self._totals = self._running_totals()

    def _running_totals(self) -> dict[str, float]:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        network = psutil.net_io_counters(nowrap=False)
        own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if own is None or core in own]
        return {
            "cpu_s": usage.ru_utime + usage.ru_stime,
            "cores_busy_s": sum(getattr(times, state, 0) for times in cores for state in _BUSY),
            "cores_idle_s": sum(times.idle + getattr(times, "iowait", 0) for times in cores),
            "voluntary_switches": usage.ru_nvcsw,
            "involuntary_switches": usage.ru_nivcsw,
            "disk_read_bytes": usage.ru_inblock * 512,
            "disk_write_bytes": usage.ru_oublock * 512,
            **({"net_sent_bytes": network.bytes_sent, "net_received_bytes": network.bytes_recv} if network else {}),
        }

    def read(self) -> dict[str, Any]:
        if not psutil:
            return {}
        now, totals = time.perf_counter(), self._running_totals()
        values: dict[str, Any] = {"host/rss_bytes": self._process.memory_info().rss, "host/load_1m": os.getloadavg()[0]}
        for name, total in totals.items():
            change = total - self._totals.get(name, total)
            if name.endswith("_bytes"):
                values[f"host/{name}_per_s"] = change / (now - self._time)
            else:
                values[f"host/{name}"] = change
        self._time, self._totals = now, totals
        return values
