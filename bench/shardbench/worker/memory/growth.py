"""Tells memory that grows with each step from memory that varies with the batch, or that has grown once."""

import itertools
import statistics
from collections import deque

LEAST_GROWTH = 2**16  # bytes a step. Less would take over half a million steps to fill a GPU
_PARTS, _MOST_STEPS = 4, 400
_ENOUGH_RISES = 20  # for memory that grows only every so many steps


def _rise_per_step(series: list[int]) -> float:
    """How fast the lows of each quarter of the series rise, or 0 unless all of them do and it is still rising."""
    length = len(series) // _PARTS
    starts = range(len(series) - _PARTS * length, len(series), length)
    lows = [min(series[start : start + length]) for start in starts]
    is_rising = all(a < b for a, b in itertools.pairwise(lows)) and (length == 1 or series[-1] > lows[-1])
    return statistics.median(b - a for a, b in itertools.pairwise(lows)) / length if is_rising else 0


class Growth:
    """How fast memory grows with the steps. Its number of blocks must grow too, unlike where batches get longer."""

    def __init__(self) -> None:
        self._bytes, self._blocks = deque[int](maxlen=_MOST_STEPS), deque[int](maxlen=_MOST_STEPS)
        self.bytes_per_step = self.steps = 0

    def add(self, allocated_bytes: int, blocks: int) -> None:
        """Note the memory at the start of a step."""
        self._bytes.append(allocated_bytes)
        self._blocks.append(blocks)
        self.steps += 1
        rises = [step for step, (a, b) in enumerate(itertools.pairwise(self._blocks), 1) if a < b]
        keeps_adding = self.steps >= _PARTS and len(rises) >= min(_ENOUGH_RISES, 0.6 * len(self._blocks))
        if keeps_adding:  # unless it has paused for much longer than ever before, as a buffer does once it is full
            keeps_adding = len(self._blocks) - rises[-1] <= 3 * max(b - a for a, b in itertools.pairwise(rises))
        rise = _rise_per_step([*self._bytes]) if keeps_adding and _rise_per_step([*self._blocks]) else 0
        self.bytes_per_step = round(rise) if rise >= LEAST_GROWTH else 0
