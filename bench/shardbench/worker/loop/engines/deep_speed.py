"""DeepSpeed, ZeRO stages 0 to 3."""

import contextlib
import importlib
from typing import Any

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

from shardbench.schema.engines.deep_speed import DeepSpeedOptions
from shardbench.worker import adam_kernels, readback
from shardbench.worker.dtypes import DTYPES
from shardbench.worker.loop.engines.base import Engine, trainable, with_positions
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.tasks import Inputs
from shardbench.worker.patches import deepspeed_cpu, deepspeed_ulysses

with contextlib.suppress(ImportError):  # it takes seconds, which every trial would otherwise pay in `initialize`
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")


class DeepSpeed(Engine):
    @staticmethod
    def load_kernels(on_host: bool) -> str | None:
        kind = DeepSpeedCPUAdam if on_host else FusedAdam
        return adam_kernels.load_kernels(kind.__name__, lambda: kind([torch.nn.Parameter(torch.zeros(1))]))

    def build(self, model: Blueprint) -> None:
        if self.device.type == "cpu":
            deepspeed_cpu.cpu_deepspeed_on_gloo()
        options = self.settings.options_as(DeepSpeedOptions)
        config, dtype = options.as_config(self.settings), DTYPES[self.settings.working_type]

        mpu = self._ulysses(model.module) if self.settings.sequence_parallel > 1 else None

        def partition(module: torch.nn.Module) -> torch.nn.Module:
            deepspeed.zero.Init(module=module, config_dict_or_path=config, dtype=dtype, mpu=mpu)
            return module

        if options.stage == 3:
            module = model.shard_by_unit(partition, self.device, dtype)
        else:
            module = model.whole(self.device, dtype)
        self.inner_optimizer = self._make_optimizer(trainable(module.parameters()))
        self.module, *_ = deepspeed.initialize(model=module, optimizer=self.inner_optimizer, config=config, mpu=mpu)
        # Stage 0 makes Adam's state with a step on zero gradients, which would shift its bias correction for good.
        for counter in (*self.inner_optimizer.state.values(), *self.inner_optimizer.param_groups):
            if "step" in counter:
                counter["step"] *= 0

    def _ulysses(self, module: Any) -> Any:
        """Put Ulysses in place of transformers' SDPA, and return DeepSpeed's description of the process groups."""
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

        settings, config = self.settings, module.config
        deepspeed.init_distributed()
        config.num_key_value_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        self.averaged_ranks = settings.layout.data  # it sums over a group
        sizes = settings.sequence_parallel, settings.batch_size, settings.seq_len
        mpu = UlyssesSPAttentionHF.register_with_transformers(module, "sdpa", *sizes, seq_length_is_variable=False)
        deepspeed_ulysses.ulysses_output_by_heads()
        return mpu

    def own_part(self, inputs: Inputs) -> Inputs:
        if (parts := self.module.sequence_parallel_size) == 1:
            return inputs
        own = self.module.seq_parallel_group.rank()
        return {name: tensor.chunk(parts, 1)[own].contiguous() for name, tensor in with_positions(inputs).items()}

    def _make_optimizer(self, parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
        offloaded = self.settings.offload != "none"
        own = DeepSpeedCPUAdam if offloaded else FusedAdam  # both are AdamW by default
        if self.own_kernel_loads(own.__name__, "deepspeed_adam_unavailable"):
            return own(parameters, **self.algorithm.arguments)
        return self.torch_optimizer(parameters, offloaded)

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        self.module.set_gradient_accumulation_boundary(is_last)
        return contextlib.nullcontext()

    def backward(self, loss: torch.Tensor) -> None:
        self.module.backward(loss * self.settings.grad_accumulation)  # which DeepSpeed divides by
        if not self.module.is_gradient_accumulation_boundary():
            self.module.step()  # it counts passes by this call, and updates nothing before the last

    def step(self) -> None:
        self.module.step()

    def loss_scale(self) -> float | None:
        return float(self.module._get_optimizer_loss_scale()) if self.settings.precision == "fp16" else None

    def copies(self, parameter: torch.Tensor) -> int:
        return 1 if self.module.zero_optimization_stage() else self.settings.layout.peers

    def effective(self) -> dict[str, Any]:
        return readback.deepspeed(self.module) | {"sequence_parallel": self.module.sequence_parallel_size}
