"""A run folder. docs/results.md describes its files."""

import contextlib
import functools
import hashlib
import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

from shardbench.schema import naming
from shardbench.schema.common_settings import MOST_RANKS, MOST_REPEATS
from shardbench.schema.credentials import Masks, replace_known
from shardbench.schema.declare import chosen
from shardbench.schema.errors import BadInput
from shardbench.schema.json_files import RecordReader, read_json, to_json, write_json
from shardbench.schema.records import Outcome, RankRecords, StoredCase, TrialRecords
from shardbench.schema.results import FORMAT, RunInfo
from shardbench.schema.searches import Searches
from shardbench.schema.settings import Case, Settings, WandbSettings, effect_of
from shardbench.schema.spec import Spec, TrialFiles

_Read = TypeVar("_Read")
_OF_BAD_VALUES = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
# A resumed search keeps its limit, and the values that an earlier release gave to `auto`.
_KEPT_ON_RESUMING = ("max_repeats", "microbatches", "outside_allocator_mib")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Files can hold anything by the time they are read again. What that breaks is bad input, not a crash."""
    try:
        yield
    except _OF_BAD_VALUES as error:
        cause = " ".join(str(error).split("\n")[:3]).partition("[type=")[0].strip()  # pydantic lists every fault
        raise BadInput(f"{path} is damaged, or is not shardbench's ({type(error).__name__}: {cause}).") from error
    except (IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise BadInput(f"{error.filename or path} cannot be used: {error.strerror}.") from error


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def _checked(kind: type[_Read], value: object) -> _Read:
    return cast(_Read, _adapter(kind).validate_python(value))


class Trial(TrialRecords):
    """A trial's records, which follow its files."""

    def __init__(self, case: StoredCase, repeat: int, folder: Path) -> None:
        self.files = files = TrialFiles(folder)
        self._readers: list[RecordReader] = []
        outcome = _checked(Outcome, read_json(files.outcome)) if files.outcome.exists() else None
        super().__init__(case, repeat, [], outcome)
        self._follow(range(1) if case.settings.command else case.settings.recorded_ranks)

    def _follow(self, ranks: range) -> None:
        for rank in ranks[len(self.ranks) : MOST_RANKS]:
            self._readers.append(RecordReader(self.files.records(rank)))
            self.ranks.append(RankRecords())

    def refresh(self) -> None:
        if (
            self.case.settings.command and not self.case.settings.virtual
        ):  # whose launcher decides how many ranks there are
            self._follow(range(1 + max(self.files.ranks_seen(), default=0)))
        for reader, rank in zip(self._readers, self.ranks, strict=True):
            for record in reader.read():
                vars(rank).get(record["event"], []).append(record)
        if self.ranks[0].joined:
            self._follow(self.settings.recorded_ranks)

    @property
    def torn(self) -> list[str]:
        """The files that end in half a line."""
        return [
            self.files.records(rank).name
            for rank, reader in zip(self.by_rank, self._readers, strict=True)
            if reader.torn
        ]

    @functools.cached_property
    def attempt(self) -> str:
        """A token that tells this launch from an earlier one in the same folder."""
        return self.files.attempt.read_text(errors="replace") if self.files.attempt.exists() else ""

    def begin(self) -> None:
        self.files.folder.mkdir(parents=True)
        self.files.attempt.write_text(secrets.token_hex(4))


def _read_trial(case: StoredCase, repeat: int, folder: Path) -> Trial:
    with reading(folder):
        trial = Trial(case, repeat, folder)
        trial.refresh()
        if trial.outcome and trial.outcome.status == "ok":
            for rank, records in trial.by_rank.items():
                fewest = case.settings.warmup_steps + 1 if case.settings.command else case.settings.total_steps
                if not fewest <= len(records.step) <= case.settings.total_steps or not records.inspected:
                    raise ValueError(f"{trial.files.records(rank).name} lacks some of its records")
    return trial


