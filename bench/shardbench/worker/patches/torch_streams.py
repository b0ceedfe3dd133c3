"""Stand-ins for CUDA streams on the CPU, which finishes each operation before it starts the next."""

import contextlib
from types import ModuleType
from typing import Any

import torch


class InOrder:
    """A stream or an event. There is never anything to wait for."""

    def __init__(self, priority: int = 0) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def record(self) -> None:
        pass

    def wait_stream(self, other: "InOrder") -> None:
        pass


class _CudaOnCpu:
    Stream = Event = current_stream = InOrder
    FloatTensor = torch.FloatTensor
    stream = contextlib.nullcontext

    def is_available(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def set_device(self, device: Any) -> None:
        pass


class _TorchOnCpu:
    cuda = _CudaOnCpu()

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def zeros(self, *shape: Any, device: Any = None, **options: Any) -> torch.Tensor:
        return torch.zeros(*shape, device=None if device == "cuda" else device, **options)


def redirect_cuda_in(*modules: ModuleType) -> None:
    """Make `torch.cuda` mean the CPU, in these modules alone."""
    for module in modules:
        vars(module)["torch"] = _TorchOnCpu()
    forget_streams()


def forget_streams() -> None:
    torch.Tensor.record_stream = lambda tensor, stream: None
