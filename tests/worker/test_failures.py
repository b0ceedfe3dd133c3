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


def test_each_librarys_words_are_an_oom(real_python):
    code = "import json, sys; from shardbench.worker.failures import classify; "
    code += "print(json.dumps({words: classify(RuntimeError(words)).get('out_of_memory') for words in sys.argv[1:]}))"
    variables = os.environ | {"PYTHONPATH": str(ROOT / "bench")}
    assert json.loads(subprocess.check_output([real_python, "-c", code, *WORDS], env=variables)) == WORDS
