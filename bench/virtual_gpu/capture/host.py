"""Operators on host tensors. A script's data is really computed, so that its samplers and masks work as they would.

Weights, and whatever comes from the device, are allocated and never written, so they cost the machine next to nothing.
"""

import math
import mmap
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch

from virtual_gpu.capture import callers, choices, shaped, values
from virtual_gpu.capture.operators import ALLOCATORS, COPIES, Kind, operands_of
from virtual_gpu.capture.origins import Origin, mark_written, origin_of
from virtual_gpu.capture.threads import in_the_background
from virtual_gpu.capture.unknown_reads import UnknownReads
from virtual_gpu.costs.cost_model import host_flops
from virtual_gpu.hooks.storages import StorageLedger
from virtual_gpu.hooks.watcher import tensors_in
from virtual_gpu.native import runtime

_MACHINE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_MAP_NORESERVE = 0x4000  # which Python names only from 3.13
_PINNING = ("_pin_memory", "pin_memory")
_MOST_DATA_BYTES = 2**32  # alive at once. More than that is taken for weights that a plain function has made
_MOST_DATA_FLOPS = 2**33  # of one operator
_MOST_IN_A_MODEL = 2**16  # elements of a matrix that a module makes as it is built. A vector may be of any length


def _is_counted(tensor: torch.Tensor) -> bool:
    """Whether a tensor is large enough to count in the host's memory. A data set's integers are, from a megabyte."""
    return tensor.numel() * tensor.element_size() >= 2**20 or not values.is_small(tensor)


def _as_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_as_meta, value))
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value


def _allocate(like: torch.Tensor, pinned: bool) -> torch.Tensor:
    """Linux refuses one allocation that is larger than this machine's memory, unless it is told to reserve nothing."""
    size = like.numel() * like.element_size()
    if pinned or size < _MACHINE_BYTES:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, pin_memory=pinned)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=like.dtype).as_strided(like.shape, like.stride())


