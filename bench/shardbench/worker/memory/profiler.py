"""Finds what holds the memory, by module and line: at a step's peak, through the step, and at a failure.

It needs torch alone and knows no engine, since it also runs inside users' scripts.
"""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch as modes

from shardbench.schema.records import Holder, Leak
from shardbench.worker import features
from shardbench.worker.failures import is_device_oom, unwrapped
from shardbench.worker.memory import graphs, stacks
from shardbench.worker.memory.allocator_history import AllocatorHistory
from shardbench.worker.memory.attribution import Attribution
from shardbench.worker.memory.blocks import Block, MemoryTrace, Moment
from shardbench.worker.memory.leaks import Steps, find_kept_tensors, find_leaks
from shardbench.worker.memory.live_tensors import CpuTensors, LiveTensors
from virtual_gpu.hooks.watcher import OperatorWatcher

_SIZES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@contextlib.contextmanager
def _under_the_scripts_modes() -> Iterator[None]:
    """Lift the script's dispatch modes off the stack, so that ours goes under them and they can exit before it."""
    lifted = []
    while (mode := modes._get_current_dispatch_mode()) and not isinstance(mode, OperatorWatcher):
        lifted.append(modes._pop_mode())
    try:
        yield
    finally:
        for mode in reversed(lifted):
            modes._push_mode(mode)


