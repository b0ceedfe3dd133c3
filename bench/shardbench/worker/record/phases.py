"""Follows a job through set-up, training, evaluation and saving, and keeps the peaks of each."""

from collections import Counter
from collections.abc import Hashable

from shardbench.schema.records import JOB_PHASES, JobPhase, PhasePeak


def _higher(a: PhasePeak | None, b: PhasePeak) -> PhasePeak:
    """The greater of each figure, with the step of the greater allocated memory."""
    if a is None:
        return b
    first = b if (b["peak_allocated_bytes"] or 0) > (a["peak_allocated_bytes"] or 0) else a
    return first | {
        "peak_reserved_bytes": max(a["peak_reserved_bytes"] or 0, b["peak_reserved_bytes"] or 0) or None,
        "peak_host_bytes": max(a["peak_host_bytes"] or 0, b["peak_host_bytes"] or 0),
    }


class Phases:
    """The phase that a job is in. What a script does in step after step, such as running a teacher, is training."""

    def __init__(self) -> None:
        self.current: JobPhase = "setup"
        self.visits: Counter[JobPhase] = Counter()
        self._peaks: dict[JobPhase, PhasePeak] = {}
        self._last_seen: dict[Hashable, tuple[int, bool]] = {}  # each cause's step, and whether it is part of training
        self._cause: Hashable = None  # of the current phase, if that may yet turn out to be training
        self._by_cause: dict[Hashable, PhasePeak] = {}

    def phase_for(self, name: JobPhase, cause: Hashable, step: int) -> JobPhase:
        """`name`, or `train` if the same cause, such as a call of one model, came before the last step too."""
        last_step, is_training = self._last_seen.get(cause, (None, False))
        if last_step != step:
            is_training = last_step == step - 1
            if earlier := self._by_cause.pop(cause, None):
                self.visits[earlier["name"]] -= is_training
                self._keep(earlier | {"name": "train"} if is_training else earlier)
        self._last_seen[cause] = step, is_training
        return "train" if is_training else name

    def enter(self, name: JobPhase, cause: Hashable = None) -> None:
        """A phase with no `cause` is certain."""
        if name != self.current:
            self.visits[name] += 1
            self.current, self._cause = name, None if name == "train" else cause
        elif cause is None and self._cause is not None:
            if earlier := self._by_cause.pop(self._cause, None):
                self._keep(earlier)
            self._cause = None

    def note(self, step: int | None, allocated: int | None, reserved: int | None, host: int) -> None:
        peak = PhasePeak(
            name=self.current,
            step=step,
            peak_allocated_bytes=allocated,
            peak_reserved_bytes=reserved,
            peak_host_bytes=host,
        )
        if self._cause is None:
            self._keep(peak)
        else:
            self._by_cause[self._cause] = _higher(self._by_cause.get(self._cause), peak)

    def _keep(self, peak: PhasePeak) -> None:
        self._peaks[peak["name"]] = _higher(self._peaks.get(peak["name"]), peak)

    def peaks(self) -> list[PhasePeak]:
        peaks = dict(self._peaks)
        for peak in self._by_cause.values():
            peaks[peak["name"]] = _higher(peaks.get(peak["name"]), peak)
        return [peaks[name] for name in JOB_PHASES if name in peaks]

    def highest_allocated(self, *names: JobPhase) -> int:
        """The peak of these phases, or of all."""
        wanted = (peak for peak in self.peaks() if peak["name"] in (names or JOB_PHASES))
        return max((peak["peak_allocated_bytes"] or 0 for peak in wanted), default=0)
