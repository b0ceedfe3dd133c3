"""One process of a user's command, as a client of the recorder: which steps to trace, and how it ends."""

import contextlib
import functools
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from shardbench.schema.commands import is_users
from shardbench.schema.declare import AUTO
from shardbench.schema.errors import Unsupported
from shardbench.schema.records import Job, JobPhase
from shardbench.worker.failures import classify
from shardbench.worker.memory import stacks
from shardbench.worker.memory.profiler import MemoryProfiler
from shardbench.worker.record.clock import StepClock
from shardbench.worker.record.cuda_memory import limit_memory
from shardbench.worker.record.phases import Phases
from shardbench.worker.record.recorder import Recorder
from shardbench.worker.script.captured_steps import CapturedSteps
from shardbench.worker.script.computation import Computation, is_compiled
from shardbench.worker.script.optimizer_cycle import OptimizerCycle
from shardbench.worker.script.progress import JobProgress
from shardbench.worker.script.shared_peaks import SharedPeaks
from shardbench.worker.script.step_inputs import StepInputs
from shardbench.worker.script.training_state import TrainingState
from virtual_gpu.hooks.watcher import tensors_in

if TYPE_CHECKING:
    from shardbench.worker.script.skipping.skipper import Skipper

_Method = TypeVar("_Method", bound=Callable[..., Any])
_LEAST_GPU_SHARE = 0.1  # many a rank leaves a stray tensor on the first GPU
_PEAKS = "memory/peak_allocated_bytes", "memory/peak_reserved_bytes"
_REPORT_EVERY_S = 2
_CUT_SHORT = (
    "it was ended while it worked or waited outside any model"  # true if a `job` record turns out to be the last
)


class World(NamedTuple):
    local_rank: int
    ranks_per_node: int
    ranks: int


class _EndedStep(NamedTuple):
    clock: StepClock
    inputs: StepInputs
    record: dict[str, Any]


def gpus_in_use() -> list[int]:
    """The GPUs that hold this process's tensors, fullest first. Asking the allocator creates no CUDA context."""
    if not torch.cuda.is_initialized():
        return []
    held = {index: torch.cuda.memory_allocated(index) for index in range(torch._C._cuda_getDeviceCount())}
    used = (index for index, size in held.items() if size > _LEAST_GPU_SHARE * max(held.values()))
    return sorted(used, key=lambda index: -held[index])


def wait_to_be_killed() -> NoReturn:
    """An exception would run the script's handlers, which may save a checkpoint, and exiting would fail other ranks."""
    sys.stdout.flush()
    sys.stderr.flush()
    while True:
        signal.pause()


def _users_line(error: BaseException | None = None) -> str:
    raised = [
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__ if error else None)
    ]
    running = [(file, line) for file, line, _ in stacks.current_stack()]
    places = ((file, line) for file, line in (*reversed(raised), *running) if is_users(file))
    return next((f" (at {stacks.short_path(file)}:{line})" for file, line in places), "")


def on_its_gpu(method: _Method) -> _Method:
    """Make the script's GPU the current device while the method runs, since the script itself need not."""

    @functools.wraps(method)
    def on_it(rank: "ScriptRank", *args: Any) -> Any:
        if rank.recorder.on_cuda and rank.gpu is None:
            rank.gpu = next(iter(rank.own_gpus()), None)
        with contextlib.nullcontext() if rank.gpu is None else torch.cuda.device(rank.gpu):
            return method(rank, *args)

    return cast(_Method, on_it)