class MemoryProfiler:
    """Make the profiler before the model. It reads the allocator's history on CUDA, and watches operators elsewhere.

    `watch_operators` has it do so on CUDA too. That places the backward pass exactly, but turns torch.compile off.
    """

    def __init__(self, device: torch.device, watch_operators: bool = False) -> None:
        self._device, cuda = device, device.type == "cuda"
        self._history = AllocatorHistory(device) if cuda and features.allocator_history_has_stacks() else None
        self._watches = watch_operators or not self._history
        self.guessed_frac = 0.0
        """Of the last peak that was traced: what the history could not place, and watching operators would."""
        self.tensors: LiveTensors | None = None  # of the step that was last traced
        self._tracing, self._building = False, True
        self._setup: MemoryTrace | None = None
        self._first_node = self._step_node = 0
        self._steps: Steps | None = None
        self._files: list[str] = []
        if self._history:
            torch.cuda._lazy_call(self._history.record)  # a script may yet set the allocator up

    def end_setup(self, note_tensors: bool = False) -> None:
        """Note that the model is built. `note_tensors` lets a CPU tell set-up's tensors from those that pile up."""
        if self._building:
            self._building, self._first_node = False, graphs.next_node_number() or 0
            self._setup = self._history.end_setup() if self._history else None
            if note_tensors and self._device.type == "cpu":
                self.tensors = CpuTensors(self._device)

    def begin_step(self, by_history: bool = False) -> None:
        """Begin tracing a step. With `by_history`, only the allocator's history is used."""
        self.end_setup()
        self._stop_tracing()
        self._tracing = True
        if self._history:
            self._history.begin_step()
        if self._watches and not by_history:
            with _under_the_scripts_modes():
                earlier, watcher = self.tensors, CpuTensors if self._device.type == "cpu" else LiveTensors
                self.tensors = watcher(self._device, self._history.stacks() if self._history else {})
                if isinstance(earlier, CpuTensors):
                    self.tensors.inherit(earlier)
                self.tensors.__enter__()  # type: ignore[no-untyped-call]
        self._step_node = graphs.next_node_number() or 0

    def end_phase(self, phase: str) -> None:
        if self._tracing and (source := self.tensors or self._history):
            source.end_phase(phase)

    def end_step(
        self,
        models: list[nn.Module],
        parameters: list[torch.Tensor],
        optimizer_state: list[torch.Tensor],
        between_steps: tuple[int, int] | None = None,
    ) -> dict[str, Any]:
        """Fields of the `inspected` record. `parameters` hold the master and the working weights.

        `between_steps` has the bytes of the weights and of the optimizer's state, where an engine knows them better.
        """
        self._stop_tracing()
        if nodes := range(self._step_node, graphs.next_node_number() or 0):
            self._steps = Steps(self._first_node, nodes)
        source = self.tensors or self._history
        assert source, "no step was begun"
        traced = source.trace()
        if self._history:
            self._history.record()
        if not traced.peak.sizes:  # cudaMallocAsync keeps no history
            return {"at_peak": None}
        known, peak = Attribution(traced, source.key, models, parameters, optimizer_state), traced.peak
        if self._watches:
            self.guessed_frac = sum(size for block, size in peak.sizes.items() if block.guessed) / max(1, peak.total)
        self._files = list({file for stack in {block.stack for block in peak.sizes} for file, _, _ in stack})
        at_peak = self.tensors.at_peak(*between_steps) if self.tensors and between_steps else None
        fields: dict[str, Any] = {"at_peak": at_peak or known.at_peak(between_steps), "holders": known.holders(peak)}
        fields["step_memory"] = known.step_memory(between_steps[0] if between_steps else 0)
        if self._setup and self._setup.peak.total > peak.total:
            built = Attribution(self._setup, AllocatorHistory.key, models, parameters, [])
            fields["setup_holders"] = built.holders(self._setup.peak, building=True)
        if self.tensors and self._device.type == "cpu":  # whose peak is held against `memory_limit` afterwards
            newest = max(peak.sizes, key=lambda block: (block.born, peak.sizes[block]))
            fields |= {"allocation": known.holder(newest, peak.sizes[newest]), "savable": known.savable(peak.sizes)}
            fields |= self.tensors.read()
        return fields

    def pause(self) -> None:
        """Stop tracing, so that timed steps pay nothing. The virtual GPU keeps the history on, since it is free."""
        self._stop_tracing()
        if self._history and "VGPU_NAME" not in os.environ:
            self._history.stop()

    def forget_events(self) -> None:
        """Drop the history's events between steps. A failure needs only those of its own step."""
        if self._history:
            self._history.record()

    def close(self) -> None:
        self._stop_tracing()
        if self._history:
            self._history.stop()

    def _stop_tracing(self) -> None:
        if self._tracing and self.tensors:
            with _under_the_scripts_modes():
                if modes._get_current_dispatch_mode() is self.tensors:
                    self.tensors.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        self._tracing = False

    def at_failure(
        self,
        error: BaseException,
        models: list[nn.Module],
        parameters: list[torch.Tensor],
        optimizer_state: list[torch.Tensor],
    ) -> dict[str, Any]:
        """Fields of the `failed` record. The error's traceback keeps the failed step's tensors alive until then."""
        on_cuda, watched = self._device.type == "cuda", self.tensors if self._tracing else None
        self._stop_tracing()
        if on_cuda != is_device_oom(error) or (on_cuda and not torch.cuda.is_initialized()):
            return {"leaks": self.leaks(error)}  # it is the other memory that ran out
        source = self._history or watched or LiveTensors(self._device)
        traced = source.trace(failed=True)
        known = Attribution(traced, source.key, models, parameters, optimizer_state)
        block, size = traced.refused or _refused(unwrapped(error))
        sizes = traced.peak.sizes
        fields: dict[str, Any] = {"savable": known.savable(sizes | {block: size})}
        if on_cuda and not self._history:  # what graphs and kernels hold, no tensor shows
            sizes = sizes | {
                Block((), kept=True): max(0, torch.cuda.memory_allocated(self._device) - sum(sizes.values()))
            }
        if on_cuda:
            fields["savable"]["unused_bytes"] = max(0, torch.cuda.memory_reserved(self._device) - sum(sizes.values()))
            free, total = torch.cuda.mem_get_info()
            fields["savable"]["room_bytes"] = room = torch.cuda.memory_reserved(self._device) + free
            fields["savable"]["outside_bytes"] = total - room
            segments = torch.cuda.memory_snapshot()
            fields["savable"]["expandable_segments"] = any(each.get("is_expandable") for each in segments)
        fields["holders"] = known.holders(Moment(0, sizes), self._building)
        fields["allocation"] = known.holder(block, size, self._building) if size else None
        return fields | {"leaks": self.leaks(error)}

    def leaks(self, error: BaseException | None = None) -> list[Leak]:
        """Find leaks. The script's variables must still be alive, and a step must have been traced."""
        return find_leaks(self._steps, _frames(error), self._files, self._made_at) if self._steps else []

    def kept_tensors(
        self, state: list[torch.Tensor], device: str, least_bytes: int, error: BaseException | None
    ) -> Leak | None:
        """Find where memory that is known to grow is kept. `state` has the weights and the optimizer's state."""
        return find_kept_tensors(state, device, least_bytes, _frames(error), self._files, self._made_at)

    def holders_of_recent_peak(
        self, models: list[nn.Module], parameters: list[torch.Tensor], optimizer_state: list[torch.Tensor]
    ) -> list[Holder]:
        """What held the memory at its highest since the history's events were last dropped."""
        if not self._history:
            return []
        traced = self._history.trace()
        return Attribution(traced, self._history.key, models, parameters, optimizer_state).holders(traced.peak)

    def _made_at(self, tensor: torch.Tensor) -> str | None:
        if self.tensors and (block := self.tensors.block_of(tensor)) and block.stack:
            return stacks.where(block.stack)
        return stacks.where(self._history.stack_of(tensor)) if self._history else None


def _frames(error: BaseException | None) -> list[FrameType]:
    """The script's frames that are running, or that the error has passed through."""
    raised = traceback.walk_tb(error.__traceback__ if error else None)
    frames = (frame for frame, _ in (*raised, *traceback.walk_stack(sys._getframe(1))))
    return [frame for frame in frames if stacks.author(frame.f_code.co_filename) != "machinery"]


def _refused(error: BaseException) -> tuple[Block, int]:
    """The failed allocation's stack and size, read from the error where the allocator has no record of it."""
    frames = traceback.walk_tb(error.__traceback__)
    stack = tuple((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)[::-1]
    asked = re.search(rf"ried to allocate ([\d.]+) ({'|'.join(_SIZES)})", str(error))
    return Block(stack, born=0), round(float(asked[1]) * _SIZES[asked[2]]) if asked else 0
