"""The split set-ups that a plan adds by itself, and when one is worth a launch."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import cast

from shardbench.analysis.comparisons import grouped
from shardbench.schema.declare import AUTO, chosen
from shardbench.schema.engines.pytorch import Fsdp2Options
from shardbench.schema.layout import DEGREES
from shardbench.schema.model_outline import outline_of
from shardbench.schema.results import OkTrial
from shardbench.schema.settings import Asked, Settings
from shardbench.search.estimates import busy_seconds
from shardbench.search.space import Candidate

_TRIED = {"tensor_parallel": (2, 4, 8), "sequence_parallel": (2, 4, 8, 16, 32, 64)}
_TRIED |= {"pipeline_parallel": (2, 4, 8), "expert_parallel": (2, 4, 8)}
_MICROBATCHES_PER_STAGE = 4  # which leaves a bubble of under a fifth of the step
_USUAL_NODE = 8  # GPUs. Inside one node sharding costs less than a pipeline's bubble
_WORTH_ITS_COLLECTIVES = 1.15  # times the best speed so far
_RECOMPUTING = 4 / 3  # a second forward pass, beside a forward and a backward of twice its length


def split_set_ups(asked: list[Asked], given: Collection[str]) -> list[Asked]:
    """Each engine's most sharded set-up at every degree of splitting, unless the user gave a degree."""
    if not set(DEGREES).isdisjoint(given):
        return []
    found: list[Asked] = []
    for cases in grouped(asked, lambda case: (case.engine, case.env, case.device, case.world_size, case.nodes)):
        first, chunks = cases[0], list(dict.fromkeys(case.loss_chunk_size for case in cases))[:2]
        alike = (case for case in cases if (case.options, case.offload) == (first.options, first.offload))
        for case in (case for case in alike if case.loss_chunk_size in chunks):
            degrees = ((key, degree) for key in case.options.splits for degree in _TRIED[key])
            found += filter(None, (_split(case, key, degree) for key, degree in degrees))
    return found


def _split(case: Asked, key: str, degree: int) -> Asked | None:
    """None where that split cannot pay."""
    split, ranks = replace(case, **{key: degree}), chosen(case.world_size, _USUAL_NODE * chosen(case.nodes, 1))  # type: ignore[arg-type]
    if key == "expert_parallel" and (model := outline_of(cast(Settings, case))) and not model.experts:
        return None
    if key != "pipeline_parallel":
        return split
    if ranks <= _USUAL_NODE and chosen(case.nodes, 1) == 1:
        return None
    most = _MICROBATCHES_PER_STAGE * degree
    of_a_group = most if case.global_batch_size == AUTO else case.global_batch_size * degree // ranks
    microbatches = max((count for count in range(degree, most + 1) if of_a_group % count == 0), default=None)
    options = (
        replace(case.options, reshard_after_forward=AUTO) if isinstance(case.options, Fsdp2Options) else case.options
    )
    return replace(split, microbatches=microbatches, options=options) if microbatches else None


def at_each_degree(candidate: Candidate, among: list[Candidate]) -> list[Candidate]:
    """The same set-up at each degree of its kind of split, in rising order."""

    def ladder(each: Candidate) -> object:
        return (
            each.strategy(*DEGREES, "microbatches"),
            each.recompute,
            [getattr(each.settings, key) > 1 for key in DEGREES],
        )

    own = ladder(candidate)
    found = (each for each in among if each.speculative and each.settings.engine == candidate.settings.engine)
    return sorted(
        (each for each in found if ladder(each) == own),
        key=lambda each: each.settings.layout.group * each.settings.layout.expert,
    )


def worth_splitting(hopeful: list[Candidate], every: list[Candidate], best: Candidate | None) -> list[Candidate]:
    """Pick a degree of each split to try: the highest while nothing fits, as it settles most, then the lowest."""
    to_beat = best.best.probe.tokens_per_s if best and best.best else 0
    chosen = []
    for candidate in hopeful:
        ladder = at_each_degree(candidate, every)
        below, open_ones = ladder[: ladder.index(candidate)], [each for each in ladder if each in hopeful]
        if candidate is best or not best:
            worth_it = candidate is best or candidate is open_ones[-1]
        else:
            is_next = candidate is open_ones[0] and all(each is best or not each.best for each in below)
            worth_it = is_next and _speed_without_waits(candidate, every) > _WORTH_ITS_COLLECTIVES * to_beat
        if worth_it:
            chosen.append(candidate)
    return sorted(chosen, key=lambda each: not each.recompute[0])  # what fails with checkpointing needs no try without


def _speed_without_waits(candidate: Candidate, every: list[Candidate]) -> float:
    """A split's speed if it waited only in a bubble, from other set-ups' probes, which do the same arithmetic."""
    probed = [other for other in every if other.finished]
    alike = [other for other in probed if other.recompute[0] == candidate.recompute[0]]
    speeds = [
        probe.tokens_per_s
        * probe.step_time_s
        / _working_seconds(probe)
        * _RECOMPUTING ** (other.recompute[0] - candidate.recompute[0])
        for other in alike or probed
        for probe in other.finished.values()
    ]
    stages, microbatches = candidate.settings.pipeline_parallel, candidate.settings.microbatches
    return max(speeds, default=math.inf) * microbatches / (microbatches + stages - 1)


def _working_seconds(probe: OkTrial) -> float:
    """A step's time without waiting. For a measured step, only the optimizer's time can be taken out."""
    if probe.step_time_split_s:
        return busy_seconds(probe)
    return probe.step_time_s - probe.phase_times_s["optimizer"]
