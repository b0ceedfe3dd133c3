"""The optimizer, whatever the engine: how torch builds it, what its state is, and whether it stepped."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from shardbench.schema.optimizers import OptimizerSpec
from shardbench.schema.records import Effective, Step
from shardbench.worker import features
from shardbench.worker.dtypes import dtype_name
from shardbench.worker.memory.weights import state_of
from virtual_gpu.hooks.storages import local

_BETAS = (0.9, 0.999)


def _sum_of_all(moments: list[torch.Tensor]) -> float:
    """Sum Adam's second moments. None is negative, so a GPU takes fused 1-norms. The CPU's norm rounds too much."""
    sums = torch._foreach_norm(moments, 1) if moments[0].is_cuda else [moment.sum() for moment in moments]
    return float(sum(torch.stack(sums).tolist()))


class Algorithm:
    """An optimizer algorithm. Methods take the innermost optimizer, which is an instance of `torch_class`."""

    def __init__(self, spec: OptimizerSpec) -> None:
        self.name, self.arguments = spec.name, dict[str, Any](spec.arguments)
        self._has_stepped = False
        self._updated: dict[int, tuple[torch.dtype, int]] = {}  # engines empty their parameters between steps

    def library_class(self) -> Any:
        return getattr(torch.optim, self.name)

    @property
    def torch_class(self) -> Any:
        """The library's class, made to note each step: an engine may skip one, and SGD has no state to show that."""
        kind = self.library_class()

        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            self._updated |= {id(weight): (weight.dtype, local(weight).numel()) for weight in weights}
            self._has_stepped = True
            return kind.step(optimizer, *args, **kwargs)

        return type(kind.__name__, (kind,), {"step": step})

    def torch_kernel(self, device: torch.device, fastest: bool) -> tuple[str, dict[str, bool]]:
        return "torch-default", {}

    def state(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        return state_of([optimizer])

    def last_step(self, optimizer: torch.optim.Optimizer, copies: Callable[[torch.Tensor], int]) -> Step:
        applied, self._has_stepped = self._has_stepped, False
        return {"applied": applied, "grad_norm_squared": None}

    def effective(self, optimizer: torch.optim.Optimizer) -> Effective:
        return {
            "optimizer": {key: optimizer.param_groups[0][key] for key in self.arguments},
            "optimizer_class": type(optimizer).__name__,
            "master_dtype": next((dtype_name(dtype) for dtype, _ in self._updated.values()), None),
            "optimizer_state_elements": sum(elements for _, elements in self._updated.values()),
        }


class AdamW8bit(Algorithm):
    def library_class(self) -> Any:
        return importlib.import_module("bitsandbytes").optim.AdamW8bit

    def torch_kernel(self, device: torch.device, fastest: bool) -> tuple[str, dict[str, bool]]:
        return "bitsandbytes", {}


class AdamW(Algorithm):
    """torch's AdamW, or an engine's fused Adam, which has the same state."""

    torch_class = torch.optim.AdamW

    def __init__(self, spec: OptimizerSpec) -> None:
        super().__init__(spec)
        self.arguments["betas"] = _BETAS
        self._steps, self._total = 0, 0.0

    def torch_kernel(self, device: torch.device, fastest: bool) -> tuple[str, dict[str, bool]]:
        """The name and arguments of the fastest kernel for the state's device, or else of torch's default."""
        if fastest and features.fused_adamw(device):
            return "torch-fused", {"fused": True}
        foreach = device.type == "cuda" and (fastest or features.adamw_defaults_to_foreach())  # on the host it loops
        return "torch-foreach" if foreach else "torch-loop", {"foreach": foreach}

    def _second_moments(self, optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, torch.Tensor]:
        return {key: local(state["exp_avg_sq"]) for key, state in optimizer.state.items() if "exp_avg_sq" in state}

    def state(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        return [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq") if key in state]

    def last_step(self, optimizer: torch.optim.Optimizer, copies: Callable[[torch.Tensor], int]) -> Step:
        """Whether a step was applied since the last call, and this rank's share of its gradient's squared norm.

        Adam sets v = b v + (1 - b) g^2, so the sums of v before and after give that, after unscaling and clipping. It
        needs no access to the gradient, which Gemini overwrites within the step, and no work inside the clock.
        """
        moments = self._second_moments(optimizer)
        if not moments:  # no step yet, or a rank whose shards are all padding
            return {"applied": False, "grad_norm_squared": 0.0}
        # DeepSpeed's FusedAdam counts in the state of its last parameter alone.
        ends = (optimizer.state[next(order(moments))] for order in (iter, reversed))
        steps = max(int(state.get("step", optimizer.param_groups[0].get("step"))) for state in ends)
        applied, self._steps = steps > self._steps, steps
        if next(iter(moments.values())).dtype != torch.float32:  # whose rounding is more than a step's change
            return {"applied": applied, "grad_norm_squared": None}
        groups: dict[tuple[torch.device, int], list[torch.Tensor]] = {}
        for weight, moment in moments.items():
            if moment.numel():
                groups.setdefault((moment.device, copies(weight)), []).append(moment)
        total = sum(_sum_of_all(group) / count for (_, count), group in groups.items())
        share = (total - _BETAS[1] * self._total) / (1 - _BETAS[1])
        self._total = total
        return {"applied": applied, "grad_norm_squared": share if applied else 0.0}

    def effective(self, optimizer: torch.optim.Optimizer) -> Effective:
        moments = list(self._second_moments(optimizer).values())
        return {
            "optimizer": {key: optimizer.param_groups[0][key] for key in ("lr", "betas", "eps", "weight_decay")},
            "optimizer_class": "Adam",  # whichever kernel it is
            "master_dtype": dtype_name(moments[0].dtype) if moments else None,
            "optimizer_state_elements": sum(moment.numel() for moment in moments),
        }


OPTIMIZERS = {"AdamW": AdamW, "AdamW8bit": AdamW8bit, "Adafactor": Algorithm, "SGD": Algorithm}
