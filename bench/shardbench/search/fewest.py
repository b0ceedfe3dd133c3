"""Finds the fewest GPUs on which a set-up would fit, for a plan in which nothing does."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from shardbench.schema.searches import Fewest
from shardbench.schema.settings import Settings
from shardbench.search.bounds import Bounds, Stopped
from shardbench.search.planner import TOO_BIG, Planner
from shardbench.search.probes import Probe, short_probe
from shardbench.search.space import Candidate

MOST_GPUS = 1024


def leanest(candidates: list[Candidate]) -> list[Candidate]:
    """The candidate that shards and recomputes the most, for each engine and offload."""

    def weight(candidate: Candidate) -> tuple[float, ...]:
        checkpointed, chunk = candidate.recompute
        tokens = candidate.batches[0] * candidate.settings.target_len
        # A chunk that holds the whole micro-batch saves nothing, and costs a copy of the head.
        return not checkpointed, -candidate.settings.layout.group, chunk or tokens - 0.5, candidate.resident_parameters

    found: dict[object, Candidate] = {}
    for candidate in sorted((candidate for candidate in candidates if not candidate.failure), key=weight):
        found.setdefault((candidate.settings.engine, candidate.settings.offload), candidate)
    return list(found.values())


@dataclass(frozen=True)
class FewestGpus:
    planner: Planner
    on_gpus: Callable[[Candidate, int], Settings | None]  # a candidate on that many, or None where it cannot run so

    def search(self, per_node: int) -> Fewest:
        counts = [*range(1, per_node), *range(per_node, MOST_GPUS + 1, per_node)]  # past one node, whole nodes
        counts = [count for count in counts if count > self.planner.candidates[0].settings.world_size]
        found = Fewest(None, None, MOST_GPUS)
        for place, candidate in enumerate(leanest(self.planner.candidates)):
            with contextlib.suppress(Stopped):
                if count := self._fewest_for(candidate, counts, largest_first=place > 0):
                    found = Fewest(count, candidate.label, MOST_GPUS)
                    counts = counts[: counts.index(count)]
        return found

    def _fewest_for(self, candidate: Candidate, counts: list[int], largest_first: bool) -> int | None:
        """The fewest GPUs for one candidate. With `largest_first`, one probe can show that it beats no earlier one."""
        options = [settings for count in counts if (settings := self.on_gpus(candidate, count))]

        def too_few(place: int) -> bool:
            settings = options[place - 1]
            probe = Probe(f"{candidate.label} world_size={settings.world_size}", short_probe(settings))
            (probed,) = self.planner.launch([probe], [probe.label])
            if probed.status not in ("ok", *TOO_BIG):
                candidate.failure = probed.result
                raise Stopped
            return probed.status != "ok"

        bounds = Bounds(len(options))
        if options and largest_first:
            bounds.known[len(options)] = too_few(len(options))
        most_too_few = bounds.search(too_few)
        return options[most_too_few].world_size if most_too_few < len(options) else None
