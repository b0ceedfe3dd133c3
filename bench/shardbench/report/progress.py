"""Progress through a sweep: a live bar on a terminal, and a line per trial anywhere."""

import statistics
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from shardbench.report import units
from shardbench.report.content.coverage import PHASE_NAMES
from shardbench.schema.records import KEPT, SIMULATED, StoredCase
from shardbench.schema.results import TrialResult
from shardbench.schema.searches import Plan
from shardbench.schema.settings import Settings
from shardbench.store.folder import Trial

_BETWEEN_LINES_S = 20
_LAUNCHES_PER_SET_UP = 2


class SweepProgress:
    def __init__(self, trials: list[tuple[StoredCase, int]], console: Console) -> None:
        self._console = console
        self._waiting = [case for case, _ in trials]
        self._done = 0
        self._seconds: dict[str, float] = {}  # each case's latest launch
        self._began: dict[str, float] = {}  # of each case that is running, in order
        self.at_once = 1
        columns = (TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[left]}"))
        # It redraws only when told to: a refresh thread would take time from CPU ranks.
        hidden = not console.is_terminal
        self._bar = Progress(*columns, console=console, transient=True, auto_refresh=False, disable=hidden)
        self._task = self._bar.add_task("", left="")
        self._bar.start()

    def add(self, trials: list[tuple[StoredCase, int]]) -> None:
        self._waiting += [case for case, _ in trials]

    def begin(self, trial: Trial) -> None:
        self._waiting.remove(trial.case)
        self._began[trial.case.id] = time.monotonic()
        self.advance(trial)

    def advance(self, trial: Trial) -> None:
        """Update the bar, which follows the trial that has run longest."""
        if trial.case.id != next(iter(self._began)):
            return
        done, steps = trial.steps_done, trial.case.settings.total_steps
        expected, elapsed = self._expected(trial), time.monotonic() - self._began[trial.case.id]
        doing = f"step {done}/{steps}" if any(rank.built for rank in trial.ranks) else "building"
        if job := trial.ranks[0].job[-1:]:  # a command that is being followed to its end
            steps_seen, planned = job[0]["steps_run"] + job[0]["steps_skipped"], job[0].get("planned_steps")
            doing = f"{PHASE_NAMES[job[0].get('phase', 'train')]}, step {steps_seen:,}" + (
                f"/{planned:,}" if planned else ""
            )
        left = "" if expected is None else _left(max(0, expected - elapsed) + self._rest(expected))
        self._bar.update(self._task, completed=self._done + done / (steps + 1), total=self._trials)
        self._bar.update(self._task, description=f"{trial.case.label}: {doing}", left=left, refresh=True)

    def end(self, trial: Trial, result: TrialResult) -> None:
        self._done += 1
        self._seconds[trial.case.id] = time.monotonic() - self._began.pop(trial.case.id)
        if result.status != "ok":  # its other repeats are not launched
            self._waiting = [case for case in self._waiting if case != trial.case]
        left = f" ({_left(self._rest(0))})" if self._waiting else ""
        place = f"[{self._done}/{self._trials}]"
        ending = result.status + speed_of(result, trial.case.settings)
        self._console.print(f"{place} {trial.case.label}: {ending}{left}", style="dim")

    def close(self) -> None:
        self._bar.stop()

    @property
    def _trials(self) -> int:
        return self._done + len(self._began) + len(self._waiting)

    def _expected(self, trial: Trial) -> float | None:
        """A trial's expected duration: what its case took before, or else from the time of its latest step."""
        steps = trial.ranks[0].step
        if trial.case.id in self._seconds or not steps:
            return self._seconds.get(trial.case.id) or self._typical()
        remaining = trial.case.settings.total_steps + 1 - len(steps)
        return float(time.monotonic() - self._began[trial.case.id] + remaining * steps[-1]["time/step_s"])

    def _typical(self) -> float | None:
        return statistics.fmean(self._seconds.values()) if self._seconds else None

    def _rest(self, otherwise: float) -> float:
        typical = self._typical() or otherwise
        return sum(self._seconds.get(case.id, typical) for case in self._waiting) / self.at_once


_REUSED = {KEPT: " (predicted in an earlier run)", SIMULATED: " (predicted from the log of the same work)"}


def speed_of(result: TrialResult, settings: Settings) -> str:
    speed = f", {units.rate(result.tokens_per_s)} {units.speed_unit([result])}" if result.tokens_per_s else ""
    source = _REUSED.get(result.launch, " (predicted)")
    return speed + (source if settings.source == "predicted" else "")


def _left(seconds: float) -> str:
    if seconds < 90:
        return f"about {max(1, round(seconds))} s left"
    return f"about {round(seconds / 60)} min left" if seconds < 5400 else f"about {seconds / 3600:.1f} h left"


class PlanProgress:
    """A line every so often, with a plan's launches, its best so far and the time left."""

    def __init__(self, console: Console) -> None:
        self._console, self._began = console, time.monotonic()
        self._shown = self._began

    def show(self, plan: Plan, set_ups_left: int) -> None:
        launches = len(plan.probes)
        if (now := time.monotonic()) - self._shown < _BETWEEN_LINES_S or not (launches and set_ups_left):
            return
        self._shown, best = now, plan.best_so_far
        leader = "nothing has fitted"
        if best:
            leader = f"the best is {best[0]}, at {units.rate(best[1])} {plan.speed_unit} ({plan.source})"
        left = _left(_LAUNCHES_PER_SET_UP * set_ups_left * (now - self._began) / launches)
        done, open_ones = units.count(launches, "launch"), units.count(set_ups_left, "set-up")
        self._console.print(f"After {done} {leader}. That leaves {open_ones} to try ({left}).")
