"""Renders a report in the terminal: the answer, the cases, and what could change a decision."""

import shlex
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardbench.report.console import make_table
from shardbench.report.content.model import CaseEntry, CaseGroup
from shardbench.report.content.report import report_of
from shardbench.report.units import count, short_path
from shardbench.schema.results import Summary
from shardbench.schema.spec import TrialFiles

_STATUS_STYLES = {"ok": "green", "oom": "yellow", "unsupported": "yellow"}
_MOST_VERDICTS, _MOST_FINDINGS, _MOST_OOMS_EXPLAINED = 4, 3, 2


def print_summary(summary: Summary, folder: Path, console: Console, verbose: bool = False) -> None:
    report = report_of(summary)
    _print_sentences(report.answer, console, "bold")
    for group in report.groups:
        repeats_the_plan = summary.plan and group.source == "predicted" and not any(c.failure for c in group.cases)
        if not repeats_the_plan:
            _print_group(group, report.answer, folder, console, verbose)
    for section in (section for section in report.sections if verbose or not section.is_detail):
        source = "predicted on the virtual GPU" if section.source == "predicted" else section.source
        console.print(f"{section.title}, {source}", style="bold")
        if section.rows:
            console.print(make_table(section.rows, section.text_columns), crop=False)
        _print_sentences([sentence for sentence in section.sentences if sentence not in report.answer], console)
        if section.files:
            console.print("The choice is saved in: " + ", ".join(short_path(folder / name) for name in section.files))
    for problem in report.problems:
        console.print(problem, style="yellow")
    if summary.unfinished or "unfinished" in summary.statuses:
        console.print(f"To resume, repeat the command with --out {shlex.quote(short_path(folder))}")
    console.print(f"Results: {short_path(folder)}")


def _print_sentences(sentences: list[str], console: Console, style: str = "") -> None:
    for sentence in sentences:
        is_a_command = sentence.startswith(" ")  # which must stay one line
        console.print(sentence, style=style, soft_wrap=is_a_command or None)
    console.print()


def _print_group(group: CaseGroup, answer: list[str], folder: Path, console: Console, verbose: bool) -> None:
    console.print(_table(group.cases, console.width), crop=False)
    conditions = group.conditions + group.details * verbose
    for case in group.cases:
        if case.logs and not case.failure and verbose:
            conditions.append(f"The script's own output is in {short_path(TrialFiles(folder / case.logs).launch_log)}")
    if conditions:
        console.print("\n".join(conditions), style="dim")
    is_alone = len(group.cases) == 1 and not group.cases[0].failure  # which leaves room for its memory
    results = _holder_lines(group.cases[0]) if is_alone else _verdict_lines(group, answer, verbose)
    for style, lines in {"": results, "yellow": _finding_lines(group, verbose) + _failure_lines(group, folder)}.items():
        if lines:
            console.print("\n" + "\n".join(lines), style=style)
    console.print()


def _verdict_lines(group: CaseGroup, answer: list[str], verbose: bool) -> list[str]:
    if verbose:
        return [verdict.sentence for verdict in group.verdicts]
    verdicts = sorted([] if group.only_checks_losses else group.verdicts, key=lambda verdict: verdict.fair)
    lines = [verdict.brief for verdict in verdicts if not any(said.startswith(verdict.brief) for said in answer)]
    return _first_few(lines, _MOST_VERDICTS, "comparison")


def _finding_lines(group: CaseGroup, verbose: bool) -> list[str]:
    lines = []
    for finding in group.findings:
        if verbose or finding.may_change_a_decision:
            text, (label, *others) = f"{finding.message} {finding.advice}".strip(), finding.labels
            names_its_case = len(group.cases) == 1 or text.split()[0] in label.split()
            lines.append(text if others or names_its_case else f"{label}: {text}")
    return lines if verbose else _first_few(lines, _MOST_FINDINGS, "finding")


def _first_few(lines: list[str], most: int, noun: str) -> list[str]:
    if len(lines) <= most:
        return lines
    return [*lines[:most], f"The report has {count(len(lines) - most, f'more {noun}')}, which --verbose also shows."]


def _table(cases: list[CaseEntry], width: int) -> Table:
    """A column for each swept key where that fits. Otherwise one column names the case, over several lines."""
    rows = [case.names | case.figures | {"status": case.status} for case in cases]
    needed = sum(2 + max(len(column), *(len(row[column]) for row in rows)) for column in rows[0]) - 2
    names = [case.names if needed <= width else {"case": case.label} for case in cases]
    styled: list[dict[str, str | Text]] = [
        {**name, **case.figures, "status": Text(case.status, _STATUS_STYLES.get(case.status, "red"))}
        for name, case in zip(names, cases, strict=True)
    ]
    return make_table(styled, len(names[0]))


def _holder_lines(case: CaseEntry) -> list[str]:
    if not (memory := case.memory):
        return []
    lines = [memory.failed_allocation] if memory.failed_allocation else []
    if memory.holders:
        lines += [
            f"The largest holders of the {memory.total} ({case.source}):",
            *(f"  {each}" for each in memory.largest),
        ]
    if memory.remedies:
        lines += [memory.remedies_heading, *(f"  {remedy}" for remedy in memory.remedies)]
    return lines


def _failure_lines(group: CaseGroup, folder: Path) -> list[str]:
    notes = []
    explained = [case for case in group.cases if case.status == "oom"][:_MOST_OOMS_EXPLAINED]
    for case in group.cases:
        if not case.failure:
            continue
        notes.append(case.failure)
        if case in explained and case.memory and case.memory.holders:
            notes += [f"  {line}" for line in _holder_lines(case)]
        elif case.output and case.status not in ("unsupported", "deadlock"):  # whose reason already names the line
            notes += ["  Its last output:", *(f"    {line}" for line in case.output.split("\n"))]
        if case.logs:
            notes.append(f"  Logs: {short_path(folder / case.logs)}")
    return notes
