"""`torch.distributed.pipelining`, over stages that FSDP2 shards."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from shardbench.schema.settings import Settings
from shardbench.worker import features
from shardbench.worker.loop.engines import stages
from shardbench.worker.loop.engines.pipeline import Pipeline, block_counts
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.tasks import Inputs, Loss

_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
}


class TorchPipeline(Pipeline):
    def __init__(self, model: Blueprint, settings: Settings, mesh: Any, summed_loss: Loss) -> None:
        """Leave `model` with only this rank's parameters. Call `build` once its blocks are sharded."""
        self._model, self._settings, self._mesh, self._summed_loss = model, settings, mesh, summed_loss
        self._counts = block_counts(model, settings)
        shares = stages.blocks_of_each(self._counts)
        self._own = dict(list(enumerate(shares))[mesh.get_local_rank() :: mesh.size()])
        embedding, head = model.module.get_input_embeddings(), model.module.get_output_embeddings()
        self._ends = [embedding, head] if embedding.weight is head.weight else []
        if self._ends:  # every rank must take part in making a group
            spacing, last = settings.layout.ranks_per_stage, settings.world_size - settings.layout.ranks_per_stage
            pairs = [[rank, last + rank] for rank in range(spacing)]
            self._ends_group: Any = dist.new_subgroups_by_enumeration(pairs)[0]
        model.keep_only([module for blocks in self._own.values() for module in stages.modules_of(model.module, blocks)])

    def build(self, shard: Callable[[nn.Module], Any], device: torch.device) -> None:
        features.use_a_communicator_for_each_neighbour()
        count, group = len(self._counts), self._mesh.get_group()
        self.modules = [shard(stages.Stage(self._model.module, blocks, self._forward)) for blocks in self._own.values()]
        own = [
            pipelining.PipelineStage(module, number, count, device, group=group)
            for number, module in zip(self._own, self.modules, strict=True)
        ]
        for stage in own:
            self._announce(stage, "forward_one_chunk", "forward")
            self._announce(stage, "backward_one_chunk", "backward")
            self._announce(stage, "backward_weight_one_chunk", "backward")
        kind, microbatches = _SCHEDULES[self._settings.pipeline_schedule], self._settings.microbatches
        self._schedule = kind(own if own[1:] else own[0], microbatches, self._weighted, scale_grads=False)

    def _forward(self, model: nn.Module, inputs: Inputs) -> torch.Tensor:
        """The last stage computes the loss itself, so that split or sliced logits never leave it."""
        labels, task = inputs.pop("labels"), self._model.task
        if isinstance(model.lm_head, nn.Identity):
            return task.logits(lambda given: model(**given), inputs)
        return task.loss(lambda given: model(**given), inputs, labels, self._summed_loss)

    def _weighted(self, loss: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return loss * self._weight

    def _run_schedule(self, inputs: Inputs, labels: torch.Tensor) -> None:
        weighted: list[torch.Tensor] = []
        self._schedule.step(target=labels, losses=weighted, return_outputs=False, labels=labels, **inputs)
        self._losses += [loss.detach() / self._weight for loss in weighted]

    def tied_weight(self) -> Any:
        """This rank's copy of a weight that the first and the last stage both hold, or None."""
        return next((module.weight for module in self._ends if module.weight is not None), None)

    def sum_tied_gradients(self) -> None:
        if (weight := self.tied_weight()) is not None:
            dist.all_reduce(weight.grad.to_local(), group=self._ends_group)

    def effective(self) -> dict[str, Any]:
        return {
            "pipeline_parallel": self._mesh.size(),
            "blocks_per_chunk": self._counts,
            "microbatches": self._schedule._n_microbatches,
            "pipeline_schedule": type(self._schedule).__name__,
        }
