"""ColossalAI's Gemini, through its Booster."""

import dataclasses
import functools
from typing import Any

import torch
from colossalai.booster.plugin import GeminiPlugin

from shardbench.schema.declare import AUTO
from shardbench.schema.engines.colossal import GeminiOptions
from shardbench.worker import features, readback
from shardbench.worker.loop.engines.colossal import ColossalEngine, is_split, lazy
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.patches import (
    colossalai_cpu,
    colossalai_gemini_optimizer,
    colossalai_gemini_parameters,
    colossalai_shardformer,
)
from shardbench.worker.record.cuda_memory import limit_memory


class Gemini(ColossalEngine):
    def build(self, model: Blueprint) -> None:
        settings = self.settings
        options = settings.options_as(GeminiOptions)
        if self.device.type == "cpu":
            colossalai_cpu.adapt()
            colossalai_cpu.cpu_gemini_tiers()
            if options.placement_policy == "auto":
                colossalai_cpu.cpu_gemini_auto_placement()
        if settings.precision == "fp16" and settings.grad_accumulation > 1:
            colossalai_gemini_optimizer.gemini_accumulation_after_overflow()
        if not all(slot.names[0].endswith((".weight", ".bias")) for slot in model.slots):  # one outside any usual layer
            colossalai_gemini_parameters.gemini_bare_parameters()
        if self.device.type == "cuda" and options.placement_policy == "auto" and settings.memory_limit != AUTO:
            _plan_for_limit(self.device, settings.memory_limit)

        arguments = dataclasses.asdict(options)
        if arguments.pop("lazy_init"):
            model.materialise([slot for slot in model.slots if not slot.requires_grad], self.device)  # never chunked
            for slot in (slot for slot in model.slots if slot.requires_grad):
                slot.fill(lazy(model, slot, self.device))
        else:
            model.materialise(model.slots)
        arguments |= self.shared_arguments() | {"enable_gradient_accumulation": settings.grad_accumulation > 1}
        arguments |= {"tp_size": settings.tensor_parallel}
        plugin = GeminiPlugin(**features.accepted(GeminiPlugin.__init__, **arguments))  # a needed one is never missing
        if settings.tensor_parallel > 1:
            colossalai_shardformer.prepare(plugin.shard_config, model.config.model_type, self.device)
            colossalai_shardformer.shardformer_saved_parameters()
        self.inner_optimizer = self._make_optimizer(model, options)
        self.boost(plugin, model)

    def _make_optimizer(self, model: Blueprint, options: GeminiOptions) -> torch.optim.Optimizer:
        offloaded = options.offloads(self.settings)
        # HybridAdam has no host kernel for bf16 gradients. It loops in Python instead, and forgets to divide them.
        host_bf16 = offloaded and self.settings.working_type == "bf16"
        unclipped = "it does not clip bf16 gradients on the host" if host_bf16 and self.settings.max_grad_norm else None
        if adam := self.hybrid_adam(model, unclipped):
            if host_bf16:
                self.optimizer_kernel = "HybridAdam-unfused-on-host"
                message = "HybridAdam updates offloaded state in a Python loop under bf16."
                self.findings.append({"code": "hybrid_adam_unfused", "message": message, "advice": "Use fp16."})
            return adam
        colossalai_gemini_optimizer.gemini_torch_adamw()
        return self.torch_optimizer(model.module.parameters(), offloaded, colossalai_gemini_optimizer.TorchAdamW)

    def loss_scale(self) -> float | None:
        return float(self.optimizer.mix_precision_mixin.loss_scale) if self.settings.precision == "fp16" else None

    def copies(self, parameter: torch.Tensor) -> int:
        layout = self.settings.layout
        copies = layout.peers if features.gemini_chunk(self.optimizer, parameter).keep_gathered else 1
        return copies if layout.tensor == 1 or parameter in self._split_parameters else copies * layout.tensor

    @functools.cached_property
    def _split_parameters(self) -> set[torch.Tensor]:
        """The optimizer's parameters that tensor parallelism has split."""
        real = self.optimizer.id_to_real_params
        return {own for key, own in self.optimizer.id_to_fake_params.items() if is_split(real[key])}

    @functools.cached_property
    def _chunks(self) -> list[Any]:
        return readback.gemini_chunks(self.module)

    def parameter_bytes(self) -> int:
        tiers = readback.gemini_tier_bytes(self._chunks)
        chunked = tiers["device_chunk_bytes"] + (tiers["host_chunk_bytes"] if self.device.type == "cpu" else 0)
        return int(chunked) + self.frozen_bytes()

    def counters(self) -> dict[str, Any]:
        return {f"gemini/{name}": value for name, value in readback.gemini_tier_bytes(self._chunks).items()}

    def effective(self) -> dict[str, Any]:
        return readback.gemini(self.module) | {"tensor_parallel": getattr(self.optimizer, "tp_size", 1)}


def _plan_for_limit(device: torch.device, limit: int) -> None:
    """Make Gemini take the GPU to have `limit` bytes, because its `auto` placement fills a share of the GPU."""
    from colossalai.legacy.utils.memory import colo_set_process_memory_fraction

    colo_set_process_memory_fraction(min(1.0, limit / torch.cuda.get_device_properties(device).total_memory))
    limit_memory(device, limit)  # that call also gave the allocator the whole of it
