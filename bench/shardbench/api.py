"""shardbench from Python. docs/results.md has an example."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardbench.analysis import series
from shardbench.app.results import load_summary
from shardbench.app.run import Destination, run_sweep
from shardbench.config.sources import find_config, has_command
from shardbench.config.sweep import load_sweep
from shardbench.report.console import make_console
from shardbench.report.content.tables import tables
from shardbench.schema.errors import BadInput
from shardbench.schema.json_files import plain
from shardbench.schema.results import Summary
from shardbench.store.folder import RunFolder, reading

Record = dict[str, Any]
AnyPath = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Run:
    folder: Path
    summary: Record
    """As summary.json."""
    _typed: Summary = field(compare=False)

    def __repr__(self) -> str:
        return f"<Run of {len(self.summary['cases'])} cases in {self.folder}>"

    def rows(self) -> list[Record]:
        """A flat row for each case, with its figures and every setting."""
        found = zip(tables(self._typed)["cases"], self._typed.cases, strict=True)
        return [{"id": case.id, **row, **case.settings.flat()} for row, case in found]

    def steps(self) -> list[Record]:
        """A flat row for each step of each launch, with the metrics of docs/metrics.md."""
        with reading(self.folder):
            return [
                {"id": trial.case.id, "repeat": trial.repeat + 1, "source": trial.case.settings.source, **row}
                for trial in RunFolder(self.folder).finished_trials()
                for row in series.rows(trial)
            ]


def load(folder: AnyPath) -> Run:
    """Analyse a run folder afresh, finished or not. Raises BadInput if it is not one."""
    summary = load_summary(Path(folder))
    return Run(Path(folder).absolute(), plain(summary), summary)


def run(
    config: AnyPath | None = None,
    settings: dict[str, Any] | None = None,
    out: AnyPath | None = None,
    quiet: bool = False,
) -> Run:
    """Do what `shardbench run CONFIG key=value ... --out DIR` does. A list among `settings` sweeps its key.

    A case that fails is in the result, with its status. BadInput and SetupFailed are raised.
    """
    if isinstance(config, Mapping):
        raise BadInput("the first argument names a config file. Give settings as run(settings={...}).")
    overrides = list(_overrides(settings or {}))
    name = "cfg/benchmark.yaml" if config is None else os.fspath(config)
    sweep = load_sweep(None if config is None and has_command(overrides) else find_config(name), overrides)
    console, log = make_console(), make_console(stderr=True)
    console.quiet = log.quiet = quiet
    if config is None:
        sweep.say_implied(name, log)
    words = ["shardbench", *([] if config is None and has_command(overrides) else [name]), *overrides]
    to = Destination(None if out is None else Path(out), words, console, log, embedded=True)
    finished = run_sweep(sweep, to)
    return Run(finished.folder.path, plain(finished.summary), finished.summary)


def _overrides(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _overrides(value, f"{prefix}{key}.")
        else:
            several = isinstance(value, Iterable) and not isinstance(value, str)
            yield f"{prefix}{key}={','.join(map(_written, value if several else [value]))}"


def _written(value: Any) -> str:
    text = "null" if value is None else str(value)
    return '"' + text.replace('"', '""') + '"' if any(mark in text for mark in ',"[\n') else text
