"""Chooses which of a run's cases to compare, and compares them."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from statistics import geometric_mean
from typing import Any, TypeVar

from shardbench.accuracy import ranges
from shardbench.analysis import fairness
from shardbench.analysis.statistics import is_open, paired_interval, ratio_interval, verdict_of
from shardbench.schema.common_settings import OF_PIPELINES
from shardbench.schema.declare import AUTO
from shardbench.schema.layout import DEGREES
from shardbench.schema.results import CaseResult, Comparison, Interval, OkCase, is_ok
from shardbench.schema.searches import Role, Searches
from shardbench.schema.settings import SCRIPT, VARS, Settings, effect_of

_MOST_PAIRED_IN_FULL = 8  # in a larger group each case meets only the fastest
_DECIDE_THE_KERNELS = ("parameters", "compute_dtype", "attention", "cudnn_attention", "compiled", "quantization")
_DECIDE_THE_SHAPES = ("compile", "batch_size", "tensor_parallel")
_LAYOUT_KEYS = (*DEGREES, *OF_PIPELINES, "batch_size", "checkpoint_impl")
_Item = TypeVar("_Item")


def work_of(settings: Settings) -> dict[str, Any]:
    """The settings that make up the work, whatever the engine."""
    return {key: value for key, value in settings.flat().items() if effect_of(key).changes_work}


def distance(a: dict[str, Any], b: dict[str, Any]) -> int:
    """How many of two cases' settings differ."""
    return sum(a.get(key) != b.get(key) for key in a.keys() | b.keys())


def grouped(items: Iterable[_Item], key: Callable[[_Item], object]) -> list[list[_Item]]:
    groups: dict[str, list[_Item]] = {}
    for item in items:
        groups.setdefault(repr(key(item)), []).append(item)
    return list(groups.values())


def by_model(cases: Iterable[CaseResult]) -> list[list[OkCase]]:
    """The `ok` cases of each source and model, measured ones first."""
    ok = sorted(filter(is_ok, cases), key=lambda case: case.source)
    return grouped(ok, lambda case: (case.source, case.settings.model))


def _engine_choices(case: OkCase) -> dict[str, str]:
    swept = {key: value for key, value in case.variant.items() if key.startswith(f"{case.settings.engine}.")}
    swept |= {VARS + name: value for name, value in case.settings.vars.items()}
    return {"engine": case.settings.engine, "env": case.settings.env, "command": case.settings.command, **swept}


def _engine_or_command(case: OkCase) -> tuple[str, str]:
    return case.settings.engine, case.settings.command


def engine_subject(a: OkCase, b: OkCase) -> list[str]:
    mine, theirs = _engine_choices(a), _engine_choices(b)
    return [key for key in mine | theirs if mine.get(key) != theirs.get(key)]


def _own_layouts(a: OkCase, b: OkCase) -> list[str]:
    """With one `global_batch_size`, each engine may cut the same job up in its own way."""
    if a.settings.global_batch_size == AUTO or a.settings.global_batch_size != b.settings.global_batch_size:
        return []
    return [key for key in _LAYOUT_KEYS if getattr(a.settings, key) != getattr(b.settings, key)]


def _is_a_rival_recipe(a: OkCase, b: OkCase) -> bool:
    own = set(_own_layouts(a, b))
    differing = {key for key, value in work_of(a.settings).items() if work_of(b.settings).get(key) != value}
    return a.settings.engine != b.settings.engine and bool(own) and differing <= own | {"grad_accumulation"}


