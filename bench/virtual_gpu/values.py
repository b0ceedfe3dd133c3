"""Real values for small tensors, so that code which branches on one takes the path that it would on a GPU.

A tensor has values when its storage is small: masks, token ids, counters, flags, loss scales. The rest hold nothing,
and what is derived from them reads as unremarkable: zero, no overflow, all finite.
"""

import contextlib
import ctypes
from typing import Any

import torch

from virtual_gpu import CannotPredict
from virtual_gpu.storages import storage_of

_MOST_FLOATS = 1024
_MOST_INTEGERS = 2**20  # a mask for a million tokens
_MOST_INDICES = 2**25  # a router's one-hot choices: 32,768 tokens, each with 8 of 128 experts
_MOST_ON_THE_HOST = 2**28  # a data set's tokens. Bytes may be quantised weights, and are left out


def _limit(dtype: torch.dtype, on_host: bool) -> int:
    if dtype.is_floating_point:
        return _MOST_FLOATS
    if on_host and dtype not in (torch.int8, torch.uint8):
        return _MOST_ON_THE_HOST
    return _MOST_INDICES if dtype == torch.int64 else _MOST_INTEGERS


def has_values(tensor: torch.Tensor) -> bool:
    limit = _limit(tensor.dtype, not tensor.is_cuda)
    if tensor.numel() > limit and (
        tensor.is_contiguous() or 0 not in tensor.stride()
    ):  # the usual answer, and the cheap one
        return False
    storage = storage_of(tensor)
    return storage is not None and storage.nbytes() <= limit * tensor.element_size()


def would_have_values(elements: int, dtype: torch.dtype | None) -> bool:
    """On the host."""
    return elements <= _limit(dtype or torch.float32, on_host=True)


def on_host(value: Any) -> Any:
    """The same memory as a CPU tensor, which is possible because the shim's device memory is the host's."""
    if isinstance(value, list | tuple):
        return type(value)(map(on_host, value))
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    memory = (ctypes.c_char * (span * value.element_size())).from_address(value.data_ptr())
    return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())


def fill_unknown(name: str, tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if has_values(tensor):
            on_host(tensor).fill_(name == "all")


def compute(operator: Any, name: str, args: Any, kwargs: Any, made: list[torch.Tensor]) -> None:
    """Run on the CPU what has just been launched on the device. `made` are its new outputs."""
    unknown = list(made)
    with contextlib.suppress(RuntimeError):  # an operator that the CPU lacks
        if name == "_to_copy":  # with no tensor in between, whose pages would have to be made
            on_host(made[0]).copy_(on_host(args[0]))
            return
        result = operator(*on_host(args), **{key: on_host(value) for key, value in kwargs.items()})
        for target, source in zip(made, result if isinstance(result, list | tuple) else [result], strict=False):
            if has_values(target) and source is not None and source.shape == target.shape:
                on_host(target).copy_(source)
                unknown = [tensor for tensor in unknown if tensor is not target]
    fill_unknown(name, unknown)


def compute_shaped(operator: Any, name: str, args: Any, kwargs: Any, read: list[torch.Tensor]) -> Any:
    """An operator that reads a count back from the device, which no kernel has written."""
    if not all(map(has_values, read)):
        raise CannotPredict(f"the shape of {name}'s result depends on values that the virtual GPU does not compute")
    torch.cuda.synchronize()

    def on_device(result: Any) -> Any:
        if not isinstance(result, torch.Tensor):
            return tuple(map(on_device, result)) if isinstance(result, tuple) else result
        placed = torch.empty_like(result, device="cuda")
        on_host(placed).copy_(result)
        return placed

    return on_device(operator(*on_host(args), **kwargs))


def gather(parts: list[torch.Tensor], own: torch.Tensor) -> None:
    """Every other rank holds what this one does."""
    for part in parts if has_values(own) else []:
        if has_values(part) and part.shape == own.shape:
            on_host(part).copy_(on_host(own))
