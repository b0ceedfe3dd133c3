"""Finds the cycle in which a script's optimizers take turns, such as five steps of a critic and one of a generator."""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer

_LONGEST_CYCLE = 32  # in turns


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else []
    return [parameter for group in groups for parameter in group["params"]]


class OptimizerCycle:
    """A cycle ends with a turn of the member that joined last, once every other member has had a turn.

    A member is whatever the script steps: an optimizer, or the engine that wraps one. None is kept alive.
    """

    def __init__(self) -> None:
        self._last_turn = WeakKeyDictionary[Any, int]()  # of each member, in the order of joining
        self._sizes = WeakKeyDictionary[Any, list[int]]()  # of each optimizer's parameters
        self._never_stepped = WeakSet[Optimizer]()
        self._turns = self._cycle_start = 0

    def note_built(self, optimizer: Optimizer) -> None:
        """A new optimizer replaces any member that has parameters of the same sizes, as when a model is built again."""
        with torch._C.DisableTorchFunction():
            sizes = self._sizes[optimizer] = [parameter.numel() for parameter in parameters_of(optimizer)]
        for member in [member for member in self._last_turn if self._sizes.get(member) == sizes]:
            del self._last_turn[member]
        self._never_stepped.add(optimizer)

    def note_stepped(self, optimizer: Any) -> None:
        self._never_stepped.discard(optimizer)

    def note_failure(self) -> None:
        """A script that catches an error may start again with new optimizers."""
        self._last_turn.clear()
        self._never_stepped.clear()

    def is_member(self, stepper: Any) -> bool:
        return stepper in self._last_turn

    def take_turn(self, stepper: Any) -> bool:
        """Note that `stepper` has stepped, and return whether that completes a cycle."""
        self._turns += 1
        self._last_turn[stepper] = self._turns
        for member in [member for member, turn in self._last_turn.items() if turn < self._turns - _LONGEST_CYCLE]:
            del self._last_turn[member]
        return stepper is [*self._last_turn][-1] and min(self._last_turn.values()) > self._cycle_start

    def begin(self, from_the_start: bool = False) -> None:
        self._cycle_start = 0 if from_the_start else self._turns

    def idle_names(self) -> list[str]:
        """The classes of the optimizers that have never stepped, and hold trainable parameters that no other steps."""
        stepped = (each for each in self._sizes if self._never_stepped and each not in self._never_stepped)
        trained = {id(parameter) for optimizer in stepped for parameter in parameters_of(optimizer)}
        return sorted(
            type(optimizer).__name__
            for optimizer in self._never_stepped
            if any(parameter.requires_grad and id(parameter) not in trained for parameter in parameters_of(optimizer))
        )

    def awaits_an_optimizer(self) -> bool:
        """Whether the first cycle may be longer than it has seemed so far."""
        return self._turns <= _LONGEST_CYCLE and bool(self.idle_names())
