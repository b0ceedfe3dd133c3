"""`--dry-run`: describes a run without launching, installing or downloading anything."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardbench.config import resolve
from shardbench.config.data_files import check_data
from shardbench.config.sweep import Sweep
from shardbench.envs import hub, install
from shardbench.envs.machine import survey
from shardbench.launch import slurm
from shardbench.report import units
from shardbench.schema import commands, naming
from shardbench.schema.environments import ENVIRONMENTS
from shardbench.schema.facts import Machine
from shardbench.schema.settings import Asked, Settings

if TYPE_CHECKING:
    from shardbench.store.folder import RunFolder


def _described(settings: Settings) -> str:
    if settings.command:
        return f"on {settings.device}, {shlex.join(commands.words(settings.flat()))}"
    return f"{settings.world_size} x {settings.device}, {settings.precision}, in {settings.env}"


def _earlier_run(out: Path | None, asked: list[Asked], options: dict[str, Any]) -> "RunFolder | None":
    if out is None:
        return None
    from shardbench.store import resume  # like the other late imports here, which would double a preview's time

    return resume.earlier_run(out, resume.request_of(asked, options))


def preview(sweep: Sweep, out: Path | None) -> list[str]:
    machine = _machine()
    return _preview(sweep.on(machine), naming.swept_keys(sweep.cases), machine, _earlier_run(out, sweep.cases, {}))


def preview_search(
    asked: list[Asked], requested: list[Asked], options: dict[str, Any], out: Path | None, purpose: str
) -> list[str]:
    """Describe a search. The number of launches is left out, since it depends on what the search finds."""
    from shardbench.app.fit import check_limited

    check_limited(asked, machine := _machine())
    return _preview(asked, naming.swept_keys(asked), machine, _earlier_run(out, requested, options), purpose)


def _machine() -> Machine:
    return replace(survey(), nodes=len(slurm.hosts()) or 1)


def _preview(
    asked: list[Asked], swept: list[str], machine: Machine, earlier: "RunFolder | None", purpose: str = ""
) -> list[str]:
    cases, _ = resolve.distinct(resolve.for_machine(asked, machine))
    labels = naming.labels([case.settings for case in cases], swept)
    runnable = [case.settings for case in cases if not case.refusal]

    launches = purpose or f"in {units.count(sum(s.repeats for s in runnable), 'launch')}"
    lines = [f"{units.count(len(runnable), 'case')}, {launches}:"]
    listed = ((label, case.settings) for label, case in zip(labels, cases, strict=True) if not case.refusal)
    lines += [f"  {label}: {_described(settings)}" for label, settings in listed]
    if more := sum(s.most_repeats - s.repeats for s in runnable if len(runnable) > 1 and not purpose):
        lines.append(f"Close comparisons can add up to {units.count(more, 'launch')} (max_repeats).")
    if refused := [f"  {label}: {case.refusal}" for label, case in zip(labels, cases, strict=True) if case.refusal]:
        lines += ["", "Unsupported:", *refused]
    ours = [settings for settings in runnable if not settings.command]
    if read := check_data(ours):
        lines += ["", "Data:", *(f"  {line}" for line in read)]
    needed = [ENVIRONMENTS[name] for name in dict.fromkeys(s.env for s in runnable) if name in ENVIRONMENTS]
    downloads = [f"  the {e.name} environment, up to {e.download_gb:g} GB" for e in needed if not install.is_ready(e)]
    downloads += dict.fromkeys(f"  {item}" for settings in ours for item in hub.downloads(settings))
    lines += ["", "Downloads:", *downloads] if downloads else ["", "Nothing needs downloading."]
    if earlier:
        from shardbench.app.results import RunResults
        from shardbench.app.run import check_resumable

        check_resumable(earlier, machine)
        left = units.count(len(RunResults(earlier).summary().unfinished), "case")
        lines += ["", f"It would resume {earlier.path}" + ("." if purpose else f", which has {left} unfinished.")]
    return [*lines, "", "Nothing was launched. What a model or a library lacks is found once its environment starts."]
