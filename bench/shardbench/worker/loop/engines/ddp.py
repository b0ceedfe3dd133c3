"""The baselines: DistributedDataParallel, alone and with ZeroRedundancyOptimizer."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from shardbench.worker import features
from shardbench.worker.dtypes import DTYPES, dtype_name
from shardbench.worker.loop.engines.base import trainable
from shardbench.worker.loop.engines.native import NativeEngine
from shardbench.worker.loop.models.blueprint import Blueprint


class Ddp(NativeEngine):
    """Master weights under autocast, which is how DDP is used in mixed precision."""

    def build(self, model: Blueprint) -> None:
        if self.settings.compile and self.settings.activation_checkpointing:
            features.keep_graphs_whole_under_ddp()
        module = model.whole(self.device)
        constants = [name for name, _ in module.named_buffers()]  # every rank has made the same ones
        constants += [name for name, weight in module.named_parameters() if not weight.requires_grad]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, constants)
        devices = [self.device] if self.device.type == "cuda" else None
        self.module = DistributedDataParallel(module, devices, **dataclasses.asdict(self.settings.options))
        self._compresses = (self.settings.reduce_dtype, self.settings.master_weights) == ("bf16", "fp32")
        if self._compresses:  # under another name, since torch allows its own only on NCCL
            self.module.register_comm_hook(None, lambda group, bucket: bf16_compress_hook(group, bucket))
        self.use_optimizer(self.make_optimizer(), scaler_skips=False)

    def make_optimizer(self) -> torch.optim.Optimizer:
        self.inner_optimizer = self.torch_optimizer(self.module.parameters(), offloaded=False)
        return self.inner_optimizer

    def output(self, inputs: dict[str, torch.Tensor]) -> Any:
        dtype = DTYPES[self.settings.working_type]
        mixed = self.settings.precision != self.settings.master_weights
        with torch.autocast(self.device.type, dtype) if mixed else contextlib.nullcontext():
            return super().output(inputs)

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if is_last else self.module.no_sync()

    def copies(self, parameter: torch.Tensor) -> int:
        return self.settings.layout.data

    def effective(self) -> dict[str, Any]:
        own = dtype_name(trainable(self.module.parameters())[0].dtype)
        return {"reduce_dtype": "bf16" if self._compresses else own, "offload": "none"}


class TorchZero(Ddp):
    def make_optimizer(self) -> torch.optim.Optimizer:
        def sharded(parameters: Any, **arguments: Any) -> torch.optim.Optimizer:
            return ZeroRedundancyOptimizer(parameters, self.algorithm.torch_class, **arguments)

        optimizer: Any = self.torch_optimizer(self.module.parameters(), offloaded=False, kind=sharded)
        self.inner_optimizer = optimizer.optim
        shares = optimizer._partition_parameters()
        self._elements = [sum(own.numel() for group in share for own in group["params"]) for share in shares]
        return optimizer

    def copies(self, parameter: torch.Tensor) -> int:
        return 1

    def effective(self) -> dict[str, Any]:
        """Each rank gets whole parameters, so their shares differ. A prediction runs only the first."""
        return super().effective() | ({"optimizer_elements_by_rank": self._elements} if self.settings.virtual else {})
