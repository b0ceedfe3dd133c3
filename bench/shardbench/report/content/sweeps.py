"""What a sweep shows beyond its table: likely ranges, offloading, the cost of training, and scaling."""

from collections.abc import Iterable, Sequence

from shardbench.accuracy.ranges import COVERAGE
from shardbench.analysis.comparisons import grouped
from shardbench.analysis.scaling import PARTS
from shardbench.report import units
from shardbench.report.content.break_even import break_even_section, savings_text
from shardbench.report.content.model import Row, Section
from shardbench.schema.declare import AUTO
from shardbench.schema.results import CaseResult, Offloading, Scaling, Summary
from shardbench.schema.searches import Choice


def sweep_sections(summary: Summary) -> list[Section]:
    cases = {case.id: case for case in summary.cases}
    found = [_offloading(pairs, cases) for pairs in grouped(summary.offloading, lambda pair: cases[pair.case].source)]
    costed = [case for case in summary.cases if case.train_time_s and not summary.plan]
    found += map(_training_costs, grouped(costed, lambda case: case.source))
    found += [break_even_section(entry, cases) for entry in summary.break_even]
    return found + [_scaling(entry) for entry in summary.scaling]


def likely_speeds(tokens_per_s: float | None, step_time_s: float | None, seconds: tuple[float, float] | None) -> str:
    """The range of speeds that goes with a range of step times."""
    tokens = (tokens_per_s or 0) * (step_time_s or 0)
    return units.between(seconds and (tokens / seconds[1], tokens / seconds[0]), units.rate)


def never_checked(traits: Iterable[Iterable[str] | None]) -> list[str]:
    named = ", ".join(dict.fromkeys(trait for each in traits for trait in each or []))
    return [f"The range is wider because no real run that we have checked has these features: {named}."] * bool(named)


def ranges_section(cases: Sequence[CaseResult]) -> Section:
    rows = [
        {
            "case": case.label,
            units.speed_unit(cases): likely_speeds(case.tokens_per_s, case.step_time_s, case.step_time_s_interval),
            "step time": units.between(case.step_time_s_interval, units.duration),
            "reserved": units.between(case.peak_reserved_bytes_interval, units.size),
        }
        for case in cases
    ]
    basis = f"Each range holds {COVERAGE:.0%} of our errors on the most similar real runs: see docs/accuracy.md."
    return Section(
        "Likely ranges", "predicted", rows, [basis, *never_checked(case.unchecked for case in cases)], is_detail=True
    )


def cost_cells(of: Choice | CaseResult) -> Row:
    hours = {"training time": units.hours(of.train_time_s)} if of.train_time_s else {}
    return hours | ({} if of.train_cost is None else {"cost": units.money(of.train_cost)})


def _training_costs(cases: list[CaseResult]) -> Section:
    rows = [{"case": case.label, **cost_cells(case)} for case in cases]
    rows = [{column: row.get(column, "-") for each in rows for column in each} for row in rows]
    note = "This is for train_tokens at each case's speed, with no time for evaluation, checkpoints or restarts."
    if all(case.settings.train_tokens == AUTO for case in cases):
        note = "This is for each command's whole job, without imports, data loading or disk writes."
    return Section("The whole training", cases[0].source, rows, [note])


def _offloading(pairs: list[Offloading], cases: dict[str, CaseResult]) -> Section:
    rows = [
        {
            "case": cases[pair.case].label,
            "memory saved": units.size(pair.saved_bytes),
            "still on the GPU": units.size(pair.held_bytes),
            "speed": f"{pair.speed_ratio:.2f}x",
        }
        for pair in pairs
    ]
    note = "Each row is compared with the same case without offload. What stays on the GPU is buffers and copies."
    return Section("Offloading", cases[pairs[0].case].source, rows, [note])


def _scaling(entry: Scaling) -> Section:
    rows = [
        {
            "ranks": str(row.world_size),
            "peak": units.size(row.peak_allocated_bytes),
            "ideal 1/N": units.size(row.ideal_bytes),
            **{part: units.size(size) for part, size in row.parts_bytes.items()},
            "efficiency": f"{row.efficiency_frac:.0%}",
        }
        for row in entry.rows
    ]
    first, last = entry.rows[0], entry.rows[-1]
    peak, whole = last.peak_allocated_bytes, {p: size for p, size in last.parts_bytes.items() if p != "sharded"}
    largest = max(whole, key=whole.__getitem__)
    sentences = [
        f"From {first.world_size} to {last.world_size} ranks, a rank's peak goes to "
        f"{peak / first.peak_allocated_bytes:.0%} of what it was, where 1/N would give "
        f"{first.world_size / last.world_size:.0%}. Ranks divide only the sharded state, which was "
        f"{first.parts_bytes['sharded'] / first.peak_allocated_bytes:.0%} of the peak. The other "
        f"{units.size(sum(whole.values()))} stays on every rank, above all {PARTS[largest]} "
        f"({units.size(whole[largest])})."
    ]
    if savings := entry.savings:
        fewest, most = savings.world_sizes
        base = f"{units.size(savings.base_bytes)} on {units.count(fewest, 'rank')} with no checkpointing"
        sentences.append(f"Of {base}, {most} ranks alone save {savings_text(savings.ranks_bytes, savings)}.")
    return Section(f"Scaling of {entry.label}", entry.source, rows, sentences, 0)
