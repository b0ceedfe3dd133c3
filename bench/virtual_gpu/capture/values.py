"""Real values for small tensors, so that code which branches on one takes the path that it would on a GPU.

A tensor has values when its storage is small: masks, token ids, counters, flags, loss scales. On the host, so has a
script's data (see host.py). The rest hold nothing, and what is derived from them is a placeholder that reads as
unremarkable: zero, no overflow, all finite. origins.py remembers which those are.
"""

import contextlib
import ctypes
import math
import re
from typing import Any

import torch

from virtual_gpu import CannotPredict
from virtual_gpu.capture.origins import Origin, mark, mark_written, origin_of
from virtual_gpu.hooks.storages import storage_of

_MOST_FLOATS = 1024
_MOST_INTEGERS = 2**20  # a mask for a million tokens
_MOST_INDICES = 2**25  # a router's one-hot choices: 32,768 tokens, each with 8 of 128 experts
MOST_ON_THE_HOST = 2**28  # a data set's tokens. Floats and bytes may be weights, and count only where they are data
# These take nothing but a shape, a type or a place from their first argument.
_IGNORE_THE_FIRST = re.compile(
    r"(zeros|ones|full|rand|randn|randint)_like|new_(zeros|ones|full)"
    r"|(copy|fill|zero|normal|uniform|bernoulli|random|exponential)_"
)


def _limit(dtype: torch.dtype, on_host: bool) -> int:
    if dtype.is_floating_point:
        return _MOST_FLOATS
    if on_host and dtype not in (torch.int8, torch.uint8):
        return MOST_ON_THE_HOST
    return _MOST_INDICES if dtype == torch.int64 else _MOST_INTEGERS


def is_small(tensor: torch.Tensor) -> bool:
    limit = _limit(tensor.dtype, not tensor.is_cuda)
    if tensor.numel() > limit and (
        tensor.is_contiguous() or 0 not in tensor.stride()
    ):  # the usual answer, and the cheap one
        return False
    storage = storage_of(tensor)
    return storage is not None and storage.nbytes() <= limit * tensor.element_size()


def has_values(tensor: torch.Tensor) -> bool:
    if is_small(tensor):
        return True
    if tensor.is_cuda:
        return origin_of([tensor]) == Origin.CHOSEN  # as `keep_values_of_a_cast` has marked it
    is_in_memory = storage_of(tensor) is not None
    return is_in_memory and tensor.numel() <= MOST_ON_THE_HOST and origin_of([tensor]) < Origin.UNWRITTEN


def keep_values_of_a_cast(source: torch.Tensor, cast: torch.Tensor) -> None:
    """Routers count each expert's tokens after casting their choices to float, so that copy has values at any size."""
    if is_small(source) and origin_of([source]) == Origin.CHOSEN:
        mark(cast, Origin.CHOSEN)


def is_unknown(tensors: list[torch.Tensor]) -> bool:
    """Whether any of them holds nothing, or a placeholder."""
    return not all(map(has_values, tensors)) or origin_of(tensors) >= Origin.UNWRITTEN


def would_be_small_on_the_host(elements: int, dtype: torch.dtype | None) -> bool:
    return elements <= _limit(dtype or torch.float32, on_host=True)


def sources_of(name: str, read: list[torch.Tensor], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments whose contents the result depends on."""
    given = read[1:] if _IGNORE_THE_FIRST.fullmatch(name) else read
    return [tensor for tensor in given if tensor is not kwargs.get("out")] if "out" in kwargs else given


def finite_answer(name: str, args: Any) -> bool | None:
    """The result of a test for NaN or infinity on finite values, or None for any other operator."""
    if name in ("isnan", "isinf", "isposinf", "isneginf"):
        return False
    if name in ("eq", "ne") and args[0] is args[1]:
        return name == "eq"
    if name in ("eq", "ne") and isinstance(args[1], float) and math.isinf(args[1]):
        return name == "ne"
    return None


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


def fill(tensors: list[torch.Tensor], value: bool, origin: Origin) -> None:
    for tensor in tensors:
        if is_small(tensor):
            on_host(tensor).fill_(value)
        mark_written(tensor, origin)


def fill_unknown(name: str, tensors: list[torch.Tensor]) -> None:
    fill(tensors, name == "all", Origin.UNKNOWN)


def fill_unwritten(tensor: torch.Tensor) -> None:
    if is_small(tensor):
        on_host(tensor).fill_(0)
    mark(tensor, Origin.UNWRITTEN)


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
        mark_written(placed, origin_of(read))
        return placed

    return on_device(operator(*on_host(args), **kwargs))


def gather(parts: list[torch.Tensor], own: torch.Tensor) -> None:
    """Every other rank holds what this one does."""
    for part in parts if has_values(own) else []:
        if has_values(part) and part.shape == own.shape:
            on_host(part).copy_(on_host(own))
            mark_written(part, origin_of([own]))
