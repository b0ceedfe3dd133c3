"""Times kernels, copies and collectives on the GPUs, for `calibrate`."""

import contextlib
import math
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist

from shardbench.schema.calibration import FP32_SIDE, HEADS, MOVED_BYTES, SIDE, Timings
from shardbench.worker import features

_BURST_CALLS = 5
_SAMPLES = 9
_HEATING_S = 30  # after which a GPU's clock has settled under its power limit
_TINY_CALLS = 500  # fewer than fill the queue of launches


def _seconds(work: Callable[[], object], calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / calls


def _typical(work: Callable[[], object], calls: int = 20) -> float:
    _seconds(work, 2)
    return statistics.median(_seconds(work, calls) for _ in range(_SAMPLES))


def _matmul_seconds(dtype: torch.dtype) -> tuple[float, float]:
    """A matmul's burst and sustained seconds. The operands are random, since zeros draw less power and run faster."""
    a, b = (torch.randn(SIDE, SIDE, dtype=dtype, device="cuda") for _ in range(2))
    _seconds(lambda: a @ b.T, 1)
    burst = min(_seconds(lambda: a @ b.T, _BURST_CALLS) for _ in range(3))
    _seconds(lambda: a @ b.T, math.ceil(_HEATING_S / burst))
    return burst, _typical(lambda: a @ b.T, math.ceil(1 / burst))


def _attention(dtype: torch.dtype) -> float | None:
    if not hasattr(torch.nn.functional, "scaled_dot_product_attention"):
        return None
    features.forbid_cudnn_attention()
    torch.backends.cuda.enable_math_sdp(False)
    query, key, value, upstream = (torch.randn(HEADS, dtype=dtype, device="cuda", requires_grad=True) for _ in range(4))

    def both_ways() -> None:
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        torch.autograd.grad(output, (query, key, value), upstream.detach())

    with contextlib.suppress(RuntimeError):
        return _typical(both_ways, 10)
    return None


def time_everything() -> Timings:
    """Run all the microbenchmarks. Every rank calls this, so that the GPUs heat up together as they do in training."""
    dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    ranks, (burst, sustained) = dist.get_world_size(), _matmul_seconds(dtype)
    square, tiny = torch.randn(FP32_SIDE, FP32_SIDE, device="cuda"), torch.ones(8, device="cuda")
    x, y = (torch.randn(MOVED_BYTES // 2, dtype=dtype, device="cuda") for _ in range(2))
    pinned, own = torch.empty_like(x, device="cpu", pin_memory=True), y[: len(y) // ranks]
    torch.backends.cuda.matmul.allow_tf32 = False
    dist.all_reduce(tiny)  # NCCL takes its memory at the first collective
    gathering = _typical(lambda: dist.all_gather_into_tensor(x[: len(own) * ranks], own), 5) if ranks > 1 else None
    free, total = torch.cuda.mem_get_info()
    outside = total - free - torch.cuda.memory_reserved()
    return Timings(
        burst_product_s=burst,
        sustained_product_s=sustained,
        fp32_product_s=_typical(lambda: square @ square, 5),
        sum_s=_typical(lambda: x + y),
        attention_s=_attention(dtype),
        upload_s=_typical(lambda: x.copy_(pinned, non_blocking=True), 5),
        operator_s=_typical(lambda: tiny + tiny, _TINY_CALLS),
        all_gather_s=gathering,
        ranks=ranks,
        outside_mib=outside / 2**20,
    )
