"""PyTorch's FullyShardedDataParallel (FSDP1)."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from shardbench.schema.declare import chosen, resolved
from shardbench.schema.engines.pytorch import FsdpOptions
from shardbench.worker import features, readback
from shardbench.worker.dtypes import DTYPES
from shardbench.worker.loop.engines.base import trainable
from shardbench.worker.loop.engines.native import NativeEngine
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.patches import torch_cpu


def _trainable_layers(module: torch.nn.Module) -> list[tuple[torch.nn.Module, str]]:
    """The parent and name of each trainable layer that is not yet in an FSDP unit."""
    found = []
    for name, child in module.named_children():
        if not isinstance(child, FullyShardedDataParallel):
            found += [(module, name)] if trainable(child.parameters(recurse=False)) else _trainable_layers(child)
    return found


class Fsdp(NativeEngine):
    def build(self, model: Blueprint) -> None:
        options = self.settings.options_as(FsdpOptions)
        if self.device.type == "cpu":
            torch_cpu.adapt_fsdp(options.offloads(self.settings))
        self.module = model.shard_by_unit(functools.partial(self._shard, self._arguments(options)))
        self.inner_optimizer = self.torch_optimizer(self.module.parameters(), options.offloads(self.settings))
        self.use_optimizer(self.inner_optimizer, scaler_skips=True)  # the fused kernel rejects this scaler's flag

    def _shard(self, arguments: dict[str, Any], unit: torch.nn.Module) -> FullyShardedDataParallel:
        """Shard a unit. It needs one dtype and a gradient throughout, so each adapter is its own unit, as in peft."""
        if self.settings.adapter != "none":
            own = arguments["mixed_precision"]
            casting = arguments | {"mixed_precision": own and dataclasses.replace(own, cast_forward_inputs=True)}
            for parent, name in _trainable_layers(unit):
                setattr(parent, name, FullyShardedDataParallel(getattr(parent, name), **casting))
        return FullyShardedDataParallel(unit, **arguments)

    def _arguments(self, options: FsdpOptions) -> dict[str, Any]:
        settings, dtype = self.settings, DTYPES[self.settings.working_type]
        reduced = DTYPES[chosen(settings.reduce_dtype, settings.precision)]
        plain = dtype == reduced == DTYPES[settings.master_weights]
        arguments = {
            "device_id": self.device,
            "sharding_strategy": fsdp.ShardingStrategy[options.sharding_strategy],
            "mixed_precision": None if plain else fsdp.MixedPrecision(dtype, reduced, dtype),
            "cpu_offload": fsdp.CPUOffload(options.offloads(self.settings)),
            "backward_prefetch": fsdp.BackwardPrefetch.__members__.get(options.backward_prefetch),
            "forward_prefetch": options.forward_prefetch,
            "limit_all_gathers": options.limit_all_gathers,
            **features.accepted(FullyShardedDataParallel.__init__, use_orig_params=options.use_orig_params),
        }
        if options.hybrid:
            # Left to itself FSDP takes the group size from the device count, and on CPU then trains wrongly.
            arguments["device_mesh"] = self.mesh(resolved(options.shard_group_size))
        return arguments

    def make_scaler(self, **arguments: Any) -> Any:
        return ShardedGradScaler(**arguments, **features.accepted(ShardedGradScaler, device=self.device.type))

    def clip(self, max_norm: float) -> None:
        self.module.clip_grad_norm_(max_norm)

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        local = self.settings.options_as(FsdpOptions).no_sync and not is_last
        return self.module.no_sync() if local else contextlib.nullcontext()

    def copies(self, parameter: torch.Tensor) -> int:
        sharded = self.module.sharding_strategy != fsdp.ShardingStrategy.NO_SHARD
        return int(self.settings.layout.data // (self.module.world_size if sharded else 1))

    def effective(self) -> dict[str, Any]:
        return readback.fsdp(list(self.module.modules()))
