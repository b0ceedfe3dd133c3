"""Trains a few cases on this machine's GPU, and predicts the same.

It runs in the user's own Python with no network, so it and all that it imports need the standard library alone.
"""

import argparse
import shutil
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from shardbench.accuracy import standalone
from shardbench.accuracy.fit_rates import with_driver_facts
from shardbench.accuracy.scoring import real_run, row_of
from shardbench.accuracy.selfcheck_cases import LOSS_CHECK, NAMES, cases_for, loss_cases
from shardbench.accuracy.selfcheck_report import CheckedCase, LossCheck, Selfcheck, markdown, write_runs_file
from shardbench.analysis.fairness import mismatched_losses
from shardbench.analysis.trial_result import trial_result
from shardbench.launch.bare import BareLauncher
from shardbench.schema.calibration import GpuFacts
from shardbench.schema.common_settings import VIRTUAL
from shardbench.schema.declare import AUTO
from shardbench.schema.errors import BadInput, SetupFailed
from shardbench.schema.json_files import RecordReader, read_json, to_json, write_json, write_text
from shardbench.schema.records import Outcome, RankRecords, StoredCase, TrialRecords
from shardbench.schema.results import Result
from shardbench.schema.settings import Settings
from shardbench.schema.spec import Spec, TrialFiles
from virtual_gpu.costs.cards import Card, matching_card

_WHOLE_S, _CASE_S = 570, 120
_NOT_RUN: Any = "not run"  # a status that only selfcheck has


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shardbench selfcheck", description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, metavar="DIR", help="the folder for the results, or one to finish")
    parser.add_argument("--python", default=AUTO, metavar="PATH", help="one with torch and transformers")
    parser.add_argument("--device", default="cuda", help="virtual:CARD takes the GPU's place, to try the command")
    parser.add_argument("--only", action="append", choices=NAMES, metavar="CASE", help=", ".join(NAMES))
    return parser


def _begun(out: Path) -> tuple[GpuFacts, bool] | None:
    """The GPU on which an existing folder was started, and whether that was a virtual stand-in."""
    if not (out / "gpu.json").exists():
        return None
    stored = read_json(out / "gpu.json")
    return GpuFacts(**stored["gpu"]), stored["stand_in"]


def _sees_gpu(launcher: BareLauncher, gpu: GpuFacts) -> bool:
    try:
        return launcher.facts().name == gpu.name
    except SetupFailed:
        return False


def _result(files: TrialFiles, settings: Settings, failure: str | None) -> Result:
    """Analyse one rank's records as any trial's are. `failure` is how its process ended, if badly."""
    rank, records = RankRecords(), RecordReader(files.records(0)).read()
    for record in records:
        vars(rank).get(record["event"], []).append(record)
    outcome = Outcome(status="ok", launch="plain", exit=None, wall_s=0)
    if rank.failed:
        outcome = replace(outcome, status=rank.failed[0]["status"], reason=rank.failed[0]["reason"])
    elif not rank.finished:
        outcome = replace(outcome, status="crashed" if records else _NOT_RUN, reason=failure)
    result = trial_result(TrialRecords(StoredCase("", settings, {}, None), 0, [rank], outcome))
    return replace(result, curve=[], settings=None)


