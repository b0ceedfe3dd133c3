"""The interface between the training loop and an engine."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch

from shardbench.schema.records import Finding
from shardbench.schema.settings import Settings
from shardbench.worker.loop.engines.pipeline import Pipeline
from shardbench.worker.loop.loss import summed_loss
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.optimizers import OPTIMIZERS
from shardbench.worker.loop.tasks import Inputs
from shardbench.worker.memory.weights import weights_of
from virtual_gpu.hooks.storages import StorageLedger, local


def trainable(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter for parameter in parameters if parameter.requires_grad]


def with_positions(inputs: Inputs) -> Inputs:
    """Add positions for a rank with part of each sample, and a mask, without which a jump in them starts a new text."""
    tokens = inputs["input_ids"]
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    return inputs | {"position_ids": positions, "attention_mask": torch.ones_like(tokens)}


class Engine(ABC):
    module: Any  # the wrapped model, which the loop calls
    inner_optimizer: torch.optim.Optimizer  # the one that holds the state, under the engine's own wrappers
    optimizer_kernel: str
    pipeline: Pipeline | None = None  # which then runs the forward and backward passes

    def __init__(self, model: Blueprint, settings: Settings, device: torch.device) -> None:
        self.settings = settings
        self.device = device
        self.algorithm = OPTIMIZERS[settings.optimizer_spec.name](settings.optimizer_spec)
        self.findings: list[Finding] = []
        self.averaged_ranks = settings.layout.peers
        self.build(model)

    @abstractmethod
    def build(self, model: Blueprint) -> None:
        """Give the model its weights, shard it, and set `module`, `inner_optimizer` and `optimizer_kernel`."""

    @abstractmethod
    def backward(self, loss: torch.Tensor) -> None:
        """Add the gradient of `loss`, summed over ranks and divided by `averaged_ranks`, to this step's."""

    @abstractmethod
    def step(self) -> None:
        """Update the weights, unless the gradient overflowed, and clear the gradient."""

    @abstractmethod
    def loss_scale(self) -> float | None:
        """The next step's loss scale."""

    @abstractmethod
    def copies(self, parameter: torch.Tensor) -> int:
        """The number of ranks that hold the same optimizer state for one of `inner_optimizer`'s parameters."""

    @abstractmethod
    def effective(self) -> dict[str, Any]:
        """The engine's real settings, read back from its own objects."""

    def computes_in_fp8(self) -> bool:
        """Whether the library has really replaced any matmul with an 8-bit one."""
        return False

    def own_part(self, inputs: Inputs) -> Inputs:
        """This rank's part of its group's inputs and labels, where the sequence is split."""
        return inputs

    def output(self, inputs: Inputs) -> Any:
        return self.module(**inputs)

    def summed_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The whole loss, even under tensor parallelism, where a rank has only some of the logits."""
        return summed_loss(logits, labels)

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        """A context around one micro-batch's forward and backward pass."""
        return contextlib.nullcontext()

    def parameter_bytes(self) -> int:
        """The bytes of master and working weights on the device between steps."""
        return self.device_bytes(weights_of([self.module], [self.inner_optimizer]))

    def frozen_bytes(self) -> int:
        """The bytes of frozen parameters that this rank keeps between steps, on the device or the host."""
        with torch._C.DisableTorchFunction():
            frozen = (weight for weight in self.module.parameters() if not weight.requires_grad)
            kept = [local(getattr(weight, "ds_tensor", weight)) for weight in frozen]
            return sum(weight.numel() * weight.element_size() for weight in kept)

    def device_bytes(self, tensors: list[torch.Tensor]) -> int:
        ledger = StorageLedger()
        with torch._C.DisableTorchFunction():
            for tensor in tensors:
                ledger.see(tensor if local(tensor).device.type == self.device.type else None)
        return ledger.at_most

    def counters(self) -> dict[str, Any]:
        """The engine's own figures after a step."""
        return {}

    @staticmethod
    def load_kernels(on_host: bool) -> str | None:
        """Compile the engine's own Adam kernels, if it has any. Returns why that failed, or None."""
        return None

    def own_kernel_loads(self, name: str, code: str, obstacle: str | None = None) -> bool:
        """Whether to use the engine's own Adam. Where a GPU could run it and cannot, a finding says why."""
        if (self.settings.optimizer, self.settings.optimizer_kernel, self.device.type) != ("adamw", "auto", "cuda"):
            return False
        if obstacle := obstacle or self.load_kernels(self.settings.offload != "none"):
            message = f"{self.settings.engine} ran with torch's AdamW, not {name}: {obstacle}."
            self.findings.append({"code": code, "message": message, "advice": ""})
        self.optimizer_kernel = name
        return obstacle is None

    def mesh(self, shard_group_size: int) -> Any:
        from torch.distributed.device_mesh import init_device_mesh

        layout = self.settings.layout
        sizes = {"stage": layout.pipeline} if layout.pipeline > 1 else {}
        sizes |= {"replicate": layout.peers // shard_group_size, "shard": shard_group_size}
        sizes |= {"tensor": layout.tensor} if layout.tensor > 1 else {}
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    def torch_optimizer(self, parameters: Any, offloaded: bool, kind: Any = None) -> torch.optim.Optimizer:
        """Build torch's optimizer, or `kind`, which is a subclass or a wrapper of it."""
        device, fastest = torch.device("cpu") if offloaded else self.device, self.settings.optimizer_kernel == "auto"
        self.optimizer_kernel, choice = self.algorithm.torch_kernel(device, fastest)
        make: Any = kind or self.algorithm.torch_class
        return make(trainable(parameters), **self.algorithm.arguments, **choice)
