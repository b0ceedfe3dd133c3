"""What more ranks buy: memory beside the ideal 1/N, throughput efficiency, and what checkpointing adds."""

import itertools
from collections.abc import Iterator

from shardbench.analysis import memory_split
from shardbench.analysis.comparisons import along, compare
from shardbench.schema.naming import label_without
from shardbench.schema.records import Finding
from shardbench.schema.results import OkCase, Savings, Scaling, ScalingPart, ScalingRow

PARTS = memory_split.PARTS | {"sharded": "sharded state", "replicated": "state that every rank keeps"}


def _groups(cases: list[OkCase]) -> list[list[OkCase]]:
    usable = [case for case in cases if case.memory_split_bytes]
    by_ranks = ({case.settings.world_size: case for case in group} for group in along(usable, "world_size"))
    return [[group[ranks] for ranks in sorted(group)] for group in by_ranks if len(group) > 1]


def _rows(group: list[OkCase]) -> Iterator[ScalingRow]:
    first, layouts = group[0], [case.settings.layout for case in group]
    splits = [split for case in group if (split := case.memory_split_bytes)]
    states = [split.parameters + split.gradients + split.optimizer_state for split in splits]
    # A rank's state is a constant plus a whole that the ranks divide, and the two ends of the sweep give that whole.
    divided = max(0, (states[0] - states[-1]) / (1 / layouts[0].ranks - 1 / layouts[-1].ranks))
    for case, layout, split, state in zip(group, layouts, splits, states, strict=True):
        sharded = min(state, round(divided / layout.ranks))
        parts: dict[ScalingPart, int] = {"sharded": sharded, "replicated": state - sharded}
        parts |= {"activations": split.activations, "gathered": split.gathered}
        ideal = round(first.peak_allocated_bytes * layouts[0].ranks / layout.ranks)
        efficiency = case.tokens_per_s / layout.ranks / (first.tokens_per_s / layouts[0].ranks)
        yield ScalingRow(case.id, layout.ranks, case.peak_allocated_bytes, parts, ideal, case.tokens_per_s, efficiency)


def _savings(*groups: list[OkCase]) -> Savings | None:
    without, with_it = ({case.settings.world_size: case.peak_allocated_bytes for case in group} for group in groups)
    shared = sorted(without.keys() & with_it.keys())
    if len(shared) < 2:
        return None
    fewest, most, base = shared[0], shared[-1], without[shared[0]]
    return Savings((fewest, most), base, base - without[most], base - with_it[fewest], base - with_it[most])


def scaling(cases: list[OkCase]) -> list[Scaling]:
    """One entry for each set of cases in which only `world_size` was varied."""

    def sweep_key(case: OkCase) -> tuple[str, str]:
        return case.source, label_without(case.label, "world_size", "activation_checkpointing")

    groups, entries = _groups(cases), []
    unchecked = {sweep_key(group[0]): group for group in groups if not group[0].settings.activation_checkpointing}
    for group in groups:
        first = group[0]
        savings = (
            _savings(unchecked.get(sweep_key(first), []), group) if first.settings.activation_checkpointing else None
        )
        entries.append(Scaling(label_without(first.label, "world_size"), first.source, list(_rows(group)), savings))
    return entries


def findings(cases: list[OkCase]) -> Iterator[tuple[str, Finding]]:
    for group in _groups(cases):
        for fewer, more in itertools.pairwise(group):
            ranks = f"{more.settings.world_size} ranks than on {fewer.settings.world_size}"
            growth = more.peak_allocated_bytes - fewer.peak_allocated_bytes
            if growth > 0.005 * fewer.peak_allocated_bytes:  # less than that is called the same memory
                message = f"A rank needs {growth / 2**20:,.1f} MiB more on {ranks}."
                advice = "Use fewer ranks, smaller buckets, or an engine that shards more."
                yield more.id, Finding(code="more_ranks_more_memory", message=message, advice=advice)
            ratio = more.tokens_per_s / fewer.tokens_per_s
            if ratio < 1 and (more.source == "predicted" or compare(fewer, more, ["world_size"]).faster):
                message = f"All ranks together train {1 - ratio:.0%} fewer tokens a second on {ranks}."
                advice = "Use fewer ranks, a larger batch, or hybrid sharding."
                yield more.id, Finding(code="more_ranks_slower", message=message, advice=advice)