class ScriptRank:
    """Nothing is written until a backward pass, or running out of memory, shows the process to be a rank."""

    skipper: "Skipper | None" = None

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.settings = recorder, recorder.settings
        self.state, self.cycle = TrainingState(), OptimizerCycle()
        self.computation: Computation | None = None  # while a step is traced
        self.phases, self.graphs = Phases(), CapturedSteps()
        self.progress = JobProgress(self.settings, self.phases)
        self.step, self.timed_steps_are_done = 0, False
        self.gpu: int | None = None
        self.is_provisional = False  # the steps so far may turn out to be parts of one cycle of the optimizers
        self._unwritten: deque[_EndedStep] = deque()  # steps wait here until the device has finished them
        self._setup_memory: dict[str, Any] = {}
        self._earlier_peaks: dict[str, int] = {}
        self._inspected: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._failure: dict[str, Any] | None = None  # the latest, unless a step has ended since
        self._reported_at, self.evaluates_with_gradients, self.samples_in_a_pass = 0.0, False, 0
        self._ooms, self._ranks_per_batch, self._has_ended = 0, 1, False
        recorder.memory = SharedPeaks() if recorder.on_cuda else None
        recorder.profile_memory()
        self._latest_oom: dict[str, Any] = {}  # its place, in case the script catches it
        if recorder.on_cuda and (attach := getattr(torch._C, "_cuda_attach_out_of_memory_observer", None)):
            torch.cuda._lazy_call(lambda: attach(self._note_oom))
        if self.settings.device == "cuda" and os.environ.get("LOCAL_RANK", "").isdecimal():  # its likely GPU
            torch.cuda._lazy_call(lambda: self._limit_memory(self.world().local_rank % torch.cuda.device_count()))

    def _note_oom(self, *_: Any) -> None:
        reason = f"CUDA out of memory{_users_line()}, and the error was caught"
        self._latest_oom = {"reason": reason, "phase": self.recorder.phase, "step": self.recorder.step}

    def _fail_with_a_caught_oom(self) -> None:
        if not self._failure:
            self.note_failure(torch.cuda.OutOfMemoryError("CUDA out of memory, and the error was caught"))
            self._failure = {**(self._failure or {}), **self._latest_oom}

    @property
    def recorded_step(self) -> int:
        """The running step's number in the records, which leave out warm-up steps that waited for a CUDA graph."""
        return self.step - self.graphs.extra_warmups

    def world(self) -> World:
        joined = dist.is_available() and dist.is_initialized()
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if joined else (0, int(os.environ.get("WORLD_SIZE", 1)))
        here = min(ranks, int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or ranks))
        return World(max(0, int(os.environ.get("LOCAL_RANK", rank % here))), here, ranks)

    def own_gpus(self) -> list[int]:
        return gpus_in_use()

    def effective(self) -> dict[str, Any]:
        return {"world_size": self.world().ranks, "idle_optimizers": self.cycle.idle_names()}

    def hint(self, error: BaseException) -> str:
        """A hint for the reason of a crash that our way of running the script may have caused."""
        return ""

    def read_memory(self) -> dict[str, Any]:
        return self.recorder.read_memory()

    @on_its_gpu
    def read_peaks(self) -> dict[str, Any]:
        """Read the allocator's counters, and give their peaks to the running phase of the job."""
        counters = self.read_memory()
        allocated, reserved = map(counters.get, _PEAKS)
        is_setup = self.phases.current == "setup"
        self.phases.note(None if is_setup else self.step, allocated, reserved, self.recorder.read_host_peak())
        if is_setup or self.phases.current == "train":  # a step's peak leaves an evaluation in its midst out
            peaks = {name: max(counters[name], self._earlier_peaks.get(name, 0)) for name in _PEAKS if counters}
            self._earlier_peaks = peaks
            counters |= peaks
        return counters

    def begin_phase(self, name: JobPhase, cause: Hashable = None) -> None:
        """Begin a phase of the job. With a `cause`, it is training after all if that comes before every step."""
        name = name if cause is None else self.phases.phase_for(name, cause, self.step)
        is_new = name != self.phases.current
        if is_new:
            self.enter("data" if name == "train" else name)
            counters = self.read_peaks()
            if self.phases.current == "save" and counters.get("allocator/num_ooms", 0) > self._ooms:
                self._fail_with_a_caught_oom()  # as FSDP does, and then saves weights that it has freed
                self.at_exit()
                wait_to_be_killed()
            self._ooms = counters.get("allocator/num_ooms", 0) if name == "save" else self._ooms
            if self.phases.current == "setup":
                self._setup_memory, self._earlier_peaks = counters, {}
        self.phases.enter(name, cause)
        if is_new:
            self.phase_began()

    def phase_began(self) -> None:
        if self.timed_steps_are_done and (self.phases.visits[self.phases.current] == 1 or self._is_time_to_report()):
            self.report(_CUT_SHORT)

    def _is_time_to_report(self) -> bool:
        return time.monotonic() > self._reported_at + _REPORT_EVERY_S

    def job_so_far(self, stopped_because: str | None) -> Job:
        seen = Job(phases=self.phases.peaks(), stopped_because=stopped_because, reached_end=not stopped_because)
        if stopped_because not in (None, self.progress.finished_early):
            seen["phases_not_seen"] = self.progress.phases_not_seen()
        if self._latest_oom and self.timed_steps_are_done:
            seen["caught_oom"] = f"{self._latest_oom['reason']}, in step {self._latest_oom['step']}"
        return self.progress.counts() | seen

    def report(self, stopped_because: str | None) -> None:
        self._reported_at = time.monotonic()
        self.recorder.write_job(self.job_so_far(stopped_because))

    def traces(self) -> bool:
        """Trace the last warm-up step. If that is the first, which has no optimizer state yet, trace one more.

        On CPU the earlier warm-up steps are traced too, since nothing else shows which line made their tensors.
        """
        if self.recorded_step >= self.settings.total_steps:
            return self._needs_a_traced_step()
        last_warmup = max(0, self.settings.warmup_steps - 1)
        if self.recorder.on_cuda:
            return self.recorded_step == last_warmup
        compiles_now = self.step == 0 and is_compiled(self.state.models)
        return self.step <= last_warmup and not compiles_now

    def _needs_a_traced_step(self) -> bool:
        return not self._inspected or self._inspected[0]["step"] == 0

    def _limit_memory(self, gpu: int) -> None:
        if self.settings.device == "cuda" and self.settings.memory_limit != AUTO:
            limit_memory(torch.device("cuda", gpu), self.settings.memory_limit)

    @on_its_gpu
    def begin_step(self) -> None:
        recorder, profiler = self.recorder, self.recorder.profiler
        if recorder.step is None:
            if self.gpu is not None:
                self._limit_memory(self.gpu)
            if profiler:
                profiler.end_setup(note_tensors=True)
            if self.phases.current == "setup":
                self.begin_phase("train")
        recorder.step, recorder.reads_phase_peaks = self.step, False
        if self.timed_steps_are_done:
            self.enter("data")
            return
        self.computation = Computation() if self.traces() else None
        if self.computation:
            recorder.trace_next_step()
        elif profiler and self.recorded_step >= self.settings.warmup_steps:
            profiler.pause()
        recorder.start_clock()
        recorder.phase = "probes"
        self.enter("data")

    @on_its_gpu
    def enter(self, phase: str) -> None:
        if phase == self.recorder.phase:
            return
        if self.settings.device == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self.refuse("the script captures its step in a CUDA graph, which can be predicted but not yet measured")
        self.recorder.enter(phase)

    @on_its_gpu
    def join(self, losses: Any) -> None:
        """Check at the first backward pass that the job can be observed, and write its first records."""
        recorder = self.recorder
        if recorder.progress:
            return
        self._open()
        ranks = self.world().ranks
        tensors = tensors_in([losses])  # a pipeline's stage may give autograd only edges of its graph
        if recorder.on_cuda and tensors and not any(loss.is_cuda for loss in tensors):
            self.refuse("the script trains on the CPU: use device=cpu, or have it move its model to cuda")
        if recorder.on_cuda and len(gpus := self.own_gpus()) > 1:
            spread = f"one process uses {len(gpus)} GPUs, as under DataParallel or device_map"
            self.refuse(f"{spread}: start a process for each, or show it one with CUDA_VISIBLE_DEVICES")
        if self.settings.world_size not in (AUTO, ranks):
            asked = f"world_size={self.settings.world_size}"
            self.refuse(f"the command has a world of {ranks}, not {asked}: give its launcher {{world_size}}")
        recorder.share_progress()
        self._ranks_per_batch = self.state.ranks_sharing_a_batch(ranks)
        size = {"parameters": self.state.read()["parameters"], "flops_per_sample": None}
        recorder.write_built({**size, "findings": [], **self._setup_memory})

    def _open(self) -> None:
        if self.recorder.records:
            return
        rank, here, ranks = self.world()
        is_second = self.recorder.files.records(rank).exists()
        self.recorder.open(rank)
        if is_second:
            self.refuse(f"a second process trains as rank {rank}, and only one job can be observed")
        observed = {"world_size": ranks, "nodes": -(-ranks // here), "threads": torch.get_num_threads()}
        self.recorder.write_joined(observed=observed)

    def merge_provisional_steps(self, inputs: StepInputs) -> None:
        """Make the steps so far the beginning of the running one, because a further optimizer has now stepped."""
        clock, self.step, self._inspected = self.recorder.clock, 0, None
        assert clock
        while self._unwritten:
            earlier = self._unwritten.pop()
            clock.marks[:0] = earlier.clock.marks
            inputs.prepend(earlier.inputs)
            for name in _PEAKS:
                if name in earlier.record:
                    self._earlier_peaks[name] = max(earlier.record[name], self._earlier_peaks.get(name, 0))

    def step_was_skipped(self) -> bool:
        return False

    def _end_counters(self) -> dict[str, Any]:
        counters = self.read_peaks()
        self._failure, self._ooms, self._earlier_peaks = None, counters.get("allocator/num_ooms", 0), {}
        return counters

    def step_ended(self, peak_bytes: int) -> None:
        """Called at the end of every step. The peak is 0 for one that was skipped."""

    @on_its_gpu
    def end_step(self, inputs: StepInputs) -> bool:
        """Record the step, and return whether it was the last."""
        self.begin_phase("train")
        self.progress.count_step(self.step, skipped := self.step_was_skipped(), inputs.positions())
        if not self.timed_steps_are_done:
            return self._end_timed_step(inputs)
        self.step_ended(0 if skipped else self._end_counters().get(_PEAKS[0], 0))
        self.step += 1
        if self._is_time_to_report():
            self.report(_CUT_SHORT)
        return False

    def _end_timed_step(self, inputs: StepInputs) -> bool:
        clock, counters, total = self.recorder.stop_clock(), self._end_counters(), self.settings.total_steps
        self.step_ended(counters.get(_PEAKS[0], 0))
        if self.computation and not (inputs.was_replayed and not self._needs_a_traced_step()):
            self._inspect(self.computation, inputs, counters)
        ended = _EndedStep(clock, inputs, {"step": self.recorded_step, **counters, **self.recorder.read_monitors()})
        if self.settings.virtual and self.graphs.end_step(self.recorded_step == self.settings.warmup_steps - 1):
            self.graphs.note_waited(self._whole_record(ended))
            self.step, self.computation = self.step + 1, None
            self.recorder.write_provisional()
            return False
        self._unwritten.append(ended)
        self.is_provisional = (self.step == 0 or self.is_provisional) and self.cycle.awaits_an_optimizer()
        self.step, self.computation = self.step + 1, None
        if self.is_provisional:
            self.recorder.write_provisional()
            return False
        self._write_steps(wait=self.recorded_step >= total)
        if self.recorded_step < total or self._needs_a_traced_step():
            return False
        self._write_inspected()
        if not self.settings.follows_the_whole_job:
            self.finish("whole_job is false")
            return True
        self.progress.start_the_time_limit()
        self.report(_CUT_SHORT)
        return False

    def _inspect(self, computation: Computation, inputs: StepInputs, counters: dict[str, Any]) -> None:
        profiler = self.recorder.profiler
        held = profiler.end_step(*self.state.for_the_profiler()) if profiler else {}
        seen = {**computation.read(self.state.models), **self.state.read(), **inputs.shapes()}
        self._inspected = {"step": self.step, **counters, **held}, seen
        if self.recorder.on_cuda and self.settings.memory_snapshot:
            self.recorder.save_snapshot()

    def _whole_record(self, ended: _EndedStep) -> dict[str, Any]:
        record = ended.record | ended.inputs.read(self._ranks_per_batch) | ended.clock.times()
        return record | {"loss_tokens": self.world().ranks_per_node}  # the loss is a mean over ranks

    def _write_steps(self, wait: bool) -> None:
        while self._unwritten and self._unwritten[0].clock.has_ended(wait):
            if (ended := self._unwritten.popleft()).record["step"] < self.settings.total_steps:
                self.recorder.write_step(self._whole_record(ended), is_compiled(self.state.models))

    def _write_steps_that_waited_for_a_graph(self) -> None:
        first = self.recorded_step
        if (wanted := self.settings.total_steps - first) > 0:
            for step, record in enumerate(self.graphs.give_up_waiting(wanted), first):
                self.recorder.write_step(record | {"step": step}, is_compiled(self.state.models))

    def _write_inspected(self) -> None:
        assert self._inspected
        fields, seen = self._inspected
        self.recorder.write_inspected(fields, seen | self.effective())
        self.timed_steps_are_done = True

    def finish(self, stopped_because: str | None) -> None:
        """Write the last records of a job that has ended, or that is followed no further."""
        self.read_peaks()
        self.report(stopped_because)
        self.recorder.write_finished()
        self._has_ended = True

    def stop_if_out_of_time(self) -> None:
        if reason := self.progress.reason_to_stop():
            self.finish(reason)
            wait_to_be_killed()

    def _held_at_failure(self, profiler: MemoryProfiler, error: BaseException) -> dict[str, Any]:
        held = profiler.at_failure(error, *self.state.for_the_profiler())
        if "savable" in held:
            seen = {"evaluates_with_gradients": self.evaluates_with_gradients, "samples": self.samples_in_a_pass}
            held["savable"] |= seen | self.state.at_failure()
        return held

    @on_its_gpu
    def note_failure(self, error: BaseException) -> None:
        """Describe an error that the script may yet catch, while its traceback still holds the step's tensors."""
        if vars(error).get("_observed"):
            return
        vars(error)["_observed"] = True
        failure = self.recorder.describe_failure(error, self._held_at_failure)
        if failure["status"] == "oom":
            with contextlib.suppress(Exception):  # an engine that has failed may be half built
                failure["learning"] = self.state.learning()
        if not isinstance(error, Unsupported):
            failure["reason"] += _users_line(error) + ("" if failure["status"] == "oom" else self.hint(error))
        self._failure, self.computation = failure, None

    def fail(self, error: BaseException) -> None:
        """Record an error that ends the process. If it crashed before any training, its own output says more."""
        if self._has_ended:
            return
        if not self._failure or classify(error)["status"] != "crashed":  # a crash may only follow from the cause
            self.note_failure(error)
        assert self._failure
        self.end_with(self._failure, error)
        self._has_ended = True

    def end_with(self, failure: dict[str, Any], error: BaseException | None = None) -> None:
        if failure["status"] == "crashed" and not self.recorder.records:
            return
        self._open()
        if failure["status"] != "crashed" or not self.recorder.on_cuda:  # a crashed GPU may never reach the marks
            self._write_steps(wait=True)
        self.read_peaks()
        self.report(f"it ended as {failure['status']}")
        self.recorder.write_failed(failure)

    def refuse(self, reason: str) -> NoReturn:
        self.fail(Unsupported(reason))
        sys.stdout.flush()
        os._exit(1)

    @on_its_gpu
    def at_exit(self) -> None:
        """Record a script that has ended by itself, or after catching an error."""
        if self._has_ended:
            return
        if not self._failure and self.read_peaks().get("allocator/num_ooms", 0) > self._ooms:
            self._fail_with_a_caught_oom()
        if self._failure:
            self.end_with(self._failure)
        elif self.timed_steps_are_done:
            self.finish(self.progress.finished_early)
        elif self.recorder.records:
            self._write_steps(wait=True)
            self._write_steps_that_waited_for_a_graph()
            if self.recorded_step > self.settings.warmup_steps and self._inspected:
                self._write_inspected()
                self.finish(None)
            elif self.recorded_step > self.settings.warmup_steps:
                self.refuse(
                    "the script ended before a step could be traced: let it train longer, or set warmup_steps=2"
                )
