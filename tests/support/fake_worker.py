"""The real warm process with made-up training, for testing the controller in milliseconds. The seed picks a fault."""

import functools
import json
import os
import signal
import sys
import time
from dataclasses import asdict, replace
from unittest.mock import MagicMock

from shardbench.schema.facts import Stack
from shardbench.schema.json_files import RecordWriter, write_json
from shardbench.schema.model_facts import ModelFacts
from shardbench.schema.spec import Spec, TrialFiles

CRASH, HANG, OOM, NAN, SECOND_LAUNCH_HANGS, LATE_OOM, CRASH_WHEN_LARGE, KILLED, NO_SPACE = range(1, 10)
LINGERS, CLOSE_RACE, ENDLESS_RACE, NO_SHARED_MEMORY = range(20, 24)
NCCL_ERROR = "Error while creating shared memory segment /dev/shm/nccl-x (size 96), error: No space left on device (28)"
# Gemini's step over FSDP's, round by round.
RACES = {CLOSE_RACE: [1.1, 1.3, 1.2, 1.2, 1.2, 1.2, 1.2, 1.2, 1.2], ENDLESS_RACE: [0.9, 1.1] * 5}
STEP_S = {"fsdp": 0.1, "gemini": 0.2, "ddp": 0.08, "cai-zero1": 0.12, "cai-zero2": 0.13}
EFFECTIVE = {
    "optimizer_kernel": "fake",
    "weights": "w",
    "batches": "b",
    "use_cache": False,
    "offload": "none",
    "compute_dtype": "bf16",
}
PHASES = {"data": 0.01, "forward": 0.3, "backward": 0.64, "optimizer": 0.05}
PARTS = ("activations", "parameters", "gradients", "optimizer_state", "gathered")
HOLDERS = [{"bytes": 2**18, "part": part, "module": "h.*.<b>mlp", "where": "model.py:7"} for part in PARTS]
STEP_MEMORY = {
    "times": [0, 1, 2, 3],
    "parts": {part: [2**17, 2**18, 2**17, 2**17] for part in PARTS},
    "phase_ends": [["forward", 1], ["backward", 2], ["optimizer", 3]],
}


def describe(folder):
    t5 = "t5" in Spec.read(TrialFiles(folder).spec).settings.model
    facts = ModelFacts(10**6, 128, None, ["eager"] if t5 else ["sdpa", "eager"], ["torch", "transformers"])
    facts = replace(facts, family="t5" if t5 else "gpt2", heads=4, key_value_heads=4)
    write_json(TrialFiles(folder).outcome, {"facts": asdict(facts)})


def peak_mib(settings):
    samples = settings.batch_size * settings.seq_len // 64
    return (10 if settings.engine == "fsdp" else 20) + samples + settings.loss_chunk_size // 4


def compile_kernels(folder):
    pass


def write_record(writer, event, **values):
    writer.write(event, values)


