"""ColossalAI's ZeRO-1 and ZeRO-2, through its Booster."""

import contextlib
import dataclasses
from typing import Any

import torch
from colossalai.booster.plugin import LowLevelZeroPlugin

from shardbench.worker import readback
from shardbench.worker.dtypes import DTYPES
from shardbench.worker.loop.engines.colossal import ColossalEngine
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.patches import colossalai_cpu


class CaiZero1(ColossalEngine):
    stage = 1

    def build(self, model: Blueprint) -> None:
        if self.device.type == "cpu":
            colossalai_cpu.adapt()
        offload = self.settings.offload == "optimizer"
        model.whole(self.device, DTYPES[self.settings.working_type])
        self.inner_optimizer = self.hybrid_adam(model) or self.torch_optimizer(model.module.parameters(), offload)
        options = dataclasses.asdict(self.settings.options)
        options["communication_dtype"] = DTYPES.get(self.settings.reduce_dtype)
        self.boost(LowLevelZeroPlugin(self.stage, cpu_offload=offload, **self.shared_arguments(), **options), model)

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        # Stage 2 keeps no whole gradient to add to, so it reduces in every pass.
        return self.optimizer.no_sync() if self.stage == 1 and not is_last else contextlib.nullcontext()

    def loss_scale(self) -> float | None:
        return float(self.optimizer.mixed_precision_mixin.loss_scale) if self.settings.precision == "fp16" else None

    def copies(self, parameter: torch.Tensor) -> int:
        return 1

    def effective(self) -> dict[str, Any]:
        return readback.cai_zero(self.optimizer)


class CaiZero2(CaiZero1):
    stage = 2
