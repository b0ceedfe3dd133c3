"""Small tools for the processes that shardbench starts."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def die_with_parent(parent: int) -> None:
    """Have Linux kill this process when `parent` ends, however it ends. No worker then outlives its controller."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:  # it ended before we asked
        os._exit(1)


def steady_cpu_rank() -> None:
    """Removes two causes of noise in a CPU rank's step time. Call it before gloo starts its threads."""
    if sys.platform != "linux":
        return
    # gloo's reader spins on a lock. If it may preempt the thread that holds it, it does so for a whole time slice.
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if any(name.startswith("MALLOC_") for name in os.environ) or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    # The most that glibc raises these to by itself. Below that, some steps give back their pages and fault them in.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
    libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def redirect_output(log: Path) -> None:
    """Append this process's stdout and stderr, native libraries' included, to `log`."""
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
