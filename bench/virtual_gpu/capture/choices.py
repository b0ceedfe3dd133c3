"""Choices by scores that the virtual GPU does not compute: top-k, argmax, sorting and sampling.

Random weights favour no expert and no token, so such choices are spread over all the options.
"""

import functools
import zlib
from typing import Any

import torch

from virtual_gpu.capture import values
from virtual_gpu.capture.operators import named_arguments
from virtual_gpu.capture.origins import Origin, mark

CHOOSERS = {"topk", "argmax", "argmin", "max", "min", "sort", "argsort", "kthvalue", "multinomial"}
MASKED_SCORE = -1e4  # the mildest that masks customarily use, since it fits in fp16


def spread(operator: Any, name: str, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor]) -> None:
    """Fill in the indices that the operator has just returned, if its scores gave nothing to go by."""
    scores, chosen = args[0], written[-1]
    if not scores.is_floating_point() or chosen.dtype != torch.int64 or not values.is_small(chosen):
        return
    if not scores.dim() or not chosen.numel() or rules_some_out(scores):
        return
    whole_tensor_by_default = name in ("argmax", "argmin")
    dim = named_arguments(operator, args, kwargs).get("dim", None if whole_tensor_by_default else -1)
    options = scores.numel() if dim is None else scores.shape[dim]
    rows = scores.numel() // options
    picks = chosen.numel() // rows
    target = values.on_host(chosen)
    if picks > 1:
        target = target.movedim(dim, -1)
    indices = _drawn(rows, picks, options, scores.is_cuda) if name == "multinomial" else _even(rows, picks, options)
    target.copy_(indices.view(target.shape))
    mark(chosen, Origin.CHOSEN)


def rules_some_out(scores: torch.Tensor) -> bool:
    """Whether a real mask has been applied to the placeholders. The choice among the rest is then left as it fell."""
    return values.has_values(scores) and bool(values.on_host(scores).float().min() <= MASKED_SCORE)


@functools.lru_cache(maxsize=2)  # thousands of large temporaries would fragment the heap without end
def _even(rows: int, picks: int, options: int) -> torch.Tensor:
    """The same at every call, because a checkpointed block must route alike when it is recomputed."""
    if picks == options:  # a whole order, of which a script may keep only the first few
        starts = torch.arange(rows, device="cpu") + options // 2
        return (starts[:, None] + torch.arange(picks, device="cpu")).remainder_(options)
    turns = torch.arange(rows * picks, device="cpu")
    if len(turns) >= options:
        return turns.remainder_(options)
    return (2 * turns + 1) * options // (2 * len(turns))  # away from both ends, where the special tokens are


def _drawn(rows: int, picks: int, options: int, on_device: bool) -> torch.Tensor:
    """Seeded by torch's own generator, which checkpointing restores."""
    state = torch.cuda.get_rng_state() if on_device else torch.randint(2**62, (1,), device="cpu")
    generator = torch.Generator().manual_seed(zlib.crc32(repr(state.tolist()).encode()))
    starts = torch.randint(options, (rows, 1), generator=generator, device="cpu")
    order = torch.randperm(options, generator=generator, device="cpu") if picks > 1 else torch.zeros(1, device="cpu")
    return (starts + order.long()[torch.arange(picks, device="cpu") % len(order)]).remainder_(options)
