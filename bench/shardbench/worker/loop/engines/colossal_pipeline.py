"""ColossalAI's pipeline schedules, through `Booster.execute_pipeline`."""

from typing import Any

import torch

from shardbench.schema.layout import CHUNKS_PER_STAGE
from shardbench.schema.settings import Settings
from shardbench.worker.loop.engines.colossal import ColossalEngine
from shardbench.worker.loop.engines.pipeline import Pipeline, block_counts
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.tasks import Inputs


def plugin_arguments(settings: Settings) -> dict[str, Any]:
    stages, schedule = settings.pipeline_parallel, settings.pipeline_schedule
    arguments: dict[str, Any] = {"pp_size": stages, "num_microbatches": settings.microbatches}
    arguments |= {"num_model_chunks": CHUNKS_PER_STAGE[schedule]}
    if schedule != "zero-bubble":
        return arguments | {"pp_style": schedule}
    from colossalai.pipeline.schedule.v_schedule import PipelineGraph

    # The three kinds of pass are taken to be equally long, and the weights' to free most of the activations.
    costs = {"f_cost": 1000, "b_cost": 1000, "w_cost": 1000, "c_cost": 1, "f_mem": 34, "b_mem": -2, "w_mem": -32}
    nodes = PipelineGraph(stages, settings.microbatches, **costs).get_v_schedule()
    return arguments | {"pp_style": "zbv", "scheduler_nodes": nodes}


def balance_stages(plugin: Any, model: Blueprint, settings: Settings) -> None:
    """ColossalAI balances T5's two stacks itself, and under zero-bubble the head is on the first stage."""
    if not model.config.is_encoder_decoder and settings.pipeline_schedule != "zero-bubble":
        plugin.stage_manager.num_layers_per_stage = block_counts(model, settings)  # its argument takes no chunks


class ColossalPipeline(Pipeline):
    def __init__(self, engine: ColossalEngine, model: Blueprint) -> None:
        self._engine, self._model, self._scheduler = engine, model, engine.booster.plugin.scheduler
        self._announce(self._scheduler, "forward_step", "forward")
        for method in ("backward_step", "backward_b_step", "backward_w_step"):
            if hasattr(self._scheduler, method):
                self._announce(self._scheduler, method, "backward")

    def _run_schedule(self, inputs: Inputs, labels: torch.Tensor) -> None:
        engine, microbatches = self._engine, self._engine.settings.microbatches
        wanted = iter(labels.chunk(microbatches))  # not in the batch, or the model would compute a loss of its own

        def criterion(output: Any, _: Any) -> torch.Tensor:
            loss = self._model.task.loss(lambda _: output, {}, next(wanted), engine.summed_loss)
            self._losses.append(loss.detach())
            return loss * (self._weight * microbatches)  # which the schedule divides by

        if self._model.config.model_type == "gpt2":  # see shardformer_gpt2_without_loss
            inputs = inputs | {"labels": labels}
        engine.booster.execute_pipeline(iter([inputs]), engine.module, criterion, engine.optimizer, return_loss=False)

    def effective(self) -> dict[str, Any]:
        scheduler = self._scheduler
        return {
            "pipeline_parallel": scheduler.stage_manager.num_stages,
            "blocks_per_chunk": scheduler.stage_manager.num_layers_per_stage,
            "microbatches": getattr(scheduler, "num_microbatch", None) or scheduler.num_microbatches,
            "pipeline_schedule": type(scheduler).__name__,
        }
