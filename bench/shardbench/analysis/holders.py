"""Works out what holds a trial's memory at its peak or when it ran out."""

from collections import Counter

from shardbench.schema.records import (
    HELD_PARTS,
    SMALLER,
    WORKSPACES,
    HeldPart,
    Holder,
    Inspected,
    PhasePeak,
)
from shardbench.schema.results import MemorySplit


def total(holders: list[Holder], *parts: HeldPart) -> int:
    return sum(holder["bytes"] for holder in holders if holder["part"] in (parts or HELD_PARTS))


def _in_order(holders: list[Holder]) -> list[Holder]:
    sizes: Counter[tuple[HeldPart, str | None, str | None]] = Counter()
    for holder in holders:
        sizes[holder["part"], holder["module"], holder["where"]] += holder["bytes"]
    return [Holder(bytes=size, part=p, module=m, where=w) for (p, m, w), size in sizes.most_common() if size > 0]


def _cut(holders: list[Holder], most: int) -> tuple[list[Holder], list[Holder]]:
    """Split the holders into their first `most` bytes and the rest."""
    first, rest = [], []
    for holder in holders:
        size = min(holder["bytes"], most)
        first.append(holder | {"bytes": size})
        rest.append(holder | {"bytes": holder["bytes"] - size})
        most -= size
    return _in_order(first), _in_order(rest)


def _rest(size: int, words: str, part: HeldPart = "activations") -> Holder:
    return Holder(bytes=size, part=part, module=words, where=None)


def is_in_setup(record: Inspected, peak_step: int | None) -> bool:
    return peak_step is None and "setup_holders" in record


def at_peak(record: Inspected, split: MemorySplit, peak_step: int | None) -> list[Holder] | None:
    """The holders of the peak, adjusted to add up to `split`'s parts, or to its total if the peak was in set-up.

    `record` is of the rank that the split is of. `peak_step` is None for a peak in set-up.
    """
    if "holders" not in record:
        return None
    allocated = sum(getattr(split, part) for part in HELD_PARTS)
    beyond = allocated - record["memory/peak_allocated_bytes"]
    if is_in_setup(record, peak_step):
        holders = _cut(record["setup_holders"], allocated)[0]
        return _in_order([*holders, _rest(allocated - total(holders), WORKSPACES)])
    # An engine may use one tensor as two things: Gemini writes gradients over its weights. The split decides.
    holders, spare = list[Holder](), list[Holder]()
    for part in HELD_PARTS:
        own, excess = _cut([holder for holder in record["holders"] if holder["part"] == part], getattr(split, part))
        holders, spare = holders + own, spare + excess
    for part in sorted(HELD_PARTS, key=lambda part: part == "activations"):
        moved, spare = _cut(spare, getattr(split, part) - total(holders, part))
        holders += [holder | {"part": part} for holder in moved]
        missing = getattr(split, part) - total(holders, part)
        later = min(missing, max(0, beyond)) if part == "activations" else 0
        when = "before the first step" if peak_step is None else f"in step {peak_step}"
        holders.append(_rest(later, f"(the peak was higher {when}, which was not traced)"))
        holders.append(_rest(missing - later, WORKSPACES if part == "activations" else SMALLER, part))
    return _in_order(holders)


def of_a_later_peak(known: list[list[Holder]], allocated: int, phase: PhasePeak) -> list[Holder]:
    """The holders of the highest peak that was traced, with what the job's peak has beyond them."""
    holders = _cut(max(known, key=total), allocated)[0]
    where = "set-up" if phase["step"] is None else f"step {phase['step']}"
    return _in_order(
        [*holders, _rest(allocated - total(holders), f"(the peak was higher in {where}, which was not traced)")]
    )
