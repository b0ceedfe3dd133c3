"""Compares the steps of jobs on a machine whose speed jumps, by having them take turns on the same cores."""

import contextlib
import os
import random
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
from scipy.stats import trim_mean

_TRIMMED = 0.1  # from each end
_MOST_DOUBT = 0.003


@dataclass
class Runner:
    ranks: list[psutil.Process]
    switches: list[float] = field(default_factory=list)  # when it was let go and stopped, by turns
    uncounted_s: float = 0  # while it was being let go

    def send(self, number: signal.Signals) -> None:
        for rank in self.ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.pid, number)

    def pin(self) -> None:
        """A shared machine's cores differ in speed, so every job's ranks get the same ones."""
        for rank, core in zip(self.ranks, sorted(os.sched_getaffinity(0), reverse=True), strict=False):
            for thread in rank.threads():
                os.sched_setaffinity(thread.id, {core})

    def seconds(self, steps: Any) -> Any:
        """Of each rank's steps, given by their beginnings and ends, less the time for which it was stopped."""
        turns = np.diff(self.switches) * (np.arange(len(self.switches) - 1) % 2 == 0)
        return np.diff(np.interp(steps, self.switches, [0, *turns.cumsum()]))[..., 0]


@contextlib.contextmanager
def _never_preempted() -> Iterator[None]:
    """Or some jobs' ranks would run on for half a millisecond before their turn is seen to begin."""
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def take_turns(runners: Sequence[Runner], turn_s: float, is_over: Callable[[], bool]) -> None:
    """They must all have been stopped, and are left running."""
    with _never_preempted():
        while not is_over():
            for runner in random.sample(runners, len(runners)):
                asked = time.time()
                runner.send(signal.SIGCONT)
                runner.switches.append(time.time())
                runner.uncounted_s += runner.switches[-1] - asked
                time.sleep(turn_s * random.uniform(0.8, 1.2))
                runner.send(signal.SIGSTOP)
                runner.switches.append(time.time())
    for runner in runners:
        runner.send(signal.SIGCONT)
    doubts = [runner.uncounted_s / (turn_s * len(runner.switches) / 2) for runner in runners]
    if (doubt := max(doubts) - min(doubts)) > _MOST_DOUBT:
        cure = "Allow real-time priority (ulimit -r 1), or give a longer --turn"
        raise SystemExit(f"One job may have had {doubt:.1%} more time than was counted. {cure}.")


@dataclass(frozen=True)
class Steps:
    moments: Any  # the middle of each
    seconds: Any

    @classmethod
    def of(cls, runner: Runner, by_rank: Any, across_ranks: Callable[..., Any]) -> "Steps":
        """Those that were made by turns."""
        steps = np.array(by_rank)
        steps = steps[:, ((steps > runner.switches[0]) & (steps < runner.switches[-1])).all(axis=(0, 2))]
        return cls(steps.mean(axis=(0, 2)), across_ranks(runner.seconds(steps), axis=0))

    def over(self, other: "Steps") -> float:
        """From the two's steps at the same moments."""
        moments = np.concatenate([self.moments, other.moments])
        ours, theirs = (np.interp(moments, each.moments, np.log(each.seconds)) for each in (self, other))
        return float(np.exp(trim_mean(ours - theirs, _TRIMMED)))
