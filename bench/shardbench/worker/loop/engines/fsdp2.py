"""PyTorch's `fully_shard` (FSDP2), with torch's tensor, context and pipeline parallelism, split experts and fp8."""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import _attention, context_parallel
from torch.distributed.tensor.parallel import loss_parallel

from shardbench.schema.declare import chosen, resolved
from shardbench.schema.engines.pytorch import Fsdp2Options
from shardbench.schema.errors import Unsupported
from shardbench.worker import readback
from shardbench.worker.dtypes import DTYPES
from shardbench.worker.loop.engines import tensor_parallel
from shardbench.worker.loop.engines.base import with_positions
from shardbench.worker.loop.engines.native import NativeEngine
from shardbench.worker.loop.engines.torch_pipeline import TorchPipeline
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.tasks import Inputs
from shardbench.worker.patches import torch_cpu


class Fsdp2(NativeEngine):
    pipeline: TorchPipeline | None = None
    _sequence_mesh: Any = None
    _float8: Any = None  # the module, which needs torchao

    def build(self, model: Blueprint) -> None:
        options, layout = self.settings.options_as(Fsdp2Options), self.settings.layout
        mesh = self.mesh(resolved(options.shard_group_size))
        offload = self.settings.offload == "all"
        # Left to itself FSDP2 reduces in the compute type up to torch 2.14, and in the master weights' since.
        reduced = DTYPES[chosen(self.settings.reduce_dtype, self.settings.working_type)]
        shard = functools.partial(
            fully_shard,
            mesh=mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"],
            reshard_after_forward=None if options.reshard_after_forward else False,  # None spares the root, as in FSDP1
            mp_policy=MixedPrecisionPolicy(DTYPES[self.settings.working_type], reduced),
            offload_policy=CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if offload else OffloadPolicy(),
        )
        if layout.sequence > 1:
            if self.device.type == "cpu":
                torch_cpu.cpu_ring_attention()
            _attention.set_rotate_method(options.rotate_method)
            self._sequence_mesh = self._mesh(data=layout.data, sequence=layout.sequence)["sequence"]
        if layout.pipeline > 1:
            self.pipeline = TorchPipeline(model, self.settings, mesh["stage"], self.summed_loss)
        if layout.tensor > 1:
            for block in (block for block in model.blocks if block.index == 0):
                tensor_parallel.split_from(block.stack[0], mesh["tensor"])
        split_and_shard = functools.partial(self._split_and_shard, mesh, shard)
        model.fill_and_shard_blocks(self._block_sharder(mesh, shard, split_and_shard))
        if self.pipeline:
            self.pipeline.build(split_and_shard, self.device)
        self.module = model.module if self.pipeline else split_and_shard(model.module)
        self.inner_optimizer = self.torch_optimizer(self.module.parameters(), offload)
        self.use_optimizer(self.inner_optimizer, scaler_skips=offload)

    def _mesh(self, **axes: int) -> Any:
        """Another mesh over the same ranks, with these axes between the stages and the tensor-parallel ranks."""
        sizes = {"stage": self.settings.pipeline_parallel, **axes, "tensor": self.settings.tensor_parallel}
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    def _split_and_shard(self, mesh: Any, shard: Any, unit: torch.nn.Module) -> Any:
        if self.settings.tensor_parallel > 1:
            try:
                tensor_parallel.split(unit, mesh["tensor"])
            except NotImplementedError as error:
                raise Unsupported(str(error)) from error
        return shard(unit)

    def _block_sharder(self, mesh: Any, shard: Any, split_and_shard: Any) -> Any:
        settings, degree = self.settings, self.settings.expert_parallel
        first: list[Callable[[torch.nn.Module], None]] = []
        if settings.precision == "fp8":
            self._float8 = importlib.import_module(f"{__package__}.float8")
            first.append(lambda block: self._float8.convert(block, settings.fp8.recipe, self.device.type == "cpu"))
        if degree > 1:
            from shardbench.worker.loop.engines import expert_parallel

            axes = {"replicate": mesh["replicate"].size(), "shard": mesh["shard"].size() // degree, "expert": degree}
            first.append(functools.partial(expert_parallel.split, mesh=self._mesh(**axes), shard=shard))

        def shard_block(block: torch.nn.Module) -> Any:
            for prepare in first:
                prepare(block)
            return split_and_shard(block)

        return shard_block

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        if self.settings.options_as(Fsdp2Options).no_sync and not self.pipeline:
            self.module.set_requires_gradient_sync(is_last)
        self._through_the_pass = contextlib.ExitStack()
        if self.settings.tensor_parallel > 1:
            self._through_the_pass.enter_context(loss_parallel())
        return self._through_the_pass

    def own_part(self, inputs: Inputs) -> Inputs:
        if self._sequence_mesh is None:
            return inputs
        inputs = {name: tensor.clone() for name, tensor in with_positions(inputs).items()}  # it cuts them in place
        cut: Any = {"buffers": [*inputs.values()], "no_restore_buffers": {*inputs.values()}}
        self._through_the_pass.enter_context(
            context_parallel(self._sequence_mesh, **cut, buffer_seq_dims=[1] * len(inputs))
        )
        return inputs

    def summed_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = super().summed_loss(logits, labels)
        return loss.to_local() if isinstance(loss, DTensor) else loss

    def step(self) -> None:
        if self.pipeline:
            self.pipeline.sum_tied_gradients()
        super().step()
        if self._float8:
            self._float8.after_step(self.module)

    def clip(self, max_norm: float) -> None:
        """torch's own norm takes gradients on one mesh, and stages and split experts each have another."""
        if self.settings.pipeline_parallel == self.settings.expert_parallel == 1:
            return super().clip(max_norm)
        parts: dict[int, list[torch.Tensor]] = {}
        for weight in (weight for weight in self.module.parameters() if weight.grad is not None):
            parts.setdefault(self.copies(weight), []).append(weight.grad.to_local())
        squares = [torch.nn.utils.get_total_norm(own).float() ** 2 / copies for copies, own in parts.items()]
        dist.all_reduce(total := torch.stack(squares).sum())
        scale = (max_norm / (total.sqrt() + 1e-6)).clamp(max=1)
        torch._foreach_mul_([gradient for own in parts.values() for gradient in own], scale)

    def copies(self, parameter: Any) -> int:
        axes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        stages = 2 if self.pipeline and parameter is self.pipeline.tied_weight() else 1
        return stages * int(math.prod(size for size, placement in axes if placement.is_replicate()))

    def computes_in_fp8(self) -> bool:
        return bool(self._float8 and self._float8.is_used(self.module))

    def effective(self) -> dict[str, Any]:
        meshes, along = {weight.device_mesh for weight in self.module.parameters()}, self._sequence_mesh
        sizes = {axis: size for mesh in meshes for axis, size in zip(mesh.mesh_dim_names, mesh.shape, strict=True)}
        degrees = {"tensor_parallel": sizes.get("tensor", 1), "sequence_parallel": along.size() if along else 1}
        degrees |= {"expert_parallel": sizes["expert"]} if "expert" in sizes else {}
        roots = self.pipeline.modules if self.pipeline else []
        return readback.fsdp2([*roots, *self.module.modules()]) | degrees
