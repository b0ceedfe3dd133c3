"""A trial on the virtual GPU: the same loop, engines and monitors, as rank 0 of all."""

import contextlib
import gc
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from shardbench.schema.json_files import RecordWriter
from shardbench.schema.records import PHASES
from shardbench.schema.spec import Spec, TrialFiles
from shardbench.worker.compat import features
from shardbench.worker.compat.virtual_engines import adapt_engine
from shardbench.worker.data.batches import StepData
from shardbench.worker.loop import Training
from shardbench.worker.monitors.allocator_history import AllocatorHistory
from shardbench.worker.monitors.clock import StepClock
from shardbench.worker.monitors.forward import observe_forward
from shardbench.worker.off_the_clock import leave_out_our_python
from shardbench.worker.processes import redirect_output
from shardbench.worker.rank import run_rank
from shardbench.worker.steady import SteadyState
from virtual_gpu import runtime
from virtual_gpu.cards import Card
from virtual_gpu.cost_model import Cause
from virtual_gpu.gpu import VirtualGpu
from virtual_gpu.topology import Cluster
from virtual_gpu.trace import Timeline

_SECOND_PASS = slice(3, 7)  # of a step's marks: from its data to the third pass's
_FIRST_USUAL_STEP = 2  # the first makes the optimizer's state, and in the second engines act on what they have seen
_SAME_PEAK = 1.002  # by which the same tensors' peak differs with the blocks that they are given
_MOST_GUESSED = 0.01  # of a peak


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Our own many objects must not bring one on, since it may free tensors."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class VirtualClock(StepClock):
    """Reads the shim's clock, which also knows what the step waited for."""

    _readings: tuple[list[float], list[float]] = ([], [])
    timeline = Timeline()
    passes_left_out = 0

    def start(self) -> None:
        super().start()
        self._kernels_s: list[float] = []  # at each mark

    def enter(self, phase: str) -> None:
        super().enter(phase)
        self._kernels_s.append(runtime.kernel_seconds())
        if phase in PHASES:
            self.timeline.mark(phase)

    def now(self) -> float:
        self._readings = (self._readings[-1], runtime.now())
        return sum(self._readings[-1])

    def read(self) -> dict[str, Any]:
        start, stop = self._readings
        times = super().read() | {f"time/{cause.name.lower()}_s": stop[cause] - start[cause] for cause in Cause}
        times["time/kernels_s"] = self._kernels_s[-1] - self._kernels_s[0]
        if self.passes_left_out:
            so_far = self._kernels_s[_SECOND_PASS]
            times["time/kernels_s"] += self.passes_left_out * (so_far[-1] - so_far[0])
        second = self._marks[_SECOND_PASS] if self.passes_left_out else []
        for (phase, began), (_, ended) in itertools.pairwise(second):
            for cause, begin, end in zip(Cause, runtime.event_moment(began), runtime.event_moment(ended), strict=True):
                for name in ("step", phase, cause.name.lower()):
                    times[f"time/{name}_s"] += self.passes_left_out * (end - begin)
        return times


class VirtualRecords(RecordWriter):
    """Leaves out what only a real run can know, and adds what the prediction could only guess."""

    def __init__(self, records: RecordWriter, gpu: VirtualGpu) -> None:
        self._records, self._gpu = records, gpu
        self.last_step: Mapping[str, Any] = {}

    def write(self, event: str, values: Mapping[str, Any]) -> None:
        if event == "step":
            values = self.last_step = {**values, "compile_time_s": None}  # no kernel was compiled
        elif event == "inspected":
            values = {**values, "effective": {**values["effective"], **self._gpu.assumptions}}
        self._records.write(event, values)


class OnTheVirtualClock(Training):
    clock_class = VirtualClock

    def barrier(self) -> None:
        """DDP replaces its buckets in its second step, and NCCL's watchdog lets go of the old ones in real time."""
        if self.at.step == 1 and isinstance(self.engine.module, DistributedDataParallel):
            features.wait_for_the_watchdog()
        super().barrier()


