"""Where a split starts to pay."""

from collections.abc import Mapping

from shardbench.analysis.break_even import SAME_MEMORY
from shardbench.report import units
from shardbench.report.content.model import Section
from shardbench.schema.results import BreakEven, CaseResult, Savings, SplitPart, SplitSavings, Undivided, is_ok

Cases = Mapping[str, CaseResult]
_PARTS: dict[SplitPart, str] = {
    "state": "weights, gradients and optimizer state",
    "divided": "activations that were divided",
    "whole": "activations that stayed whole, or that the split adds",
    "gathered": "gathered parameters and buffers",
}


def _rows(entry: BreakEven, cases: Cases) -> list[dict[str, str]]:
    def peak(case: CaseResult) -> str:
        return units.size(case.peak_allocated_bytes) if is_ok(case) else case.status

    def times(ratio: float | None) -> str:
        return "-" if ratio is None else f"{ratio:.2f}x"

    return [
        {"seq_len": f"{row.seq_len:,}", "unsplit peak": peak(cases[row.unsplit]), "split peak": peak(cases[row.case])}
        | {"memory": times(row.memory_ratio), "unsplit tokens/s": units.rate(cases[row.unsplit].tokens_per_s)}
        | {"split tokens/s": units.rate(cases[row.case].tokens_per_s), "speed": times(row.speed_ratio)}
        for row in entry.rows
    ]


def turning_points(entry: BreakEven, cases: Cases) -> str:
    def when(length: int | None, ever: bool) -> str:
        if length:
            return f"from {length:,} tokens"
        return "at some lengths, though not clearly at the longest" if ever else "at no length tried"

    both_fit = [(row.memory_ratio, row.speed_ratio) for row in entry.rows if row.memory_ratio and row.speed_ratio]
    memory = when(entry.saves_memory_from, any(ratio < 1 - SAME_MEMORY for ratio, _ in both_fit))
    speed = when(entry.faster_from, any(ratio > 1 for _, ratio in both_fit))
    speed = f"is faster {speed}" if both_fit else "has no length at which both fit, to compare their speeds"
    source = "measured on CPU ranks" if cases[entry.rows[0].case].settings.device == "cpu" else entry.source
    needed = f" From {entry.needed_from:,} only the split fits." if entry.needed_from else ""
    return f"{entry.label} saves memory {memory}, and {speed} ({source}).{needed}"


def _why_not_less(left: Undivided, degree: int) -> str:
    parts = [f"{units.size(size)} of {_PARTS[part]}" for part, size in left.parts_bytes.items() if size]
    named = ", ".join(f"{holder['module']} ({units.size(holder['bytes'])})" for holder in left.whole)
    ratio = f"{left.memory_ratio:.0%} of the unsplit one, and not {1 / degree:.0%}"
    largest = f" The largest that did not shrink: {named}." if named else ""
    rough = " The split peaks at another moment of the step, so this breakdown is rough." if left.peak_moved else ""
    return f"At {left.seq_len:,} tokens a rank's peak is {ratio}. It holds {'; '.join(parts)}.{rough}{largest}"


def savings_text(alone_bytes: int, savings: Savings | SplitSavings) -> str:
    sizes = alone_bytes, savings.checkpointing_bytes, savings.both_bytes
    alone, checkpointing, both = (f"{units.size(size)} ({size / savings.base_bytes:.0%})" for size in sizes)
    return f"{alone}, checkpointing alone {checkpointing}, and both together {both}"


def break_even_section(entry: BreakEven, cases: Cases) -> Section:
    found = [turning_points(entry, cases)]
    mine, theirs = (cases[side].settings.samples_per_step for side in (entry.rows[0].case, entry.rows[0].unsplit))
    if mine != theirs:
        found.append(
            f"Its global batch is {mine}, and the unsplit case's {theirs}: global_batch_size makes them equal."
        )
    if entry.undivided:
        found.append(_why_not_less(entry.undivided, entry.degree))
    if savings := entry.savings:
        base = f"{units.size(savings.base_bytes)} at {savings.seq_len:,} tokens with neither"
        found.append(f"Of {base}, the split alone saves {savings_text(savings.split_bytes, savings)}.")
    return Section(f"Break-even of {entry.label}", entry.source, _rows(entry, cases), found, text_columns=0)
