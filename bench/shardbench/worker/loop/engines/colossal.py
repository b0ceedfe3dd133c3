"""The base of ColossalAI's engines: the Booster, HybridAdam and the loss scaler."""

from typing import Any

import torch
from colossalai.booster import Booster
from colossalai.lazy import LazyTensor
from colossalai.nn.optimizer import HybridAdam

from shardbench.schema.engines.base import SCALE_GROWTH_INTERVAL
from shardbench.worker import adam_kernels, features
from shardbench.worker.loop.engines.base import Engine, trainable
from shardbench.worker.loop.loss import IGNORED
from shardbench.worker.loop.models.blueprint import Blueprint, Slot
from shardbench.worker.patches import colossalai_fp8


def lazy(model: Blueprint, slot: Slot, device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A parameter that gets its value when ColossalAI splits it, or puts it in a chunk."""

    def initial_value() -> torch.Tensor:
        return model.value(slot).to(dtype).to(device)

    return LazyTensor(initial_value, meta_data=torch.empty(slot.shape, dtype=dtype, device="meta"))


def is_split(parameter: torch.Tensor) -> bool:
    from colossalai.tensor.d_tensor import is_customized_distributed_tensor, is_distributed_tensor

    return bool(is_distributed_tensor(parameter) or is_customized_distributed_tensor(parameter))


class ColossalEngine(Engine):
    @staticmethod
    def load_kernels(on_host: bool) -> str | None:
        def load() -> None:
            HybridAdam([torch.nn.Parameter(torch.zeros(1))])
            if not torch.cuda.is_available():  # it then leaves out its GPU kernel
                features.colossalai_fused_optimizer().load()

        return adam_kernels.load_kernels("HybridAdam", load)

    def shared_arguments(self) -> dict[str, Any]:
        return {
            "precision": self.settings.working_type,
            "max_norm": self.settings.max_grad_norm,
            "initial_scale": self.settings.initial_loss_scale,
            "growth_interval": SCALE_GROWTH_INTERVAL,
            "hysteresis": 1,  # halve the scale at the first overflow, as torch does
            **({"master_weights": False} if self.settings.master_weights == "bf16" else {}),
            **({"use_fp8": True} if self.settings.precision == "fp8" else {}),
        }

    def hybrid_adam(self, model: Blueprint, obstacle: str | None = None) -> torch.optim.Optimizer | None:
        """Build HybridAdam, or return None where torch's AdamW is asked for or must replace it."""
        if not self.own_kernel_loads("HybridAdam", "hybrid_adam_unavailable", obstacle):
            return None
        return HybridAdam(trainable(model.module.parameters()), **self.algorithm.arguments, adamw_mode=True)

    def boost(self, plugin: Any, model: Blueprint) -> None:
        if self.settings.precision == "fp8":
            colossalai_fp8.adapt()
        self.booster = Booster(plugin=plugin)
        self.module, self.optimizer, *_ = self.booster.boost(model.module, self.inner_optimizer)
        self._head = model.module.get_output_embeddings()

    def computes_in_fp8(self) -> bool:
        return self.settings.precision == "fp8" and colossalai_fp8.has_run()

    def summed_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if getattr(self._head, "gather_output", True):
            return super().summed_loss(logits, labels)
        from colossalai.shardformer.layer import cross_entropy_1d

        with torch._C.DisableTorchFunction():  # a ColoTensor ignores `mul_`, by which this loss scales its gradient
            logits = logits.view_as(logits)
        split = self._head.process_group, self._head.out_features
        return cross_entropy_1d(logits.flatten(0, 1).float(), labels.flatten(), IGNORED, *split, torch.float32, "sum")

    def backward(self, loss: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction():  # ColoTensor's own way back to a plain tensor fails under our monitors
            loss = loss.view(())
        self.booster.backward(loss, self.optimizer)

    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()
