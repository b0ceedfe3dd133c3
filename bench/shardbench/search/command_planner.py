"""Finds the fastest way to run a user's command whose whole job fits on one kind of cluster."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace

from shardbench.schema.results import OkTrial, trained
from shardbench.schema.settings import Settings
from shardbench.search.command_choices import EVALUATION_BATCH, CommandChoice
from shardbench.search.estimates import needed_bytes
from shardbench.search.planner import TOO_BIG
from shardbench.search.probes import Probe, Probed, short_probe

Launch = Callable[[list[Probe]], list[Probed]]


@dataclass(frozen=True)
class Answer:
    choice: CommandChoice
    batch: int
    whole_job: Probed


def first_steps(settings: Settings) -> Settings:
    return replace(short_probe(settings), whole_job=False)


class CommandPlanner:
    """Probes run only the first steps. The fastest that fits must then get through the whole job.

    A choice that changes what is learned wins only if no other fits.
    """

    def __init__(self, choices: list[CommandChoice], launch: Launch, usable_bytes: float, at_once: int) -> None:
        self._choices, self._launch, self._usable_bytes, self._at_once = choices, launch, usable_bytes, at_once

    def search(self) -> Answer | None:
        while True:
            while wave := self._next_probes():
                probes = [Probe(each.label_at(batch), first_steps(each.at(batch))) for each, batch in wave]
                for (choice, batch), probed in zip(wave, self._launch(probes), strict=True):
                    self._learn(choice, batch, probed)
            fitting = [(choice, *best) for choice in self._choices if (best := choice.best)]
            if not fitting:
                return None
            choice, batch, _ = max(fitting, key=lambda each: (not each[0].changes_learning, each[2].tokens_per_s))
            if (whole := self._follow_the_whole_job(choice, batch)).status == "ok":
                return Answer(choice, batch, whole)
            self._learn(choice, batch, whole)

    def _follow_the_whole_job(self, choice: CommandChoice, batch: int) -> Probed:
        """An evaluation that does not fit is given smaller batches, since that changes nothing that is learned."""
        while True:
            (probed,) = self._launch([Probe(f"{choice.label_at(batch)}, to the end of the job", choice.at(batch))])
            fullest = max(probed.result.phases or [], key=lambda each: each["peak_allocated_bytes"] or 0, default=None)
            phase = probed.result.phase if probed.status == "oom" else fullest and fullest["name"]
            if not (choice.trainer and probed.status in TOO_BIG and phase == "evaluate"):
                return probed
            size = int(choice.arguments.get(EVALUATION_BATCH, choice.trainer["per_device_eval_batch_size"]))
            if size == 1:
                return probed
            choice.arguments[EVALUATION_BATCH] = str(min(batch, size // 2))

    def _twins(self, choice: CommandChoice) -> list[CommandChoice]:
        """The same case, with checkpointing the other way."""
        return [other for other in self._choices if other is not choice and other.case is choice.case]

    def _learn(self, choice: CommandChoice, batch: int, probed: Probed) -> None:
        place = choice.batches.index(batch) + 1
        if probed.status not in ("ok", *TOO_BIG):
            choice.failure = probed.result
            return
        choice.bounds.known[place] = probed.status == "ok"
        if probed.status == "ok" and trained(probed.result):
            choice.finished[batch] = probed.result
        elif choice.is_checkpointed:
            for twin in self._twins(choice):
                twin.bounds.known[place] = False

    def _next_probes(self) -> list[tuple[CommandChoice, int]]:
        wanted = [(choice, batch) for choice in self._choices if (batch := self._next_batch(choice))]
        return wanted[: self._at_once]

    def _next_batch(self, choice: CommandChoice) -> int | None:
        bounds = choice.bounds
        if choice.failure or (place := bounds.next()) is None or self._is_beaten(choice):
            return None
        if len(fitting := sorted(choice.finished.items())) > 1:  # a line through two probes' memory meets the limit
            (low, lower), (high, higher) = fitting[-2:]
            if self._least_bytes(fitting[-2:], choice.batches[bounds.fitting]) > self._usable_bytes:
                bounds.known[bounds.fitting + 1] = False
                return None
            per_sample = max(1, needed_bytes(higher) - needed_bytes(lower)) / (high - low)
            place = bisect.bisect_right(choice.batches, high + (self._usable_bytes - needed_bytes(higher)) / per_sample)
        return choice.batches[min(max(place, bounds.fitting + 1), bounds.too_big - 1) - 1]

    @staticmethod
    def _least_bytes(probes: list[tuple[int, OkTrial]], batch: int) -> float:
        """Allocated memory is convex in the batch, so beyond two probes it lies above the line through them."""
        (low, lower), (high, higher) = probes
        per_sample = (higher.peak_allocated_bytes - lower.peak_allocated_bytes) / (high - low)
        return higher.peak_allocated_bytes + (higher.outside_allocator_bytes or 0) + per_sample * (batch - high)

    def _is_beaten(self, choice: CommandChoice) -> bool:
        """Whether no larger batch of this choice could be the fastest.

        A batch that also fits without checkpointing is faster that way. And no batch beats its own matmuls.
        """
        twins = self._twins(choice) if choice.is_checkpointed else []
        if any(twin.best and twin.bounds.fitting >= choice.bounds.too_big - 1 for twin in twins):
            return True
        rivals = (other for other in self._choices if choice.changes_learning or not other.changes_learning)
        fastest = max((best[1].tokens_per_s for other in rivals if (best := other.best)), default=0)
        splits = ((probe, probe.step_time_split_s or {}) for probe in choice.finished.values())
        return any(
            probe.tokens_per_s * probe.step_time_s < fastest * split.get("compute", 0) for probe, split in splits
        )
