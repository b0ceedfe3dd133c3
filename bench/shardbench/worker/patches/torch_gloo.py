"""The collectives that an older torch's gloo lacks."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from virtual_gpu.hooks.registry import patch

_MOST_MESSAGES = 256  # under way at once


@patch
def cpu_gloo_collectives() -> None:
    """gloo has no reduce-scatter and no gather into one tensor (torch up to 2.1), and no bf16 (1.13).

    These give the right values with more traffic: a reduce-scatter is an all-reduce, and bf16 is summed as fp32.
    They write through `.data`, as NCCL does in effect, or autograd would reject a regathered weight as modified.
    """
    gloo_reduce, gloo_gather = dist.all_reduce, dist.all_gather

    def all_reduce(tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None) -> None:
        total = tensor.data.float() if tensor.dtype == torch.bfloat16 else tensor.data
        gloo_reduce(total, op, group)
        tensor.data.copy_(total)

    def all_gather(parts: list[torch.Tensor], own: torch.Tensor, group: Any = None) -> None:
        as_bytes = [tensor.data.view(-1).view(torch.uint8) for tensor in (own, *parts)]
        gloo_gather(as_bytes[1:], as_bytes[0], group)

    def reduce_scatter(own: torch.Tensor, parts: list[torch.Tensor], group: Any = None) -> None:
        for rank, part in enumerate(parts):
            total = part.data.clone()
            all_reduce(total, group=group)
            if rank == dist.get_rank(group):
                own.data.copy_(total)

    def pieces(whole: torch.Tensor, group: Any) -> list[torch.Tensor]:
        return list(whole.data.chunk(dist.get_world_size(group)))

    dist.all_reduce, dist.all_gather, dist.reduce_scatter = all_reduce, all_gather, reduce_scatter
    dist._all_gather_base = dist.all_gather_into_tensor = lambda whole, own, group=None: all_gather(
        pieces(whole, group), own, group
    )
    dist._reduce_scatter_base = dist.reduce_scatter_tensor = lambda own, whole, group=None: reduce_scatter(
        own, pieces(whole, group), group
    )


@patch
def cpu_gloo_lists() -> None:
    """gloo's reduce-scatter and all-to-all take one tensor, and not a list of them. torch 2.3 to 2.6."""

    def reduce_scatter(own: torch.Tensor, parts: Any, group: Any = None, async_op: bool = False) -> Any:
        dist.reduce_scatter_tensor(own.view(-1), torch.cat([part.flatten() for part in parts]), group=group)
        return torch.futures.collect_all([]) if async_op else None  # something to wait for

    def all_to_all(received: list[torch.Tensor], sent: list[torch.Tensor], group: Any = None) -> None:
        dist.all_to_all_single(whole := torch.empty_like(stacked := torch.stack(sent)), stacked, group=group)
        for part, values in zip(received, whole, strict=True):
            part.copy_(values)

    dist.reduce_scatter, dist.all_to_all = reduce_scatter, all_to_all


@patch
def cpu_gloo_messages() -> None:
    """gloo drops a send that nobody waits for, and hangs on a second wait. NCCL allows both. All versions."""
    post, waiters = dist.batch_isend_irecv, ThreadPoolExecutor(_MOST_MESSAGES)

    def post_and_wait(messages: list[Any]) -> list[Any]:
        return [SimpleNamespace(wait=waiters.submit(work.wait).result) for work in post(messages)]

    vars(dist)["batch_isend_irecv"] = post_and_wait
