"""Patches that let torch train on CPU ranks. None is used on a GPU."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from shardbench.worker import features
from shardbench.worker.patches import torch_streams
from shardbench.worker.patches.torch_gloo import cpu_gloo_collectives
from virtual_gpu.capture.operators import named_arguments
from virtual_gpu.hooks.registry import patch

_libraries: list[torch.library.Library] = []  # an override lasts as long as its Library object


@patch
def cpu_matmul_in_fp32() -> None:
    """A 16-bit matmul without hardware support is tens of times slower than an fp32 one. All versions.

    Operands are widened and the product rounded back, which is also how tensor cores accumulate. The choice depends
    on the processor, torch and the precision, never on the engine.
    """

    def widened(multiply: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def kernel(*operands: torch.Tensor, **scalars: Any) -> torch.Tensor:
            dtype = operands[0].dtype
            wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
            product = torch.empty(0, dtype=wide)
            multiply(*(operand.to(wide) for operand in operands), **scalars, out=product)  # `out=` is not overridden
            return product.to(dtype)

        return kernel

    library = torch.library.Library("aten", "IMPL")
    for multiply in (torch.mm, torch.addmm, torch.bmm, torch.baddbmm):
        library.impl(multiply.__name__, widened(multiply), "CPU")
    _libraries.append(library)


def adapt_fsdp(offload: bool) -> None:
    if not features.gloo_shards():
        cpu_gloo_collectives()
    if not features.cpu_has_streams():
        cpu_fsdp_without_cuda()
    elif not features.accepts(torch.cpu.Stream, "priority"):
        cpu_fsdp_streams()
    if offload:
        cpu_fsdp_offload()


@patch
def cpu_fsdp_without_cuda() -> None:
    """FSDP calls `torch.cuda` directly, and computes on a GPU whatever device it is given. torch 1.13."""
    from torch.distributed.fsdp import flat_param, fully_sharded_data_parallel

    torch_streams.redirect_cuda_in(flat_param, fully_sharded_data_parallel)
    fully_sharded_data_parallel.FullyShardedDataParallel._get_compute_device = lambda *_: torch.device("cpu")
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor


@patch
def cpu_fsdp_streams() -> None:
    """The CPU's stubs for streams and events lack what FSDP asks of them. torch 2.1."""
    torch.cpu.Stream = torch.cpu.Event = torch.cpu.current_stream = torch_streams.InOrder
    torch.cpu.stream = contextlib.nullcontext
    torch_streams.forget_streams()


@patch
def cpu_fsdp_offload() -> None:
    """FSDP's offload pins memory, which needs a CUDA driver, and waits on a stream, which CPU lacks. All versions."""
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
    if features.cpu_has_streams():
        torch.cpu.Stream.synchronize = lambda stream: None


@patch
def cpu_ring_attention() -> None:
    """Context parallelism knows only CUDA's attention kernels. Its ring is given the CPU's. torch 2.10 and later."""
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor.experimental._context_parallel import _attention as ring

    def in_a_ring(kernel: Any, args: Any, kwargs: Any) -> Any:
        given = named_arguments(kernel, args, kwargs)
        mesh, own = given["query"].device_mesh, {key: getattr(x, "_local_tensor", x) for key, x in given.items()}
        if "grad_out" in own:
            parts = ring._templated_ring_attention_backward(
                mesh.get_group(), 2, kernel, grad_out_name="grad_out", **own
            )
        else:
            parts = ring._templated_ring_attention(mesh.get_group(), 2, kernel, **own)
        return tuple(DTensor.from_local(part, mesh, [Shard(2)]) for part in parts)

    for name in ("", "_backward"):
        ring.custom_ops[getattr(torch.ops.aten, f"_scaled_dot_product_flash_attention_for_cpu{name}").default] = (
            in_a_ring
        )
