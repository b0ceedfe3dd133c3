"""Estimates from a candidate's probes: the best speed that it could still reach, and the batch to try next.

Step time and memory are convex in the batch, so a line through two probes lies under both beyond them. These
estimates only choose what to launch. Every figure that a plan reports comes from a launch.
"""

import bisect
import math
from dataclasses import dataclass, replace

from shardbench.schema.results import OkTrial, TrialResult
from shardbench.search.space import Candidate, Kernels, Recompute

_WORKING_BYTES = 6  # what a resident parameter usually adds to what its optimizer holds: a 16-bit copy, a gradient
_CACHE_SLACK = 0.02  # of the budget, by which the allocator's cache may shrink at a larger batch
_FASTEST_HOST_STEP = 0.5  # an untried engine's optimizer step on the host, over the fastest seen so far
_USUAL_RESERVED = 1.12  # over allocated
_STEEPER = 1.02  # beyond rounding
_LEAST_RETREAT = 8  # a batch that was too big is followed by one that is at least an eighth smaller


@dataclass(frozen=True)
class _Slope:
    seconds: float
    bytes: float
    tokens: float
    from_forward_peak: bool = False  # which had not yet reached the step's peak
    only_a_bound: bool = False  # the true one may be steeper


@dataclass(frozen=True)
class _Anchor:
    batch: int
    seconds: float
    least_bytes: float
    likely_bytes: float


def needed_bytes(probe: OkTrial) -> int:
    """Everything that the GPU holds at the peak, or on CPU the live tensors."""
    return (probe.peak_reserved_bytes or probe.peak_allocated_bytes) + (probe.outside_allocator_bytes or 0)


def _own_slope(candidate: Candidate) -> _Slope | None:
    if len(candidate.finished) < 2:
        return None
    (low, a), (high, b) = sorted(candidate.finished.items())[-2:]
    # A step that waits for the host or its links hides some of a sample's time, and an optimizer's peak its memory.
    known = a.kernel_time_s and b.kernel_time_s and b.kernel_time_s - a.kernel_time_s
    seconds = known or b.step_time_s - a.step_time_s
    forward = b.forward_peak_bytes - a.forward_peak_bytes if a.forward_peak_bytes and b.forward_peak_bytes else 0
    size = max(0, b.peak_allocated_bytes - a.peak_allocated_bytes)
    hidden = forward > _STEEPER * size
    gains = max(0, seconds) / (high - low), (forward if hidden else size) / (high - low)
    return _Slope(*gains, b.tokens_per_s * b.step_time_s / high, hidden)


def _bytes_below_peak(probe: OkTrial, slope: _Slope) -> float:
    """How much the forward pass can grow before it sets the peak."""
    forward = probe.forward_peak_bytes if slope.from_forward_peak else None
    return probe.peak_allocated_bytes - forward if forward else 0


def _seconds_per_sample(candidate: Candidate) -> float:
    """The step time that each further sample adds, between the two largest probes."""
    if len(candidate.finished) < 2:
        return 0
    (low, a), (high, b) = sorted(candidate.finished.items())[-2:]
    return (b.step_time_s - a.step_time_s) / (high - low)


