"""Best-first search over a plan's candidates: it launches those that could still win, and no others."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from shardbench.schema.results import OkTrial, TrialResult, trained
from shardbench.schema.searches import PlanProbe, ProbeStatus
from shardbench.schema.settings import Settings
from shardbench.search.estimates import Estimates, busy_seconds, needed_bytes, per_micro_batch, too_big
from shardbench.search.probes import Probe, Probed, Prober, confirmation_probe, short_probe
from shardbench.search.space import Best, Candidate
from shardbench.search.splits import at_each_degree, worth_splitting

SHOWN = 3
WORTH_A_LAUNCH = 1.01  # times the figure to beat
_BUSY_COMPUTE_FRAC, _FEW_WAITS_FRAC = 0.6, 0.12  # of a step: in matmuls at the least, and waiting at the most
_ENGINES_DIFFER_FRAC = 0.08  # of the GPU, by which an engine that shards no more may still need less than another
_CLEARLY_MORE = 1.5  # times the parameters on a GPU
_LOGIT_BYTES = 14  # in 16 bits, and in fp32 with its log-softmax and its gradient


@dataclass(frozen=True)
class Budget:
    card_bytes: int
    headroom_frac: float
    host_bytes: int | None  # of one node

    @property
    def usable_bytes(self) -> float:
        return self.card_bytes * (1 - self.headroom_frac)

    def verdict(self, settings: Settings, result: TrialResult) -> ProbeStatus:
        """The probe's status, or why one that ran does not count as fitting."""
        if not trained(result):
            return result.status
        if needed_bytes(result) > self.usable_bytes:
            return "no_headroom"
        needed = host_bytes(settings, result)
        return "no_host_memory" if self.host_bytes and needed and needed > self.host_bytes else "ok"


TOO_BIG = ("oom", "no_headroom", "no_host_memory")


def host_bytes(settings: Settings, result: TrialResult) -> int | None:
    """A node's host memory. A prediction traces only large tensors, so the figure is unknown if it saw none."""
    if settings.command:
        return result.peak_node_host_bytes
    of_a_rank = result.peak_host_tensor_bytes or result.peak_rss_bytes
    return of_a_rank * settings.layout.ranks_per_node if of_a_rank else None


def plan_probe(probed: Probed, name: str) -> PlanProbe:
    needed = needed_bytes(probed.result) if trained(probed.result) else None
    summary = probed.summary(probed.settings.batch_size)
    return PlanProbe(**vars(summary), candidate=name, needed_bytes=needed, source=probed.settings.source)


def _cannot_pay(candidate: Candidate, leader: Candidate, best: Best) -> bool:
    """Whether a set-up that saves memory at a cost is sure to lose to the fastest so far.

    It can win only through a larger batch or by not checkpointing. Neither helps once the GPU hardly waits.
    """
    split, seconds = best.probe.step_time_split_s, best.probe.step_time_s
    if not split or leader.offloads or leader.speculative or split["compute"] < _BUSY_COMPUTE_FRAC * seconds:
        return False
    if busy_seconds(best.probe) < (1 - _FEW_WAITS_FRAC) * seconds:
        return False
    if leader.recompute[0]:
        return candidate.recompute[0] and (candidate.offloads or candidate.speculative)
    return candidate.recompute[0] or candidate.offloads or candidate.speculative


def _needs_as_much(other: Candidate, failed: Candidate, is_far_over: bool) -> bool:
    """Whether another engine would fail too, since it keeps the same activations beside as many parameters or more."""
    settings = failed.settings
    if any(each.settings.layout.is_split for each in (failed, other)) or settings.adapter != "none":
        return False
    if (
        other.kernels.precision != failed.kernels.precision
        or failed.kernels.autocast
        or settings.options.keeps_weights_gathered
    ):
        return False
    is_fully_sharded = settings.options.shards(settings) >= settings.layout.ranks > 1
    if failed.offloads or other.offloads:  # FSDP that offloads everything keeps little more than the activations
        return is_far_over and is_fully_sharded and settings.offload == "all" and settings.engine in ("fsdp", "fsdp2")
    return other.resident_parameters >= failed.resident_parameters * (
        1 if is_far_over and is_fully_sharded else _CLEARLY_MORE
    )


