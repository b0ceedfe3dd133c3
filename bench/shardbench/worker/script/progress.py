"""How far a script's job has been followed, and when a prediction has followed it for long enough."""

import functools
import linecache
import re
import statistics
import sys
import time
from types import ModuleType

from shardbench.schema.commands import is_users
from shardbench.schema.records import Job, JobPhase
from shardbench.schema.settings import Settings
from shardbench.worker.record.phases import Phases
from virtual_gpu import tool_packages

# Shares of the time limit.
_USUAL_SHARE = 1 / 6  # after which a job is wound up, if no phase would be missed
_SHARE_WITH_EVERY_PHASE = 1 / 12  # likewise for a trainer that has evaluated and saved
_SHARE_TO_THE_END = 1 / 3  # a trainer that will have ended by then is not hurried
_SIGNS_OF_A_PHASE: dict[JobPhase, str] = {
    "evaluate": r"no_grad|inference_mode|\.eval\(|evaluate\(|validat\w+\(",
    "save": r"save\w*\(",
}


@functools.cache
def users_source() -> str:
    """The text of the user's own modules."""
    ours = {*tool_packages, "sitecustomize"}
    modules = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] not in ours)
    files = [vars(module).get("__file__") for module in modules if type(module) is ModuleType]
    return "".join("".join(linecache.getlines(file)) for file in files if isinstance(file, str) and is_users(file))


@functools.cache
def _phases_in_the_source() -> list[JobPhase]:
    """The phases that the script's own files seem to have. A library's script is taken to have them all."""
    is_a_librarys = not is_users(getattr(sys.modules["__main__"], "__file__", ""))
    return [name for name, signs in _SIGNS_OF_A_PHASE.items() if is_a_librarys or re.search(signs, users_source())]


class JobProgress:
    def __init__(self, settings: Settings, phases: Phases) -> None:
        self._limit_s = settings.whole_job_timeout_s if settings.virtual else float("inf")
        self._phases, self._began = phases, float("inf")
        self._timed, self._positions = slice(settings.warmup_steps, settings.total_steps), list[int]()  # of each step
        self._skipped, self._plan = 0, Job()
        self.is_finishing = False
        """Whether the ranks have agreed that the trainer is to evaluate, save and return."""
        self.finished_early: str | None = None  # that, in words, once the trainer has been told

    def start_the_time_limit(self) -> None:
        self._began = time.monotonic()

    def count_step(self, step: int, was_skipped: bool, positions: int) -> None:
        self._positions[step:] = [positions]
        self._skipped += was_skipped

    def counts(self) -> Job:
        timed = self._positions[self._timed]
        size = statistics.fmean(self._positions) / statistics.fmean(timed) if timed else 1
        steps_run = len(self._positions) - self._skipped
        return self._plan | Job(steps_run=steps_run, steps_skipped=self._skipped, mean_step_size=size)

    def phases_not_seen(self) -> list[JobPhase]:
        """Of a job that is stopped now. An evaluation or a save counts as seen once it has come to its end."""
        visits, current = self._phases.visits, self._phases.current
        expected = [name for name in _SIGNS_OF_A_PHASE if name == current or name in _phases_in_the_source()]
        return [name for name in expected if visits[name] <= (name == current)]

    def _share_spent(self) -> float:
        return (time.monotonic() - self._began) / self._limit_s if self._began < float("inf") else 0

    def wants_to_finish(self) -> bool:
        if not self._plan:
            return False
        spent, done, visits = self._share_spent(), len(self._positions), self._phases.visits
        ends_soon = 0 < spent * self._plan["planned_steps"] / max(1, done) < _SHARE_TO_THE_END
        enough = _SHARE_WITH_EVERY_PHASE if visits["evaluate"] and visits["save"] else _USUAL_SHARE
        return spent > enough and not ends_soon

    def trainer_stepped(self, planned_steps: int, steps_per_epoch: int) -> bool:
        """Note the job's length, which is 0 if it has none, and return whether the trainer is now to finish."""
        self._plan = Job(planned_steps=planned_steps, steps_per_epoch=steps_per_epoch)
        if not self.is_finishing or self.finished_early:
            return False
        waited = f"{time.monotonic() - self._began:.0f} s"
        self.finished_early = f"its trainer was told after {waited} to evaluate, save and finish"
        self.start_the_time_limit()
        return True

    def reason_to_stop(self) -> str | None:
        spent, phases = self._share_spent(), self._phases
        if spent > 1:
            return f"whole_job_timeout_s={self._limit_s:g} had passed"
        is_long = spent > _USUAL_SHARE and not self._plan and phases.current == "train"
        if is_long and all(phases.visits[name] for name in _phases_in_the_source()):
            waited = f"{_USUAL_SHARE * self._limit_s:.3g} s"
            return f"it had been followed for {waited}, through every phase in its source"
        return None
