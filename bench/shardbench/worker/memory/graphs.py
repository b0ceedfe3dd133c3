"""Autograd graphs that are still alive, and the tensors that they keep."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from virtual_gpu.hooks.watcher import tensors_in


def next_node_number() -> int | None:
    """The sequence number that autograd will give this thread's next node, or None before torch 2.1."""
    read = getattr(torch._C._autograd, "_get_sequence_nr", None)
    return read() if read else None


def running_node_number() -> int | None:
    """The sequence number of the node that is running, or None outside the backward pass."""
    node: Any = getattr(torch._C, "_current_autograd_node", lambda: None)()
    return node._sequence_nr() if hasattr(node, "_sequence_nr") else None


def with_graphs(things: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    with torch._C.DisableTorchFunction():
        for thing in things:
            if issubclass(type(thing), torch.Tensor) and "Fake" not in type(thing).__name__:
                with contextlib.suppress(RuntimeError):  # a view whose base an engine has since written to
                    found += [thing] if thing.grad_fn is not None and not thing.is_meta else []
    return found


def gradients(things: Iterable[Any]) -> list[torch.Tensor]:
    with torch._C.DisableTorchFunction():
        tensors = (thing for thing in things if issubclass(type(thing), torch.Tensor))
        return tensors_in(each.grad for each in tensors if isinstance(each, torch.nn.Parameter) and each.is_leaf)


def nodes_of(tensors: list[torch.Tensor]) -> set[Any]:
    with torch._C.DisableTorchFunction():
        found = {tensor.grad_fn for tensor in tensors}
    waiting: list[Any] = list(found)
    while waiting:
        new = {node for node, _ in waiting.pop().next_functions if node is not None} - found
        found |= new
        waiting += new
    return found


def can_unpack(things: Iterable[Any]) -> bool:
    """Whether saved tensors may be read. Reading a checkpointed graph's would recompute it, collectives and all."""
    return not any(type(thing).__name__ in ("_CheckpointFrame", "Holder") for thing in things)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    names = [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]
    return [name for name in names if hasattr(kind, name)] or ["saved_tensors"] * hasattr(kind, "saved_tensors")


def saved_by(node: Any) -> Iterator[torch.Tensor]:
    for name in _saved_names(node.__class__):
        try:
            yield from tensors_in([getattr(node, name)])
        except RuntimeError:  # the backward pass has freed them
            return
