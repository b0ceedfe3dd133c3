"""Writes every record of a rank, whether it runs our loop or a user's script."""

import contextlib
import os
import resource
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardbench.schema.json_files import RecordWriter
from shardbench.schema.rank_progress import RankProgress
from shardbench.schema.records import Finished, Hardware
from shardbench.schema.settings import Settings
from shardbench.schema.spec import TrialFiles
from shardbench.worker import features
from shardbench.worker.failures import classify
from shardbench.worker.memory.profiler import MemoryProfiler
from shardbench.worker.record import captures, inventory
from shardbench.worker.record.clock import CudaClock, StepClock
from shardbench.worker.record.cuda_memory import CudaMemoryMonitor
from shardbench.worker.record.gpu_monitor import GpuMonitor
from shardbench.worker.record.host_monitor import HostMonitor, resident_bytes
from virtual_gpu.hooks import registry

Fields = Mapping[str, Any]


def _process_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Recorder:
    """A rank's clock, monitors and records. The client says where steps and phases begin, on the current CUDA device.

    The records are `started`, `joined`, `built`, a `step` for each, `inspected`, and then `finished` or `failed`.
    A user's command also has `job` records, with what has been seen of it beyond those steps.
    """

    def __init__(self, settings: Settings, files: TrialFiles) -> None:
        self.settings, self.files = settings, files
        self.on_cuda = settings.device != "cpu"
        self.device = torch.device("cuda" if self.on_cuda else "cpu")
        self.memory = CudaMemoryMonitor() if self.on_cuda else None
        self.profiler: MemoryProfiler | None = None
        self.gpu_monitor: GpuMonitor | None = None
        self.records: RecordWriter | None = None
        self.progress: RankProgress | None = None
        self.clock: StepClock | None = None  # while a step runs
        self.step: int | None = None  # None during set-up
        self.phase = "setup"
        self._process_peak_bytes = 0
        self.reads_phase_peaks = False  # which happens inside the clock, and so only in untimed steps

    def open(self, rank: int, after_record: Callable[[], None] | None = None) -> None:
        self.rank, self.records = rank, RecordWriter(self.files.records(rank), after_record)
        self._write("started", {"pid": os.getpid()})

    def _write(self, event: str, fields: Fields) -> None:
        assert self.records
        self.records.write(event, fields)

    def share_progress(self) -> None:
        """Let the controller see this rank's step and phase, even after it hangs or is killed."""
        self.progress = RankProgress(self.files.folder, self.rank)

    def profile_memory(self, watch_operators: bool = False) -> None:
        """Start the profiler before the model is built. A CPU rank needs it, since no allocator counts its peak."""
        if self.settings.memory_split or not self.on_cuda:
            self.profiler = MemoryProfiler(self.device, watch_operators)

    def write_joined(self, **fields: Any) -> None:
        device = self.device if torch.cuda.is_initialized() else torch.device("cpu")
        self._write("joined", {"versions": inventory.versions(device), "hardware": self.hardware(device)} | fields)

    def hardware(self, device: torch.device) -> Hardware:
        return inventory.hardware(device)

    def write_built(self, fields: Fields) -> None:
        """Write the `built` record, and start the monitors of the host and the GPU."""
        self._host_monitor = HostMonitor()
        if self.on_cuda:
            self.gpu_monitor = GpuMonitor(torch.cuda.current_device(), features.card_uuid(self.device))
            self.gpu_monitor.before_step()
        self._write("built", fields)

    def trace_next_step(self, by_history: bool = False) -> None:
        """Read each phase's peak, and find what holds the memory."""
        self.reads_phase_peaks = True
        if self.profiler:
            self.profiler.begin_step(by_history)

    def synchronize(self) -> None:
        if self.on_cuda:
            torch.cuda.synchronize()

    def start_clock(self) -> None:
        self.clock = CudaClock() if self.on_cuda else StepClock()

    def enter(self, phase: str) -> None:
        if self.clock:
            if self.reads_phase_peaks and self.clock.marks:
                for monitor in (self.memory, self.profiler):
                    if monitor:
                        monitor.end_phase(self.phase)
            self.clock.mark(phase)
        self.phase = phase
        if self.progress:
            self.progress.step = self.step
            self.progress.enter(phase)

    def stop_clock(self) -> StepClock:
        self.enter("probes")
        clock, self.clock = self.clock, None
        assert clock
        return clock

    def read_memory(self) -> dict[str, Any]:
        """The allocator's counters. Read them first after a step, because other monitors allocate."""
        return self.memory.read() if self.memory else {}

    def read_monitors(self) -> dict[str, Any]:
        return (self.gpu_monitor.read() if self.gpu_monitor else {}) | self._read_host()

    def _read_host(self) -> dict[str, Any]:
        return self._host_monitor.read()

    def read_host_peak(self) -> int:
        """The most host memory since the last call. Linux keeps only the process's peak, so else it is today's."""
        earlier, self._process_peak_bytes = self._process_peak_bytes, _process_peak_bytes()
        return self._process_peak_bytes if self._process_peak_bytes > earlier else resident_bytes()

    def write_step(self, fields: Fields, compiled: bool) -> None:
        timed = fields["step"] >= self.settings.warmup_steps
        compile_time_s = features.compile_seconds() if compiled else None
        self._write("step", {**fields, "timed": timed, "compile_time_s": compile_time_s})

    def write_provisional(self) -> None:
        """Show that the rank has not stalled, although it cannot yet tell where its first step ends."""
        self._write("provisional", {})

    def write_inspected(self, fields: Fields, effective: Fields) -> None:
        """Write the traced step's memory in `fields`, and the work that was really done in `effective`."""
        record = {"at_peak": None, "loss_sum": None, **fields}
        if self.profiler:
            record["leaks"] = self.profiler.leaks()
            self.profiler.close()
        missing = [name for monitor in (self.memory, self.gpu_monitor) if monitor for name in monitor.missing]
        effective = {**effective, "patches": registry.applied()}
        self._write("inspected", record | {"effective": effective, "missing_counters": missing})

    def write_job(self, fields: Fields) -> None:
        self._write("job", fields)

    def save_snapshot(self) -> None:
        captures.save_snapshot(self.files.snapshot(self.rank))

    def write_finished(self) -> None:
        self._write("finished", Finished(process_peak_bytes=_process_peak_bytes()))

    def describe_failure(
        self, error: BaseException, held: Callable[[MemoryProfiler, BaseException], Fields]
    ) -> dict[str, Any]:
        """The `failed` record, made while the traceback keeps the step's tensors alive. `held` explains an OOM."""
        failure: dict[str, Any] = {**classify(error), "phase": self.phase, "step": self.step}
        if failure["status"] == "oom" and self.profiler:
            try:
                failure |= held(self.profiler, error)
            except Exception:  # the failure itself must still be recorded, and the device may be past use
                traceback.print_exc()
        return failure

    def write_failed(self, failure: Fields) -> None:
        if failure.get("out_of_memory") == "device":
            with contextlib.suppress(Exception):  # the CUDA context itself may be what did not fit
                self.save_snapshot()
        self._write("failed", failure)