def _pairs(cases: list[OkCase]) -> Iterator[tuple[OkCase, OkCase, list[str]]]:
    work = {case.id: work_of(case.settings) for case in cases}
    met = set()
    # The same work under other engines, options or environments.
    for group in grouped(cases, lambda case: sorted(work[case.id].items())):
        fastest = max(group, key=lambda case: case.tokens_per_s)
        for a, b in itertools.combinations(group, 2):
            if len(group) <= _MOST_PAIRED_IN_FULL or fastest.id in (a.id, b.id):
                yield a, b, engine_subject(a, b)
        if len(set(map(_engine_or_command, group))) > 1:
            met |= {case.id for case in group}
    # A case with no such partner still stands beside the other engines' in the table, so it meets the nearest.
    for group in by_model(case for case in cases if case.id not in met):
        unequal = set()
        for a in group:
            if rivals := [b for b in group if _engine_or_command(b) != _engine_or_command(a)]:
                b = min(rivals, key=lambda rival: distance(work[a.id], work[rival.id]))
                if (b.id, a.id) not in unequal:
                    unequal.add((a.id, b.id))
                    yield a, b, engine_subject(a, b) + _own_layouts(a, b)
            elif rivals := [b for b in cases if _is_a_rival_recipe(a, b)]:
                b = max(rivals, key=lambda rival: rival.tokens_per_s)
                yield a, b, engine_subject(a, b) + _own_layouts(a, b)
    # A script meets our own loop where that trains a model of its size.
    for a in (case for case in cases if case.settings.command and case.settings.model == SCRIPT):
        for b in (case for case in cases if not case.settings.command and case.source == a.source):
            if a.effective.get("parameters") == b.effective.get("parameters"):
                yield a, b, engine_subject(a, b)
    # Neighbouring values of a swept key, under one engine.
    for key in swept_work(cases):
        for group in along(cases, key):
            neighbours = itertools.pairwise(group)
            yield from ((a, b, [key]) for a, b in neighbours if work[a.id].get(key) != work[b.id].get(key))


def swept_work(cases: list[OkCase]) -> list[str]:
    return list(dict.fromkeys(key for case in cases for key in case.variant if effect_of(key).changes_work))


def along(cases: list[OkCase], key: str) -> list[list[OkCase]]:
    """The groups of cases in which only `key` was varied."""

    def rest(case: OkCase) -> object:
        others = sorted((name, value) for name, value in case.variant.items() if name != key)
        return case.source, case.settings.model, _engine_or_command(case), others

    return [group for group in grouped(cases, rest) if len(group) > 1]


def comparisons(cases: list[OkCase]) -> list[Comparison]:
    return [compare(a, b, subject) for a, b, subject in _pairs(cases)]


def _against_the_first(first: OkCase, *others: OkCase) -> list[Comparison]:
    def varied(other: OkCase) -> list[str]:
        mine, theirs = work_of(first.settings), work_of(other.settings)
        return engine_subject(first, other) + [key for key in mine if mine[key] != theirs.get(key)]

    return [compare(first, other, varied(other)) for other in others]


def comparisons_of_answers(cases: list[OkCase], found: Searches) -> list[Comparison]:
    """Compare a search's engines at an equal value and at their fastest, or a plan's choice with its runners-up."""
    ok = {case.id: case for case in cases}
    if found.plan:
        best = [ok[choice.case] for choice in found.plan.best if choice.case in ok]
        return _against_the_first(*best) if best else []
    key = found.searches[0].key
    answers = [{role: ok[case] for role, case in search.cases.items() if case in ok} for search in found.searches]
    places: dict[Role, str] = {"equal": f"equal {key}", "fastest": "their best"}
    pairs: dict[frozenset[str], Comparison] = {}
    for role, at in places.items():
        in_role = (answer[role] for answer in answers if role in answer)
        for group in grouped(in_role, lambda case: sorted((work_of(case.settings) | {key: 0}).items())):
            for pair in _against_the_first(*sorted(group, key=lambda case: -case.tokens_per_s)):
                sides = frozenset((pair.a, pair.b))
                earlier = pairs.setdefault(sides, replace(pair, at=at))
                if earlier.at != at:
                    pairs[sides] = replace(earlier, at=f"{earlier.at}, which is also their best")
    for answer in answers:
        if "fastest" in answer and "unchunked" in answer:
            (pair,) = _against_the_first(answer["fastest"], answer["unchunked"])
            pairs[frozenset((pair.a, pair.b))] = pair
    return list(pairs.values())


