"""Patches to torch that a user's script needs on the virtual GPU, beyond those for our own loop."""

import functools
import os
import sys

import torch

from shardbench.schema.declare import chosen
from shardbench.schema.settings import Settings
from shardbench.worker.patches.virtual_checkpoints import adapt_checkpoints
from virtual_gpu.gpu import VirtualGpu
from virtual_gpu.hooks.registry import patch

_START_A_RANK_FOR_EACH = (
    "accelerate.commands accelerate.launchers accelerate.utils.launch colossalai.cli deepspeed.launcher lightning "
    "pytorch_lightning torch.distributed.launch torch.distributed.run torch.cuda"
).split()


def adapt_script(settings: Settings, gpu: VirtualGpu) -> None:
    if not chosen(settings.world_size, 0):
        virtual_one_gpu_for_one_process()
    adapt_checkpoints(gpu)


@patch
def virtual_one_gpu_for_one_process() -> None:
    """A script with no launcher would spread over all the GPUs that it sees, as Trainer does with DataParallel.

    So only launchers and their ranks count all of a node's GPUs. All versions.
    """
    count = torch.cuda.device_count

    @functools.wraps(count)
    def device_count() -> int:
        launched = "LOCAL_RANK" in os.environ or "VGPU_SPAWNED" in os.environ
        caller = getattr(sys._getframe(1).f_globals.get("__spec__"), "name", "")
        return count() if launched or caller.startswith(tuple(_START_A_RANK_FOR_EACH)) else min(1, count())

    vars(device_count)["cache_clear"] = getattr(count, "cache_clear", lambda: None)
    torch.cuda.device_count = device_count
