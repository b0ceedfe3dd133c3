"""The one training loop. Every engine, model and device goes through it."""

import functools
import gc
import time
import traceback
from typing import Any, cast

import torch
import torch.distributed as dist

from shardbench.schema.declare import AUTO
from shardbench.schema.json_files import RecordWriter
from shardbench.schema.rank_progress import RankProgress
from shardbench.schema.records import Effective, Holder, Inspected, Savable, Step
from shardbench.schema.spec import Spec, TrialFiles
from shardbench.worker import room
from shardbench.worker.compat import features
from shardbench.worker.data.batches import Batches, StepData
from shardbench.worker.engines import engine_class
from shardbench.worker.loss import SlicedHead
from shardbench.worker.models.blueprint import Blueprint
from shardbench.worker.models.flops import flops_per_sample
from shardbench.worker.monitors import captures
from shardbench.worker.monitors.clock import StepClock
from shardbench.worker.monitors.cuda_memory import CudaMemoryMonitor, limit_memory
from shardbench.worker.monitors.forward import observe_forward
from shardbench.worker.monitors.gpu import GpuMonitor
from shardbench.worker.monitors.host import HostMonitor
from shardbench.worker.monitors.memory_profile import MemoryProfiler
from shardbench.worker.monitors.weights import weights_of
from virtual_gpu import registry

_MOST_SETTLING_STEPS = 32  # enough to halve the largest loss scale down to 1


