"""DeepSpeed has a CPU accelerator of its own, and needs just one thing turned off."""

from virtual_gpu.hooks.registry import patch


@patch
def cpu_deepspeed_on_gloo() -> None:
    """DeepSpeed's shared-memory all-reduce takes minutes to compile, and no other engine has one. All versions."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