def launch_ranks(folder, start_method):
    files = TrialFiles(folder)
    settings = Spec.read(files.spec).settings
    searching = settings.memory_limit != "auto"
    write_json(folder / "variables.json", dict(os.environ))
    for rank in settings.recorded_ranks:
        write = functools.partial(write_record, RecordWriter(files.records(rank)))
        write("joined", versions={"torch": "0.0"}, hardware={"device_name": "Fake"})
        write("built", parameters=10**6, flops_per_sample=10**9, findings=[])
        if settings.seed == HANG or (settings.seed == SECOND_LAUNCH_HANGS and folder.name == "2"):
            time.sleep(600)
        if settings.seed in (CRASH, OOM):  # rank 1 is the cause, though rank 0's secondary failure is written first
            cause = ("oom", "CUDA out of memory") if settings.seed == OOM else ("crashed", "ValueError: planted")
            status, reason = cause if rank == 1 else ("crashed", "Connection closed by peer")
            when = 100 + (rank if settings.seed == OOM else -rank)
            held = {"holders": HOLDERS, "allocation": HOLDERS[0], "savable": {"loss_bytes": 2**18}}
            write("failed", status=status, reason=reason, phase="backward", step=0, time=when, **held)
            continue
        if settings.seed == NO_SHARED_MEMORY:
            write("failed", status="crashed", reason=NCCL_ERROR)
            continue
        if settings.seed == KILLED:
            write_json(files.exits, {"1": -signal.SIGKILL})
            os._exit(1)
        if settings.seed == NO_SPACE and (fault := os.environ.get("FULL_DISK_FOR")) and folder.name == "2":
            if fault == "controller" and rank == 0:  # its next write here goes to a device that is always full
                (folder / f".outcome.json.{sys.argv[1]}").symlink_to("/dev/full")
            elif fault == "rank":
                write("failed", status="crashed", reason="OSError: [Errno 28] No space left on device")
                continue
        on_a_card = searching and settings.device != "cpu"
        if on_a_card and (peak_mib(settings) - 3 * settings.virtual) * 2**20 > settings.memory_limit:
            write("failed", status="oom", reason="CUDA out of memory", phase="forward", step=0)
            continue
        if settings.seed == CRASH_WHEN_LARGE and settings.batch_size > 10:
            write("failed", status="crashed", reason="ValueError: planted", phase="forward", step=0)
            continue
        for step in range(settings.total_steps):
            if settings.seed == LATE_OOM and settings.batch_size > 20 and step == 9:
                write("failed", status="oom", reason="CUDA out of memory", phase="forward", step=step)
                break
            seconds = STEP_S[settings.engine] * (1 + int(folder.name) / 100) * (1 if rank else 0.5)
            if settings.seed in RACES and settings.engine == "gemini":
                seconds *= RACES[settings.seed][int(folder.name) - 1] / 2
            seconds *= (10 if step == 0 else 1) * (settings.batch_size / 4) ** 0.8
            seconds *= 2 if searching and settings.batch_size > 17 else 1  # as if the allocator retried
            counters = {"time/step_s": seconds, "host/rss_bytes": 1000 + rank}
            counters |= {"memory/peak_allocated_bytes": 2**20} if settings.device != "cpu" else {}
            counters |= {f"time/{phase}_s": seconds * part for phase, part in PHASES.items()}
            loss = float("nan") if settings.seed == NAN and step == 2 else 50.0 * (10 - step) + 10 * rank
            work = {
                "tokens": 15 * settings.batch_size if searching else 60,
                "positions": 100,
                "loss_tokens": 100,
                "loss_sum": loss,
                "loss_scale": None,
            }
            timed = step >= settings.warmup_steps
            write("step", step=step, timed=timed, applied=True, grad_norm_squared=2.0, **work, **counters)
        else:
            held = {f"{part}_bytes": 2**18 for part in ("parameter", "optimizer_state", "gradient", "temporary")}
            held["tensor_bytes"] = 2**20 + 2**18
            size = (peak_mib(settings) if searching else 1 + rank) * 2**20
            peak = {"memory/peak_allocated_bytes": size, "memory/backward_peak_allocated_bytes": size}
            peak |= {"holders": HOLDERS, "step_memory": STEP_MEMORY}
            write("inspected", effective={"optimizer_state_elements": 10} | EFFECTIVE, at_peak=held, **peak)
            write("finished")
    if settings.seed == LINGERS:
        time.sleep(3600)


if __name__ == "__main__":
    for name in (
        "torch",
        "shardbench.worker.warm_imports",
        "virtual_gpu.patches.torch_patches",
        "shardbench.worker.loop.predict",
        "shardbench.worker.loop.engines",
        *(f"transformers.models.{m}.modeling_{m}" for m in ("gpt2", "t5", "llama")),
    ):
        sys.modules[name] = MagicMock()
    sys.modules["shardbench.worker.features"] = MagicMock(stack=lambda missing: Stack("0.0", [], [80], missing))
    sys.modules["shardbench.worker.loop.predict"].predict = lambda folder: launch_ranks(folder, "fork")
    sys.modules["shardbench.worker.loop.engines"].import_engines.return_value = json.loads(
        os.environ.get("MISSING", "{}")
    )
    sys.modules["shardbench.worker.agent"] = sys.modules["shardbench.worker.loop.describe"] = sys.modules[__name__]
    from shardbench.worker.__main__ import main

    main(*sys.argv[1:])
