"""A trace of allocations, from either the allocator's history or a dispatch mode."""

from dataclasses import dataclass, field

from shardbench.worker.memory.stacks import Stack

BEFORE = -1
"""When a block was made that is older than what was traced."""
MOST_MOMENTS = 120


@dataclass(eq=False, slots=True)
class Block:
    stack: Stack  # in the backward pass, that of the forward operator
    born: int = BEFORE
    backward: bool = False
    for_engine: bool = False  # a gathered parameter, a bucket or the like
    gradient: bool = False
    guessed: bool = False  # nothing of the forward pass has its size, so its stack is that of the block before it
    momentary: bool = False  # it was freed before anything else was allocated
    kept: bool = False  # an earlier step made it, and not the set-up


ROUNDING = Block(())
"""Stands for what the allocator has given beyond what was asked."""


@dataclass(frozen=True)
class Moment:
    time: int
    sizes: dict[Block, int]

    @property
    def total(self) -> int:
        return sum(self.sizes.values())


@dataclass(frozen=True)
class MemoryTrace:
    """The allocations of one traced span. Its times count operators, or the allocator's events."""

    peak: Moment
    alive: dict[int, Block]  # at the end, by what `key` gives for a tensor
    moments: list[Moment] = field(default_factory=list)
    phase_ends: list[tuple[str, int]] = field(default_factory=list)
    refused: tuple[Block, int] | None = None  # the allocation that failed, and its size
