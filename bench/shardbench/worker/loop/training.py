"""The one training loop. Every engine, model and device goes through it."""

import functools
import gc
from typing import Any

import torch
import torch.distributed as dist

from shardbench.schema.declare import AUTO
from shardbench.schema.records import Holder, Savable, Step
from shardbench.schema.spec import Spec
from shardbench.worker import features
from shardbench.worker.loop import lower_bounds
from shardbench.worker.loop.data.batches import Batches, StepData
from shardbench.worker.loop.engines import engine_class
from shardbench.worker.loop.forward_facts import observe_forward
from shardbench.worker.loop.loss import SlicedHead
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.models.flops import flops_per_sample
from shardbench.worker.memory.profiler import MemoryProfiler
from shardbench.worker.memory.weights import weights_of
from shardbench.worker.record import captures
from shardbench.worker.record.clock import StepClock
from shardbench.worker.record.cuda_memory import limit_memory
from shardbench.worker.record.recorder import Recorder

_MOST_SETTLING_STEPS = 32  # enough to halve the largest loss scale down to 1


class Training:
    """One rank's part of a trial."""

    def __init__(self, spec: Spec, recorder: Recorder, device: torch.device) -> None:
        self.spec, self.settings, self.recorder, self.device = spec, spec.settings, recorder, device
        self._settling_steps = 0
        # On a GPU, watching operators would make a compiled model run uncompiled, and so change the allocator's peak.
        recorder.profile_memory(watch_operators=not self.settings.compile)

    def train_step(self, data: StepData) -> tuple[StepClock, list[torch.Tensor]]:
        """The timed region. It returns its clock, and each micro-batch's summed loss, still on the device."""
        recorder, engine, task = self.recorder, self.engine, self.model.task
        weight = engine.averaged_ranks / data.loss_tokens  # the engine's mean over ranks is then one over tokens
        losses = []
        recorder.synchronize()
        recorder.start_clock()
        for number, on_host in enumerate(data.micro_batches, 1):
            recorder.enter("data")
            with engine.accumulating(is_last=number == len(data.micro_batches)):
                inputs = {name: tensor.to(self.device, non_blocking=True) for name, tensor in on_host.items()}
                inputs = engine.own_part(inputs)
                labels = inputs.pop("labels")
                if engine.pipeline:
                    losses += engine.pipeline.run(inputs, labels, weight, recorder.enter)
                    continue
                recorder.enter("forward")
                loss = task.loss(engine.output, inputs, labels, engine.summed_loss)
                recorder.enter("backward")
                engine.backward(loss * weight)
                losses.append(loss.detach())
        recorder.enter("optimizer")
        engine.step()
        recorder.synchronize()
        clock = recorder.stop_clock()
        task.end_step()
        return clock, losses

    def run(self) -> None:
        self._build()
        for step in range(self.settings.total_steps):
            self.recorder.step = step
            self.recorder.write_step(self.measure(step), self.settings.compile)
        self.recorder.step = self.settings.total_steps
        self._inspect()

    def barrier(self) -> None:
        self.recorder.enter("barrier")
        dist.barrier(device_ids=[self.device.index] if self.device.type == "cuda" else None)

    def _build(self) -> None:
        settings, recorder = self.settings, self.recorder
        self.model = Blueprint(self.spec, self.device)
        self.batches = Batches(self.spec, self.model.task, recorder.rank)
        size = {"parameters": self.model.facts().parameters, "flops_per_sample": flops_per_sample(self.model)}
        if recorder.on_cuda and settings.memory_limit != AUTO:
            self.barrier()  # NCCL takes its memory at the first collective
            limit_memory(self.device, settings.memory_limit)
            recorder.enter("setup")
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
        if recorder.profiler:
            recorder.profiler.end_setup()
        gc.collect()
        self._copies = functools.cache(self.engine.copies)
        recorder.write_built({**size, "findings": self.model.findings + self.engine.findings, **recorder.read_memory()})

    def measure(self, step: int) -> dict[str, Any]:
        """Run one step, and return the fields of its record."""
        recorder, data = self.recorder, self.batches.step(step)
        self.set_monitors(step, timed=step >= self.settings.warmup_steps)
        is_ddp = isinstance(self.engine.module, torch.nn.parallel.DistributedDataParallel)
        if step == 1 and self.settings.virtual and is_ddp:
            features.wait_for_the_watchdog()  # DDP now replaces its buckets, and NCCL may still hold the old ones
        while True:
            loss_scale = self.engine.loss_scale()
            if step == 0:
                self._seed_dropout()
            if recorder.gpu_monitor:
                recorder.gpu_monitor.before_step()
            self.barrier()  # or one rank's monitors would count as another's step time
            clock, losses = self.train_step(data)
            if self._settled(loss_scale, step):
                break
        clock.has_ended(wait=True)
        counters = recorder.read_memory() | recorder.read_monitors() | clock.times() | self.engine.counters()
        sizes = Step(tokens=data.tokens, positions=data.positions, loss_tokens=data.loss_tokens)
        record = {"step": step, "loss_scale": loss_scale, **sizes, **counters, **self._training_counters(losses)}
        if recorder.on_cuda and self.settings.memory_snapshot and step == self.settings.memory_snapshot_step:
            recorder.save_snapshot()
        return record

    def set_monitors(self, step: int, timed: bool) -> None:
        if timed and self.recorder.profiler:
            self.recorder.profiler.pause()
        self.recorder.reads_phase_peaks = not timed

    def _training_counters(self, losses: list[torch.Tensor]) -> dict[str, Any]:
        stepped = self.engine.algorithm.last_step(self.engine.inner_optimizer, self._copies)
        return {**stepped, "loss_sum": sum(loss.item() for loss in losses) / self.settings.layout.tensor}

    def _seed_dropout(self) -> None:
        """Ranks that split one sample must draw the same dropout masks for the tensors that they all hold."""
        torch.manual_seed(self.settings.seed + self.settings.layout.data_rank(self.recorder.rank))

    def _settled(self, loss_scale: float | None, step: int) -> bool:
        """Whether to keep this step. A warm-up step that overflowed is redone, so all engines see the same batches."""
        timing_began = step >= max(1, self.settings.warmup_steps)
        if loss_scale is None or timing_began or self._settling_steps >= _MOST_SETTLING_STEPS:
            return True
        overflowed = (self.engine.loss_scale() or 0) < loss_scale  # which every rank sees alike
        self._settling_steps += overflowed
        return not overflowed

    def held_in_traced_step(self) -> dict[str, Any]:
        if not self.recorder.profiler:
            return {}
        engine = self.engine
        state_bytes = engine.device_bytes(engine.algorithm.state(engine.inner_optimizer))
        return self.recorder.profiler.end_step(*self._state(), between_steps=(engine.parameter_bytes(), state_bytes))

    def inspection_step(self, seen: dict[str, Any]) -> dict[str, Any]:
        """Run a traced step and return its counters. `seen` is filled with what the model really computed with."""
        data = self.batches.step(0)
        self.recorder.trace_next_step()
        self._seed_dropout()
        with observe_forward(self.model, seen):
            _, losses = self.train_step(data)
        counters = self.recorder.read_memory() | self.held_in_traced_step()
        return counters | {"loss_sum": self._training_counters(losses)["loss_sum"]}

    def _inspect(self) -> None:
        """Run further untimed steps on the first batch, for all the measurements that would disturb a timed one."""
        settings, recorder, engine, files = self.settings, self.recorder, self.engine, self.recorder.files
        effective: dict[str, Any] = {"weights": self.model.weights_digest(), "batches": self.batches.digest()}
        counters = self.inspection_step(effective)
        effective |= {**engine.effective(), **engine.algorithm.effective(engine.inner_optimizer)}
        effective |= engine.pipeline.effective() if engine.pipeline else {}
        if engine.computes_in_fp8():
            effective["compute_dtype"] = "fp8"
        effective |= {"trainable_parameters": self.model.facts().trainable_parameters}
        effective |= {"frozen_bytes": engine.frozen_bytes(), "frozen_whole_bytes": self.model.frozen_bytes()}
        effective |= {"optimizer_kernel": engine.optimizer_kernel}
        effective |= {"quirks": settings.quirks.named(), "settling_steps": self._settling_steps}
        if settings.compile:
            effective["graph_breaks"] = features.graph_breaks()
        recorder.write_inspected({"step": settings.total_steps, **counters}, effective)

        recorder.reads_phase_peaks = False
        if recorder.on_cuda and settings.memory_snapshot and not files.snapshot(recorder.rank).exists():
            with captures.allocator_history(files.snapshot(recorder.rank)):
                self.train_step(self.batches.step(0))
        if settings.profile:
            with captures.profiler_trace(files.trace(recorder.rank), self.device):
                self.train_step(self.batches.step(0))

    def held_at_failure(self, profiler: MemoryProfiler, error: BaseException) -> dict[str, Any]:
        """The holders of the memory when it ran out, and what could be saved."""
        if not hasattr(self, "model"):
            return {}
        least, what = lower_bounds.least_bytes(self.settings, self.model.task)
        logits = least if what == "the logits" else 0
        if hasattr(self, "batches"):
            held = profiler.at_failure(error, *self._state())
        else:  # the step was sure not to fit
            holder = Holder(bytes=least, part="activations", module=f"({what}, at the least)", where=None)
            held = {"holders": [holder], "savable": Savable(loss_bytes=logits)}
        if "savable" in held:
            held["savable"] |= self._known_sizes(held["savable"]["loss_bytes"], logits)
        return held

    def _known_sizes(self, loss_held: int, logits: int) -> Savable:
        """Sizes that the settings give exactly. `logits` is the bytes of two copies, and the loss needs three."""
        settings, whole_loss = self.settings, logits * 3 // 2
        savable = Savable(state_bytes=0, loss_bytes=min(loss_held, whole_loss))  # a small batch's head can outweigh it
        if loss_held and self.recorder.phase in ("setup", "forward"):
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
