"""Compiles the shim and the fast path against an environment's own headers, and says how to load them."""

import functools
import os
import re
import subprocess
from pathlib import Path

from virtual_gpu import CannotPredict
from virtual_gpu.costs.cards import Card
from virtual_gpu.hooks.compiler import Language, compiled, sources_in

_SOURCES = Path(__file__).with_name("shim")
_CLOCK_SOURCES = Path(__file__).parents[1] / "simulate"
_FAST_PATH, _FAST_PATH_NAME = Path(__file__).with_name("fast_path.cpp"), "libvgpu-fast-path.so"
_OF_THE_OLD_ABI = b"_ZN3c106detail14torchCheckFailEPKcS2_jRKSs"  # it takes the std::string of before C++11
_NAMES = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")
_HEADERS = ("cuda_runtime_api.h", "cuda.h", "cublas_api.h", "cublasLt.h", "nccl.h", "cudnn*.h")
_FUNCTION = re.compile(r"^(?!\s*(?:\*|/|typedef)).*?\b((?:cuda|cu|cublas|cudnn|nccl)[A-Z]\w+)\s*\(", re.MULTILINE)
_RENAMED = re.compile(r"^\s*#define\s+(?:cuda|cu)[A-Z]\w+\s.*?\b((?:cuda|cu)[A-Z]\w+_v\d)\b", re.MULTILINE)
_CUPTI_FUNCTION, _CUPTI_NOT_INITIALIZED = re.compile(r"CUPTIAPI\s+(cupti[A-Z]\w+)\s*\("), 15
# These only look up a text or a number in the real library, and start nothing.
_HARMLESS = re.compile(
    r".*Get(Error(String|Name)|LastError(String)?|Status(String|Name))"
    r"|(cudaRuntime|nccl|cublasLt)GetVersion|cudnnGet(Version|CudartVersion|Property)"
)
# Every use of these libraries begins with one of these.
_ENTRANCES = """cusolverDnCreate cusolverSpCreate cusparseCreate cusparseLtInit curandCreateGenerator cufftCreate
cufftPlan1d cufftPlan2d cufftPlan3d cufftPlanMany""".split()
# CUDA's wheels leave out the header that defines these.
_MACROS = "__host__", "__device__", "__device_builtin__", "CUDARTAPI", "__align__(n) __attribute__((aligned(n)))"
_HOST_DEFINES = "".join(f"#define {macro}\n" for macro in (*_MACROS, "__builtin_align__(n) __align__(n)"))


def shim_variables(python: Path, card: Card, cache: Path) -> dict[str, str]:
    """Variables that load the shim. It has the driver's file names, so a library that opens the driver gets it too."""
    folder, kernels = _compiled(python, cache), cache / "kernels"
    (kernels / "jiterator").mkdir(parents=True, exist_ok=True)
    return {
        "LD_PRELOAD": "libcuda.so.1",  # by name, since this variable cannot hold a path with a space
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "CUDA_VISIBLE_DEVICES": "0",
        "VGPU_NAME": f"virtual {card.title}",
        "VGPU_MEMORY_MIB": str(card.memory_mib),
        "VGPU_ARCHITECTURE": str(card.architecture),
        "VGPU_MULTIPROCESSORS": str(card.multiprocessors),
        "VGPU_FAST_PATH_LIBRARY": "" if os.environ.get("VGPU_FAST_PATH") == "0" else _fast_path(python, cache),
        "VGPU_KERNEL_CACHE": str(kernels),  # apart from the user's caches, which real runs read
        "PYTORCH_KERNEL_CACHE_PATH": str(kernels / "jiterator"),
        "TORCH_NCCL_RANKS_PER_ROOT": str(2**20),  # or a large world would wait for further ranks to make ids
        "PYTHONHASHSEED": "0",
    }


@functools.cache
def _find_torch(python: Path) -> tuple[Path, list[Path]]:
    """torch's folder of libraries, and the folders of the CUDA headers beside it."""
    question = "import importlib.util as u; print(u.find_spec('torch').origin)"
    origin = subprocess.run([python, "-I", "-c", question], capture_output=True, text=True).stdout.strip()
    site = Path(origin).parent.parent
    folders = [*sorted(site.glob("nvidia/*/include")), python.parent.parent / "include"]
    if not any(site.glob("torch/lib/libtorch_cuda*.so")) or not any((f / "driver_types.h").exists() for f in folders):
        raise CannotPredict("the virtual GPU needs a CUDA build of torch from PyPI, with its headers")
    return site / "torch" / "lib", folders


def _stubs(libraries: Path, folders: list[Path]) -> str:
    """A weak definition of every function of the libraries. The shim's own take their place."""
    headers = "".join(path.read_text(errors="replace") for f in folders for name in _HEADERS for path in f.glob(name))
    nvml = re.findall(rb"\0(nvml[A-Z]\w+)(?=\0)", (libraries / "libc10_cuda.so").read_bytes())  # it has no header
    names = {*_FUNCTION.findall(headers), *_RENAMED.findall(headers), *map(bytes.decode, nvml)}
    stub = '__attribute__((weak)) int {0}(void) {{ return unknown_call("{0}"); }}\n'
    wanted = sorted(name for name in {*names, *_ENTRANCES} if not _HARMLESS.fullmatch(name))
    return "int unknown_call(const char *name);\n" + "".join(map(stub.format, wanted)) + _no_profiling(folders)


def _no_profiling(folders: list[Path]) -> str:
    """The real CUPTI crashes with no driver. Told that it is not available, torch's profiler records the host alone."""
    headers = "".join(path.read_text(errors="replace") for folder in folders for path in folder.glob("cupti*.h"))
    names = {
        name for name in _CUPTI_FUNCTION.findall(headers) if not name.endswith(("String", "Message", "GetVersion"))
    }
    return "".join(f"int {name}(void) {{ return {_CUPTI_NOT_INITIALIZED}; }}\n" for name in sorted(names))


@functools.cache
def _compiled(python: Path, cache: Path) -> Path:
    libraries, folders = _find_torch(python)
    files = (
        sources_in(_SOURCES)
        | sources_in(_CLOCK_SOURCES)
        | {"crt/host_defines.h": _HOST_DEFINES, "stubs.c": _stubs(libraries, folders)}
    )
    # Never compiled, but the layout of its structures must give another build.
    files["layout.txt"] = "".join(p.read_text(errors="replace") for f in folders for p in f.glob("driver_types.h"))
    return compiled(_NAMES, files, cache, folders)


@functools.cache
def _fast_path(python: Path, cache: Path) -> str:
    """The fast path's library, or "" if it cannot be compiled. Predictions are then the same, and take longer."""
    libraries = _find_torch(python)[0]
    headers = libraries.with_name("include")
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(_OF_THE_OLD_ABI not in (libraries / 'libc10.so').read_bytes())}"
    flags = "-std=c++2a", "-O1", "-fno-access-control", abi, f"-L{libraries}", "-lc10", "-ltorch_cpu"
    files = {_FAST_PATH.name: _FAST_PATH.read_text(), "version.txt": libraries.with_name("version.py").read_text()}
    try:
        folder = compiled([_FAST_PATH_NAME], files, cache, [headers], Language("C++", ".cpp", "CXX", "c++", flags))
    except CannotPredict:
        return ""
    return str(folder / _FAST_PATH_NAME)