class _Check:
    def __init__(self, launcher: BareLauncher, out: Path) -> None:
        self._launcher, self._out, self._deadline = launcher, out, time.monotonic() + _WHOLE_S
        if begun := _begun(out):
            self.gpu, self.stand_in = begun
            self._may_train = bool(launcher.stand_in) == self.stand_in and _sees_gpu(launcher, self.gpu)
            return
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise BadInput(f"{out} holds other files. Choose another --out.")
        self.gpu, self.stand_in, self._may_train = launcher.facts(), bool(launcher.stand_in), True
        out.mkdir(parents=True, exist_ok=True)
        write_json(out / "gpu.json", {"gpu": self.gpu, "stand_in": self.stand_in})

    def side(self, name: str, settings: Settings, card: Card | None = None) -> Result:
        """Train a case, or with `card` predict it. An answer that is already in the folder is reused."""
        files = TrialFiles(self._out / name / ("predicted" if card else "real"))
        # A stand-in computes no losses, which in a measured run would mean that training had diverged.
        analysed_as = replace(settings, device=VIRTUAL) if self.stand_in and not card else settings
        side = _result(files, analysed_as, "it was not reached")
        if side.status in ("ok", "oom") or not (card or self._may_train):
            return side
        if (left_s := self._deadline - time.monotonic()) <= 0:
            return Result(status=_NOT_RUN, reason="the ten minutes were up: repeat the command with the same --out")
        print(f"{'Predicting' if card else 'Training'} {name}", file=sys.stderr, flush=True)
        shutil.rmtree(files.folder, ignore_errors=True)
        files.folder.mkdir(parents=True)
        Spec(settings, card=asdict(card) if card else None).write(files.spec)
        if settings.command:
            failure = self._launcher.run_command(files.folder, min(left_s, _CASE_S))
        else:
            failure = self._launcher.run("predict" if card else "train", files.folder, min(left_s, _CASE_S), card=card)
        return _result(files, analysed_as, failure)

    def losses(self) -> LossCheck | None:
        """Train one model under two engines. A stand-in computes no losses, so it has nothing to check."""
        cases = loss_cases(self.gpu)
        if self.stand_in or len(cases) < 2:
            return None
        a, b = (self.side(f"{LOSS_CHECK}-{case.engine}", case) for case in cases)
        gaps = [abs(x - y) for x, y in zip(a.losses, b.losses, strict=False) if x is not None and y is not None]
        within = bool(gaps) and not mismatched_losses(a, b, cases[0].precision)
        return LossCheck([case.engine for case in cases], len(gaps), max(gaps, default=None), within)


def _selfcheck(options: argparse.Namespace) -> bool:
    cards, device = standalone.known_cards(), options.device.lower()
    stand_in = standalone.stand_in_for(device, cards)
    out = (options.out or Path(f"selfcheck-{time.strftime('%Y-%m-%d_%H%M%S')}")).absolute()
    begun = _begun(out)
    named = shutil.which(options.python) or options.python
    python = standalone.python_to_use(device, named, begun and VIRTUAL + standalone.card_name(cards, begun[0]))
    check = _Check(BareLauncher(python, stand_in), out)
    gpu, wanted = check.gpu, options.only or NAMES
    matched, name = matching_card(cards, gpu.name), standalone.card_name(cards, gpu)
    card = cards[name] if matched else with_driver_facts(cards[name], gpu)
    cases = {key: settings for key, settings in cases_for(gpu, python).items() if key in wanted}
    if not cases and LOSS_CHECK not in wanted:
        raise BadInput(f"{' and '.join(wanted)} cannot run on the {gpu.name} with {python}.")
    real = {key: check.side(key, settings) for key, settings in cases.items()}  # first, while the GPU is there
    losses = check.losses() if LOSS_CHECK in wanted else None
    done = []
    for key, settings in cases.items():
        virtual = replace(settings, device=VIRTUAL + name)
        predicted = check.side(key, virtual, card)
        scored = row_of(real_run(key, "selfcheck", gpu.name, virtual, real[key]), predicted, virtual, key)
        done.append(CheckedCase(key, settings.flat(), real[key], predicted, scored))
    found = Selfcheck(gpu, check.stand_in, name, bool(matched), done, losses)
    write_runs_file(out, found)
    write_json(out / "selfcheck.json", found)
    details = (
        f"\n<details><summary>Every figure and setting</summary>\n\n```json\n{to_json(found)}\n```\n\n</details>\n"
    )
    write_text(out / "selfcheck.md", (markdown(found) + details).replace(str(Path.home()), "~"))
    print(f"\n{markdown(found)}\nTo attach to a bug report: {out / 'selfcheck.md'}")
    if not check.stand_in and any(case.real.status == "ok" for case in done):
        first = "" if matched else ", once `calibrate` has described this GPU"
        print(f"To score it with `validate`{first}: {out / 'runs.csv'}")
    return (not losses or losses.within_the_allowance) and all(
        side.status in ("ok", "oom") for case in done for side in (case.real, case.predicted)
    )


def main(arguments: list[str]) -> int:
    return standalone.exit_status(lambda: _selfcheck(_parser().parse_args(arguments)))