class Training:
    """One rank's part of a trial."""

    clock_class = StepClock

    def __init__(self, spec: Spec, files: TrialFiles, records: RecordWriter, device: torch.device, at: RankProgress):
        self.spec, self.settings, self.files, self.records, self.device = spec, spec.settings, files, records, device
        self.rank, self.at, self.clock = dist.get_rank(), at, self.clock_class(device, at)
        self._settling_steps = 0
        self._monitors_s: float | None = None  # what reading and writing the step before took
        # A script's last loss lives until the next is made. Without its graph in the heap, a CPU step is 1% slower.
        self._keeps_loss = device.type == "cpu"
        self._last_loss: torch.Tensor | None = None
        # Watching operators would make a compiled model run uncompiled, and so change the allocator's peak.
        wanted = device.type == "cpu" or self.settings.memory_split
        self.profiler = MemoryProfiler(device, watch_operators=not self.settings.compile) if wanted else None

    def train_step(self, data: StepData) -> list[torch.Tensor]:
        """The timed region. It returns each pass's summed loss, still on the device."""
        clock, engine, task = self.clock, self.engine, self.model.task
        weight = engine.averaged_ranks / data.loss_tokens  # the engine's mean over ranks is then one over tokens
        losses = []
        clock.start()
        for index, on_host in enumerate(data.passes, 1):
            with engine.accumulating(last_pass=index == len(data.passes)):
                clock.enter("data")
                inputs = {name: tensor.to(self.device, non_blocking=True) for name, tensor in on_host.items()}
                inputs = engine.own_part(inputs)
                labels = inputs.pop("labels")
                clock.enter("forward")
                loss = task.loss(engine.output, inputs, labels, engine.summed_loss)
                self._last_loss = loss if self._keeps_loss else None
                clock.enter("backward")
                engine.backward(loss * weight)
                losses.append(loss.detach())
        clock.enter("optimizer")
        engine.step()
        clock.stop()
        task.end_step()
        return losses

    def host_counters(self) -> dict[str, Any]:
        return self.host.read()

    def training_counters(self, losses: list[torch.Tensor]) -> dict[str, Any]:
        stepped = self.engine.algorithm.last_step(self.engine.inner_optimizer, self._copies)
        return {**stepped, "loss_sum": sum(loss.item() for loss in losses) / self.settings.layout.tensor}

    def run(self) -> None:
        self._build()
        for step in range(self.settings.total_steps):
            self.at.step = step
            self.measure(step)
        self.at.step, self._keeps_loss, self._last_loss = self.settings.total_steps, False, None
        self._inspect()

    def at_failure(self, error: Exception) -> dict[str, Any]:
        """What held the memory when it ran out."""
        if not self.profiler or not hasattr(self, "model"):
            return {}
        try:
            least, what = room.least_bytes(self.settings, self.model.task)
            logits = least if what == "the logits" else 0
            if hasattr(self, "batches"):
                held = self.profiler.at_failure(error, *self._state())
            else:  # the step was sure not to fit
                holder = Holder(bytes=least, part="activations", module=f"({what}, at the least)", where=None)
                held = {"holders": [holder], "savable": Savable(loss_bytes=logits)}
            if "savable" in held:
                held["savable"] |= self._known_sizes(held["savable"]["loss_bytes"], logits)
        except Exception:  # the failure itself must still be recorded, and the device may be past use
            traceback.print_exc()
            return {}
        return held

    def _known_sizes(self, loss_held: int, logits: int) -> Savable:
        """What the loop knows better than a failure shows. `logits` counts two copies, and the loss needs three."""
        settings, whole_loss = self.settings, logits * 3 // 2
        savable = Savable(state_bytes=0, loss_bytes=min(loss_held, whole_loss))  # a small batch's head can outweigh it
        if loss_held and self.at.phase in ("setup", "forward"):
            savable["loss_to_come_bytes"] = max(0, whole_loss - loss_held)
        if settings.offload == "none":
            whole = self.model.facts().trainable_parameters * settings.optimizer_spec.held_bytes
            savable["state_bytes"] = round(whole / settings.options.shards(settings))
        return savable

    def _state(self) -> tuple[list[torch.nn.Module], list[torch.Tensor], list[torch.Tensor]]:
        """The model, its weights and the optimizer's state, as far as they have been built."""
        if not hasattr(self, "engine"):
            return [self.model.module], [], []
        engine, optimizer = self.engine, self.engine.inner_optimizer
        return [engine.module], weights_of([engine.module], [optimizer]), engine.algorithm.state(optimizer)

    def barrier(self) -> None:
        self.at.enter("barrier")
        dist.barrier(device_ids=[self.device.index] if self.device.type == "cuda" else None)

    def _build(self) -> None:
        settings, cuda = self.settings, self.device.type == "cuda"
        self.model = Blueprint(self.spec, self.device)
        self.batches = Batches(self.spec, self.model.task, self.rank)
        size = {"parameters": self.model.facts().parameters, "flops_per_sample": flops_per_sample(self.model)}
        if cuda and settings.memory_limit != AUTO:
            self.barrier()  # NCCL takes its memory at the first collective
            limit_memory(self.device, settings.memory_limit)
            self.at.enter("setup")
        if not settings.cudnn_attention:
            features.forbid_cudnn_attention()
        if settings.loss_chunk_size:
            self.model.task.sliced_head = SlicedHead(self.model.module, settings.loss_chunk_size)
        if settings.activation_checkpointing:
            self.model.add_checkpointing(settings.checkpoint_impl)
        if settings.compile:
            features.compile_through_checkpoints()
            for block in self.model.blocks:
                block.wrap(torch.compile)
        self.engine = engine_class(settings.engine)(self.model, settings, self.device)
        if self.profiler:
            self.profiler.end_setup()
        gc.collect()

        self._copies, self.host = functools.cache(self.engine.copies), HostMonitor()
        self.memory = CudaMemoryMonitor() if cuda else None
        self.gpu = GpuMonitor(self.device.index, features.card_uuid(self.device)) if cuda else None
        findings = self.model.findings + self.engine.findings
        self.records.write("built", {**size, "findings": findings, **self._device_counters(self.memory)})

    def _device_counters(self, *monitors: CudaMemoryMonitor | GpuMonitor | None) -> dict[str, Any]:
        return {name: value for monitor in monitors if monitor for name, value in monitor.read().items()}

    def _seed_dropout(self) -> None:
        """The ranks of a group must drop the same of what they all hold."""
        torch.manual_seed(self.settings.seed + self.settings.layout.data_rank(self.rank))

    def _settled(self, loss_scale: float | None, step: int) -> bool:
        """Until timing begins, a step that overflowed is done again, so every engine trains on the same batches."""
        timing_began = step >= max(1, self.settings.warmup_steps)
        if loss_scale is None or timing_began or self._settling_steps >= _MOST_SETTLING_STEPS:
            return True
        overflowed = (self.engine.loss_scale() or 0) < loss_scale  # which every rank sees alike
        self._settling_steps += overflowed
        return not overflowed

    def set_monitors(self, step: int, timed: bool) -> None:
        if timed and self.profiler:
            self.profiler.pause()
        # A phase's peak can only be read as the phase ends, which is inside the clock.
        self.clock.on_phase_end = self.memory.end_phase if self.memory and not timed else None

    def measure(self, step: int) -> None:
        timed = step >= self.settings.warmup_steps
        data = self.batches.step(step)
        self.set_monitors(step, timed)
        while True:
            loss_scale = self.engine.loss_scale()
            if step == 0:
                self._seed_dropout()
            if self.gpu:
                self.gpu.before_step()
            self.barrier()  # or one rank's monitors would count as another's step time
            losses = self.train_step(data)
            if self._settled(loss_scale, step):
                break
        began = time.perf_counter()
        counters = self._device_counters(self.memory, self.gpu)  # first, because the other monitors allocate
        counters |= self.clock.read() | self.host_counters() | self.engine.counters() | self.training_counters(losses)
        record = Step(step=step, timed=timed, tokens=data.tokens, positions=data.positions, loss_scale=loss_scale)
        record["compile_time_s"] = features.compile_seconds() if self.settings.compile else None
        record["loss_tokens"] = data.loss_tokens
        self.records.write("step", {**record, **counters, "last_probes_s": self._monitors_s})
        self._monitors_s = time.perf_counter() - began
        if self.memory and self.settings.memory_snapshot and step == self.settings.memory_snapshot_step:
            captures.save_snapshot(self.files.snapshot(self.rank))

    def follow_next_step(self, by_history: bool = False) -> None:
        monitors = [monitor for monitor in (self.memory, self.profiler) if monitor]
        self.clock.on_phase_end = lambda phase: [monitor.end_phase(phase) for monitor in monitors]
        if self.profiler:
            self.profiler.begin_step(by_history)

    def held_in_followed_step(self) -> dict[str, Any]:
        engine, self.clock.on_phase_end = self.engine, None
        if not self.profiler:
            return {}
        state_bytes = engine.device_bytes(engine.algorithm.state(engine.inner_optimizer))
        return self.profiler.end_step(*self._state(), between_steps=(engine.parameter_bytes(), state_bytes))

    def inspection_step(self, seen: dict[str, Any]) -> dict[str, Any]:
        """Returns its counters. `seen` is given what the model really computed with."""
        data = self.batches.step(0)
        self.follow_next_step()
        self._seed_dropout()
        with observe_forward(self.model, seen):
            losses = self.train_step(data)
        counters = self._device_counters(self.memory) | self.held_in_followed_step()
        return counters | {"loss_sum": self.training_counters(losses)["loss_sum"]}

    def _inspect(self) -> None:
        """Further steps, for all that would disturb a timed one. They repeat the first batch, and are not timed."""
        effective: dict[str, Any] = {"weights": self.model.weights_digest(), "batches": self.batches.digest()}
        counters, engine = self.inspection_step(effective), self.engine
        if self.profiler:
            counters["leaks"] = self.profiler.leaks()
            self.profiler.close()
        effective |= {**engine.effective(), **engine.algorithm.effective(engine.inner_optimizer)}
        effective |= {"trainable_parameters": self.model.facts().trainable_parameters}
        effective |= {"frozen_bytes": engine.frozen_bytes(), "frozen_whole_bytes": self.model.frozen_bytes()}
        effective |= {"optimizer_kernel": engine.optimizer_kernel, "patches": registry.applied()}
        effective |= {"quirks": self.settings.quirks.named(), "settling_steps": self._settling_steps}
        if self.settings.compile:
            effective["graph_breaks"] = features.graph_breaks()
        record = Inspected(
            step=self.settings.total_steps,
            effective=cast(Effective, effective),
            missing_counters=[name for monitor in (self.memory, self.gpu) if monitor for name in monitor.missing],
            at_peak=None,
            loss_sum=None,
        )
        self.records.write("inspected", {**record, **counters})

        if self.memory and self.settings.memory_snapshot and not self.files.snapshot(self.rank).exists():
            with captures.allocator_history(self.files.snapshot(self.rank)):
                self.train_step(self.batches.step(0))
        if self.settings.profile:
            with captures.profiler_trace(self.files.trace(self.rank), self.device):
                self.train_step(self.batches.step(0))
