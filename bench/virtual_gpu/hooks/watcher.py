"""A dispatch mode that works alike on every torch."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from virtual_gpu.hooks.registry import patch

_FAKE_MODE = getattr(getattr(torch._C, "_TorchDispatchModeKey", None), "FAKE", None)
DETACH = torch.ops.aten.detach.default


def tensors_in(items: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, list | tuple) and item and not isinstance(item[0], int):
            found += tensors_in(item)
    return found


@patch
def record_stream_past_probes() -> None:
    """A stream cannot be handed to a dispatch mode, so this one call goes round it. torch 1.13."""
    record_stream = torch.Tensor.record_stream

    def unwatched(tensor: torch.Tensor, stream: Any) -> None:
        guard = torch._C._DisableTorchDispatch()
        record_stream(tensor, stream)
        del guard

    torch.Tensor.record_stream = unwatched


class OperatorWatcher(TorchDispatchMode):
    """A dispatch mode that sends every operator on plain tensors through `run`."""

    # Under a mode, torch.compile runs the code uncompiled. One that sets this sees what compiled code dispatches.
    lets_torch_compile = False

    @classmethod
    def is_infra_mode(cls) -> bool:
        return cls.lets_torch_compile

    ignore_compile_internals = is_infra_mode

    def __init__(self) -> None:
        super().__init__()
        if torch.cuda.is_initialized() and not hasattr(torch.cuda.Stream, "stream_id"):
            record_stream_past_probes()

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Watches where torch has turned the mode off, without what a subclass does as its own block ends."""
        TorchDispatchMode.__enter__(self)
        try:
            yield
        finally:
            TorchDispatchMode.__exit__(self, None, None, None)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def pass_to_subclass(self) -> None:
        """An operator is about to go to a subclass's own Python."""

    def watch(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(wraps_tensors, types)) and not is_tracing():
            self.pass_to_subclass()
            return NotImplemented  # it then calls operators on the tensors inside it, which come back here
        if operator is DETACH and not isinstance(args[0], torch.Tensor):
            return torch.tensor(args[0], dtype=torch.float64)  # torch 1.13 hands over a saved scalar as a number
        with torch._C.DisableTorchFunction():  # tensor subclasses, such as Gemini's, have had their turn
            if is_tracing():
                return operator(*args, **(kwargs or {}))
            return self.run(operator, args, kwargs or {})

    __torch_dispatch__ = watch


class Bystander(OperatorWatcher):
    lets_torch_compile = True

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)


def wraps_tensors(kind: Any) -> bool:
    """Whether this is a wrapper subclass, like DTensor, which may have no memory of its own."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_tracing() -> bool:
    """DTensor works out shapes by running operators on fake tensors."""
    return _FAKE_MODE is not None and torch._C._get_dispatch_mode(_FAKE_MODE) is not None
