"""Adam kernels that ColossalAI and DeepSpeed compile at first use: whether they can, and doing it safely."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from shardbench.schema.environments import FIRST_CUDA_ON_CONDA_FORGE
from shardbench.schema.paths import cache_dir
from virtual_gpu.hooks.registry import patch

_BUILD_FOLDERS = ("~/.cache/colossalai/torch_extensions", "~/.cache/torch_extensions")
_CPU_INFO = Path("/proc/cpuinfo")


def obstacle() -> str | None:
    """Why kernels cannot be compiled here and how to fix that, or None if they can."""
    try:
        from torch.utils.cpp_extension import CUDA_HOME
    except ImportError as error:
        return f"torch cannot compile extensions here ({error})"
    if torch.version.cuda is None:
        return "this torch was built without CUDA"
    major = torch.version.cuda.split(".")[0]
    fix = f"point CUDA_HOME at a CUDA {major} toolkit"
    if Path(sys.prefix).parent == cache_dir() / "envs" and int(major) >= FIRST_CUDA_ON_CONDA_FORGE:
        fix = f"run `env create {Path(sys.prefix).name.rpartition('-')[0]} --toolkit`, or {fix}"
    nvcc = Path(CUDA_HOME or "") / "bin" / "nvcc"
    if CUDA_HOME is None or not nvcc.is_file():
        return f"there is no CUDA toolkit to compile it with ({fix})"
    release = re.search(r"release (\d+)\.\d+", subprocess.run([nvcc, "-V"], capture_output=True, text=True).stdout)
    if release is None or release[1] != major:
        found = release[0] if release else "of an unknown release"
        return f"the CUDA toolkit is {found}, but torch was built for {torch.version.cuda} ({fix})"
    for program in (os.environ.get("CXX", "c++"), "ninja"):
        if shutil.which(program) is None:
            return f"compiling it needs {program} on PATH"
    return None


def build_for_ampere() -> None:
    """Compile for Ampere, in a process that has no GPU and only proves that the kernels compile."""
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "8.0")
    os.environ["FORCE_CUDA"] = "1"
    torch.cuda.get_device_capability = lambda device=None: (8, 0)


def _processor_id() -> str:
    lines = re.findall(r"(?m)^(?:model name|flags|Features|CPU part|cpu)\s*:.*", _CPU_INFO.read_text())
    return hashlib.sha256("".join(sorted(set(lines))).encode()).hexdigest()[:12]


@patch
def kernels_per_processor() -> None:
    """ColossalAI 0.3 to 0.5 and DeepSpeed compile their CPU Adam with -march=native, into one folder under home.

    Where unlike nodes share that folder, one would load another's build and die of an illegal instruction.
    """
    from torch.utils import cpp_extension

    load = cpp_extension.load

    def load_for_this_processor(name: str, *arguments: Any, **options: Any) -> Any:
        if any(flag.endswith("=native") for flag in options.get("extra_cflags") or []):
            shared = options.get("build_directory") or cpp_extension._get_build_directory(name, False)
            own = Path(shared) / f"{name}-{_processor_id()}"
            own.mkdir(parents=True, exist_ok=True)
            options["build_directory"] = str(own)
        return load(name, *arguments, **options)

    cpp_extension.load = load_for_this_processor


def load_kernels(name: str, load: Callable[[], object]) -> str | None:
    """Call `load`, which compiles the kernels unless they are cached. Returns why that failed, or None."""
    if reason := obstacle():
        return reason
    kernels_per_processor()
    scratch = os.environ.get("SHARDBENCH_SCRATCH")
    failed = scratch and Path(scratch) / f"failed-{name}-{hashlib.sha256(sys.prefix.encode()).hexdigest()[:8]}"
    cache_dir().mkdir(parents=True, exist_ok=True)
    compiling = cache_dir() / "kernels.compiling"
    with FileLock(cache_dir() / "kernels.lock"):
        if failed and failed.exists():  # once is enough for one run
            return failed.read_text()
        if compiling.exists():
            # The last holder was killed while compiling, and torch would wait for ever on the lock file it left.
            for folder in (*_BUILD_FOLDERS, os.environ.get("TORCH_EXTENSIONS_DIR", _BUILD_FOLDERS[1])):
                for stale in Path(folder).expanduser().glob("**/lock"):
                    stale.unlink(missing_ok=True)
        compiling.touch()
        try:
            load()
        except Exception as error:
            traceback.print_exc()
            errors = [line.strip() for line in str(error).splitlines() if "error" in line.lower()]
            reason = f"its kernels did not compile ({(errors or [repr(error)])[:2][-1][-200:]})"
            if failed:
                failed.write_text(reason)
        compiling.unlink()
    return reason
