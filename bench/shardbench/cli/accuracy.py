"""The `validate`, `calibrate` and `selfcheck` commands, which set predictions beside real GPUs."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from shardbench.cli.shared import Out, terminal
from shardbench.report.console import make_console
from shardbench.schema.errors import BadInput

_STEPS = "The steps to predict of each of the study's runs, with the warm-up: 6 by default. The real ones had about 50."
_RUNS = "A file of runs on real GPUs, or a run folder from them."


def validate(
    folder: Annotated[Path | None, typer.Argument(metavar="[RUNS.csv | DIR]", help=_RUNS)] = None,
    series: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this series of the study.")] = None,
    out: Out = None,
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this id or source of RUNS.csv.")] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", min=3, help=_STEPS)] = None,
) -> None:
    """Set the virtual GPU's predictions beside real measurements, by default the 2023 study's.

    docs/accuracy.md lists the columns of RUNS.csv.
    """
    from shardbench.app import validate as validation
    from shardbench.app.scoreboard import score

    to, is_file = replace(terminal(out), console=None), folder and (folder.is_file() or folder.suffix == ".csv")
    if folder and series:
        raise BadInput("--series chooses among the study's runs, so it cannot go with DIR or RUNS.csv.")
    if folder and steps:
        raise BadInput("--steps is for the study's runs, so it cannot go with DIR or RUNS.csv.")
    if only and not is_file:
        raise BadInput("--only chooses among the rows of a file of runs, and none is named.")
    if folder and is_file:
        answered = score(folder, only or [], to, make_console())
    else:
        measurements = validation.of_a_run(folder) if folder else validation.of_the_study(series or [], steps)
        answered = validation.validate(measurements, to, make_console())
    if not answered:
        raise typer.Exit(1)


def calibrate(
    settings: Annotated[list[str] | None, typer.Argument(metavar="[env=NAME] [device=...]", show_default=False)] = None,
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="Of the new card.")] = "mine",
    like: Annotated[str | None, typer.Option(metavar="CARD", help="Gives what cannot be timed here.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The file to add it to. By default yours.")] = None,
) -> None:
    """Time kernels, copies and collectives on this machine's GPUs, and write a virtual card that has their rates."""
    from shardbench.app import calibrate as calibration

    options = calibration.CalibrateOptions(name, like, out, settings or [])
    calibration.calibrate(options, make_console(), make_console(stderr=True))


def selfcheck(context: typer.Context) -> None:
    """Train a few cases on this machine's GPU, predict the same, and write both side by side."""
    from shardbench.app.selfcheck import main

    raise typer.Exit(main(context.args))
