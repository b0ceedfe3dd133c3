"""The wrapper of `nn.Module.__call__`. It has its own file, because torch.compile chooses by file what to trace."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


def observed_call(call: Callable[..., Any], listener: Any) -> Callable[..., Any]:
    """torch.compile traces straight through the wrapper to `call`, and so builds the graph that it would without us."""

    @functools.wraps(call)
    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or not listener.sees_every_module:
            return call(module, *args, **kwargs)
        return listener.call(module, call, args, kwargs)

    return call_module