def _compares_engines(subject: Collection[str]) -> bool:
    """Whether only engines, their options or environments were varied. Only such comparisons get extra rounds."""
    return not any(effect_of(key).changes_work for key in subject)


def _speed_ratio(
    a: OkCase, b: OkCase, same_run: bool, compares_engines: bool
) -> tuple[float, Interval | None, int | None]:
    """The speed ratio, its interval, and the number of paired rounds. Launches from two runs are not paired."""
    mine, theirs = ({each.repeat: each.tokens_per_s for each in case.launches if each.tokens_per_s} for case in (a, b))
    planned = min(a.settings.repeats, b.settings.repeats)
    most = min(a.settings.most_repeats, b.settings.most_repeats) if compares_engines else planned
    ratios = [mine[repeat] / theirs[repeat] for repeat in mine if repeat in theirs and repeat <= most]
    if not same_run or len(ratios) < 2:
        speeds_a, speeds_b = list(mine.values()), list(theirs.values())
        return geometric_mean(speeds_a) / geometric_mean(speeds_b), ratio_interval(speeds_a, speeds_b), None
    return geometric_mean(ratios), paired_interval(ratios, planned, most), len(ratios)


def predicted_range(ratio: float, a: CaseResult, b: CaseResult) -> Interval | None:
    """Where the real ratio of two predictions' speeds is likely to lie."""
    if not (a.step_time_s_interval and b.step_time_s_interval):
        return None
    if not (a.step_time_draws and b.step_time_draws and a.settings.device == b.settings.device):
        return ranges.ratio_range(ratio, a.step_time_s_interval, b.step_time_s_interval)
    same_kernels = all(dict(a.effective).get(key) == dict(b.effective).get(key) for key in _DECIDE_THE_KERNELS)
    same_kernels &= all(getattr(a.settings, key) == getattr(b.settings, key) for key in _DECIDE_THE_SHAPES)
    same_kernels &= a.versions.get("transformers", "").split(".")[0] == b.versions.get("transformers", "").split(".")[0]
    return ranges.paired_range(ratio, a.step_time_draws, b.step_time_draws, same_kernels)


def undecided_comparisons(pairs: list[Comparison]) -> list[Comparison]:
    """The fair comparisons that more rounds could decide."""
    return [
        pair for pair in pairs if pair.fair and _compares_engines(pair.subject) and is_open(pair.speed_ratio_interval)
    ]


def compare(a: OkCase, b: OkCase, subject: Collection[str], two_runs: bool = False) -> Comparison:
    """Compare two cases. In a report of several runs, a case's id starts with its run's name and a slash."""
    differences = fairness.differences(a, b, subject)
    fair = all(difference.kind != "unfair" for difference in differences)
    same_run = not two_runs and a.id.rpartition("/")[0] == b.id.rpartition("/")[0]
    ratio, interval, rounds = _speed_ratio(a, b, same_run, _compares_engines(subject))
    reserved_a, reserved_b = a.peak_reserved_bytes, b.peak_reserved_bytes
    stacks_differ = any(difference.key in ("torch", "transformers") for difference in differences)
    predicted = predicted_range(ratio, a, b)
    return Comparison(
        predicted_ratio_interval=predicted,
        a=a.id,
        b=b.id,
        subject=list(subject),
        fair=fair,
        differences=differences,
        faster={1: a.id, -1: b.id, 0: None}[verdict_of(interval or predicted)] if fair else None,
        whole_stacks=stacks_differ and _engine_or_command(a) != _engine_or_command(b),
        speed_ratio=ratio,
        rounds=rounds,
        reserved_ratio=reserved_a / reserved_b if reserved_a and reserved_b else None,
        speed_ratio_interval=interval,
        memory_ratio=a.peak_allocated_bytes / b.peak_allocated_bytes,
        largest_loss_gap=fairness.largest_loss_gap(a, b),
    )