class VirtualTraining(OnTheVirtualClock):
    """The virtual clock counts no monitor, so the trial's own steps are inspected, through the allocator's history."""

    virtual_gpu: VirtualGpu
    records: VirtualRecords

    def run(self) -> None:
        self.settings = replace(self.settings, profile=False)  # the timeline takes the place of torch's profile
        self.records, self._steady = VirtualRecords(self.records, self.virtual_gpu), SteadyState()
        self._seen: dict[str, Any] = {}
        self._held: dict[str, Any] = {}
        self._followed: Mapping[str, Any] = {}  # the record of the step that `_held` is of
        adapt_engine(self.settings, self.virtual_gpu)
        gc.collect()  # so that when garbage is next collected does not depend on what was imported
        try:
            super().run()
        finally:
            self.virtual_gpu.check()

    def measure(self, step: int) -> None:
        """Once the steps repeat, the rest are not run. The last that is run is kept as a timeline."""
        steady, settings = self._steady, self.settings
        if steady.reached:
            self.records.write("step", steady.record_of(step) | {"timed": step >= settings.warmup_steps})
            return
        with contextlib.nullcontext() if step else observe_forward(self.model, self._seen):
            super().measure(step)
        with _no_collection():
            if self._follows(step):
                self._followed, self._held = self.records.last_step, self.held_in_followed_step()
            batches_are_alike = self.spec.data_file is None  # a file's differ in padding, which can choose the kernel
            if batches_are_alike and not settings.memory_snapshot and settings.total_steps > _FIRST_USUAL_STEP + 1:
                if self.profiler:
                    self.profiler.forget_events()  # which would make every look at the allocator slow
                steady.see(self.records.last_step)
            if steady.reached or step == settings.total_steps - 1:
                VirtualClock.timeline.save(self.files.trace(self.rank))

    def _follows(self, step: int) -> bool:
        return step == max(1, min(_FIRST_USUAL_STEP, self.settings.total_steps - 1)) and AllocatorHistory.exists()

    def set_monitors(self, step: int, timed: bool) -> None:
        super().set_monitors(step, timed=False)
        if self._follows(step):
            with _no_collection():
                self.follow_next_step(by_history=True)

    def inspection_step(self, seen: dict[str, Any]) -> dict[str, Any]:
        """It is run only where no step was followed, the last has outgrown that one, or its history leaves doubt."""
        last, peak = self.records.last_step, "memory/peak_allocated_bytes"
        outgrown = last[peak] > _SAME_PEAK * self._followed.get(peak, 0)
        if self.profiler and (outgrown or self.profiler.guessed_frac > _MOST_GUESSED):
            return self._steady.after_step(last["step"], super().inspection_step(seen))
        seen |= self._seen
        counters = {name: value for name, value in last.items() if name.startswith(("memory/", "allocator/"))}
        return counters | self._held

    def train_step(self, data: StepData) -> list[torch.Tensor]:
        """The passes between a step's first and its last are alike, so one is run and counted for all."""
        VirtualClock.passes_left_out = max(0, len(data.passes) - 3)
        VirtualClock.timeline.start()
        losses = super().train_step(replace(data, passes=data.passes[:3]))
        VirtualClock.timeline.stop()
        return losses

    def host_counters(self) -> dict[str, Any]:
        """This process's own counters would say nothing of the real run's."""
        return {"host/peak_tensor_bytes": self.virtual_gpu.peak_host_bytes}

    def training_counters(self, losses: list[torch.Tensor]) -> dict[str, Any]:
        return super().training_counters(losses) | {"loss_sum": None, "grad_norm_squared": None}


def virtual_gpu_of(spec: Spec) -> VirtualGpu:
    assert spec.card
    card, layout = Card(**spec.card | spec.settings.card_changes), spec.settings.layout
    leave_out_our_python()
    gpu = VirtualGpu(card, Cluster(layout.ranks, layout.ranks_per_node))
    gpu.flash_kernel = "flash-1" if spec.settings.quirks.flash_attention_1 else None
    torch.cuda.init()
    return gpu


def predict(folder: Path) -> None:
    redirect_output(TrialFiles(folder).log(0))
    VirtualTraining.virtual_gpu = virtual_gpu_of(Spec.read(TrialFiles(folder).spec))
    with VirtualTraining.virtual_gpu:
        os._exit(int(not run_rank(folder, {}, training_class=VirtualTraining)))
