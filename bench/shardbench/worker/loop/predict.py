"""Runs our loop on the virtual GPU, as rank 0 of the job, or as the first rank of each pipeline stage."""

import contextlib
import gc
import os
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from shardbench.schema.spec import Spec, TrialFiles
from shardbench.worker import features
from shardbench.worker.loop.data.batches import StepData
from shardbench.worker.loop.forward_facts import observe_forward
from shardbench.worker.loop.rank import run_training
from shardbench.worker.loop.steady_state import SteadyState
from shardbench.worker.loop.training import Training
from shardbench.worker.patches.virtual_engines import adapt_engine
from shardbench.worker.processes import die_with_parent, redirect_output
from shardbench.worker.record.clock import StepClock
from shardbench.worker.record.virtual import VirtualClock, VirtualRecorder, leave_out_our_python
from virtual_gpu.costs.cards import Card
from virtual_gpu.costs.topology import Cluster
from virtual_gpu.gpu import VirtualGpu
from virtual_gpu.ranks.hub import RANK_VARIABLE, ExitStatus, Hub, HubClient
from virtual_gpu.ranks.matching import Halt
from virtual_gpu.ranks.peers import Peers

_FIRST_USUAL_STEP = 2  # the first makes the optimizer's state, and in the second engines act on what they have seen
_SAME_PEAK = 1.002  # the same tensors' peak varies by this factor with the blocks that the allocator gives them
_MOST_GUESSED = 0.01  # the share of a peak whose lines the allocator's history may guess


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, so that our own many objects do not set it off and free the model's tensors."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class VirtualTraining(Training):
    """Monitors cost no predicted time, so one of the trial's own steps is traced, through the allocator's history."""

    recorder: VirtualRecorder

    def run(self) -> None:
        self.settings = replace(self.settings, profile=False)  # the simulated timeline replaces torch's profile
        self._steady, self._repeats = SteadyState(), False
        self._seen: dict[str, Any] = {}
        self._held: dict[str, Any] = {}
        self._traced_peak = 0
        adapt_engine(self.settings, self.recorder.gpu)
        gc.collect()  # so that when garbage is next collected does not depend on what was imported
        try:
            super().run()
            if self.recorder.gpu.peers and self._all_agree(True) and not self.recorder.rank:  # all logs are saved
                self.recorder.write_pipeline(list(self.settings.recorded_ranks), sharing=1)
        finally:
            self.recorder.gpu.check()

    def _all_agree(self, answer: bool) -> bool:
        """Wait for every stage, and say whether all answer yes. They must all run the same steps."""
        if not (peers := self.recorder.gpu.peers):
            return answer
        objections = peers.vote((self.recorder.step or 0,), (not answer,))
        return objections is not None and not objections[0]

    def measure(self, step: int) -> dict[str, Any]:
        """Run the step, or copy an earlier one's record once the steps repeat."""
        self._repeats = self._repeats or self._all_agree(self._steady.reached)
        self._last = self._steady.record_of(step) if self._repeats else self._run_step(step)
        return self._last

    def _run_step(self, step: int) -> dict[str, Any]:
        settings = self.settings
        with contextlib.nullcontext() if step else observe_forward(self.model, self._seen):
            record = super().measure(step)
        with _no_collection():
            if self._traces(step):
                self._traced_peak, self._held = record["memory/peak_allocated_bytes"], self.held_in_traced_step()
            batches_are_alike = self.spec.data_file is None  # a file's differ in padding, which can choose the kernel
            if batches_are_alike and not settings.memory_snapshot and settings.total_steps > _FIRST_USUAL_STEP + 1:
                if self.recorder.profiler:
                    self.recorder.profiler.forget_events()  # which would make every look at the allocator slow
                self._steady.see(record)
        return record

    def _traces(self, step: int) -> bool:
        traced_step = max(1, min(_FIRST_USUAL_STEP, self.settings.total_steps - 1))
        return step == traced_step and features.allocator_history_has_stacks()

    def set_monitors(self, step: int, timed: bool) -> None:
        super().set_monitors(step, timed=False)
        if step == 0:
            self.recorder.read_host_peak()  # so that the first step's leaves set-up out
        if self._traces(step):
            with _no_collection():
                self.recorder.trace_next_step(by_history=True)

    def inspection_step(self, seen: dict[str, Any]) -> dict[str, Any]:
        """Run the extra step only if no step was traced, the peak has grown since, or too much of it was guessed."""
        last, profiler = self._last, self.recorder.profiler
        outgrown = last["memory/peak_allocated_bytes"] > _SAME_PEAK * self._traced_peak
        if not self._all_agree(not profiler or not (outgrown or profiler.guessed_frac > _MOST_GUESSED)):
            return self._steady.after_step(last["step"], super().inspection_step(seen))
        seen |= self._seen
        counters = {name: value for name, value in last.items() if name.startswith(("memory/", "allocator/"))}
        return counters | self._held

    def train_step(self, data: StepData) -> tuple[StepClock, list[torch.Tensor]]:
        """With more than three micro-batches, run three, and reuse the second one's time for the others."""
        clock, losses = super().train_step(replace(data, micro_batches=data.micro_batches[:3]))
        assert isinstance(clock, VirtualClock)
        clock.micro_batches_left_out = max(0, len(data.micro_batches) - 3)
        return clock, losses


def virtual_gpu_of(spec: Spec, rank: int = 0) -> VirtualGpu:
    assert spec.card
    card, layout = Card(**spec.card | spec.settings.card_changes), spec.settings.layout
    leave_out_our_python()
    gpu = VirtualGpu(card, Cluster(layout.ranks, layout.ranks_per_node), rank)
    gpu.flash_kernel = "flash-1" if spec.settings.quirks.flash_attention_1 else None
    torch.cuda.init()
    return gpu


def _run_rank(spec: Spec, files: TrialFiles, rank: int) -> NoReturn:
    redirect_output(files.log(rank))
    gpu = virtual_gpu_of(spec, rank)
    recorder = VirtualRecorder(spec.settings, files, gpu)
    recorder.open(rank)

    def halt(why: Halt) -> NoReturn:
        raise RuntimeError(f"the pipeline cannot go on: {why.reason or why.why}")

    if spec.settings.pipeline_parallel > 1:
        gpu.peers = Peers(HubClient(), lambda: ("", recorder.step, recorder.phase), halt)
    with gpu:
        os._exit(int(not run_training(spec, recorder, VirtualTraining, {})))


def _run_stages(spec: Spec, files: TrialFiles) -> NoReturn:
    """Fork a process for each stage, and end when all have, or when one fails."""
    ranks, parent, children = spec.settings.recorded_ranks, os.getpid(), []

    def start(rank: int) -> ExitStatus:
        if rank not in ranks:  # a neighbour in a ring, which the hub has taken for a stage
            return lambda: 1
        if not (child := os.fork()):
            try:
                die_with_parent(parent)
                os.environ[RANK_VARIABLE] = str(rank)
                _run_rank(spec, files, rank)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        children.append(child)
        return lambda: None

    Hub(start, list(ranks), starts_rank_0=True)
    for _ in children:
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            os._exit(status if status > 0 else 128 - status)
    os._exit(0)


def predict(folder: Path) -> None:
    files = TrialFiles(folder)
    spec = Spec.read(files.spec)
    _run_stages(spec, files) if spec.settings.pipeline_parallel > 1 else _run_rank(spec, files, 0)
