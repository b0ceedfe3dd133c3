"""The recorder on the virtual GPU, where a step's marks go into the rank's log of work."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from shardbench.schema.records import Hardware
from shardbench.schema.settings import Settings
from shardbench.schema.spec import TrialFiles
from shardbench.worker.record.clock import StepClock
from shardbench.worker.record.recorder import Fields, Recorder
from shardbench.worker.simulation import draws_record, pipeline_record, simulate_trial
from virtual_gpu.capture import python_calls
from virtual_gpu.capture.python_calls import Role
from virtual_gpu.gpu import VirtualGpu
from virtual_gpu.native import runtime
from virtual_gpu.simulate.step_times import step_times


def leave_out_our_python() -> None:
    """Keep our own monitors and hooks out of the predicted time. Call it before the virtual GPU is made."""
    worker = re.escape(f"{Path(__file__).parents[1]}/")
    wrappers = r"(script/observer|patches/(step_hooks|job_hooks|module_calls))\.py|skipping/skipper\.py:(call|_run)$"
    onlookers = "(record/|memory/|script/|loop/forward_facts|patches/virtual_engines)"
    python_calls.assign({f"{worker}(script/)?({wrappers})": Role.WRAPPER, worker + onlookers: Role.ONLOOKER})


class VirtualClock(StepClock):
    micro_batches_left_out = 0

    def _now(self, phase: str) -> Any:
        return runtime.mark(phase)

    def times(self) -> dict[str, Any]:
        return step_times([mark for _, mark in self.marks], self.micro_batches_left_out)


class VirtualRecorder(Recorder):
    """Leaves out what only a real run can know, and adds the assumptions that the prediction made."""

    def __init__(self, settings: Settings, files: TrialFiles, gpu: VirtualGpu) -> None:
        super().__init__(settings, files)
        self.gpu, self._has_steps = gpu, False

    def start_clock(self) -> None:
        self.clock = VirtualClock()

    def read_monitors(self) -> dict[str, Any]:
        """A user's Python need not have NVML's binding, so the memory in use comes from the shim itself."""
        used = runtime.outside_bytes() + runtime.library().vgpu_held_bytes(torch.cuda.current_device())
        return super().read_monitors() | {"gpu/memory_used_bytes": used}

    def _read_host(self) -> dict[str, Any]:
        """Count only host tensors, since this process's own counters say nothing about the real run's."""
        return {"host/peak_tensor_bytes": self.read_host_peak()}

    def read_host_peak(self) -> int:
        return self.gpu.take_host_peak()

    def hardware(self, device: torch.device) -> Hardware:
        installed, host = int(os.environ["VGPU_MEMORY_MIB"]) * 2**20, self.gpu.model.card.host_gib * 2**30
        size = Hardware(device_memory_bytes=installed) if device.type == "cuda" else Hardware()
        return super().hardware(device) | size | {"usual_host_bytes": host}

    def write_built(self, fields: Fields) -> None:
        super().write_built({**fields, "host/peak_tensor_bytes": self.gpu.peak_host_bytes})

    def write_step(self, fields: Fields, compiled: bool) -> None:
        self._has_steps |= "log_marks" in fields
        super().write_step({**fields, "loss_sum": None, "grad_norm_squared": None}, compiled=False)

    def write_inspected(self, fields: Fields, effective: Fields) -> None:
        super().write_inspected({**fields, "loss_sum": None}, {**effective, **self.gpu.assumptions})
        self._save_log()
        if self.rank == 0 and self._has_steps:
            self._write("draws", draws_record(self.files, runtime.library()))

    def write_failed(self, failure: Fields) -> None:
        if failure["status"] == "oom":
            self._save_log()
        super().write_failed(failure)

    def _save_log(self) -> None:
        """The log ends with the timed steps, since it would otherwise grow for as long as the job is followed."""
        if not self.files.work_log(self.rank).exists():
            runtime.save_log(self.files.work_log(self.rank))
            if self.rank == 0:
                simulate_trial(self.files, runtime.library())  # for the trace
        runtime.library().vgpu_keep_no_log()

    def write_pipeline(self, stages: list[int], sharing: int) -> None:
        """Time rank 0's steps again, with its waits for the other stages. `sharing` divides its share of a batch."""
        self._write("pipeline", pipeline_record(self.files, runtime.library(), stages) | {"sharing": sharing})
        self._write("draws", draws_record(self.files, runtime.library(), stages))
