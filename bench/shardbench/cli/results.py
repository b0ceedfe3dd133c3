"""The `report`, `compare` and `publish` commands, which work from finished run folders."""

from pathlib import Path
from typing import Annotated

import typer

from shardbench.config.quantities import parse_percent
from shardbench.report.console import make_console

_FORMATS = "csv, markdown, svg, png, tensorboard"


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders. Several make one report.")],
    export: Annotated[str, typer.Option(metavar="FORMATS", help=f"Also write: {_FORMATS} or all.")] = "",
    out: Annotated[Path | None, typer.Option(help="The folder to write into. By default DIR, if only one.")] = None,
) -> None:
    """Write report.html, and on request its tables, charts and series as files."""
    from shardbench.app.reports import write_report

    print(*write_report(folders, export, out), sep="\n")


def compare(
    before: Annotated[Path, typer.Argument(metavar="A", help="The earlier run folder.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="The later one.")],
    max_slowdown: Annotated[str | None, typer.Option(metavar="PERCENT", help="Fail if B is slower by more.")] = None,
    max_memory_growth: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Fail if a peak grew by more.")
    ] = None,
    threshold: Annotated[str | None, typer.Option(metavar="PERCENT", help="Both of those limits at once.")] = None,
    accept_changed_work: Annotated[
        bool, typer.Option("--accept-changed-work", help="Apply the limits even where B does other work than A.")
    ] = False,
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="text, json, markdown or junit.")] = "text",
) -> None:
    """Set two runs side by side, case by case.

    With a limit, the exit status is 1 if a case is beyond it, no longer trains or does other work, or if no case
    trained in both runs.
    """
    from shardbench.analysis.regressions import Limits
    from shardbench.app.reports import compare_runs

    both = None if threshold is None else parse_percent("--threshold", threshold)
    slowdown = both if max_slowdown is None else parse_percent("--max-slowdown", max_slowdown)
    growth = both if max_memory_growth is None else parse_percent("--max-memory-growth", max_memory_growth)
    if compare_runs(before, after, Limits(slowdown, growth, accept_changed_work), form.lower(), make_console()):
        raise typer.Exit(1)


def publish(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, from this machine or another.")],
    project: Annotated[str | None, typer.Option(help="In place of the run's wandb.project.")] = None,
    entity: Annotated[str | None, typer.Option(help="In place of the run's wandb.entity.")] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Only write W&B's offline files into DIR.")] = False,
    dashboard: Annotated[bool, typer.Option("--dashboard", help="Also save a workspace of its charts.")] = False,
) -> None:
    """Send a run folder to Weights & Biases, without duplicates."""
    from shardbench.app.publish import publish as send
    from shardbench.store.folder import RunFolder

    send(RunFolder(folder), project, entity, offline, make_console(), dashboard)
