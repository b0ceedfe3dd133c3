"""Allocator snapshots and profiler traces, for PyTorch's own viewers."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from shardbench.worker import features


def save_snapshot(path: Path) -> None:
    """Write the allocator's segments and blocks as https://pytorch.org/memory_viz reads them."""
    path.write_bytes(pickle.dumps(torch.cuda.memory._snapshot()))


@contextmanager
def allocator_history(path: Path) -> Iterator[None]:
    features.record_allocator_history(True)
    yield
    save_snapshot(path)
    features.record_allocator_history(False)


@contextmanager
def profiler_trace(path: Path, device: torch.device) -> Iterator[None]:
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CPU, kinds.CUDA] if device.type == "cuda" else [kinds.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True, profile_memory=True) as profiler:
        yield
    profiler.export_chrome_trace(str(path))
