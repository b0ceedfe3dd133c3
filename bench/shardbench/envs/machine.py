"""What this machine has to run on."""

import contextlib
import os
from pathlib import Path
from typing import Any

import psutil

from shardbench.schema.facts import Gpu, Machine
from shardbench.worker import nvml
from shardbench.worker.processor import processor_name


def survey() -> Machine:
    gpus = [_describe(card) for card in nvml.visible_cards()]
    alloc_conf = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or "default"
    cuda = nvml.ask("SystemGetCudaDriverVersion") if gpus else None
    driver_cuda = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
    memory_bytes = psutil.virtual_memory().total
    parts = processor_name(), _usable_cores(), memory_bytes, gpus, alloc_conf
    return Machine(*parts, driver_cuda=driver_cuda, gpu_faults=nvml.faults())


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container's quota; "max" means none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def _describe(card: Any) -> Gpu:
    memory = nvml.ask("DeviceGetMemoryInfo", card)
    whole = nvml.ask("DeviceGetDeviceHandleFromMigDeviceHandle", card) if nvml.is_slice(card) else card
    capability = nvml.ask("DeviceGetCudaComputeCapability", whole or card)
    return Gpu(
        name=nvml.ask("DeviceGetName", card) or "unnamed GPU",
        memory_bytes=memory.total if memory else 0,
        free_bytes=memory.free if memory else 0,
        architecture=10 * capability[0] + capability[1] if capability else 80,  # the first that has MIG
    )
