"""Traces every tensor through one step, to find the peak on CPU, where no allocator counts, and what it holds."""

import gc
import sys
import time
from typing import Any

import torch

from shardbench.schema.records import AtPeak, phase_peak
from shardbench.worker.memory import graphs, stacks
from shardbench.worker.memory.blocks import BEFORE, MOST_MOMENTS, Block, MemoryTrace, Moment
from shardbench.worker.memory.stacks import Stack
from virtual_gpu.hooks.storages import StorageLedger, storage_of
from virtual_gpu.hooks.watcher import DETACH, OperatorWatcher, tensors_in


class LiveTensors(OperatorWatcher):
    """A dispatch mode, far too slow for a timed step. A kernel's own scratch memory is not counted."""

    def __init__(self, device: torch.device, older: dict[int, Stack] | None = None) -> None:
        """`older` has the stacks that made the tensors which are already there, by address."""
        super().__init__()
        self._cuda = device.type == "cuda"
        self._ledger = StorageLedger()
        self._peak = 0
        self._collective_since_recount = False
        self._phase_peaks: dict[str, int] = {}
        self._at_peak: dict[int, Any] = {}  # holding the references also keeps the keys from being reused
        self._highest = self._most_allocated = 0
        self._communicated: dict[int, Any] = {}
        self._after: dict[str, dict[int, Any]] = {}
        self._blocks: dict[int, Block] = {}
        self._references: dict[int, Any] = {}
        self._stacks: dict[Stack, Stack] = {}
        self._stack_of_node: dict[int, Stack] = {}
        self._time = self._peak_time = 0
        self._moments: list[Moment] = []
        self._operators_a_moment = 1
        self._phase_ends: list[tuple[str, int]] = []
        gc.collect()
        things = gc.get_objects()
        with torch._C.DisableTorchFunction():
            found = [thing for thing in things if issubclass(type(thing), torch.Tensor)]
            kept = graphs.with_graphs(found)
            if kept and not self._cuda and graphs.can_unpack(things):  # which no Python object need stand for
                kept += [saved for node in graphs.nodes_of(kept) for saved in graphs.saved_by(node)]
            gradients = graphs.gradients(found)
            self._see(found + kept + gradients)
            self._before = self._ledger.entries()
            for key, (reference, _) in self._before.items():
                address = torch.UntypedStorage._new_with_weak_ptr(reference.cdata).data_ptr() if older else 0
                self._blocks[key] = Block(older.get(address, ()) if older else ())
            for block in filter(None, map(self.block_of, kept)):
                block.kept = True
            for block in filter(None, map(self.block_of, gradients)):
                block.gradient = True
        self._empty = {key for key, (_, size) in self._before.items() if not size}
        if self._cuda:  # a moment takes a look at every storage, and a step has many operators for each
            self._operators_a_moment = min(1 + len(self._before) // 16, MOST_MOMENTS)

    def inherit(self, earlier: "LiveTensors") -> None:
        """Give the tensors that were already there the lines that an earlier trace saw making them."""
        for key in self._before:
            block, known = self._blocks[key], earlier._blocks.get(key)
            block.kept |= known is None or known.kept or known.born != BEFORE
            if known:
                block.stack = known.stack
                block.for_engine = known.for_engine or bool(stacks.engine_frames(known.stack))

    @staticmethod
    def key(tensor: torch.Tensor) -> int | None:
        storage = storage_of(tensor)
        return None if storage is None else int(storage._cdata)

    def block_of(self, tensor: torch.Tensor) -> Block | None:
        return self._blocks.get(self.key(tensor) or 0)

    def _see(self, tensors: list[torch.Tensor]) -> list[int | None]:
        return [self._ledger.see(tensor) for tensor in tensors if tensor.is_cuda == self._cuda]

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if operator is DETACH:  # a fifth of all, which autograd makes of each tensor that it saves
            return result
        keys = self._see(tensors_in((*args, *kwargs.values(), result)))
        allocated = self._note(keys)
        name = operator._schema.name
        if name == "aten::copy_" and len(keys) > 1 and keys[1] in self._communicated:  # a shard of a gathered chunk
            self._communicated |= self._ledger.entries(keys)
        if name.startswith("c10d"):
            self._collective_since_recount = not self._cuda
            self._communicated |= self._ledger.entries(keys)
        elif (allocated and self._allocator_is_higher()) if self._cuda else self._ledger.at_most > self._peak:
            self._peak = max(self._peak, self._recount())
        return result

    def _allocator_is_higher(self) -> bool:
        """Whether the allocator's total has risen enough to recount the tensors. The exact peak is the allocator's."""
        allocated = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"]
        if higher := allocated > 1.002 * self._most_allocated:
            self._most_allocated = allocated
        return bool(higher)

    def _note(self, keys: list[int | None]) -> bool:
        """Gives new storages their stack, and those that an engine has filled again. Returns whether there were any."""
        self._time += 1
        new = [key for key in keys if key is not None and (key not in self._blocks or key in self._empty)]
        made, running = (graphs.next_node_number() or 0) - 1, graphs.running_node_number()
        if new or (running is None and made not in self._stack_of_node):
            stack = stacks.current_stack()
            stack = self._stacks.setdefault(stack, stack)
            if running is None or stacks.calls(stack, "forward"):  # which a recomputed operator is in
                self._stack_of_node.setdefault(made, stack)
            else:
                stack = self._stack_of_node.get(running, stack)
            self._references |= self._ledger.entries(new)
            for key in new:
                block = self._blocks.setdefault(key, Block(stack, self._time, backward=running is not None))
                block.stack, block.kept, block.for_engine = stack, False, key in self._empty
                self._empty.discard(key)
        if self._time % self._operators_a_moment == 0:
            if self._cuda:
                self._ledger.recount()  # which drops the dead
            self._moments.append(self._now())
            if len(self._moments) == MOST_MOMENTS:
                self._moments, self._operators_a_moment = self._moments[1::2], 2 * self._operators_a_moment
        return bool(new)

    def _now(self) -> Moment:
        """The live blocks. The ledger is not recounted, because its total decides when a CPU's peak is looked for."""
        revive, entries = torch.UntypedStorage._new_with_weak_ptr, self._ledger.entries().items()
        live = ((key, revive(reference.cdata)) for key, (reference, _) in entries)
        return Moment(self._time, {self._blocks[key]: each.nbytes() for key, each in live if each is not None})

    def _recount(self) -> int:
        if self._collective_since_recount:
            time.sleep(0.005)  # gloo's thread lets go of a collective's tensors a moment after it has finished
            self._collective_since_recount = False
        live = self._ledger.recount()
        if live > self._highest:
            self._highest, self._at_peak, self._peak_time = live, self._ledger.entries(), self._time
        return live

    def end_phase(self, phase: str) -> None:
        live = self._recount()
        self._phase_peaks[phase] = max(self._phase_peaks.get(phase, 0), self._peak, live)
        self._peak = live
        self._after[phase] = self._ledger.entries()
        self._phase_ends.append((phase, self._time))

    def trace(self, failed: bool = False) -> MemoryTrace:
        """The step's trace. If the step has `failed`, the present moment takes the place of the peak."""
        left = self._after.get("backward", {})
        for key, block in self._blocks.items():
            if block.born != BEFORE:
                block.gradient = key in left and (block.backward or graphs.next_node_number() is None)
            block.for_engine |= key in self._communicated
        peak = Moment(self._peak_time, {self._blocks[key]: size for key, (_, size) in self._at_peak.items()})
        moments = {moment.time: moment for moment in (*self._moments, self._now(), peak)}
        return MemoryTrace(self._now() if failed else peak, self._blocks, list(moments.values()), self._phase_ends)

    def read(self) -> dict[str, Any]:
        return {
            "memory/peak_allocated_bytes": max(self._peak, *self._phase_peaks.values(), 0),
            "memory/allocated_bytes": self._ledger.at_most,
            **{phase_peak(phase): peak for phase, peak in self._phase_peaks.items()},
        }

    def at_peak(self, parameter_bytes: int, optimizer_state_bytes: int) -> AtPeak:
        """A new storage counts as a gradient if the backward pass left it, or as a buffer if a collective used it."""
        made = {key: size for key, (_, size) in self._at_peak.items() if key not in self._before}
        left = self._after["backward"].keys()
        return AtPeak(
            tensor_bytes=self._highest,
            parameter_bytes=parameter_bytes,
            optimizer_state_bytes=optimizer_state_bytes,
            gradient_bytes=sum(made[key] for key in made.keys() & left),
            temporary_bytes=sum(made[key] for key in made.keys() - left - self._communicated.keys()),
        )


class CpuTensors(LiveTensors):
    """Lets compiled code run compiled. Inductor allocates outside the dispatcher, so its buffers are redirected."""

    lets_torch_compile = True

    def __enter__(self) -> "CpuTensors":
        generated = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
        modules = getattr(generated, "modules", None) or getattr(generated, "cache", {}).values()
        self._allocators = {module: found for module in modules if (found := vars(module).get("empty_strided_cpu"))}
        for module in self._allocators:
            module.empty_strided_cpu = lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: Any) -> None:
        for module, allocate in self._allocators.items():
            module.empty_strided_cpu = allocate
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
