"""The one search routine: the largest whole number that fits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace


class Stopped(Exception):
    """A probe failed other than by running out of memory, which ends the search."""


@dataclass
class Bounds:
    """The values known to fit or fail. The next value follows from these alone, so a search can be resumed."""

    highest: int
    start: int = 1
    near: bool = False  # the answer is probably close to `start`: step away by 1, 2, 4..., and do not double it
    known: dict[int, bool] = field(default_factory=dict)
    likely: tuple[int, ...] = ()  # rising values that probably surround the answer, and that pairs try first

    @property
    def too_big(self) -> int:
        """The smallest value that failed. It rules out all above it, even one that happened to fit."""
        return min((value for value, fits in self.known.items() if not fits), default=self.highest + 1)

    @property
    def fitting(self) -> int:
        """The largest value that fit below `too_big`, or 0."""
        too_big = self.too_big
        return max((value for value, fits in self.known.items() if fits and value < too_big), default=0)

    def next(self) -> int | None:
        """The next value to try, or None once the bounds have met."""
        low, high = self.fitting, self.too_big
        start = min(self.start, self.highest)
        if high - low <= 1:
            return None
        if not self.known:
            value = start
        elif high > self.highest:
            value = low + (low - start + 1 if self.near else low)
        elif not low and self.near:
            value = high - (start - high + 1)
        else:
            value = (low + high) // 2
        return min(max(value, low + 1), high - 1)

    def next_two(self) -> list[int]:
        """The next two values to try at once, in rising order, or fewer if fewer are left."""
        low, high, value = self.fitting, self.too_big, self.next()
        if value is None:
            return []
        if likely := [each for each in self.likely if low < each < high]:
            pair = likely[0], likely[1] if likely[1:] else (low + likely[0]) // 2
        elif self.near and not low:
            pair = value, (value + high) // 2 if self.known and high - value > 1 else value - 1
        elif high > self.highest:
            pair = value, replace(self, known=self.known | {value: True}).next() or value
        else:
            pair = low + (high - low) // 3, low + 2 * (high - low) // 3
        return sorted({each for each in pair if low < each < high})

    def search_in_pairs(self, fit: Callable[[list[int]], list[bool]]) -> int:
        while values := self.next_two():
            self.known |= zip(values, fit(values), strict=True)
        return self.fitting

    def search(self, fits: Callable[[int], bool]) -> int:
        while (value := self.next()) is not None:
            self.known[value] = fits(value)
        return self.fitting
