"""A run folder's trials, analysed as they finish or all at once."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from shardbench.analysis.comparisons import undecided_comparisons
from shardbench.analysis.summary import case_results, summarise
from shardbench.analysis.trial_result import trial_result
from shardbench.report.terminal import print_summary
from shardbench.report.units import short_path
from shardbench.report.wandb_live import LiveWandb
from shardbench.schema.errors import BadInput
from shardbench.schema.json_files import write_json
from shardbench.schema.records import Metrics, StoredCase
from shardbench.schema.results import Comparison, Summary, TrialResult, trained
from shardbench.store.folder import RunFolder, Trial, reading

_CHEAP_SAVE_S = 0.25


class RunResults:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._trials: dict[str, list[TrialResult]] = {case.id: [] for case in folder.cases}
        self._next_save = 0.0
        for trial in folder.finished_trials():
            try:
                with reading(trial.files.folder):
                    self.add(trial)
            except BadInput as error:
                folder.leave_out(error)
        self._damaged = {case.id: set(folder.finished_repeats(case)) - self._done(case) for case in folder.cases}

    @property
    def curves(self) -> dict[str, list[Metrics]]:
        """Each case's memory over the steps of its first trial."""
        return {case_id: trials[0].curve for case_id, trials in self._trials.items() if trials}

    def add(self, trial: Trial) -> TrialResult:
        result = trial_result(trial)
        self._trials[trial.case.id] = sorted([*self._trials[trial.case.id], result], key=lambda each: each.repeat)
        return result

    def lacking(self, case: StoredCase) -> list[int]:
        """The repeats that are still to be launched. A case that has failed has none."""
        wanted = {*range(case.settings.repeats), *self._damaged[case.id]}
        return [] if self.has_failed(case) else sorted(wanted - self._done(case))

    def further_rounds(self) -> Iterator[list[tuple[StoredCase, int]]]:
        """The trials of each round beyond the planned ones, chosen once the round before has finished."""
        while trials := self._next_round(self.summary().comparisons):
            yield trials

    def _next_round(self, pairs: list[Comparison]) -> list[tuple[StoredCase, int]]:
        cases, wanted = {case.id: case for case in self.folder.cases}, set[tuple[int, str]]()
        for rivals in ((cases[pair.a], cases[pair.b]) for pair in undecided_comparisons(pairs)):
            done = [self._done(case) for case in rivals]
            latest = max(done[0] | done[1])
            repeat = latest + (latest in done[0] & done[1])  # a round that was interrupted is finished first
            if not any(self.lacking(c) or self.has_failed(c) or repeat >= c.settings.most_repeats for c in rivals):
                wanted |= {(repeat, case.id) for case, has in zip(rivals, done, strict=True) if repeat not in has}
        first = min((repeat for repeat, _ in wanted), default=0)
        return [(case, first) for case in self.folder.cases if (first, case.id) in wanted]

    def _done(self, case: StoredCase) -> set[int]:
        return {trial.repeat - 1 for trial in self._trials[case.id]}

    def still_to_launch(self) -> list[StoredCase]:
        """The cases that may still be launched, including those that an added round may need."""
        if not self.summary().unfinished:
            return []
        alive = (case for case in self.folder.cases if not self.has_failed(case))
        return [case for case in alive if self.lacking(case) or case.settings.most_repeats > case.settings.repeats]

    def has_failed(self, case: StoredCase) -> bool:
        return bool(case.refusal) or not all(map(trained, self._trials[case.id]))

    def summary(self) -> Summary:
        folder, cases = self.folder, case_results(self.folder.cases, self._trials)
        summary = summarise(folder.run, cases, folder.read_searches(), [], folder.warnings)
        undecided = {case.id for case, _ in self._next_round(summary.comparisons)}
        return replace(
            summary, unfinished=[case.id for case in folder.cases if self.lacking(case) or case.id in undecided]
        )

    def save(self, unless_costly: bool = False) -> None:
        """Write summary.json. That takes longer with every case, so a long sweep gives it a twentieth of its time."""
        if unless_costly and time.monotonic() < self._next_save:
            return
        began = time.monotonic()
        write_json(self.folder.summary_file, self.summary())
        seconds = time.monotonic() - began
        self._next_save = began + 20 * seconds if seconds > _CHEAP_SAVE_S else began

    def write_page(self, summary: Summary) -> bool:
        try:
            from shardbench.report.page import write_page
        except ImportError:  # a worker's environment, under the user's own torchrun
            return False
        write_page(self.folder.report_file, summary, self.curves, [summary.run])
        return True

    def mask_earlier_reports(self) -> None:
        """Rewrite summary.json and report.html, which people share, without credentials. Records stay as written."""
        if self.folder.holds_credentials:
            with contextlib.suppress(PermissionError):
                self.save()
                self.write_page(self.summary())

    def report(self, wandb: LiveWandb, console: Console | None, log: Console, verbose: bool = False) -> Summary:
        """Write the summary and the page, print the results and finish W&B, after the last trial."""
        folder, summary = self.folder, self.summary()
        try:  # the files come first, since nobody may be reading the terminal any more
            write_json(folder.summary_file, summary)
            has_page = self.write_page(summary)
        finally:
            if console:
                print_summary(summary, folder.path, console, verbose)
        if has_page:
            (console or log).print(f"Report: {short_path(folder.report_file)}")
        else:
            log.print(f"For report.html, run: ./run_benchmark.sh report {short_path(folder.path)}")
        wandb.finish(summary)
        return summary


def load_summary(folder: Path) -> Summary:
    with reading(folder):
        return RunResults(RunFolder(folder)).summary()
