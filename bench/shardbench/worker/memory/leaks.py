"""Finds the variable that keeps every step's tensor or its autograd graph, and the line that adds to it."""

import contextlib
import gc
import inspect
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from shardbench.schema.records import Leak
from shardbench.worker.memory import graphs
from shardbench.worker.memory.allocator_history import rounded
from shardbench.worker.memory.leak_source import LOSE_THE_GRAPH, LOSE_THE_TENSOR, find_leak_source
from virtual_gpu.hooks.storages import storage_of

_LEAST_STEPS = 3  # a variable may well hold the step before, and one graph may straddle our two estimated steps
_DEEPEST = 5  # containers within containers
_MOST_FOR_THE_COLLECTOR = 200
_NO_NUMBER = 2**63  # of the node that adds to a parameter's gradient
UNPLACED = Leak(variable=None, kept_at=None, made_at=None, bytes_per_step=0, at_least=False, nodes_per_step=0)


@dataclass(frozen=True)
class Steps:
    """Tells a node's step from its number, since every step makes about as many nodes."""

    first: int  # the first number after set-up
    traced: range

    def of(self, node: Any) -> int | None:
        number = node._sequence_nr()
        return (number - self.traced.start) // len(self.traced) if self.first <= number < _NO_NUMBER else None


MadeAt = Callable[[torch.Tensor], str | None]


def find_leaks(steps: Steps, frames: list[FrameType], files: list[str], made_at: MadeAt) -> list[Leak]:
    """Find up to three kept graphs. `frames` are running or in a traceback, and `files` may also hold the line."""
    with _heap(frames, files, made_at) as heap:
        return _kept_graphs(heap, steps)


def _kept_graphs(heap: "_Heap", steps: Steps) -> list[Leak]:
    tensors = graphs.with_graphs(heap.things)
    spans = {id(t): {step for node in graphs.nodes_of([t]) if (step := steps.of(node)) is not None} for t in tensors}
    if len(set().union(*spans.values())) < _LEAST_STEPS:
        return []
    unpack, leaks = graphs.can_unpack(heap.things), dict[object, Leak]()
    for keeper, kept in heap.keepers([tensor for tensor in tensors if spans[id(tensor)]], spans):
        tensor_bytes, nodes = _per_step(kept, steps, unpack)
        leak = heap.leak(keeper, kept, LOSE_THE_GRAPH)
        leak |= {"bytes_per_step": tensor_bytes, "at_least": not unpack, "nodes_per_step": nodes}
        leaks.setdefault(leak["kept_at"], leak)
    found = [leak for leak in leaks.values() if leak["kept_at"]] or [
        leak for leak in leaks.values() if leak["bytes_per_step"]
    ]
    return sorted(found, key=lambda leak: -leak["bytes_per_step"])[:3]


def find_kept_tensors(
    state: list[torch.Tensor], device: str, least_bytes: int, frames: list[FrameType], files: list[str], made_at: MadeAt
) -> Leak | None:
    """Find the container that holds the most on `device`, other than `state`. None if it has a bound."""
    with _heap(frames, files, made_at) as heap:
        return _kept_tensors(heap, set(map(id, state)), device, least_bytes)


def _kept_tensors(heap: "_Heap", known: set[int], device: str, least_bytes: int) -> Leak | None:
    tensors = [
        each
        for each in heap.things
        if type(each) is torch.Tensor and each.device.type == device and id(each) not in known
    ]

    def size(kept: list[torch.Tensor]) -> int:
        return sum({each._cdata: each.nbytes() for each in map(storage_of, kept) if each is not None}.values())

    keepers = heap.keepers(tensors, {id(tensor): {number} for number, tensor in enumerate(tensors)})
    largest = sorted(keepers, key=lambda pair: -size(pair[1]))[:3]
    if any(getattr(keeper, "maxlen", None) and size(kept) >= least_bytes for keeper, kept in largest[:1]):
        return None
    harmless = LOSE_THE_TENSOR | {"cuda" if device == "cpu" else "cpu"}  # a copy elsewhere does not fill `device`
    leaks = (heap.leak(keeper, kept, harmless) for keeper, kept in largest if size(kept) >= least_bytes)
    return next((leak for leak in leaks if leak["kept_at"]), UNPLACED)


