"""The split set-ups that a plan adds by itself, and when one is worth a launch."""

import math
from collections.abc import Collection
from dataclasses import replace

from shardbench.analysis.comparisons import grouped
from shardbench.schema.layout import DEGREES
from shardbench.schema.results import OkTrial
from shardbench.schema.settings import Asked
from shardbench.search.estimates import busy_seconds
from shardbench.search.space import Candidate

_TRIED = {"tensor_parallel": (2, 4, 8), "sequence_parallel": (2, 4, 8, 16, 32, 64)}
_WORTH_ITS_COLLECTIVES = 1.15  # times the best speed so far
_RECOMPUTING = 4 / 3  # a second forward pass, beside a forward and a backward of twice its length


def split_set_ups(asked: list[Asked], given: Collection[str]) -> list[Asked]:
    """Each engine's first options and offload, which shard the most, at each degree that the user has not given."""
    if not set(DEGREES).isdisjoint(given):
        return []
    found = []
    for cases in grouped(asked, lambda case: (case.engine, case.env, case.device, case.world_size, case.nodes)):
        first, chunks = cases[0], list(dict.fromkeys(case.loss_chunk_size for case in cases))[:2]
        alike = (case for case in cases if (case.options, case.offload) == (first.options, first.offload))
        for case in (case for case in alike if case.loss_chunk_size in chunks):
            found += [replace(case, **{key: degree}) for key in case.options.splits for degree in _TRIED[key]]  # type: ignore[arg-type]
    return found


def rungs(candidate: Candidate, among: list[Candidate]) -> list[Candidate]:
    """The same set-up at each degree of its kind of split, in rising order."""

    def ladder(each: Candidate) -> object:
        return each.strategy(*DEGREES), each.recipe, each.settings.tensor_parallel > 1

    own = ladder(candidate)
    found = (each for each in among if each.speculative and each.settings.engine == candidate.settings.engine)
    return sorted((each for each in found if ladder(each) == own), key=lambda each: each.settings.layout.group)


def worth_splitting(hopeful: list[Candidate], every: list[Candidate], best: Candidate | None) -> list[Candidate]:
    """One degree of each ladder: the highest while nothing fits, which settles most at once, and then the lowest."""
    to_beat = best.best.probe.tokens_per_s if best and best.best else 0
    chosen = []
    for candidate in hopeful:
        ladder = rungs(candidate, every)
        below, open_ones = ladder[: ladder.index(candidate)], [each for each in ladder if each in hopeful]
        if candidate is best or not best:
            worth_it = candidate is best or candidate is open_ones[-1]
        else:
            is_next = candidate is open_ones[0] and all(each is best or not each.best for each in below)
            worth_it = is_next and _kernels_alone(candidate, every) > _WORTH_ITS_COLLECTIVES * to_beat
        if worth_it:
            chosen.append(candidate)
    return sorted(chosen, key=lambda each: not each.recipe[0])  # what fails with checkpointing needs no try without


def _kernels_alone(candidate: Candidate, every: list[Candidate]) -> float:
    """The speed if it waited for nothing, since a split does the arithmetic of any other set-up."""
    speeds = [
        probe.tokens_per_s
        * probe.step_time_s
        / _working_seconds(probe)
        * _RECOMPUTING ** (other.recipe[0] - candidate.recipe[0])
        for other in every
        for probe in other.finished.values()
    ]
    return max(speeds, default=math.inf)


def _working_seconds(probe: OkTrial) -> float:
    """A measured step is not known to wait for anything but its optimizer."""
    if probe.step_time_split_s:
        return busy_seconds(probe)
    return probe.step_time_s - probe.phase_times_s["optimizer"]
