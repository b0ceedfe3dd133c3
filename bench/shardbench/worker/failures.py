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


def unwrapped(error: BaseException) -> BaseException:
    """The error behind any `raise ... from`, unless it is a mere crash. torch's pipelines wrap every stage's error."""
    cause, seen = error, []
    while _classified(cause)["status"] == "crashed":
        seen.append(cause)
        if cause.__cause__ is None or cause.__cause__ in seen:
            return error
        cause = cause.__cause__
    return cause


def classify(error: BaseException) -> Failed:
    return _classified(unwrapped(error))


def is_device_oom(error: BaseException) -> bool:
    return classify(error).get("out_of_memory") == "device"


def _classified(error: BaseException) -> Failed:
    text = masked(" ".join(str(error).split()))
    if isinstance(error, Unsupported | CannotPredict | BadInput):
        return {"status": "unsupported", "reason": text}
    if isinstance(error, OverLimit):
        return {"status": "oom", "reason": text, "out_of_memory": "limit"}
    if isinstance(error, torch.cuda.OutOfMemoryError) or re.search("|".join(_DEVICE_OOM_WORDS), text):
        reason = text.partition(" If reserved ")[0]  # the rest is the same advice every time
        return {"status": "oom", "reason": reason, "out_of_memory": "device"}
    if isinstance(error, MemoryError) or re.search(_HOST_OOM_WORDS, text):
        reason = f"the host is out of memory: {text}".removesuffix(": ")
        return {"status": "oom", "reason": reason, "out_of_memory": "host"}
    return {"status": "crashed", "reason": f"{type(error).__name__}: {text}"[:500]}
