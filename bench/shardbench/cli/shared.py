"""The options and helpers of the commands that launch trials."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardbench.config.quantities import parse_percent
from shardbench.report.console import make_console

if TYPE_CHECKING:
    from shardbench.app.run import Destination, FinishedRun
    from shardbench.config.sweep import Sweep
    from shardbench.schema.results import Summary

    Run = Callable[[Destination], FinishedRun]

_USAGE = "[CONFIG] [key=value ...] [-- COMMAND]"
Arguments = Annotated[list[str] | None, typer.Argument(metavar=_USAGE, show_default=False)]
_OUT = "The folder for the results, or one to resume. By default, a new one under runs/."
Out = Annotated[Path | None, typer.Option(metavar="DIR", help=_OUT)]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 1 on oom and unsupported too.")]
Sbatch = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Slurm job for this instead.")]
Submit = Annotated[bool, typer.Option("--submit", help="Write that job, and submit it.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Print every comparison, finding and range.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List the cases and downloads; launch nothing.")]


@dataclass(frozen=True)
class RunMode:
    """Whether a command runs here, is previewed, or goes into a Slurm job."""

    out: Path | None
    strict: bool
    dry_run: bool
    sbatch: Path | None
    submit: bool
    verbose: bool
    headroom: str | None = None

    def start(self, command: str, words: list[str], sweep: Sweep, preview: Callable[[], list[str]], run: Run) -> None:
        """Preview, submit or run a command. `words` are the arguments that a Slurm job must repeat."""
        from shardbench.launch import slurm

        least_free = None if self.headroom is None else parse_percent("--headroom", self.headroom)
        words = [*words, *[f"--headroom={self.headroom}"] * (least_free is not None)]
        if self.dry_run:
            print(*preview(), sep="\n")
        elif self.sbatch or self.submit:
            flags = ["--strict"] * self.strict + ["--verbose"] * self.verbose
            _write_job(command, sweep, [*words, *flags], self.out, self.sbatch, self.submit)
        elif not slurm.is_spare_task():
            summary = run(replace(terminal(self.out), verbose=self.verbose)).summary
            is_too_full = least_free is not None and not _has_headroom(summary, least_free)
            if summary.has_failures or is_too_full or (self.strict and summary.statuses != {"ok"}):
                raise typer.Exit(1)


def _has_headroom(summary: Summary, least_free: float) -> bool:
    """Print a line for each case that leaves less of its GPU free, or whose free memory is unknown."""
    from shardbench.analysis.headroom import free_frac
    from shardbench.schema.results import is_ok

    problems = [f"{case.label} ran out of memory" for case in summary.cases if case.status == "oom"]
    for case in filter(is_ok, summary.cases):
        if (free := free_frac(case)) is None:
            problems.append(f"{case.label} ran on CPU with no memory_limit, so its free memory is unknown")
        elif free < least_free:
            problems.append(f"{case.label} leaves {free:.1%} of its GPU free ({case.source})")
    for problem in problems:
        make_console().print(f"--headroom {least_free * 100:g}% is not met: {problem}.", style="red")
    return not problems


def _write_job(command: str, sweep: Sweep, words: list[str], out: Path | None, path: Path | None, submit: bool) -> None:
    from shardbench.launch import slurm
    from shardbench.schema.credentials import Masks, masks_in, variable_of

    words = Masks.of_the_launch().words(words)
    path = path or Path(f"shardbench-{time.strftime('%Y-%m-%d_%H%M%S')}.sbatch")
    slurm.write_sbatch(path, slurm.sbatch_text(sweep, words, out or Path("runs", path.stem), command))
    print(f"Submitted {path} as job {slurm.submit(path)}." if submit else f"Wrote {path}. Submit it with sbatch.")
    for mask in masks_in(words):
        print(f"The file has {mask} in place of a credential. To submit it yourself, export {variable_of(mask)} first.")


def read_sweep(
    arguments: list[str] | None,
    commands: Iterable[str] = (),
    default: str | None = "cfg/benchmark.yaml",
    defaults: Iterable[str] = (),
) -> Sweep:
    from shardbench.config.sources import split_arguments
    from shardbench.config.sweep import load_sweep

    config, overrides = split_arguments(arguments or [], commands, default)
    sweep = load_sweep(config, overrides, defaults)
    if default and overrides == (arguments or []):
        sweep.say_implied(default, make_console(stderr=True))
    return sweep


def terminal(out: Path | None) -> Destination:
    from shardbench.app.run import Destination

    return Destination(out, ["shardbench", *sys.argv[1:]], make_console(), make_console(stderr=True))
