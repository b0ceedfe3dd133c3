"""Classifies the exception that ended a rank. Only torch is needed, since this runs in users' environments too."""

import re

import torch

from shardbench.schema.credentials import masked
from shardbench.schema.errors import BadInput, Unsupported
from shardbench.schema.records import Failed
from virtual_gpu import CannotPredict


class OverLimit(Exception):
    """A CPU rank would pass its `memory_limit`."""


# Libraries that run out of memory outside torch's allocator say so in their own words.
_DEVICE_OOM_WORDS = [
    r"CUDA out of memory|No enough CUDA memory",  # torch's allocator in an older wrapper, and Gemini's placement
    r"CUDA( driver)? error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",  # runtime and driver
    r"Cuda failure (\d+ )?'out of memory'|Failed to CUDA (calloc|malloc)",  # NCCL
    r"Triton Error \[CUDA\]: out of memory",
    r"CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION",
    r"'out of memory'|Error out of memory at line",  # bitsandbytes, and extensions that quote the runtime
]
_HOST_OOM_WORDS = r"DefaultCPUAllocator.*memory|Failed to CUDA host alloc|CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION"


def is_device_oom(error: BaseException) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError) or bool(re.search("|".join(_DEVICE_OOM_WORDS), str(error)))


def is_host_oom(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(re.search(_HOST_OOM_WORDS, str(error), re.DOTALL))


def classify(error: BaseException) -> Failed:
    text = masked(" ".join(str(error).split()))
    if isinstance(error, Unsupported | CannotPredict | BadInput):
        return {"status": "unsupported", "reason": text}
    if isinstance(error, OverLimit):
        return {"status": "oom", "reason": text, "out_of_memory": "limit"}
    if is_device_oom(error):
        reason = text.partition(" If reserved ")[0]  # the rest is the same advice every time
        return {"status": "oom", "reason": reason, "out_of_memory": "device"}
    if is_host_oom(error):
        return {"status": "oom", "reason": f"the host is out of memory: {text}", "out_of_memory": "host"}
    return {"status": "crashed", "reason": f"{type(error).__name__}: {text}"[:500]}
