"""Running out of memory outside torch's allocator, in the words of the libraries' own sources."""

import json
import os
import subprocess

from support.harness import ROOT

WORDS = {
    "NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'": "device",
    "ncclUnhandledCudaError\nLast error:\nFailed to CUDA calloc async 608 bytes": "device",
    "CUDA driver error: out of memory": "device",
    "Triton Error [CUDA]: out of memory": "device",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED": "device",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED": "device",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`": "device",
    "Last error:\nFailed to CUDA host alloc 2147483648 bytes": "host",
    "out of resource: shared memory, Required: 131072, Hardware limit: 101376": None,  # whatever the batch
    "Cuda failure 700 'an illegal memory access was encountered'": None,
}


CLASSIFY = """
import json, sys
from shardbench.worker.failures import classify

def memory_of(words):
    wrapped = RuntimeError("Stage 1 failed to run forward")
    wrapped.__cause__ = RuntimeError(words)
    return [classify(error).get("out_of_memory") for error in (wrapped.__cause__, wrapped)]

print(json.dumps({words: memory_of(words) for words in sys.argv[1:]}))
"""


def test_each_librarys_words_are_an_oom_even_inside_another_error(real_python):
    variables = os.environ | {"PYTHONPATH": str(ROOT / "bench")}
    found = json.loads(subprocess.check_output([real_python, "-c", CLASSIFY, *WORDS], env=variables))
    assert found == {words: [memory, memory] for words, memory in WORDS.items()}