def _meta_result(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator's result on meta tensors, or None if this torch cannot tell the shapes without doing the work."""
    options = {key: _as_meta(value) for key, value in kwargs.items() if key not in ("pin_memory", "generator")}
    options |= {"device": torch.device("meta")} if "device" in options else {}
    options |= {"generator": None} if "generator" in kwargs else {}
    try:
        return operator(*_as_meta(args), **options)
    except RuntimeError:
        return None


def _unwritten_result(operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Host tensors of the right shapes. Memory that is never written is never really given."""
    if name in _PINNING:
        return args[0] if args[0].is_pinned() else torch.empty_like(args[0], pin_memory=True)

    def allocate(like: Any) -> Any:
        if isinstance(like, list | tuple):
            return type(like)(map(allocate, like))
        return _allocate(like, bool(kwargs.get("pin_memory")))

    shapes = _meta_result(operator, args, kwargs)
    return operator(*args, **kwargs) if shapes is None else allocate(shapes)


class HostOperators:
    def __init__(self, unknown_reads: UnknownReads, guessed: set[str]) -> None:
        self._library, self._ledger, self._data = runtime.library(), StorageLedger(), StorageLedger()
        self._unknown_reads, self._guessed = unknown_reads, guessed
        self.peak_bytes, self._recent_peak_bytes, self._counting = 0, 0, threading.RLock()

    def take_recent_peak(self) -> int:
        """The most bytes that host tensors have held since the last call."""
        with self._counting:
            peak, self._recent_peak_bytes = self._recent_peak_bytes, 0
            self.count([])
        return max(peak, self._recent_peak_bytes)

    def run(self, operator: Any, kind: Kind, args: Any, kwargs: dict[str, Any], read: list[torch.Tensor]) -> Any:
        name = kind.name
        if name in ALLOCATORS:
            return self._allocated(operator, name, args, kwargs)
        sources = values.sources_of(name, read, kwargs)
        if name in shaped.TO_NUMBERS and values.is_unknown(read):
            self._unknown_reads.note_read()
        elif (shaped.by_values(name, kwargs) or shaped.uses_a_mask(name, args)) and values.is_unknown(
            shaped.deciding(name, args)
        ):
            self._unknown_reads.note_shape()
        if name == "_local_scalar_dense":
            return operator(*args) if values.has_values(read[0]) else torch.zeros((), dtype=read[0].dtype).item()

        size = args[0] if not read and args and isinstance(args[0], list | tuple) else ()
        is_small = all(map(values.is_small, read)) and values.would_be_small_on_the_host(
            math.prod(size), kwargs.get("dtype")
        )
        is_computed = is_small or self._is_data(operator, kind, args, kwargs, read, sources)
        if name == "multinomial" and values.is_unknown(sources):  # which would refuse a placeholder's zeros
            is_computed = False
        if kind.mutated:
            result = operator(*args, **kwargs) if is_computed else None
            written = kind.written(args, kwargs)
            result = written[0] if not is_computed and operator._schema.returns else result
        else:
            result = self._computed(operator, name, args, kwargs) if is_computed else None
            is_computed = result is not None
            result = result if is_computed else _unwritten_result(operator, name, args, kwargs)
            written = tensors_in([result])
        self._note_values(operator, kind, args, kwargs, sources, written, is_computed)
        if not is_small:
            self._charge(name, read, written)
        if not kind.mutated and any(map(_is_counted, written)):
            self.count(written, are_data=is_computed)
        return result

    def _computed(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operator's real result, or None if this machine lacks the memory for it."""
        try:
            return operator(*args, **kwargs)
        except RuntimeError as error:
            if "can't allocate memory" not in str(error):
                raise
            return None

    def _allocated(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self._computed(operator, name, args, kwargs)
        result = _unwritten_result(operator, name, args, kwargs) if result is None else result
        is_data = not values.is_small(result) and self._has_room_for([result], most_in_a_model=0)
        if not is_data:
            values.fill_unwritten(result)
        self.count([result], are_data=is_data)
        return result

    def _is_data(
        self, operator: Any, kind: Kind, args: Any, kwargs: Any, read: list[torch.Tensor], sources: list[torch.Tensor]
    ) -> bool:
        changed = kind.written(args, kwargs)
        if not all(map(values.has_values, [*sources, *changed])):
            return False
        made = [] if changed else read if kind.name in _PINNING else tensors_in([_meta_result(operator, args, kwargs)])
        if (made or changed) and host_flops(
            kind.name, operands_of(read), operands_of(made or changed)
        ) > _MOST_DATA_FLOPS:
            return False
        return self._has_room_for(made, _MOST_IN_A_MODEL, changed)

    def _has_room_for(
        self, made: list[torch.Tensor], most_in_a_model: int, changed: Sequence[torch.Tensor] = ()
    ) -> bool:
        elements = max((tensor.numel() for tensor in (*made, *changed)), default=0)
        if elements > values.MOST_ON_THE_HOST or callers.is_handling_weights():
            return False
        is_a_table = most_in_a_model > 0 and all(tensor.dim() == 1 for tensor in (*made, *changed))
        if elements > most_in_a_model and not is_a_table and callers.is_building_a_model():
            return False
        room = _MOST_DATA_BYTES - sum(tensor.numel() * tensor.element_size() for tensor in made)
        with self._counting:
            return self._data.at_most <= room or self._data.recount() <= room

    def _note_values(
        self,
        operator: Any,
        kind: Kind,
        args: Any,
        kwargs: Any,
        sources: list[torch.Tensor],
        written: list[torch.Tensor],
        is_computed: bool,
    ) -> None:
        finite, origin = values.finite_answer(kind.name, args), origin_of(sources) if is_computed else Origin.UNKNOWN
        if finite is not None and origin >= Origin.UNWRITTEN and all(map(values.is_small, written)):
            values.fill(written, finite, Origin.COMPUTED)
        elif not is_computed and (kind.name in COPIES or not kind.mutated):
            values.fill_unknown(kind.name, written)
        else:
            for tensor in written:
                mark_written(tensor, origin)
        if kind.name in choices.CHOOSERS and origin >= Origin.UNWRITTEN:
            choices.spread(operator, kind.name, args, kwargs, written)

    def _charge(self, name: str, read: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        if written and not in_the_background():
            operands = operands_of(read), operands_of(written)
            runtime.host_works(("host_operator", name, *operands))
            if host_flops(name, *operands) > _MOST_DATA_FLOPS:
                self._guessed.add(f"{name} on the host")

    def count(self, tensors: list[torch.Tensor], are_data: bool = False) -> None:
        with self._counting:
            for tensor in tensors:
                if are_data and not values.is_small(tensor):
                    self._data.see(tensor)
                if _is_counted(tensor) and not tensor.is_pinned():
                    self._ledger.see(tensor)
            pinned = self._library.vgpu_pinned_bytes()  # as torch's host allocator rounds and caches it
            if self._ledger.at_most + pinned > self._recent_peak_bytes:
                self._recent_peak_bytes = max(self._recent_peak_bytes, self._ledger.recount() + pinned)
                self.peak_bytes = max(self.peak_bytes, self._recent_peak_bytes)