def _stored_case(case: dict[str, Any]) -> StoredCase:
    # A run that does not name max_repeats could add no rounds.
    settings = Settings.from_flat({"max_repeats": case["settings"].get("repeats", Settings.repeats)} | case["settings"])
    ranks = settings.layout.ranks if settings.command else settings.world_size
    if not (0 < ranks <= MOST_RANKS and 0 < settings.repeats <= settings.most_repeats < 2 * MOST_REPEATS):
        raise ValueError(f"{case['id']} has an impossible world_size or repeats")
    for key in case["variant"]:
        effect_of(key)  # which fails on a key that no setting has
    return StoredCase(case["id"], settings, case["variant"], case["refusal"])


def _masked_run(stored: dict[str, Any], masks: Masks) -> dict[str, Any]:
    """The contents of run.json without credentials, which the first release of format 1 wrote as they were given."""
    cases = [case | {"settings": masks.settings(case["settings"])} for case in stored["cases"]]
    in_ids = {naming.safe_name(value): mask for value, mask in masks.of_value.items() if naming.safe_name(value)}
    for case in cases:
        if not re.fullmatch(r"\w[\w.~-]{0,200}", case["id"]):  # it becomes a folder's name
            raise ValueError(f"a case has the id {case['id']!r}")
        case["variant"] = {key: masks.of_value.get(text) or masks.text(text) for key, text in case["variant"].items()}
        case["id"] = replace_known(case["id"], in_ids)
    request = stored.get("request")
    request = request and request | {"cases": list(map(masks.settings, request["cases"]))}
    return stored | {"cases": cases, "request": request, "command": masks.words(stored["command"])}


def _masked_texts(value: Any, masks: Masks) -> Any:
    if isinstance(value, dict):
        return {key: _masked_texts(item, masks) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked_texts(item, masks) for item in value]
    return masks.text(value) if isinstance(value, str) else value


def _mask_failure(trial: Trial, masks: Masks) -> Trial:
    if outcome := trial.outcome:
        reason, output = (text and masks.text(text) for text in (outcome.reason, outcome.output))
        trial.outcome = replace(outcome, reason=reason, output=output)
    return trial


