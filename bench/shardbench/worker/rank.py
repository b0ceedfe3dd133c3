"""The life of one rank: join the others, train, and say how it ended."""

import contextlib
import datetime
import faulthandler
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardbench.schema.engines import ENGINES
from shardbench.schema.errors import Unsupported
from shardbench.schema.json_files import RecordWriter
from shardbench.schema.rank_progress import RankProgress
from shardbench.schema.records import Finished
from shardbench.schema.settings import Settings
from shardbench.schema.spec import Spec, TrialFiles
from shardbench.worker.compat import cpu_torch, features
from shardbench.worker.compat.shallow_stack import colossalai_shallow_stack
from shardbench.worker.cpu_tuning import steady_cpu_rank
from shardbench.worker.dtypes import DTYPES
from shardbench.worker.failures import classify, is_device_oom
from shardbench.worker.loop import Training
from shardbench.worker.monitors import captures, inventory


def run_rank(
    folder: Path,
    rendezvous: dict[str, Any],
    after_record: Callable[[], None] | None = None,
    training_class: type[Training] = Training,
) -> bool:
    """Run the trial in `folder` as the rank that torchrun's variables name, and say whether it finished.

    `rendezvous` tells `init_process_group` where to find the other ranks.
    """
    rank, files = int(os.environ["RANK"]), TrialFiles(folder)
    spec, records = Spec.read(files.spec), RecordWriter(files.records(rank), after_record)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the controller asks for the stacks of a trial that hangs
    records.write("started", {"pid": os.getpid()})
    at = RankProgress(folder, rank)
    if ENGINES[spec.settings.engine].package == "colossalai":
        colossalai_shallow_stack()
    training = None
    try:
        device = _take_device(spec.settings)
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            **rendezvous,
            rank=rank,
            world_size=spec.settings.world_size,
            timeout=datetime.timedelta(seconds=spec.settings.timeout_s + 60),  # the controller's limit comes first
        )
        records.write("joined", {"versions": inventory.versions(device), "hardware": inventory.hardware(device)})
        training = training_class(spec, files, records, device, at)
        training.run()
        training.barrier()  # a rank that left now would break the others' last collective
    except Exception as error:
        traceback.print_exc()
        if is_device_oom(error):
            with contextlib.suppress(Exception):  # the context itself may be what did not fit
                captures.save_snapshot(files.snapshot(rank))
        failed = classify(error) | {"phase": at.phase, "step": at.step}
        held = training.at_failure(error) if training and failed["status"] == "oom" else {}
        records.write("failed", {**failed, **held})
        return False
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    records.write("finished", Finished(process_peak_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))
    return True


def _take_device(settings: Settings) -> torch.device:
    torch.set_num_threads(settings.threads)
    if settings.device == "cpu":
        steady_cpu_rank()
        if settings.precision != "fp32" and not features.native_cpu_matmul(DTYPES[settings.precision]):
            cpu_torch.cpu_matmul_in_fp32()
        return torch.device("cpu")
    try:
        torch.cuda.init()  # `is_available` asks only NVML, which says yes to a driver of any age
    except (RuntimeError, AssertionError) as error:
        if is_device_oom(error):
            raise
        raise Unsupported(f"torch {torch.__version__} cannot use this machine's GPUs: {error}") from error
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device