class Estimates:
    def __init__(self, candidates: list[Candidate], budget: float) -> None:
        self._budget = budget
        self._strategies: dict[str, list[Candidate]] = {}
        self._slopes: dict[Kernels, dict[Recompute, _Slope]] = {}
        for candidate in candidates:
            self._strategies.setdefault(candidate.strategy(), []).append(candidate)
            if slope := _own_slope(candidate):
                # Waiting can only flatten a measured line, so the steepest is the truest.
                known = self._slopes.setdefault(candidate.kernels, {})
                first = known.get(candidate.recompute, slope)
                known[candidate.recompute] = replace(first, seconds=max(first.seconds, slope.seconds))
        offloaded = (c for c in candidates if c.settings.offload != "none")
        on_host = [probe.phase_times_s["optimizer"] for c in offloaded for probe in c.finished.values()]
        self._least_on_host_s = _FASTEST_HOST_STEP * min(on_host, default=0)

    def slope(self, candidate: Candidate) -> _Slope | None:
        """The cost of one more sample, from this candidate's probes and those of others with the same kernels."""
        found, own = self._slope_of(candidate.kernels, candidate.recompute), _own_slope(candidate)
        return replace(own, seconds=found.seconds) if own and found else found

    def _slope_of(self, kernels: Kernels, recompute: Recompute) -> _Slope | None:
        known = self._slopes.get(kernels, {})
        if recompute in known:
            return known[recompute]
        # Recomputation changes the cost by about the same factor, whatever the kernels.
        for other in self._slopes.values():
            shared = next((r for r in known if r in other and other[r].seconds and other[r].bytes), None)
            if shared and (wanted := other.get(recompute)):
                ours, theirs = known[shared], other[shared]
                seconds, size = wanted.seconds * ours.seconds / theirs.seconds, wanted.bytes * ours.bytes / theirs.bytes
                return _Slope(seconds, size, ours.tokens, ours.from_forward_peak or wanted.from_forward_peak)
        # Under autocast a sample costs at least as much.
        without = self._slope_of(kernels._replace(autocast=False), recompute) if kernels.autocast else None
        return without and replace(without, only_a_bound=True)

    def _fastest_possible(self, candidate: Candidate) -> float:
        """An upper bound on tokens/s at any batch: a sample is no faster than it is with less recomputation."""
        lighter = {each for known in self._slopes.values() for each in known if _is_lighter(each, candidate.recompute)}
        slopes = (self._slope_of(candidate.kernels, recompute) for recompute in lighter)
        return min((slope.tokens / slope.seconds for slope in slopes if slope and slope.seconds), default=math.inf)

    def ceiling(self, candidate: Candidate) -> float:
        """The most tokens a second that a batch not yet tried could give."""
        slope, anchor, related = self.slope(candidate), self._anchor(candidate), self._strategies[candidate.strategy()]
        highest = candidate.bounds.too_big - 1
        if slope:
            room = self._budget * (1 + _CACHE_SLACK) - anchor.least_bytes
            highest = min(highest, _place(candidate, anchor.batch, room, slope.bytes))
        if candidate.failure or highest <= candidate.bounds.fitting or too_big(candidate, self._budget):
            return 0
        if any(_does_less(other, candidate) and other.bounds.fitting >= highest for other in related):
            return 0
        if not slope:
            return self._fastest_possible(candidate)
        batch = candidate.batches[highest - 1]
        seconds = anchor.seconds + slope.seconds * (batch - anchor.batch)
        return slope.tokens * batch / seconds if seconds > 0 else math.inf

    def next_place(self, candidate: Candidate) -> int:
        """The largest batch that seems to fit, unless that is already ruled out."""
        bounds, slope, anchor = candidate.bounds, self.slope(candidate), self._anchor(candidate)
        if slope:
            place = _place(candidate, anchor.batch, self._budget - anchor.likely_bytes, _USUAL_RESERVED * slope.bytes)
            if place < bounds.too_big or bounds.too_big > bounds.highest:
                return min(max(place, bounds.fitting + 1), bounds.highest)
            bounds = replace(bounds, start=max(bounds.known), near=True)
            if not bounds.fitting:  # among large batches, a neighbour says next to nothing new
                return min(bounds.next() or 1, bounds.too_big - bounds.too_big // _LEAST_RETREAT)
        return bounds.next() or 1

    def _anchor(self, candidate: Candidate) -> _Anchor:
        """The point to extrapolate from: the candidate's nearest probe, or its strategy's cost at batch 0."""
        for other in sorted(self._strategies[candidate.strategy()], key=lambda other: other is not candidate):
            if other.finished and (slope := self.slope(other)):
                fitting = [batch for batch, probe in other.finished.items() if needed_bytes(probe) <= self._budget]
                batch = max(fitting, default=min(other.finished))
                probe = other.finished[batch]
                spare = _bytes_below_peak(probe, slope)
                needed = needed_bytes(probe) - spare
                fixed_s = max(0, probe.step_time_s - slope.seconds * batch)
                # More work can hide a step's waiting, but not its optimizer. Two probes show whether it does.
                if _seconds_per_sample(other) <= 0.99 * slope.seconds:
                    unhidden = max(probe.phase_times_s["optimizer"], busy_seconds(probe) - slope.seconds * batch)
                    fixed_s = min(fixed_s, unhidden)
                if other is candidate:
                    return _Anchor(batch, fixed_s + slope.seconds * batch, needed, needed)
                least = probe.peak_allocated_bytes + (probe.outside_allocator_bytes or 0) - spare - slope.bytes * batch
                likely = max(least, needed - _USUAL_RESERVED * slope.bytes * batch)
                return _Anchor(0, fixed_s, _state_bytes(candidate) if slope.only_a_bound else least, likely)
        resident = candidate.resident_parameters
        on_host_s = self._least_on_host_s if candidate.settings.offload != "none" else 0
        usual = (candidate.settings.optimizer_spec.held_bytes + _WORKING_BYTES) * resident
        return _Anchor(0, on_host_s, _state_bytes(candidate), usual + candidate.frozen_bytes + 0.1 * self._budget)


def _state_bytes(candidate: Candidate) -> float:
    return candidate.settings.optimizer_spec.state_bytes * candidate.resident_parameters + candidate.frozen_bytes


def too_big(candidate: Candidate, budget: float) -> str | None:
    """Name the part of a candidate that cannot possibly fit, if there is one."""
    if _state_bytes(candidate) > budget:
        return "its frozen weights are" if candidate.frozen_bytes else "its optimizer state alone is"
    return "its activations are" if _state_bytes(candidate) + candidate.least_activation_bytes > budget else None


def per_micro_batch(probe: OkTrial, micro_batches: int) -> TrialResult:
    """A probe's times for one micro-batch. At a fixed global batch, these vary with the batch and a step's do not."""
    phases = {name: seconds / micro_batches for name, seconds in probe.phase_times_s.items()}
    causes = {name: seconds / micro_batches for name, seconds in (probe.step_time_split_s or {}).items()} or None
    kernels_s = probe.kernel_time_s and probe.kernel_time_s / micro_batches
    interval = probe.step_time_s_interval
    times = replace(probe, step_time_s=probe.step_time_s / micro_batches, kernel_time_s=kernels_s)
    times = replace(times, step_time_s_interval=interval and (interval[0] / micro_batches, interval[1] / micro_batches))
    return replace(times, phase_times_s=phases, step_time_split_s=causes)


def busy_seconds(probe: OkTrial) -> float:
    """The time that a step spends in kernels. Only a prediction knows it."""
    causes = probe.step_time_split_s or {}
    return probe.kernel_time_s or float(causes.get("compute", 0) + causes.get("memory_traffic", 0))


def _is_lighter(recompute: Recompute, than: Recompute) -> bool:
    return all(a in (0, b) for a, b in zip(recompute, than, strict=True))


def _does_less(other: Candidate, candidate: Candidate) -> bool:
    return other is not candidate and _is_lighter(other.recompute, candidate.recompute)


def _place(candidate: Candidate, batch: int, room: float, per_sample: float) -> int:
    """The position in `batches` of the largest batch whose samples beyond `batch` fit in `room`."""
    return bisect.bisect_right(candidate.batches, batch + room / per_sample if per_sample else math.inf)