def _vacated(folder: Path) -> Path:
    """Set aside what an interrupted attempt left in the folder, with its logs."""
    if folder.exists():
        folder.rename(folder.with_name(f"{folder.name}.interrupted-{secrets.token_hex(4)}"))
    return folder


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.warnings: list[str] = []  # about the trials that `finished_trials` last read
        try:
            with reading(path / "run.json"):
                stored = read_json(self.path / "run.json")
                if (number := stored["format"]) > FORMAT:
                    raise BadInput(f"{path} has format {number}. This shardbench reads up to format {FORMAT}: upgrade.")
                self._masks = Masks(case["settings"] for case in stored["cases"])
                self._stored, stored = stored, _masked_run(stored, self._masks)
                self.run, self.request = _checked(RunInfo, stored), stored.get("request")
                self.cases = list(map(_stored_case, stored["cases"]))
                self._folders: dict[str, str] = {
                    case.id: written["id"] for case, written in zip(self.cases, self._stored["cases"], strict=True)
                }
                self.wandb = WandbSettings(**stored["wandb"])
        except OSError as error:
            raise BadInput(f"{path} is not a run folder: run.json cannot be read ({error.strerror}).") from error

    def set_cases(self, cases: list[Case], variants: list[dict[str, str]]) -> None:
        ids = naming.case_ids([case.settings for case in cases], variants)
        named = zip(ids, variants, cases, strict=True)
        stored = [StoredCase(case_id, case.settings, variant, case.refusal) for case_id, variant, case in named]
        if len(self.cases) == len(stored):
            kept = ({key: getattr(case.settings, key) for key in _KEPT_ON_RESUMING} for case in self.cases)
            stored = [replace(case, settings=replace(case.settings, **next(kept))) for case in stored]
        if self.cases and self.cases != stored:
            raise BadInput(
                f"{self.path} holds a search that reached another answer than this one. Choose another --out."
            )
        self.cases = stored
        if not self._folders:
            write_json(self.path / "run.json", self._stored | {"cases": stored}, durably=True)

    def write_searches(self, found: Searches) -> None:
        write_json(self.path / "searches.json", found)

    def read_searches(self) -> Searches:
        with reading(path := self.path / "searches.json"):
            found = _masked_texts(read_json(path), self._masks) if path.exists() else {}
            return _checked(Searches, found)

    @property
    def holds_credentials(self) -> bool:
        """Whether run.json has unmasked credentials, which only an earlier release wrote."""
        return bool(self._masks.of_value)

    @property
    def summary_file(self) -> Path:
        return self.path / "summary.json"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    def _folder_of(self, case: StoredCase) -> Path:
        """The folder is named by the case's id as it was written, before any credential in it was masked."""
        return self.path / "trials" / self._folders.get(case.id, case.id)

    def trial(self, case: StoredCase, repeat: int) -> Trial:
        return _mask_failure(_read_trial(case, repeat, self._folder_of(case) / str(repeat + 1)), self._masks)

    def new_trial(self, case: StoredCase, repeat: int) -> Trial:
        return Trial(case, repeat, _vacated(self._folder_of(case) / str(repeat + 1)))

    def probe(self, label: str, settings: Settings) -> Trial:
        """The finished probe with these settings, or a new one."""
        name, probes = naming.safe_name(label), self.path / "probes"
        digest = hashlib.sha256(to_json(sorted(settings.flat().items())).encode()).hexdigest()[:8]
        # Also found by its name and what it was told, since the digest changes whenever a release adds a setting.
        for spec in (*probes.glob(f"{name}_*/1/spec.json"), *probes.glob(f"*_{digest}/1/spec.json")):
            with contextlib.suppress(BadInput), reading(spec):
                case = StoredCase(spec.parents[1].name, settings, {}, None)
                told = Spec.read(spec).settings
                if not settings.command:  # our loop's probes had no `microbatches` before there were pipelines
                    told = replace(told, microbatches=chosen(told.microbatches, 1))
                if told == settings and (trial := _read_trial(case, 0, spec.parent)).outcome:
                    return trial
        case = StoredCase(f"{name}_{digest}", settings, {}, None)
        return Trial(case, 0, _vacated(probes / case.id / "1"))

    def finished_repeats(self, case: StoredCase) -> list[int]:
        folder = self._folder_of(case)
        return [n for n in range(case.settings.most_repeats) if TrialFiles(folder / str(n + 1)).outcome.exists()]

    def finished_trials(self) -> Iterator[Trial]:
        """A damaged trial counts as unfinished, so that it costs no other its figures and a resumed run redoes it."""
        self.warnings = []
        for case in self.cases:
            for repeat in self.finished_repeats(case):
                try:
                    trial = self.trial(case, repeat)
                except BadInput as error:
                    self.leave_out(error)
                    continue
                place = trial.files.folder.relative_to(self.path)
                self.warnings += [f"{place / name} ends in a torn line, which is left out." for name in trial.torn]
                yield trial

    def cards(self) -> dict[str, dict[str, Any]]:
        """The GPU model that each virtual device stood for, in the finished trials and probes."""
        found = {}
        for path in self.path.glob("*/*/*/spec.json"):
            with contextlib.suppress(BadInput), reading(path):  # such a trial is left out, and done again
                if TrialFiles(path.parent).outcome.exists() and (spec := Spec.read(path)).card:
                    found[spec.settings.device] = dict(spec.card)
        return found

    def leave_out(self, damage: BadInput) -> None:
        said = str(damage).replace(f"{self.path}/", "")
        self.warnings.append(f"{said} It is left out, and resuming the run does it again.")
