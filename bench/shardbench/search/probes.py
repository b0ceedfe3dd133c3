"""Short trials that a search learns from. Each is kept in the run folder under its settings, and is launched once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from rich.console import Console

from shardbench.analysis.trial_result import trial_result
from shardbench.launch.launcher import Launcher
from shardbench.launch.supervise import run_trials
from shardbench.report import units
from shardbench.report.progress import speed_of
from shardbench.schema.results import TrialResult
from shardbench.schema.searches import ProbeResult, ProbeStatus, Size
from shardbench.schema.settings import Settings
from shardbench.store.folder import RunFolder


@dataclass(frozen=True)
class Probe:
    label: str
    settings: Settings


@dataclass(frozen=True)
class Probed:
    settings: Settings
    result: TrialResult
    status: ProbeStatus  # the result's, unless a judge has turned it down
    steps: int
    folder: str

    def summary(self, value: Size) -> ProbeResult:
        known: dict[str, Any] = vars(self.result) | vars(self) | {"value": value}
        return ProbeResult(**{each.name: known[each.name] for each in fields(ProbeResult)})


Prober = Callable[[Sequence[Probe]], list[Probed]]
Judge = Callable[[Settings, TrialResult], ProbeStatus]


@dataclass(frozen=True)
class ProbePolicy:
    steps: int  # of a probe. On a real device the inspection step follows, and can run out of memory too
    confirm_steps: int  # past the step where the 2023 study's last batch failed
    looks_below: bool  # close to the limit the allocator retries, so a smaller size is often faster
    exact: bool  # every step takes the same time, whatever else the machine is doing


def probe_policy(settings: Settings) -> ProbePolicy:
    return (
        ProbePolicy(3, 10, looks_below=False, exact=True)
        if settings.virtual
        else ProbePolicy(6, 50, looks_below=True, exact=False)
    )


def can_share(launcher: Launcher, settings: Settings) -> bool:
    return launcher.runs_several and probe_policy(settings).exact


def _for_steps(settings: Settings, steps: int) -> Settings:
    plain = replace(settings, profile=False, memory_snapshot=False, memory_split=False)
    return replace(plain, warmup_steps=2, steps=steps - 2, repeats=1)


def short_probe(settings: Settings) -> Settings:
    return _for_steps(settings, probe_policy(settings).steps)


def confirmation_probe(settings: Settings, steps: int | None) -> Settings:
    return _for_steps(settings, steps or probe_policy(settings).confirm_steps)


def as_a_case(settings: Settings) -> Settings:
    """The settings with which a search's answer is run once more, as an ordinary case."""
    return (
        replace(settings, warmup_steps=min(settings.warmup_steps, 2), steps=1)
        if probe_policy(settings).exact
        else settings
    )


@dataclass(frozen=True)
class FolderProber:
    """Runs probes in a run folder, `at_once` at a time, and reuses those that are already there."""

    folder: RunFolder
    launcher: Launcher
    log: Console
    judge: Judge | None = None
    at_once: int = 2

    def __call__(self, probes: Sequence[Probe]) -> list[Probed]:
        trials = [self.folder.probe(probe.label, probe.settings) for probe in probes]
        missing = [trial for trial in trials if not trial.outcome]
        if missing:
            with self.log.status(f"Trying {probes[trials.index(missing[0])].label}", refresh_per_second=2):
                run_trials(self.launcher, missing, at_once=self.at_once)
        done = []
        for probe, trial in zip(probes, trials, strict=True):
            result = trial_result(trial)
            status = self.judge(probe.settings, result) if self.judge else result.status
            ending = status.replace("_", " ")
            counts_every_step = not (probe.settings.command and probe.settings.follows_the_whole_job)
            if status == "no_headroom":
                ending = "fits, but leaves too little memory free"
            elif counts_every_step:
                ending += f" after {units.count(trial.steps_done, 'step')}"
            remark = speed_of(result, probe.settings) + ("" if trial in missing else " (from before)")
            self.log.print(f"{probe.label}: {ending}{remark}", style="dim")
            place = str(trial.files.folder.relative_to(self.folder.path))
            done.append(Probed(probe.settings, result, status, trial.steps_done, place))
        return done
