"""Best-first search over a plan's candidates: it launches those that could still win, and no others."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from shardbench.schema.results import OkTrial, TrialResult, trained
from shardbench.schema.searches import PlanProbe, ProbeStatus
from shardbench.schema.settings import Settings
from shardbench.search.estimates import Estimates, needed_bytes, per_pass, too_big
from shardbench.search.probes import Probe, Probed, Prober, briefly, confirming
from shardbench.search.space import Best, Candidate
from shardbench.search.splits import rungs, worth_splitting

SHOWN = 3
WORTH_A_LAUNCH = 1.01  # times the figure to beat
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
    """A node's. A prediction follows only the large tensors, so where it saw none the figure is unknown."""
    of_a_rank = result.peak_host_tensor_bytes or result.peak_rss_bytes
    return of_a_rank * settings.layout.ranks_per_node if of_a_rank else None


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

    def search(self, at_once: int, confirm_steps: int | None) -> None:
        while not self.confirmed:
            while wave := self._most_promising(at_once):
                self._try(wave, briefly)
            if not (ranking := self.ranking()):
                return
            winner, best = ranking[0]
            place = winner.batches.index(best.batch_size) + 1
            (probed,) = self._try([(winner, place)], lambda settings: confirming(settings, confirm_steps))
            if probed.status == "ok":
                winner.finished[best.batch_size] = best.probe  # its rivals' figures are from short runs too
                self.confirmed = probed

    def ranking(self) -> list[tuple[Candidate, Best]]:
        """Each strategy's best. An offloaded one is left out unless it is faster than the same strategy resident."""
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
        asked = [c for c in hopeful if not c.speculative]
        hopeful = asked or worth_splitting(hopeful, self.candidates, ranking[0][0] if ranking else None)

        # What a sample costs comes first, since every other estimate rests on it, unless its recipe promises less.
        known = [c for c in hopeful if estimates.slope(c)]
        promised = max((ceilings[c] for c in known), default=0)
        unknown = [c for c in hopeful if c not in known and ceilings[c] >= promised]
        wave: dict[object, Candidate] = {}
        for candidate in unknown:
            # Probes that run together must not be after the same knowledge.
            recipe = candidate.recipe if candidate.kernels == self.candidates[0].kernels else None
            aim = (candidate.kernels, recipe) if len(candidate.batches) > 1 else candidate.strategy()
            wave.setdefault(aim, candidate)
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
        """And record them. The prober must have judged each by the budget."""
        done = self._probe(probes)
        for name, probed in zip(names, done, strict=True):
            needed = needed_bytes(probed.result) if trained(probed.result) else None
            summary = probed.summary(probed.settings.batch_size)
            source = probed.settings.source
            self.probes.append(PlanProbe(**vars(summary), candidate=name, needed_bytes=needed, source=source))
        self._on_probe()
        return done

    def _try(self, wave: list[tuple[Candidate, int]], length: Callable[[Settings], Settings]) -> list[Probed]:
        sized = [(c, replace(c.settings, batch_size=c.batches[place - 1])) for c, place in wave]
        probes = [Probe(f"{c.label} batch_size={settings.batch_size}", length(settings)) for c, settings in sized]
        done = self.launch(probes, [candidate.label for candidate, _ in wave])
        for (candidate, place), probed in zip(wave, done, strict=True):
            if trained(probed.result):
                one_pass = per_pass(probed.result, probed.settings.grad_accumulation)
                candidate.finished[probed.settings.batch_size] = cast(OkTrial, one_pass)
            if probed.status in ("ok", *TOO_BIG):
                self._learn(candidate, place, probed.status)
            else:
                candidate.failure = probed.result
        return done

    def _learn(self, candidate: Candidate, place: int, status: ProbeStatus) -> None:
        """What does not fit rules out the same with less recomputed, or split among fewer."""
        candidate.bounds.known[place] = status == "ok"
        if status == "ok":
            return
        checkpointed, chunk = candidate.recipe
        # Running out means missing the budget by all of the headroom, which a smaller chunk may not give back.
        headroom = self.budget.card_bytes - self.budget.usable_bytes
        any_chunk = status == "oom" and 0 < _LOGIT_BYTES * chunk * candidate.model.vocabulary < headroom
        ladder = rungs(candidate, self.candidates) if candidate.speculative else [candidate]
        strategies = {each.strategy() for each in ladder[: ladder.index(candidate) + 1]}
        for other in (other for other in self.candidates if other.strategy() in strategies):
            if other.recipe[0] <= checkpointed and (any_chunk or other.recipe[1] == chunk):
                first = bisect.bisect_left(other.batches, candidate.batches[place - 1]) + 1
                other.bounds.known.setdefault(first, False)
