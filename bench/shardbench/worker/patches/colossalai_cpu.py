"""Patches that let ColossalAI train on CPU ranks. None is used on a GPU.

Gemini moves chunks between a device tier and a host tier. Here both are RAM: the device `cpu:0` is the first, and
plain `cpu` the second. Chunking, sharding, placement and loss scaling remain ColossalAI's own code.
"""

import contextlib
from typing import Any

import psutil
import torch
import torch.distributed as dist

from shardbench.worker import features
from shardbench.worker.patches import torch_streams
from shardbench.worker.patches.torch_gloo import cpu_gloo_collectives
from virtual_gpu.hooks.registry import patch

DEVICE_TIER = torch.device("cpu", 0)


class _DeviceTierName:
    """`cpu:0` for code that recognises the device tier by `device.type == "cuda"`."""

    type = "cuda"

    def __eq__(self, other: object) -> bool:
        return bool(other == DEVICE_TIER)


def _named(device: Any) -> Any:
    return _DeviceTierName() if device == DEVICE_TIER else device


def adapt() -> None:
    if not features.gloo_shards():
        cpu_gloo_collectives()
    if features.colossalai_has_accelerators():
        cpu_colossalai_accelerator()
    else:
        cpu_colossalai_without_cuda()


@patch
def cpu_colossalai_without_cuda() -> None:
    """ColossalAI called `torch.cuda` directly before it had accelerators. ColossalAI 0.3.3."""
    from colossalai.amp.naive_amp.grad_scaler import base_grad_scaler, dynamic_grad_scaler
    from colossalai.utils import get_current_device
    from colossalai.zero.low_level import _utils, low_level_optim

    torch_streams.redirect_cuda_in(base_grad_scaler, dynamic_grad_scaler, _utils, low_level_optim)
    get_current_device.__code__ = (lambda: torch.device("cpu", 0)).__code__  # many modules have imported it by name
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor


@patch
def cpu_colossalai_accelerator() -> None:
    """ColossalAI's CPU accelerator raises on every call about devices and streams. ColossalAI 0.5."""
    from colossalai.accelerator import CpuAccelerator, set_accelerator

    class Accelerator(CpuAccelerator):
        name = "cuda"  # the key under which Gemini counts the device tier's bytes
        Stream = torch_streams.InOrder

        def get_current_device(self) -> torch.device:
            return DEVICE_TIER

        def device_count(self) -> int:
            return 1

        def current_stream(self, device: Any = None) -> torch_streams.InOrder:
            return torch_streams.InOrder()

        def stream(self, stream: Any) -> contextlib.nullcontext[None]:
            return contextlib.nullcontext()

        def synchronize(self, device: Any = None) -> None:
            pass

        get_rng_state, set_rng_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)
        manual_seed = staticmethod(torch.manual_seed)

    set_accelerator(Accelerator())
    torch_streams.forget_streams()


@patch
def cpu_gemini_tiers() -> None:
    """Gemini tells its tiers apart by device type, and both are `cpu` here. All versions."""
    from colossalai.zero.gemini import GeminiDDP
    from colossalai.zero.gemini.chunk import Chunk, ChunkManager

    close_chunk, shard_move = Chunk.close_chunk, Chunk.shard_move
    move_chunk, init_chunks = ChunkManager.move_chunk, GeminiDDP._init_chunks

    def close_unpinned(chunk: Any) -> None:
        chunk.pin_memory, chunk.shard_device = False, _named(chunk.shard_device)
        close_chunk(chunk)

    def init_and_place_masters(model: Any, *args: Any, **kwargs: Any) -> None:
        init_chunks(model, *args, **kwargs)
        chunks = model.chunk_manager
        for weight, master in zip(model.fp16_params, model.fp32_params, strict=False):  # there may be no masters
            chunks.move_chunk(chunks.get_chunk(master), model.grads_device[weight])

    Chunk.close_chunk = close_unpinned
    Chunk.shard_move = lambda chunk, device, *args, **kwargs: shard_move(chunk, _named(device), *args, **kwargs)
    ChunkManager.move_chunk = lambda chunks, chunk, device, *args, **kwargs: move_chunk(
        chunks, chunk, _named(device), *args, **kwargs
    )
    GeminiDDP._init_chunks = init_and_place_masters


@patch
def cpu_gemini_auto_placement() -> None:
    """The `auto` policy asks CUDA for its capacity and traces activations with CUDA's counters. All versions.

    Here a rank's capacity is its share of the RAM, and activations count as nothing.
    """
    from colossalai.legacy.utils import memory
    from colossalai.zero.gemini import placement_policy
    from colossalai.zero.gemini.memory_tracer import chunk_memstats_collector
    from colossalai.zero.gemini.memory_tracer.chunk_memstats_collector import ChunkMemStatsCollector

    class ChunksOnlyMonitor:
        def __init__(self, chunks: Any) -> None:
            self._chunks = chunks

        def start(self) -> None:
            pass

        def finish(self) -> int:
            return int(self._chunks.total_mem["cuda"])

    construct = ChunkMemStatsCollector.__init__

    def construct_with_monitor(collector: Any, *args: Any, **kwargs: Any) -> None:
        construct(collector, *args, **kwargs)
        collector._mem_monitor = ChunksOnlyMonitor(collector._chunk_manager)

    share = psutil.virtual_memory().total // dist.get_world_size()
    for module in (memory, placement_policy, chunk_memstats_collector):
        module.colo_device_memory_capacity = lambda device: share
    ChunkMemStatsCollector.__init__ = construct_with_monitor
