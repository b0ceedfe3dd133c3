"""The base of torch's own engines: an optimizer that we step, and a loss scaler for fp16."""

from typing import Any

import torch

from shardbench.schema.engines.base import SCALE_GROWTH_INTERVAL
from shardbench.worker import features
from shardbench.worker.loop.engines.base import Engine


class NativeEngine(Engine):
    optimizer: torch.optim.Optimizer
    _scaler: Any = None

    def use_optimizer(self, optimizer: torch.optim.Optimizer, scaler_skips: bool) -> None:
        """Set the optimizer. With `scaler_skips` the scaler, not a fused kernel, waits and skips an overflowed step."""
        self.optimizer = optimizer
        if self.settings.precision == "fp16":
            scaling = {"init_scale": self.settings.initial_loss_scale, "growth_interval": SCALE_GROWTH_INTERVAL}
            self._scaler = self.make_scaler(**scaling)
            if scaler_skips or self.device.type == "cpu":
                vars(optimizer)["_step_supports_amp_scaling"] = False

    def make_scaler(self, **arguments: Any) -> Any:
        return features.grad_scaler(self.device, **arguments)

    def clip(self, max_norm: float) -> None:
        torch.nn.utils.clip_grad_norm_(self.module.parameters(), max_norm)

    def backward(self, loss: torch.Tensor) -> None:
        (self._scaler.scale(loss) if self._scaler else loss).backward()

    def step(self) -> None:
        if self._scaler:
            # Only this call tells the other ranks of an overflow, and a fused optimizer's step would skip it.
            self._scaler.unscale_(self.optimizer)
        if self.settings.max_grad_norm:
            self.clip(self.settings.max_grad_norm)
        if self.settings.quirks.skip_optimizer_step:
            torch.zeros(1, device=self.device).item()  # the wait for the overflow flag
        elif self._scaler:
            self._scaler.step(self.optimizer)  # waits for the device, unless the optimizer is fused
        else:
            self.optimizer.step()
        if self._scaler:
            self._scaler.update()
        self.optimizer.zero_grad(set_to_none=not self.settings.quirks.keep_gradients)

    def loss_scale(self) -> float | None:
        return float(self._scaler.get_scale()) if self._scaler else None
