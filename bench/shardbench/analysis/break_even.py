"""Finds the length at which tensor or sequence parallelism starts to pay, by comparing split and unsplit cases."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardbench.analysis.comparisons import compare, distance, grouped, work_of
from shardbench.analysis.statistics import is_open
from shardbench.schema.layout import ACTIVATION_DEGREES
from shardbench.schema.naming import label_without
from shardbench.schema.records import Finding, Holder
from shardbench.schema.results import (
    BreakEven,
    CaseResult,
    Comparison,
    OkCase,
    SplitPart,
    SplitRow,
    SplitSavings,
    Undivided,
    is_ok,
)

_LAYOUT_KEYS = (*ACTIVATION_DEGREES, "batch_size", "grad_accumulation")
SAME_MEMORY = 0.005
_MOST_NAMED = 3
_PEAK_MOVED_FRAC = 0.25  # of a split peak's activations, held by modules that hold nothing at the unsplit peak


class _Pair(NamedTuple):
    split: CaseResult
    unsplit: CaseResult

    @property
    def ok(self) -> tuple[OkCase, OkCase] | None:
        return (self.split, self.unsplit) if is_ok(self.split) and is_ok(self.unsplit) else None

    @property
    def row(self) -> SplitRow:
        memory = speed = None
        if ok := self.ok:
            memory, speed = (
                ok[0].peak_allocated_bytes / ok[1].peak_allocated_bytes,
                ok[0].tokens_per_s / ok[1].tokens_per_s,
            )
        return SplitRow(self.split.settings.seq_len, self.split.id, self.unsplit.id, memory, speed)

    @property
    def is_needed(self) -> bool:
        return (self.split.status, self.unsplit.status) == ("ok", "oom")

    @property
    def saves_memory(self) -> bool:
        return self.is_needed or (self.row.memory_ratio or 1) < 1 - SAME_MEMORY

    @property
    def _comparison(self) -> Comparison | None:
        ok = self.ok
        return ok and compare(*ok, [key for key in _LAYOUT_KEYS if len({getattr(c.settings, key) for c in ok}) > 1])

    @property
    def is_faster(self) -> bool:
        """Whether the split case is faster. A measured gain counts only if its interval excludes 1."""
        if self.split.source == "predicted":
            return (self.row.speed_ratio or 0) > 1
        return bool((result := self._comparison) and result.faster == self.split.id)

    @property
    def is_too_close(self) -> bool:
        return self.split.source == "measured" and bool(
            (result := self._comparison) and is_open(result.speed_ratio_interval)
        )


def _pairs(cases: list[CaseResult]) -> Iterator[_Pair]:
    def job(case: CaseResult) -> object:
        work = work_of(case.settings) | dict.fromkeys(_LAYOUT_KEYS)
        return case.settings.engine, case.settings.env, sorted(work.items())

    for related in grouped((case for case in cases if case.status in ("ok", "oom") and not case.settings.command), job):
        unsplit = [(case, case.settings.flat()) for case in related if case.settings.layout.per_stage == 1]
        for case in (case for case in related if unsplit and case.settings.layout.per_stage > 1):
            own = case.settings.flat()
            yield _Pair(case, min(unsplit, key=lambda other: distance(own, other[1]))[0])


def _shortest_length_where(pairs: list[_Pair], holds: Callable[[_Pair], bool]) -> int | None:
    longest = list(itertools.takewhile(holds, reversed(pairs)))
    return longest[-1].split.settings.seq_len if longest else None


def _activations(case: OkCase) -> Counter[str | None]:
    sizes: Counter[str | None] = Counter()
    for holder in (holder for holder in case.peak_holders or [] if holder["part"] == "activations"):
        sizes[holder["module"]] += holder["bytes"]
    return sizes


def _undivided(split: OkCase, unsplit: OkCase) -> Undivided | None:
    """Separate the activations that the split divided from those that stayed whole, by solving for both."""
    mine, theirs, degree = split.memory_split_bytes, unsplit.memory_split_bytes, split.settings.layout.per_stage
    if not mine or not theirs:
        return None
    samples = split.settings.batch_size / unsplit.settings.batch_size
    whole = round((degree * mine.activations - samples * theirs.activations) / (degree - 1))
    whole = min(max(0, whole), mine.activations)
    parts: dict[SplitPart, int] = {"state": mine.parameters + mine.gradients + mine.optimizer_state}
    parts |= {"divided": mine.activations - whole, "whole": whole, "gathered": mine.gathered}
    before, after = _activations(unsplit), _activations(split)
    named = [
        Holder(bytes=size, part="activations", module=module, where=None)
        for module, size in after.most_common()
        if module and 0.01 * mine.activations < size <= whole and size > 0.75 * samples * before[module] > 0
    ]
    moved = sum(size for module, size in after.items() if not before[module]) > _PEAK_MOVED_FRAC * mine.activations
    ratio = split.peak_allocated_bytes / unsplit.peak_allocated_bytes
    return Undivided(split.settings.seq_len, ratio, parts, named[:_MOST_NAMED], moved)


def _savings(plain: list[_Pair], checkpointed: list[_Pair]) -> SplitSavings | None:
    """The memory saved by the split, by checkpointing and by both, at the longest length where all four fit."""
    without, with_it = ({p.split.settings.seq_len: p.ok for p in pairs if p.ok} for pairs in (plain, checkpointed))
    if not (length := max(without.keys() & with_it.keys(), default=0)):
        return None
    split, base, both, alone = (case.peak_allocated_bytes for case in (*without[length], *with_it[length]))
    return SplitSavings(length, base, base - split, base - alone, base - both)


def break_even(cases: list[CaseResult]) -> list[BreakEven]:
    """One entry for each set of split cases in which only `seq_len` was varied."""

    def sweep_key(pair: _Pair, *ignored: str) -> tuple[str, str]:
        unused = [key for key in ACTIVATION_DEGREES if getattr(pair.split.settings, key) == 1]
        return pair.split.source, label_without(pair.split.label, "seq_len", "target_len", *unused, *ignored)

    groups = [
        sorted(group, key=lambda pair: pair.split.settings.seq_len) for group in grouped(_pairs(cases), sweep_key)
    ]
    plain = {
        sweep_key(g[0], "activation_checkpointing"): g
        for g in groups
        if not g[0].split.settings.activation_checkpointing
    }
    entries = []
    for pairs in groups:
        first, both_ok = pairs[0], [ok for pair in pairs if (ok := pair.ok)]
        answered = [pair for pair in pairs if "ok" in (pair.split.status, pair.unsplit.status)]
        twins = plain.get(sweep_key(first, "activation_checkpointing"), [])
        entry = BreakEven(
            label=sweep_key(first)[1],
            source=first.split.source,
            degree=first.split.settings.layout.per_stage,
            rows=[pair.row for pair in pairs],
            saves_memory_from=_shortest_length_where(answered, lambda pair: pair.saves_memory),
            faster_from=_shortest_length_where([pair for pair in pairs if pair.ok], lambda pair: pair.is_faster),
            needed_from=_shortest_length_where(answered, lambda pair: pair.is_needed),
            undivided=_undivided(*both_ok[-1]) if both_ok else None,
            savings=_savings(twins, pairs) if first.split.settings.activation_checkpointing else None,
        )
        entries.append(entry)
    return entries


def findings(cases: list[CaseResult]) -> Iterator[tuple[str, Finding]]:
    """Flag each split that is no faster, and costs a greater share of the speed than it saves of the memory."""
    for pair in _pairs(cases):
        memory, speed = pair.row.memory_ratio, pair.row.speed_ratio
        if (pair.split.status, pair.unsplit.status) == ("oom", "ok"):
            message = "The split runs out of memory where the unsplit case does not."
        elif not memory or not speed or (speed > 1 and not pair.is_too_close):
            continue
        elif not pair.saves_memory or (memory > speed and not pair.is_too_close):
            message = f"The split has {speed:.2f}x the speed of the unsplit case, in {memory:.2f}x its memory."
        else:
            continue
        advice = "At this length, use a lower degree or none."
        yield pair.split.id, Finding(code="parallelism_does_not_pay", message=message, advice=advice)
