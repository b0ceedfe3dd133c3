"""The interface between the training loop and a library's pipeline schedule."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from shardbench.schema.layout import CHUNKS_PER_STAGE
from shardbench.schema.settings import Settings
from shardbench.worker.loop.engines import stages
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.tasks import Inputs


def block_counts(model: Blueprint, settings: Settings) -> list[int]:
    """How both libraries share out a causal model's blocks. Work is counted by the parameters that a token uses."""
    config, last = model.config, f"{model.blocks[-1].name}."
    used_frac = getattr(config, "num_experts_per_tok", 1) / (model.facts().experts or 1)
    in_block = [slot for slot in model.slots if slot.names[0].startswith(last)]
    block = sum(slot.shape.numel() * (used_frac if ".experts." in slot.names[0] else 1) for slot in in_block)
    chunks = CHUNKS_PER_STAGE[settings.pipeline_schedule]
    head_in_blocks = model.task.classes * config.hidden_size / block
    return stages.block_counts(len(model.blocks), head_in_blocks, settings.pipeline_parallel, chunks)


class Pipeline(ABC):
    def run(self, inputs: Inputs, labels: torch.Tensor, weight: float, enter: Callable[[str], None]) -> list[Any]:
        """Add the gradient of the batch's summed loss, times `weight`, to this step's.

        `enter` is told whenever a forward or backward pass begins. The last stage returns each micro-batch's loss.
        """
        self._enter, self._weight, self._losses = enter, weight, list[torch.Tensor]()
        self._run_schedule(inputs, labels)
        losses, self._losses = self._losses, []
        return losses

    @abstractmethod
    def _run_schedule(self, inputs: Inputs, labels: torch.Tensor) -> None: ...

    @abstractmethod
    def effective(self) -> dict[str, Any]:
        """The stages, the micro-batches and the schedule, read back from the library's objects."""

    def _announce(self, owner: Any, method: str, phase: str) -> None:
        """Have a method of one of the library's objects mark the start of a phase."""
        original = getattr(owner, method)

        def announced(*args: Any, **kwargs: Any) -> Any:
            self._enter(phase)
            return original(*args, **kwargs)

        setattr(owner, method, announced)
