"""Patches that Gemini's optimizer needs on any device."""

from collections.abc import Iterator
from typing import Any

import torch

from virtual_gpu.hooks.registry import patch

_BUCKET_ELEMENTS = 2**24


def _buckets(parameters: list[torch.Tensor]) -> Iterator[list[Any]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for parameter in parameters:
        bucket.append(parameter)
        size += parameter.numel()
        if size >= _BUCKET_ELEMENTS:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


class TorchAdamW(torch.optim.AdamW):
    """torch's AdamW behind HybridAdam's signature: gradients arrive in 16 bits, multiplied by `div_scale`.

    They are widened a bucket at a time. Widening all at once would charge Gemini for a whole fp32 gradient, which it
    never holds with its own kernel.
    """

    def step(self, closure: None = None, div_scale: float = -1) -> None:
        (group,) = self.param_groups
        everything = group["params"]
        for bucket in _buckets(everything):
            for parameter in bucket:
                parameter.grad = parameter.grad.to(parameter.dtype)
                if div_scale > 0:
                    parameter.grad /= div_scale
            group["params"] = bucket
            super().step()
            self.zero_grad(set_to_none=True)
        group["params"] = everything


@patch
def gemini_torch_adamw() -> None:
    """Gemini accepts only ColossalAI's optimizers, whose kernels need a CUDA toolkit to compile. All versions."""
    from colossalai.zero.gemini import gemini_optimizer

    gemini_optimizer._AVAIL_OPTIM_LIST.add(TorchAdamW)


@patch
def gemini_accumulation_after_overflow() -> None:
    """Gemini goes on adding to the overflowed gradient for ever after a skipped fp16 step. ColossalAI 0.5."""
    from colossalai.zero.gemini import GeminiOptimizer

    step = GeminiOptimizer.step

    def step_and_start_afresh(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        step(optimizer, *args, **kwargs)
        optimizer.chunk_manager.accumulating_grads = False

    GeminiOptimizer.step = step_and_start_afresh
