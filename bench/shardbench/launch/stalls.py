"""Notices a step that will never end, long before `timeout_s`, and says where each rank waits."""

import os
import re
from collections.abc import Callable

from shardbench.schema.commands import is_users
from shardbench.schema.declare import chosen
from shardbench.schema.records import TrialRecords
from shardbench.schema.spec import TrialFiles

_IDLE_S, _IDLE_SET_UP_S, _LOOK_S = 20, 120, 5
_LEAST_STEP_S, _LEAST_WARM_UP_S = 60, 300
_MOST_PLACES = 4


class StallWatch:
    def __init__(self, trial: TrialRecords, cpu_seconds: Callable[[], float] | None) -> None:
        self._trial = trial
        self._cpu_seconds = cpu_seconds if trial.case.settings.device != "cuda" else None  # a GPU works unseen
        self._steps, self._longest_s, self._used_s, self._built = 0, 0.0, 0.0, False
        self._step_s = self._looked_at_s = self._idle_s = 0.0
        self._provisional = 0

    def stalled_for(self, passed_s: float) -> float | None:
        """Call it as time passes. Once the step has stalled, it returns how long that step has lasted."""
        self._step_s += min(passed_s, 1)  # a longer gap is the controller's own, as when the job was suspended
        if not self._built:
            if not all(rank.built for rank in self._trial.ranks):
                # A user's command may be downloading, which takes little of the processor.
                return self._step_s if self._trial.case.settings.command and self._is_idle(_IDLE_SET_UP_S) else None
            self._built, self._step_s, self._looked_at_s, self._idle_s = True, min(passed_s, 1), 0.0, 0.0
        provisional = min(len(rank.provisional) for rank in self._trial.ranks)
        if (self._trial.steps_done, provisional) != (self._steps, self._provisional):
            self._provisional = provisional
            self._steps, self._longest_s = self._trial.steps_done, max(self._longest_s, self._step_s)
            self._step_s = self._looked_at_s = self._idle_s = 0.0
        settings = self._trial.case.settings
        limit = chosen(settings.stall_timeout_s, None)
        if limit and self._steps == settings.total_steps:  # what follows the last step is no step
            return None
        stalled = self._step_s > limit if limit else self._is_idle(_IDLE_S) or self._step_s > self._usual_limit()
        return self._step_s if stalled else None

    def _is_idle(self, seconds: float) -> bool:
        if self._cpu_seconds and (since := self._step_s - self._looked_at_s) >= _LOOK_S:
            used = self._cpu_seconds()
            busy = abs(used - self._used_s) >= (0.05 if self._built else 0.01) * since
            self._idle_s = 0 if busy else self._idle_s + since
            self._used_s, self._looked_at_s = used, self._step_s
        return self._idle_s >= seconds

    def _usual_limit(self) -> float:
        settings = self._trial.case.settings
        if self._steps == settings.total_steps or (settings.compile and self._steps < settings.warmup_steps):
            return settings.timeout_s  # following every tensor, profiling and compiling have no usual pace
        if self._steps < max(1, settings.warmup_steps):
            return max(_LEAST_WARM_UP_S, 2 * settings.timeout_s / settings.total_steps, 10 * self._longest_s)
        return max(_LEAST_STEP_S, 10 * self._longest_s)


def _place(log: str) -> str:
    """Name where a rank waits, from faulthandler's stacks, which have the innermost frame first and the main
    thread last."""
    threads = log.split("(most recent call first):")[1:]
    stacks = [re.findall(r'File ".*?([^/"]+)", line \d+ in (\S+)', thread) for thread in threads]
    for stack in reversed(stacks):
        if inside := [name for file, name in stack if file == "distributed_c10d.py"]:
            return f"in the collective {inside[-1]}"
    return next((f"in {stack[0][1]} ({stack[0][0]})" for stack in reversed(stacks) if stack), "at an unknown place")


def _users_line(log: str) -> str:
    """The innermost frame of the main thread that is in no library."""
    frames = re.findall(r'File "(.*?)", line (\d+)', log.rpartition("(most recent call first):")[2])
    return next((f", from {os.path.relpath(file)}:{line}" for file, line in frames if is_users(file)), "")


def where_ranks_wait(files: TrialFiles, ranks: list[int], of_a_command: bool = False) -> str:
    places: dict[str, list[str]] = {}
    for rank in ranks:
        log = files.printed(rank) or (files.output() if of_a_command and len(ranks) == 1 else "")
        places.setdefault(_place(log) + (_users_line(log) if of_a_command else ""), []).append(str(rank))

    def who(numbers: list[str]) -> str:
        more = f" and {len(numbers) - _MOST_PLACES} more" if len(numbers) > _MOST_PLACES else ""
        return f"ranks {', '.join(numbers[:_MOST_PLACES])}{more} are" if numbers[1:] else f"rank {numbers[0]} is"

    return "; ".join(f"{who(numbers)} {place}" for place, numbers in places.items())
