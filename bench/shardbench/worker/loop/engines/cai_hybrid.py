"""ColossalAI's HybridParallelPlugin: tensor, sequence, pipeline and expert parallelism, over DDP or ZeRO."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch
from colossalai.booster.plugin import HybridParallelPlugin, MoeHybridParallelPlugin

from shardbench.worker import readback
from shardbench.worker.dtypes import DTYPES
from shardbench.worker.loop.engines import colossal_pipeline
from shardbench.worker.loop.engines.colossal import ColossalEngine, is_split, lazy
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.tasks import Inputs
from shardbench.worker.patches import colossalai_cpu, colossalai_shardformer


class CaiHybrid(ColossalEngine):
    def build(self, model: Blueprint) -> None:
        settings, dtype = self.settings, DTYPES[self.settings.working_type]
        if self.device.type == "cpu":
            colossalai_cpu.adapt()
        if settings.tensor_parallel == settings.pipeline_parallel == settings.expert_parallel == 1:
            model.whole(self.device, dtype)
        else:
            for slot in model.slots:
                slot.fill(lazy(model, slot, self.device, dtype))
        options, offload = dataclasses.asdict(settings.options), settings.offload == "optimizer"
        mode = options.pop("sequence_parallelism_mode").replace("none", "") or None
        family, has_stages = model.config.model_type, settings.pipeline_parallel > 1
        # Its sequence modes have no other attention that works, and nor have its stages any other that is causal.
        own_attention = bool(mode) or (has_stages and settings.attention == "sdpa" and family != "t5")
        kind: Any = HybridParallelPlugin
        if settings.expert_parallel > 1:
            kind = functools.partial(MoeHybridParallelPlugin, ep_size=settings.expert_parallel, moe_dp_outside=False)
        else:
            options["dp_outside"] = False  # so that each stage has a block of neighbouring ranks
        self._plugin = kind(
            tp_size=settings.tensor_parallel,
            sp_size=settings.sequence_parallel,
            enable_sequence_parallelism=bool(mode),
            sequence_parallelism_mode=mode,
            enable_flash_attention=own_attention,
            cpu_offload=offload,
            communication_dtype=DTYPES.get(settings.reduce_dtype),
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            **self.shared_arguments(),
            **colossal_pipeline.plugin_arguments(settings),
            **options,
        )
        if has_stages:
            colossal_pipeline.balance_stages(self._plugin, model, settings)
        colossalai_shardformer.prepare(self._plugin.shard_config, family, self.device)
        if settings.expert_parallel > 1 and settings.precision == "fp32":
            colossalai_shardformer.moe_plugin_in_fp32()
        self._needs_a_mask = (bool(mode) or has_stages) and family == "gpt2"
        self.inner_optimizer = self.hybrid_adam(model) or self.torch_optimizer(model.module.parameters(), offload)
        self.boost(self._plugin, model)
        if has_stages:
            self.pipeline = colossal_pipeline.ColossalPipeline(self, model)

    def own_part(self, inputs: Inputs) -> Inputs:
        """Split only the labels, because the model takes whole samples and splits them itself."""
        if (parts := self._plugin.sp_size) > 1:
            inputs["labels"] = inputs["labels"].chunk(parts, 1)[self._plugin.sp_group.rank()]
        return inputs | ({"attention_mask": torch.ones_like(inputs["input_ids"])} if self._needs_a_mask else {})

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        if is_last or self._plugin.zero_stage == 2:  # which keeps no whole gradient to add to
            return contextlib.nullcontext()
        together = contextlib.ExitStack()
        together.enter_context(self.module.no_sync())  # with no peers it has DDP as well as ZeRO
        together.enter_context(self.booster.no_sync(self.module, self.optimizer))
        return together

    def loss_scale(self) -> float | None:
        if self.settings.precision != "fp16":
            return None
        scaling = self.optimizer.mixed_precision_mixin if self._plugin.zero_stage else self.optimizer.mixed_precision
        return float(scaling.loss_scale)

    @functools.cached_property
    def _working(self) -> dict[int, torch.Tensor]:
        return self.optimizer.get_master_to_working_map() or {}

    def copies(self, parameter: torch.Tensor) -> int:
        layout, working = self.settings.layout, self._working.get(id(parameter), parameter)
        stages = max(
            (len(tied) for tied in self.module.shared_params if any(working is w for w in tied.values())), default=1
        )
        return stages * (1 if self._plugin.zero_stage else layout.peers) * (1 if is_split(working) else layout.tensor)

    def effective(self) -> dict[str, Any]:
        split, plain = self.module.shard_config, {"reduce_dtype": self._plugin.precision, "offload": "none", "stage": 0}
        return (readback.cai_zero(self.optimizer) if self._plugin.zero_stage else plain) | {
            **({"expert_parallel": split.ep_group.size()} if split.ep_group else {}),
            "tensor_parallel": split.tensor_parallel_size,
            "sequence_parallel": self._plugin.sp_size,
            "sequence_parallelism_mode": split.sequence_parallelism_mode or "none",
        }
