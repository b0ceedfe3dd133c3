"""Matches the cases of two runs, and finds where the second is worse."""

from dataclasses import dataclass

from shardbench.analysis.comparisons import compare, distance, engine_subject
from shardbench.schema.commands import script_name
from shardbench.schema.results import CaseResult, Comparison, OkCase, is_ok


@dataclass(frozen=True)
class Limits:
    """How much worse a case may get, as fractions. None is no limit."""

    slowdown: float | None = None
    memory_growth: float | None = None
    accepts_changed_work: bool = False

    @property
    def are_set(self) -> bool:
        return (self.slowdown, self.memory_growth) != (None, None)


@dataclass(frozen=True)
class Match:
    before: CaseResult
    after: CaseResult | None
    pair: Comparison | None  # after over before, where both are ok

    @property
    def slowdown_is_certain(self) -> bool:
        """Whether it is slower beyond the launches' noise, or with one launch in every step. Predictions have none."""
        if self.pair and self.pair.speed_ratio_interval:
            return self.pair.speed_ratio_interval[1] < 1
        was, now = self.before.step_time_range_s, self.after and self.after.step_time_range_s
        return self.before.source == "predicted" or bool(was and now and now[0] > was[1])

    def regression(self, limits: Limits) -> str | None:
        """Say what got worse beyond its limit, or why the case cannot be checked."""
        if self.before.status != "ok" or not limits.are_set:
            return None
        if self.after is None or self.pair is None:
            return f"it is now {self.after.status if self.after else 'missing'}"
        if not (self.pair.fair or limits.accepts_changed_work):
            changed = ", ".join(each.key for each in self.pair.differences if each.kind == "unfair")
            return f"the work differs in {changed}. If that is intended, add --accept-changed-work"
        found = (
            [f"{1 - self.pair.speed_ratio:.1%} slower"] if self._is_slower(limits) and self.slowdown_is_certain else []
        )
        growths = {"memory": self.pair.memory_ratio, "reserved memory": self.pair.reserved_ratio or 1}
        grown = (
            name for name in growths if limits.memory_growth is not None and growths[name] > 1 + limits.memory_growth
        )
        found += [f"{growths[name] - 1:.1%} more {name}" for name in grown][:1]
        return " and ".join(found) or None

    def _is_slower(self, limits: Limits) -> bool:
        return bool(self.pair and limits.slowdown is not None and self.pair.speed_ratio < 1 - limits.slowdown)

    def doubt(self, limits: Limits) -> str | None:
        """Say that it was slower beyond the limit, where that may be noise."""
        if not (self.pair and self._is_slower(limits)) or self.slowdown_is_certain:
            return None
        return f"It was {1 - self.pair.speed_ratio:.1%} slower, which is inside the noise. Add repeats to be sure."


def fails(matches: list[Match], limits: Limits) -> bool:
    """Whether a case has regressed, or no case trained in both runs, so that nothing was checked."""
    return limits.are_set and (
        not any(each.pair for each in matches) or any(each.regression(limits) for each in matches)
    )


def _subject(a: OkCase, b: OkCase) -> list[str]:
    """The keys that two runs may differ in on purpose: the engine, its options and its environment."""
    mine, theirs = a.settings.flat(), b.settings.flat()
    options = [key for key in mine if key in theirs and key.startswith(f"{a.settings.engine}.")]
    return engine_subject(a, b) + [key for key in options if mine[key] != theirs[key]]


def _runs(case: CaseResult) -> str:
    return script_name(case.settings.command) if case.settings.command else case.settings.engine


def match(before: list[CaseResult], after: list[CaseResult]) -> list[Match]:
    """Pair each case with at most one case of the same model, the most similar pairs first.

    Engines are matched with each other only when the runs have none in common: otherwise one has gone missing.
    """
    across_engines = set(map(_runs, before)).isdisjoint(map(_runs, after))
    was, now = ([case.settings.flat() for case in cases] for cases in (before, after))
    candidates = sorted(
        (distance(was[i], now[j]), i, j)
        for i, old in enumerate(before)
        for j, new in enumerate(after)
        if old.settings.model == new.settings.model and (across_engines or _runs(old) == _runs(new))
    )
    partners: dict[int, int] = {}
    taken = set()
    for _, i, j in candidates:
        if i not in partners and j not in taken:
            partners[i] = j
            taken.add(j)
    matches = []
    for i, old in enumerate(before):
        new = after[partners[i]] if i in partners else None
        pair = compare(new, old, _subject(new, old), two_runs=True) if new and is_ok(old) and is_ok(new) else None
        matches.append(Match(old, new, pair))
    return matches
