"""The scheduling policy of a CPU rank."""

import contextlib
import os
import sys


def steady_cpu_rank() -> None:
    """Use SCHED_BATCH unless the user has chosen a policy. Call it before gloo starts its threads.

    gloo's reader thread spins on a lock. If it may preempt the thread that holds it, it spins for a whole time slice.
    """
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def current_tuning() -> str:
    return "SCHED_BATCH" if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_BATCH else "none"