class Planner:
    def __init__(
        self,
        candidates: list[Candidate],
        budget: Budget,
        probe: Prober,
        on_probe: Callable[[], None],
        shown: int = SHOWN,
    ) -> None:
        self.candidates, self.budget, self._probe, self._on_probe = candidates, budget, probe, on_probe
        self.shown = shown  # how many of the best must be right
        self.probes: list[PlanProbe] = []
        self.confirmed: Probed | None = None
        self.set_ups_left = 0  # that could still be among the best

    def search(self, at_once: int, confirm_steps: int | None) -> None:
        while not self.confirmed:
            while wave := self._most_promising(at_once):
                self._try(wave, short_probe)
            if not (ranking := self.ranking()):
                return
            winner, best = ranking[0]
            place = winner.batches.index(best.batch_size) + 1
            (probed,) = self._try([(winner, place)], lambda settings: confirmation_probe(settings, confirm_steps))
            if probed.status == "ok":
                winner.finished[best.batch_size] = best.probe  # its rivals' figures are from short runs too
                self.confirmed = probed

    def ranking(self) -> list[tuple[Candidate, Best]]:
        """Each strategy's best probe, fastest first. An offloaded one is listed only if it beats the resident one."""
        found = [(c, best) for c in self.candidates if not c.failure and (best := c.best)]
        strategies: dict[str, tuple[Candidate, Best]] = {}
        for candidate, best in sorted(
            found, key=lambda pair: -pair[1].probe.tokens_per_s
        ):  # stable: resident wins a tie
            strategies.setdefault(candidate.strategy("offload"), (candidate, best))
        return list(strategies.values())

    def fate(self, candidate: Candidate) -> str:
        if candidate.failure:
            return f"{candidate.failure.status}: {candidate.failure.reason}"
        if what := too_big(candidate, self.budget.usable_bytes):
            return f"{what} too big"
        if candidate.bounds.too_big == 1:
            return "no batch fits"
        best = [ranked for ranked, _ in self.ranking()[: self.shown]] if candidate.best else []
        if candidate in best:
            return "the choice" if candidate is best[0] else "a runner-up"
        return "searched to the end" if candidate.bounds.next() is None else "estimated to be no faster"

    def _most_promising(self, count: int) -> list[tuple[Candidate, int]]:
        estimates, ranking = Estimates(self.candidates, self.budget.usable_bytes), self.ranking()[: self.shown]
        # A strategy among the few best must beat its own figure, and any other the last of theirs.
        to_beat = {candidate.strategy("offload"): best.probe.tokens_per_s for candidate, best in ranking}
        last = min(to_beat.values()) if len(ranking) == self.shown else 0
        ceilings = {c: estimates.ceiling(c) for c in self.candidates}
        hopeful = [
            c for c in self.candidates if ceilings[c] > WORTH_A_LAUNCH * to_beat.get(c.strategy("offload"), last)
        ]
        hopeful = [c for c in hopeful if not (ranking and _cannot_pay(c, *ranking[0]))]
        self.set_ups_left = len({c.strategy() for c in hopeful if not c.speculative})
        asked = [c for c in hopeful if not c.speculative]
        hopeful = asked or worth_splitting(hopeful, self.candidates, ranking[0][0] if ranking else None)

        # Learn a sample's cost first, since every other estimate rests on it, unless the candidate promises less.
        known = [c for c in hopeful if estimates.slope(c)]
        promised = max((ceilings[c] for c in known), default=0)
        unknown = [c for c in hopeful if c not in known and ceilings[c] >= promised]
        wave: dict[object, Candidate] = {}
        for candidate in unknown:
            # Probes that run together must not be after the same knowledge.
            recompute = candidate.recompute if candidate.kernels == self.candidates[0].kernels else None
            aim = (candidate.kernels, recompute) if len(candidate.batches) > 1 else candidate.strategy()
            if candidate.bounds.too_big > 2 or all(other.strategy() != candidate.strategy() for other in wave.values()):
                wave.setdefault(aim if candidate.bounds.too_big > 2 else candidate.strategy(), candidate)
        for candidate in sorted(known, key=lambda c: (c.offloads, -ceilings[c])):
            if all(other.strategy() != candidate.strategy() for other in wave.values()):
                wave[candidate] = candidate
        # Where one sample has been too much, and two have never fitted, a larger batch would be tried in vain.
        bounds = [c.bounds for c in self.candidates]
        tight = any(each.too_big == 1 for each in bounds) and all(each.fitting < 2 for each in bounds)
        chosen = list(wave.values())[:count]
        if last and not unknown and count > 1:
            # No other's probe would spare a resident strategy its first, and a queue of them keeps every core busy.
            tried = {c.strategy() for c in self.candidates if c.bounds.known}
            chosen += [c for c in list(wave.values())[count:] if not c.offloads and c.strategy() not in tried]
        return [(c, 1 if tight and not c.bounds.fitting else estimates.next_place(c)) for c in chosen]

    def launch(self, probes: list[Probe], names: list[str]) -> list[Probed]:
        """Run probes and record them. The prober must judge each against the budget."""
        done = self._probe(probes)
        self.probes += map(plan_probe, done, names)
        self._on_probe()
        return done

    def _try(self, wave: list[tuple[Candidate, int]], length: Callable[[Settings], Settings]) -> list[Probed]:
        sized = [(c, replace(c.settings, batch_size=c.batches[place - 1])) for c, place in wave]
        probes = [Probe(f"{c.label} batch_size={settings.batch_size}", length(settings)) for c, settings in sized]
        done = self.launch(probes, [candidate.label for candidate, _ in wave])
        for (candidate, place), probed in zip(wave, done, strict=True):
            if trained(probed.result):
                micro_batch = per_micro_batch(probed.result, probed.settings.grad_accumulation)
                candidate.finished[probed.settings.batch_size] = cast(OkTrial, micro_batch)
            if probed.status in ("ok", *TOO_BIG):
                self._learn(candidate, place, probed)
            else:
                candidate.failure = probed.result
        return done

    def _learn(self, candidate: Candidate, place: int, probed: Probed) -> None:
        """Note a probe's result. A failure also rules out the same batch with less recomputation or a smaller split."""
        status = "no_host_memory" if probed.result.out_of_memory == "host" else probed.status
        candidate.bounds.known[place] = status == "ok"
        if status == "ok":
            return
        checkpointed, chunk = candidate.recompute
        # No other chunk size helps if the budget was missed by more than this chunk's logits.
        needed = needed_bytes(probed.result) if trained(probed.result) else self.budget.card_bytes
        missed_by = 0 if status == "no_host_memory" else needed - self.budget.usable_bytes
        any_chunk = 0 < _LOGIT_BYTES * chunk * candidate.model.vocabulary < missed_by
        ladder = at_each_degree(candidate, self.candidates) if candidate.speculative else [candidate]
        strategies = {each.strategy() for each in ladder[: ladder.index(candidate) + 1]}
        is_far_over = status == "oom" and self.budget.headroom_frac >= _ENGINES_DIFFER_FRAC

        def is_ruled_out(other: Candidate) -> bool:
            return other.strategy() in strategies or (
                status != "no_host_memory" and _needs_as_much(other, candidate, is_far_over)
            )

        for other in filter(is_ruled_out, self.candidates):
            if other.recompute[0] <= checkpointed and (any_chunk or other.recompute[1] == chunk):
                first = bisect.bisect_left(other.batches, candidate.batches[place - 1]) + 1
                other.bounds.known.setdefault(first, False)
