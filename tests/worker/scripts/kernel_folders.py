"""Where torch is told to build each kernel, on two processors that share a home."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from colossalai.kernel.extensions.pybind.cpu_adam import CpuAdamX86Extension
from torch.utils import cpp_extension

from shardbench.worker import adam_kernels

folder = Path(sys.argv[1])
os.environ.update(HOME=str(folder), SHARDBENCH_CACHE=str(folder), TORCH_EXTENSIONS_DIR=str(folder / "extensions"))
compiler = cpp_extension.load = mock.Mock()
cpp_extension.CUDA_HOME = str(folder)
(folder / "bin").mkdir()
(folder / "bin" / "nvcc").write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.4, V12.4.131'")
(folder / "bin" / "nvcc").chmod(0o755)
adam_kernels.obstacle = lambda: None
adam_kernels._CPU_INFO = folder / "cpuinfo"


def built_in(load, flags, mhz):
    adam_kernels._CPU_INFO.write_text(f"model name\t: Xeon\ncpu MHz\t\t: {mhz}\nflags\t\t: {flags}\n")
    assert adam_kernels.load_kernels("a", load) is None
    return compiler.call_args.kwargs.get("build_directory")


loads = {
    "colossalai": lambda: CpuAdamX86Extension().build_jit(),
    "deepspeed": lambda: cpp_extension.load(name="cpu_adam", sources=[], extra_cflags=["-O3", "-march=native"]),
    "portable": lambda: cpp_extension.load(name="fused_adam", sources=[], extra_cflags=["-O3"]),
}
processors = [("avx2", 2000), ("avx2", 3000), ("avx2 avx512f", 2000)]
print(json.dumps({name: [built_in(load, *each) for each in processors] for name, load in loads.items()}))
