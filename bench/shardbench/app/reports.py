"""`report` and `compare`, which work from finished run folders."""

from dataclasses import replace
from pathlib import Path

from rich.console import Console

from shardbench.analysis.regressions import Limits, match
from shardbench.analysis.summary import summarise
from shardbench.app.results import RunResults, load_summary
from shardbench.report.check_formats import FORMATS, Check
from shardbench.report.console import make_table
from shardbench.report.content.answer import headline
from shardbench.report.content.two_runs import side_by_side
from shardbench.report.exports import EXPORTS, Reported
from shardbench.report.page import write_page
from shardbench.schema.errors import BadInput, check_among
from shardbench.schema.searches import Searches
from shardbench.store.folder import RunFolder, reading


def _joined(folders: list[RunFolder]) -> Reported:
    runs = list(map(RunResults, folders))
    for run in runs:
        run.mask_earlier_reports()
    if len(runs) == 1:
        return Reported({"": folders[0]}, runs[0].summary(), runs[0].curves)
    names = [folder.path.name for folder in folders]
    names = names if len(set(names)) == len(names) else [f"{number}-{name}" for number, name in enumerate(names, 1)]
    named = dict(zip(names, (run.summary() for run in runs), strict=True)).items()
    cases = [replace(c, id=f"{name}/{c.id}", label=f"{c.label} run={name}") for name, run in named for c in run.cases]
    unfinished = [f"{name}/{case_id}" for name, run in named for case_id in run.unfinished]
    warnings = [f"{name}/{warning}" for name, run in named for warning in run.warnings]
    searches = [replace(s, label=f"{s.label} run={name}") for name, run in named for s in run.searches]
    summary = replace(summarise(folders[0].run, cases, Searches(), unfinished, warnings), searches=searches)
    prefixed = {f"{name}/": run for name, run in zip(names, runs, strict=True)}
    curves = {prefix + case_id: curve for prefix, run in prefixed.items() for case_id, curve in run.curves.items()}
    return Reported({prefix: run.folder for prefix, run in prefixed.items()}, summary, curves)


def write_report(folders: list[Path], export: str, out: Path | None) -> list[str]:
    """Write report.html and the exports, and return the lines to print."""
    formats = list(EXPORTS) if export == "all" else [name.strip().lower() for name in export.split(",") if name]
    for name in formats:
        check_among("format", name, EXPORTS)
    if len(folders) > 1 and out is None:
        raise BadInput("a report of several runs needs a folder of its own: give --out.")
    out = out or folders[0]
    try:
        with reading(folders[0] if len(folders) == 1 else Path("one of the run folders")):
            runs = _joined(list(map(RunFolder, folders)))
            (out / "export" if formats else out).mkdir(parents=True, exist_ok=True)
            write_page(out / "report.html", runs.summary, runs.curves, [folder.run for folder in runs.folders.values()])
            for name in formats:
                EXPORTS[name](runs, out / "export")
    except OSError as error:
        raise BadInput(f"{out} cannot be written to: {error.strerror}.") from error
    lines = [*headline(runs.summary), *runs.summary.warnings, f"\nReport: {out / 'report.html'}"]
    return [*lines, f"Exports: {out / 'export'}"] if formats else lines


def compare_runs(before: Path, after: Path, limits: Limits, form: str, console: Console) -> bool:
    """Print two runs side by side. Return whether the second regressed, or nothing could be checked."""
    check_among("format", form, ["text", *FORMATS])
    old, new = load_summary(before).cases, load_summary(after).cases
    with reading(Path("one of the run folders")):
        check = Check(match(old, new), len(new), limits)
        if not any(each.after for each in check.matches):
            raise BadInput(f"{before} and {after} have no finished model and engine in common to compare.")
        rows, sentences = side_by_side(check.matches, len(new), limits)
    if form in FORMATS:
        print(FORMATS[form](check))
        return not check.passed
    console.print(make_table(rows))
    if sentences:
        console.print("\n" + "\n".join(sentences))
    if check.conclusions:
        console.print("\n" + "\n".join(check.conclusions), style="green" if check.passed else "red")
    return not check.passed
