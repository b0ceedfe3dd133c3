"""The `validate`, `calibrate` and `selfcheck` commands, which set predictions beside real GPUs."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from shardbench.cli.shared import Out, terminal
from shardbench.report.console import make_console
from shardbench.schema.errors import BadInput

_STEPS = "The steps to predict of each of the study's runs, with the warm-up: 6 by default. The real ones had about 50."
_SCRIPTS = "With --published: fetch the sources' own scripts from GitHub, and predict their rows by running them."
_RUNS = "A file of runs on real GPUs, or a run folder from them."


def validate(
    folder: Annotated[Path | None, typer.Argument(metavar="[RUNS.csv | DIR]", help=_RUNS)] = None,
    series: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this series of the study.")] = None,
    out: Out = None,
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only the rows of this id or source.")] = None,
    published: Annotated[bool, typer.Option("--published", help="Score the published runs that we ship.")] = False,
    scripts: Annotated[bool, typer.Option("--scripts", help=_SCRIPTS)] = False,
    steps: Annotated[int | None, typer.Option(metavar="N", min=3, help=_STEPS)] = None,
) -> None:
    """Set the virtual GPU's predictions beside real measurements, by default the 2023 study's.

    docs/accuracy.md lists the columns of RUNS.csv.
    """
    from shardbench.accuracy import runs_file, study_2023
    from shardbench.accuracy import validate as validation

    console, is_file = make_console(), folder and (folder.is_file() or folder.suffix == ".csv")
    if folder and series:
        raise BadInput("--series chooses among the study's runs, so it cannot go with DIR or RUNS.csv.")
    if folder and steps:
        raise BadInput("--steps is for the study's runs, so it cannot go with DIR or RUNS.csv.")
    if published and (folder or series or steps):
        raise BadInput("--published scores the runs that come with shardbench. Choose among them with --only.")
    if scripts and not published:
        raise BadInput("--scripts needs --published.")
    if only and not (is_file or published):
        raise BadInput("--only chooses among the rows of a file of runs, and none is named.")
    if published:
        runs = validation.published_runs(only or [], scripts, make_console(stderr=True))
    elif folder and is_file:
        runs = runs_file.chosen_runs(runs_file.read_real_runs(folder), only or [])
        if unread := runs_file.unread_columns(folder):
            console.print(f"These columns are not read: {', '.join(unread)}.\n")
    else:
        runs = validation.runs_in_folder(folder) if folder else study_2023.study_runs(series or [], steps)
    if not validation.validate(runs, replace(terminal(out), console=None), console):
        raise typer.Exit(1)


def calibrate(context: typer.Context) -> None:
    """Time kernels, copies and collectives on this machine's GPUs, and write a virtual GPU that has their rates."""
    from shardbench.accuracy.calibrate import main

    raise typer.Exit(main(context.args))


def selfcheck(context: typer.Context) -> None:
    """Train a few cases on this machine's GPU, predict the same, and write both side by side."""
    from shardbench.accuracy.selfcheck import main

    raise typer.Exit(main(context.args))
