"""Reads the CUDA allocator's own history of allocations, which changes nothing that runs, compiled or not."""

import bisect
import gc
import itertools
import operator
from dataclasses import dataclass
from typing import Any

import torch

from shardbench.worker.memory import graphs, stacks
from shardbench.worker.memory.blocks import BEFORE, MOST_MOMENTS, ROUNDING, Block, MemoryTrace, Moment
from shardbench.worker.memory.stacks import Stack
from virtual_gpu.hooks.storages import storage_of

_EVENTS_OF_A_STEP, _RECENT_EVENTS = 2_000_000, 100_000
_MOST_WHILE_RAISING = 16  # allocations, by the handlers that an error passes through
_FRAME = operator.itemgetter("filename", "line", "name")
_THREAD_STARTS = ("<module>", "_run_module_as_main", "_bootstrap")  # autograd's thread has none of these


def rounded(size: int) -> int:
    """The least that the allocator gives for a request."""
    return -(-size // 512) * 512


@dataclass(slots=True)
class _Life:
    block: Block
    requested: int
    size: int  # as the allocator counts it
    died: int | None = None


class AllocatorHistory:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stacks: dict[Stack, tuple[Stack, bool]] = {}  # one copy of each, and whether it is an engine's
        self._of_setup: set[Stack] | None = None
        self._older: dict[int, _Life] = {}
        self._phase_ends: list[tuple[str, int]] = []

    @staticmethod
    def key(tensor: torch.Tensor) -> int | None:
        storage = storage_of(tensor)
        try:
            return storage.data_ptr() if storage is not None and storage.device.type == "cuda" else None
        except RuntimeError:  # a subclass that only wraps other tensors
            return None

    def record(self, events: int = _RECENT_EVENTS) -> None:
        """Start the history afresh. A live block keeps its stack."""
        self.stop()
        if self._is_native():
            torch.cuda.memory._record_memory_history("all", context="alloc", stacks="python", max_entries=events)

    def stop(self) -> None:
        self._older, self._phase_ends = {}, []
        if self._is_native():
            torch.cuda.memory._record_memory_history(None)

    def _is_native(self) -> bool:
        started = torch.cuda.is_initialized() or hasattr(torch.cuda._tls, "is_initializing")  # as in a lazy call
        return started and torch.cuda.get_allocator_backend() == "native"

    def begin_step(self) -> None:
        self.record(_EVENTS_OF_A_STEP)
        self._older = self._snapshot()[0]
        for gradient in graphs.gradients(gc.get_objects()):
            if life := self._older.get(self.key(gradient) or 0):
                life.block.gradient = True

    def end_setup(self) -> MemoryTrace:
        traced = self.trace()
        self._of_setup = {block.stack for block in traced.alive.values()}
        self.record()
        return traced

    def stacks(self) -> dict[int, Stack]:
        """The stacks of the blocks that the step began with, by address."""
        return {address: life.block.stack for address, life in self._older.items()}

    def stack_of(self, tensor: torch.Tensor) -> Stack:
        life = self._snapshot()[0].get(self.key(tensor) or 0)
        return life.block.stack if life else ()

    def end_phase(self, phase: str) -> None:
        self._phase_ends.append((phase, self._events_so_far()))

    def _events_so_far(self) -> int:
        if not self._is_native():
            return 0
        counts = torch.cuda.memory_stats_as_nested_dict(self._device)["allocation"]["all"]
        return int(counts["allocated"] + counts["freed"])

    def _life(self, entry: dict[str, Any], born: int) -> _Life:
        """The lifetime that begins with a snapshot's live block or allocation event."""
        requested = entry.get("requested_size", entry["size"])
        return _Life(self._block(entry.get("frames", []), born), requested, rounded(entry["size"]))

    def _block(self, frames: list[dict[str, Any]], born: int) -> Block:
        stack = tuple(map(_FRAME, frames))
        stack, for_engine = self._stacks.get(stack) or (stack, bool(stacks.engine_frames(stack)))
        self._stacks[stack] = stack, for_engine
        backward = stack[-1][2] not in _THREAD_STARTS if stack else born != BEFORE
        kept = born == BEFORE and self._of_setup is not None and stack not in self._of_setup
        return Block(stack, born, backward, for_engine=for_engine, kept=kept)

    def _snapshot(self) -> tuple[dict[int, _Life], list[dict[str, Any]]]:
        """The live blocks by address, and the events."""
        if not self._is_native():
            return {}, []
        index = torch.cuda.current_device() if self._device.index is None else self._device.index
        snapshot, live = torch.cuda.memory._snapshot(), {}
        for segment in snapshot["segments"]:
            address = segment["address"]
            for block in segment["blocks"] if segment["device"] == index else ():
                if block["state"] == "active_allocated":
                    live[address] = self._life(block, BEFORE)
                address += block["size"]
        return live, snapshot["device_traces"][index]

    def trace(self, failed: bool = False) -> MemoryTrace:
        """The trace since `record` was called. After a failure, its peak is the moment of that failure."""
        final, trace = self._snapshot()
        lives: list[_Life] = []
        live: dict[int, _Life] = {}
        now, refused = 0, None
        for event in trace:
            if event["action"] == "alloc":
                now += 1
                live[event["addr"]] = self._life(event, now)
                lives.append(live[event["addr"]])
            elif event["action"] == "free_requested":
                now += 1
                if event["addr"] not in live:
                    lives.append(self._older.get(event["addr"]) or self._life({"size": event["size"]}, BEFORE))
                live.pop(event["addr"], lives[-1]).died = now
            elif event["action"] == "oom" and failed:
                refused = self._life(event, now + 1)
        final |= {address: life for address, life in self._older.items() if address in final and not life.died}
        lives += [life for address, life in final.items() if address not in live]
        if refused and sum(life.block.born >= refused.block.born for life in lives) > _MOST_WHILE_RAISING:
            refused = None  # the script survived that one, and this failure is outside the allocator
        first = self._events_so_far() - now
        phase_ends = [(phase, count - first) for phase, count in self._phase_ends]
        for life in lives:
            life.block.momentary = life.block.born != BEFORE and life.died == life.block.born + 1
        _mark_gradients(lives, phase_ends)
        _place_backward([*lives, refused] if refused else lives)

        alive = {address: life.block for address, life in (final | live).items()}
        if failed:
            time = refused.block.born - 1 if refused else now
            held = (life for life in lives if life.block.born <= time and (life.died is None or life.died > time))
            moment = Moment(time, {life.block: life.size for life in held})
            return MemoryTrace(moment, alive, refused=(refused.block, refused.requested) if refused else None)
        moments = _fullest_moments(lives, now)
        return MemoryTrace(max(moments, key=lambda moment: moment.total), alive, moments, phase_ends)


def _fullest_moments(lives: list[_Life], end: int) -> list[Moment]:
    """The fullest moment of each span of time. A block counts at its requested size, with rounding kept apart."""
    changes = [0] * (end + 1)
    for life in lives:
        changes[max(0, life.block.born)] += life.size
        if life.died:
            changes[life.died] -= life.size
    total, span = list(itertools.accumulate(changes)), 1 + end // MOST_MOMENTS
    spans = (range(start, min(start + span, end + 1)) for start in range(0, end + 1, span))
    times = [max(times, key=total.__getitem__) for times in spans]
    moments = [Moment(time, {}) for time in times]
    for life in lives:
        first, last = bisect.bisect_left(times, life.block.born), bisect.bisect_left(times, life.died or end + 1)
        for moment in moments[first:last]:
            moment.sizes[life.block] = life.requested
    for moment in moments:
        moment.sizes[ROUNDING] = total[moment.time] - moment.total
    return moments


def _mark_gradients(lives: list[_Life], phase_ends: list[tuple[str, int]]) -> None:
    """Mark as gradients the blocks that the backward pass left, and those that an engine's reduction made."""
    ends = [time for phase, time in phase_ends if phase == "backward"]
    for life in lives:
        block = life.block
        if block.backward and ends and block.born != BEFORE:
            block.gradient = block.born <= ends[-1] and (life.died is None or life.died > ends[-1])
        elif block.backward and block.for_engine and not ends:  # by the next step, Gemini has put weights in them
            functions = [function for _, _, function in stacks.engine_frames(block.stack)]
            block.gradient |= any("grad" in function or function == "foreach_reduce" for function in functions)


def _place_backward(lives: list[_Life]) -> None:
    """Autograd's thread has no Python stack, so its blocks are given the forward pass's by their size.

    It frees activations newest first, which shows how far back it has come. A gradient there is as large as its tensor.
    """
    made = sorted((life for life in lives if life.block.born != BEFORE), key=lambda life: life.block.born)
    saved = (life for life in made if life.died and not (life.block.backward or life.block.for_engine))
    freed = sorted(saved, key=lambda life: life.died or 0)
    by_size: dict[int, list[Block]] = {}
    reached, began, next_freed = 0, None, 0
    latest: Stack = ()
    for life in made:
        block = life.block
        while next_freed < len(freed) and (freed[next_freed].died or 0) < block.born:
            if began is not None and (freed[next_freed].died or 0) > began:
                reached = min(reached, freed[next_freed].block.born)
            next_freed += 1
        if not block.backward:
            by_size.setdefault(life.size, []).append(block)
            reached, began, latest = block.born + 1, None, block.stack
            continue
        began = began or block.born
        if not (block.for_engine or block.gradient or stacks.calls(block.stack, "forward")):  # as a recomputed one is
            alike = by_size.get(rounded(life.size), [])
            if index := bisect.bisect_left(alike, reached, key=lambda each: each.born):
                block.stack = latest = alike[index - 1].stack
            else:  # a kernel's scratch memory
                block.stack, block.guessed = latest, True
