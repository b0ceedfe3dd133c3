"""Removes two causes of noise in a CPU rank's step time."""

import contextlib
import ctypes
import os
import re
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OWN_THRESHOLDS = re.compile(r"malloc[._](trim_threshold|top_pad|mmap_threshold|mmap_max)", re.IGNORECASE)
applied: list[str] = []  # in this process, for its results


def steady_cpu_rank() -> None:
    """Call it before gloo starts its threads. What the user has set stands."""
    if sys.platform != "linux":
        return
    applied.clear()
    # gloo's reader spins on a lock. If it may preempt the thread that holds it, it does so for a whole time slice.
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(0) in (os.SCHED_OTHER, os.SCHED_BATCH):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            applied.append("SCHED_BATCH")
    if any(map(_OWN_THRESHOLDS.search, [*os.environ, os.environ.get("GLIBC_TUNABLES", "")])):
        return
    # The most that glibc raises these to by itself. Below that, some steps give back their pages and fault them in.
    libc = ctypes.CDLL(None)
    if libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20) and libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20):
        applied.append("malloc thresholds")
