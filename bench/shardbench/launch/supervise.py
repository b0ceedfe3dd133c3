"""Runs trials to their end."""

import contextlib
import itertools
import signal
import time
from collections.abc import Callable, Iterable

from shardbench.launch.launcher import NOT_STARTED, Job, Launcher
from shardbench.launch.outcome import conclude
from shardbench.launch.stalls import StallWatch
from shardbench.store.folder import Trial

_POLL_S, _POLL_WHILE_TIMING_S = 0.1, 0.9
_LAST_WORDS_S = 3  # once a rank has failed, or all have finished, how long they have to end by themselves
_SIGNAL_S = 1
_EXIT_S = 30
# A rank checks `whole_job_timeout_s` only at a model's call or a step, and may start counting again.
_WHOLE_JOB_LIMITS, _LAST_PHASE_S = 1.25, 60
_MOST_AT_ONCE = 4  # each takes up to a gigabyte, and a search would mostly launch more in vain


class _Running:
    def __init__(self, trial: Trial, job: Job) -> None:
        self.trial, self._job, self._started = trial, job, time.monotonic()
        self._deadline = self._started + trial.case.settings.timeout_s
        self._watch, self._polled = StallWatch(trial, job.cpu_seconds), self._started

    def _patience_s(self) -> float:
        """A user's command waits to be killed after its last step. If it left earlier, its exit status says why."""
        settings = self.trial.case.settings
        if not settings.command or self.trial.failures:
            return _LAST_WORDS_S
        return 0 if self.trial.steps_done == settings.total_steps else _EXIT_S

    def _is_timing(self) -> bool:
        """Whether steps are being timed.

        A poll takes a core from a rank for a moment, so most steps must pass without one.
        """
        settings = self.trial.case.settings
        to_come = settings.total_steps - self.trial.steps_done
        return not (settings.virtual or self.trial.failures) and 0 < to_come < settings.total_steps

    def poll(self, share: float) -> None:
        status = self._job.wait(share * (_POLL_WHILE_TIMING_S if self._is_timing() else _POLL_S))
        if self._job.start_method == NOT_STARTED:  # its time limit begins when it does
            self._started = self._polled = time.monotonic()
            self._deadline = self._started + self.trial.case.settings.timeout_s
            return
        self.trial.refresh()
        decided = bool(self.trial.failures) or self.trial.all_finished
        if decided:
            self._deadline = min(self._deadline, time.monotonic() + self._patience_s())
        elif (settings := self.trial.case.settings).virtual and settings.command and self.trial.ranks[0].inspected:
            # A job whose steps were slow to trace is also slow to simulate, and to reach its next check.
            last_phase_s = max(_LAST_PHASE_S, time.monotonic() - self._started)
            limit_s = _WHOLE_JOB_LIMITS * settings.whole_job_timeout_s + last_phase_s
            self._deadline = min(self._deadline, time.monotonic() + limit_s)
        before, self._polled = self._polled, time.monotonic()
        stalled_s = None if decided else self._watch.stalled_for(self._polled - before)
        if status is None and not stalled_s and time.monotonic() < self._deadline:
            return
        if status is None and not decided:
            self._job.dump_stacks()
        self._job.end()
        seconds = time.monotonic() - self._started
        if (
            status
            and not self.trial.all_finished
            and not any(failure["status"] != "crashed" for failure in self.trial.failures.values())
        ):
            # A time limit or a shutdown signals every process. That is no crash, so ours is given time to arrive.
            time.sleep(_SIGNAL_S)
        status = -signal.SIGKILL if status is None and decided else status
        conclude(self.trial, status, self._job.start_method, seconds, stalled_s)


def predictions_at_once(launcher: Launcher, cores: int) -> int:
    return min(cores, _MOST_AT_ONCE) if launcher.runs_several else 1


def run_trials(
    launcher: Launcher,
    trials: Iterable[Trial],
    on_progress: Callable[[Trial], None] = lambda trial: None,
    at_once: int = _MOST_AT_ONCE,
) -> None:
    """Run the trials, of which only virtual ones may run together. A trial's last `on_progress` has its outcome."""
    waiting, running = iter(trials), list[_Running]()
    with contextlib.ExitStack() as ending:
        while True:
            for trial in itertools.islice(waiting, at_once - len(running)):
                trial.begin()
                job = launcher.start("train", trial.case.settings, trial.files.folder)
                ending.callback(job.end)
                running.append(_Running(trial, job))
            if not running:
                return
            for each in running:
                each.poll(1 / len(running))
                on_progress(each.trial)
            running = [each for each in running if not each.trial.outcome]
