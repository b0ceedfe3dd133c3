"""The library versions and the hardware that a rank runs on."""

import contextlib
import platform
from importlib import metadata
from typing import Any

import torch

from shardbench.schema import __version__
from shardbench.schema.engines import ENGINES
from shardbench.schema.records import Hardware
from shardbench.worker import cpu_tuning, nvml
from shardbench.worker.processor import processor_name


def versions(device: torch.device) -> dict[str, Any]:
    found = {"shardbench": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in sorted({"transformers", *(engine.package for engine in ENGINES.values())} - {"torch"}):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    if device.type == "cuda":
        found |= {"cuda": str(torch.version.cuda), "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    return found


def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        tuning = cpu_tuning.current_tuning()
        return {"device_name": processor_name(), "threads": torch.get_num_threads(), "cpu_tuning": tuning}
    card, handles = torch.cuda.get_device_properties(device), nvml.visible_cards()
    # NVML's total includes what the driver keeps, as its figure for the memory in use does.
    memory = nvml.ask("DeviceGetMemoryInfo", handles[(device.index or 0) % len(handles)]) if handles else None
    return {
        "device_name": card.name,
        "device_memory_bytes": memory.total if memory else card.total_memory,
        "compute_capability": f"{card.major}.{card.minor}",
        "driver": nvml.ask("SystemGetDriverVersion") if handles else None,
        "threads": torch.get_num_threads(),
    }
