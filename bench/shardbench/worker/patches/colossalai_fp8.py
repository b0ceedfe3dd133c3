"""Patches that ColossalAI's `use_fp8` needs."""

import importlib
import types
from typing import Any

import torch

from virtual_gpu.hooks.registry import patch

_has_run: set[bool] = set()


def adapt() -> None:
    colossalai_scaled_mm()
    colossalai_fp8_shapes()


def has_run() -> bool:
    """Whether any layer has been computed in fp8."""
    return bool(_has_run)


@patch
def colossalai_scaled_mm() -> None:
    """ColossalAI takes the first of `torch._scaled_mm`'s results, and from torch 2.5 there is only one. 0.5."""

    def as_a_tuple(*args: Any, **kwargs: Any) -> tuple[torch.Tensor]:
        return (torch._scaled_mm(*args, **kwargs),)

    seen_by_colossalai = types.ModuleType("torch")
    vars(seen_by_colossalai).update(vars(torch), _scaled_mm=as_a_tuple)
    vars(importlib.import_module("colossalai.quantization.fp8"))["torch"] = seen_by_colossalai


@patch
def colossalai_fp8_shapes() -> None:
    """An fp8 matmul's sides must be multiples of 16, and ColossalAI does not check a layer's output. 0.5."""
    hook: Any = importlib.import_module("colossalai.quantization.fp8_hook")
    linear_fp8 = hook.linear_fp8

    def where_it_can(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        if any(side % 16 for side in weight.shape):
            return torch.nn.functional.linear(inputs, weight, bias)
        _has_run.add(True)
        return linear_fp8(inputs, weight, bias)

    hook.linear_fp8 = where_it_can