class _Heap:
    def __init__(
        self,
        things: list[Any],
        variables: list[dict[str, Any]],
        frames: list[FrameType],
        files: list[str],
        made_at: MadeAt,
    ) -> None:
        self.things, self._variables = things, variables
        self._frames, self._files, self._made_at = frames, files, made_at
        self._known = set(map(id, things))  # so that our own lists are not taken for the script's

    def leak(self, keeper: Any, kept: list[torch.Tensor], harmless: frozenset[str]) -> Leak:
        """Name a container, and the lines that make and add its tensors."""
        names, owners = self.names(keeper)
        scopes = zip(self._frames, self._variables, strict=True)
        running = [frame.f_code for frame, own in scopes if any(value is keeper for value in own.values())]
        searched = [*owners, *(frame.f_code.co_filename for frame in self._frames), *self._files]
        newest = set(map(id, kept))
        aliases = {name for own in self._variables for name, value in own.items() if id(value) in newest}
        made = next(filter(None, map(self._made_at, [*kept[-2:], kept[0]])), None)
        line = find_leak_source(names, searched, running, aliases, harmless, made)
        return UNPLACED | {
            "variable": line.variable if line else next(iter(names), None),
            "kept_at": line.where if line else None,
            "made_at": (line and line.made_at) or made,
        }

    def _holding(self, things: list[Any]) -> list[Any]:
        """The objects that refer to any of `things`. `gc.get_referrers` is quadratic, so it gets only short lists."""
        if len(things) > _MOST_FOR_THE_COLLECTOR:
            wanted = set(map(id, things))
            holders = [each for each in self.things if not wanted.isdisjoint(map(id, gc.get_referents(each)))]
        else:
            holders = gc.get_referrers(*things) if things else []
        return [holder for holder in holders if id(holder) in self._known and not isinstance(holder, FrameType)]

    def keepers(
        self, tensors: list[torch.Tensor], spans: dict[int, set[int]]
    ) -> Iterator[tuple[Any, list[torch.Tensor]]]:
        """The innermost containers that hold the graphs of several steps, each with the tensors that it holds."""
        level: list[Any] = tensors
        under = {id(tensor): {id(tensor): tensor} for tensor in tensors}
        for _ in range(_DEEPEST):
            rest = []
            for thing in level:
                kept = under[id(thing)]
                if len(set().union(*(spans[key] for key in kept))) < _LEAST_STEPS:
                    rest.append(thing)
                elif _can_grow(thing, under):
                    yield thing, list(kept.values())
            level, below = self._holding(rest), set(map(id, rest))
            level = [holder for holder in level if not _is_namespace(holder)]
            for holder in level:
                for held in below.intersection(map(id, gc.get_referents(holder))):
                    under.setdefault(id(holder), {}).update(under[held])
            level = [holder for holder in level if id(holder) in under]

    def names(self, keeper: Any) -> tuple[list[str], list[str]]:
        """The names of `keeper` and its containers, nearest first, and the files of their modules and classes."""
        names, files, level = [], [], [keeper]
        for _ in range(3):
            held, level = set(map(id, level)), self._holding(level)
            for holder in level:
                entries = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
                names += [key for key, value in entries.items() if isinstance(key, str) and id(value) in held]
                methods = (method for kind in type(holder).__mro__ for method in vars(kind).values())
                files += [method.__code__.co_filename for method in methods if type(method) is type(find_leaks)]
                files += [file] if isinstance(file := entries.get("__file__"), str) else []
            level = [holder for holder in level if not _is_namespace(holder)]
        return list(dict.fromkeys(names)), files


@contextlib.contextmanager
def _heap(frames: list[FrameType], files: list[str], made_at: MadeAt) -> Iterator[_Heap]:
    """The list of all objects is emptied afterwards, or a cycle could keep them alive while the script goes on."""
    variables = list(map(_variables_of, frames))  # the collector does not see into a running function
    things = gc.get_objects()
    try:
        yield _Heap(things, variables, frames, files, made_at)
    finally:
        things.clear()
        variables.clear()


def _variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading a function's variables leaves a copy in its frame, which must not keep tensors."""
    variables = dict(own := frame.f_locals)
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(own, dict):
        own.clear()
    return variables


def _is_namespace(thing: Any) -> bool:
    """Whether this is a module's globals. Every function of the module refers to them, so the search ends there."""
    return isinstance(thing, dict) and "__builtins__" in thing


def _can_grow(thing: Any, under: dict[int, Any]) -> bool:
    """Whether a container can grow. A full deque cannot, nor can named variables such as the best and the last loss."""
    if isinstance(thing, dict):
        keys = [key for key, value in thing.items() if id(value) in under]
        return not all(isinstance(key, str) and key.isidentifier() and not key[-1].isdigit() for key in keys)
    if isinstance(thing, deque):
        return len(thing) != thing.maxlen
    return isinstance(thing, torch.Tensor | list | set | tuple)


def _per_step(kept: list[torch.Tensor], steps: Steps, unpack: bool) -> tuple[int, int]:
    """The bytes of tensors, and the nodes, that a usual step adds. What steps share, such as a weight, is left out."""
    nodes: dict[int, int] = {}
    storages: dict[int, tuple[Any, set[int | None]]] = {}
    with torch._C.DisableTorchFunction():
        held: list[tuple[Any, torch.Tensor]] = [(tensor.grad_fn, tensor) for tensor in kept]
        for node in graphs.nodes_of(kept):
            held += [(node, tensor) for tensor in graphs.saved_by(node)] if unpack else []
            if (step := steps.of(node)) is not None:
                nodes[step] = nodes.get(step, 0) + 1
        for node, tensor in held:
            if (storage := storage_of(tensor)) is not None:
                storages.setdefault(storage._cdata, (storage, set()))[1].add(steps.of(node))
    sizes = dict.fromkeys(nodes, 0)
    for storage, users in storages.values():
        if len(users) < _LEAST_STEPS and (step := min(users, key=lambda step: step or 0)) is not None:
            sizes[step] += rounded(storage.nbytes()) if storage.device.type == "cuda" else storage.nbytes()
    return statistics.median_high(sizes.values()), statistics.median_high(nodes.values())
