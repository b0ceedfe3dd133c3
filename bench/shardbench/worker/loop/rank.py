"""The life of one rank: join the others, train, and say how it ended."""

import datetime
import faulthandler
import os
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
from shardbench.schema.settings import Settings
from shardbench.schema.spec import Spec, TrialFiles
from shardbench.worker import features
from shardbench.worker.cpu_tuning import steady_cpu_rank
from shardbench.worker.dtypes import DTYPES
from shardbench.worker.failures import is_device_oom
from shardbench.worker.loop.training import Training
from shardbench.worker.patches import torch_cpu
from shardbench.worker.patches.colossalai_stack import colossalai_shallow_stack
from shardbench.worker.record.recorder import Recorder


def run_rank(folder: Path, rendezvous: dict[str, Any], after_record: Callable[[], None] | None = None) -> bool:
    """Run the trial in `folder` as the rank that torchrun's variables name, and say whether it finished.

    `rendezvous` tells `init_process_group` where to find the other ranks.
    """
    files = TrialFiles(folder)
    spec = Spec.read(files.spec)
    recorder = Recorder(spec.settings, files)
    recorder.open(int(os.environ["RANK"]), after_record)
    return run_training(spec, recorder, Training, rendezvous)


def run_training(spec: Spec, recorder: Recorder, training_class: type[Training], rendezvous: dict[str, Any]) -> bool:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the controller asks for the stacks of a trial that hangs
    recorder.share_progress()
    if ENGINES[spec.settings.engine].package == "colossalai":
        colossalai_shallow_stack()
    try:
        device = _take_device(spec.settings)
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            **rendezvous,
            rank=recorder.rank,
            world_size=spec.settings.world_size,
            timeout=datetime.timedelta(seconds=spec.settings.timeout_s + 60),  # the controller's limit comes first
        )
        recorder.write_joined()
        training = training_class(spec, recorder, device)
        training.run()
        training.barrier()  # a rank that left now would break the others' last collective
    except Exception as error:
        traceback.print_exc()
        recorder.write_failed(recorder.describe_failure(error, lambda *args: training.held_at_failure(*args)))
        return False
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    recorder.write_finished()
    return True


def _take_device(settings: Settings) -> torch.device:
    torch.set_num_threads(settings.threads)
    if settings.device == "cpu":
        steady_cpu_rank()
        if settings.precision != "fp32" and not features.native_cpu_matmul(DTYPES[settings.working_type]):
            torch_cpu.cpu_matmul_in_fp32()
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
