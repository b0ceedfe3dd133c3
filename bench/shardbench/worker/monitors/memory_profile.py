"""What holds the memory, by module and line: at a step's peak, through the step, and at a failure.

It needs torch alone and knows no engine, since it also runs inside users' scripts.
"""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch as modes

from shardbench.schema.records import Leak
from shardbench.worker.failures import is_device_oom
from shardbench.worker.monitors import graphs, stacks
from shardbench.worker.monitors.allocator_history import AllocatorHistory
from shardbench.worker.monitors.attribution import Attribution
from shardbench.worker.monitors.blocks import Block, Followed, Moment
from shardbench.worker.monitors.leaks import Steps, find_leaks
from shardbench.worker.monitors.live_tensors import LiveTensors
from virtual_gpu.watcher import OperatorWatcher

_SIZES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@contextlib.contextmanager
def _under_the_scripts_modes() -> Iterator[None]:
    """A script may leave its own dispatch modes while ours stays, so ours must not be on top of them."""
    lifted = []
    while (mode := modes._get_current_dispatch_mode()) and not isinstance(mode, OperatorWatcher):
        lifted.append(modes._pop_mode())
    try:
        yield
    finally:
        for mode in reversed(lifted):
            modes._push_mode(mode)


class MemoryProfiler:
    """Make it before the model. On CUDA it reads the allocator's history, and elsewhere watches every operator.

    `watch_operators` has it do so on CUDA too. That places the backward pass exactly, but turns torch.compile off.
    """

    def __init__(self, device: torch.device, watch_operators: bool = False) -> None:
        self._device, cuda = device, device.type == "cuda"
        self._history = AllocatorHistory(device) if cuda and AllocatorHistory.exists() else None
        self._watches = watch_operators or not self._history
        self.guessed_frac = 0.0
        """Of the last peak that was followed: what the history could not place, and watching operators would."""
        self.tensors: LiveTensors | None = None  # of the step that was last followed
        self._following, self._building = False, True
        self._setup: Followed | None = None
        self._first_node = self._step_node = 0
        self._steps: Steps | None = None
        self._files: list[str] = []
        if self._history:
            torch.cuda._lazy_call(self._history.record)  # a script may yet set the allocator up

    def end_setup(self) -> None:
        """The model is built. The first `begin_step` implies it."""
        if self._building:
            self._building, self._first_node = False, graphs.next_node_number() or 0
            self._setup = self._history.end_setup() if self._history else None

    def begin_step(self, by_history: bool = False) -> None:
        """`by_history` watches no operator in this step."""
        self.end_setup()
        self._stop_following()
        self._following = True
        if self._history:
            self._history.begin_step()
        if self._watches and not by_history:
            with _under_the_scripts_modes():
                self.tensors = LiveTensors(self._device, self._history.stacks() if self._history else {})
                self.tensors.__enter__()  # type: ignore[no-untyped-call]
        self._step_node = graphs.next_node_number() or 0

    def end_phase(self, phase: str) -> None:
        if self._following and (source := self.tensors or self._history):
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
        self._stop_following()
        if nodes := range(self._step_node, graphs.next_node_number() or 0):
            self._steps = Steps(self._first_node, nodes)
        source = self.tensors or self._history
        assert source, "no step was begun"
        followed = source.followed()
        if self._history:
            self._history.record()
        if not followed.peak.sizes:  # cudaMallocAsync keeps no history
            return {"at_peak": None}
        known, peak = Attribution(followed, source.key, models, parameters, optimizer_state), followed.peak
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
        """Costs the steps that follow nothing. The virtual GPU's clock does not count the history, which stays on."""
        self._stop_following()
        if self._history and "VGPU_NAME" not in os.environ:
            self._history.stop()

    def forget_events(self) -> None:
        """Between steps. A failure needs only its own step's."""
        if self._history:
            self._history.record()

    def close(self) -> None:
        self._stop_following()
        if self._history:
            self._history.stop()

    def _stop_following(self) -> None:
        if self._following and self.tensors:
            with _under_the_scripts_modes():
                if modes._get_current_dispatch_mode() is self.tensors:
                    self.tensors.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        self._following = False

    def at_failure(
        self,
        error: BaseException,
        models: list[nn.Module],
        parameters: list[torch.Tensor],
        optimizer_state: list[torch.Tensor],
    ) -> dict[str, Any]:
        """Fields of the `failed` record. The error's traceback keeps the failed step's tensors alive until then."""
        on_cuda, watched = self._device.type == "cuda", self.tensors if self._following else None
        self._stop_following()
        if on_cuda != is_device_oom(error) or (on_cuda and not torch.cuda.is_initialized()):
            return {"leaks": self.leaks(error)}  # it is the other memory that ran out
        source = self._history or watched or LiveTensors(self._device)
        followed = source.followed(failed=True)
        known = Attribution(followed, source.key, models, parameters, optimizer_state)
        block, size = followed.refused or _refused(error)
        sizes = followed.peak.sizes
        fields: dict[str, Any] = {"savable": known.savable(sizes | {block: size})}
        if on_cuda and not self._history:  # what graphs and kernels hold, no tensor shows
            sizes = sizes | {
                Block((), kept=True): max(0, torch.cuda.memory_allocated(self._device) - sum(sizes.values()))
            }
        if on_cuda:
            fields["savable"]["unused_bytes"] = max(0, torch.cuda.memory_reserved(self._device) - sum(sizes.values()))
        fields["holders"] = known.holders(Moment(0, sizes), self._building)
        fields["allocation"] = known.holder(block, size, self._building) if size else None
        return fields | {"leaks": self.leaks(error)}

    def leaks(self, error: BaseException | None = None) -> list[Leak]:
        """Call it while the script's variables are alive, and after a step has been followed."""
        if not self._steps:
            return []
        raised = traceback.walk_tb(error.__traceback__ if error else None)
        frames = [frame for frame, _ in (*raised, *traceback.walk_stack(sys._getframe()))]
        frames = [frame for frame in frames if stacks.author(frame.f_code.co_filename) != "machinery"]
        return find_leaks(self._steps, frames, self._files, self._made_at)

    def _made_at(self, tensor: torch.Tensor) -> str | None:
        if self.tensors and (block := self.tensors.block_of(tensor)) and block.stack:
            return stacks.where(block.stack)
        return stacks.where(self._history.stack_of(tensor)) if self._history else None


def _refused(error: BaseException) -> tuple[Block, int]:
    """From the error itself, where the allocator has no record of it."""
    frames = traceback.walk_tb(error.__traceback__)
    stack = tuple((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)[::-1]
    asked = re.search(rf"ried to allocate ([\d.]+) ({'|'.join(_SIZES)})", str(error))
    return Block(stack, born=0), round(float(asked[1]) * _SIZES[asked[2]]) if asked else 0
