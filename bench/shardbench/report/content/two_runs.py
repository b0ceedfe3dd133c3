"""What `compare` says of two runs, case by case."""

from shardbench.analysis.regressions import Limits, Match
from shardbench.report import units
from shardbench.report.content import verdict
from shardbench.report.content.model import Row
from shardbench.schema.results import CaseResult, Comparison, DifferenceKind, is_ok


def _figures(case: CaseResult | None) -> str:
    if case is None or case.status != "ok":
        return case.status if case else "missing"
    return f"{units.rate(case.tokens_per_s)}, {units.size(case.peak_allocated_bytes)}"


def _changes(pair: Comparison, kind: DifferenceKind) -> str:
    return ", ".join(f"{each.key} went from {each.b} to {each.a}" for each in pair.differences if each.kind == kind)


def side_by_side(matches: list[Match], cases_in_b: int, limits: Limits) -> tuple[list[Row], list[str]]:
    """A row for each case of the first run, and the sentences that go under them."""
    rows, sentences, speed = [], [], units.speed_unit(each.before for each in matches)
    columns = ["speed", "memory", *(["reserved"] if any(each.before.peak_reserved_bytes for each in matches) else [])]
    for each in matches:
        changes = ["-"] * len(columns)
        if each.pair and each.after and is_ok(each.after) and is_ok(each.before):
            ratios = (each.pair.speed_ratio, each.pair.memory_ratio, each.pair.reserved_ratio)[: len(columns)]
            is_judged = each.pair.fair or limits.accepts_changed_work
            changes = ["not fair" if not is_judged else f"{ratio - 1:+.1%}" if ratio else "-" for ratio in ratios]
            said = []
            if not each.pair.fair:
                said.append(f"The two runs of {each.before.label} did different work: {_changes(each.pair, 'unfair')}.")
            elif not any(other.regression(limits) for other in matches):  # or `against_limits` gives the verdict
                said.append(verdict.comparison(each.pair, each.after, each.before, runs=(" (B)", " (A)")))
            if varied := _changes(each.pair, "subject"):
                said.append(f"For {each.before.label}, {varied}.")
            sentences += [" ".join(said)] if said else []
        label = each.before.label + (" (predicted)" if each.before.source == "predicted" else "")
        sides = {f"A: {speed}, peak": _figures(each.before), f"B: {speed}, peak": _figures(each.after)}
        rows.append({"case": label} | sides | dict(zip(columns, changes, strict=True)))
    if unmatched := cases_in_b - sum(each.after is not None for each in matches):
        sentences.append(f"{units.count(unmatched, 'case')} of B had no matching case in A.")
    return rows, sentences


def against_limits(matches: list[Match], limits: Limits) -> list[str]:
    if worse := [f"Regression in {m.before.label}: {why}." for m in matches if (why := m.regression(limits))]:
        return worse
    unchecked = sum(each.pair is None for each in matches)
    if unchecked == len(matches):
        if any(each.after and is_ok(each.after) for each in matches):
            return [
                "A trained none of these cases, so nothing was compared and the check fails. Use B as the baseline."
            ]
        return ["Neither run trained any of these cases, so the check fails. Each run's report gives the reasons."]
    left_out = f" That leaves out {units.count(unchecked, 'case')} that did not train in A." if unchecked else ""
    named = {"in speed": limits.slowdown, "in memory": limits.memory_growth}
    beyond = " or ".join(f"{limit * 100:g}% {what}" for what, limit in named.items() if limit is not None)
    beyond = f"{limits.slowdown * 100:g}%" if limits.slowdown and limits.slowdown == limits.memory_growth else beyond
    doubts = [f"{each.before.label}: {doubt}" for each in matches if (doubt := each.doubt(limits))]
    return [f"No regression beyond {beyond}.{left_out}", *doubts]
