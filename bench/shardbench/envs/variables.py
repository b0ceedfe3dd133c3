"""The environment variables of a worker process."""

import os
import re
from pathlib import Path

from shardbench.envs.toolkit_variables import toolkit_variables
from shardbench.schema.credentials import is_credential
from shardbench.schema.paths import PACKAGE, cache_dir
from shardbench.schema.settings import Settings
from virtual_gpu.costs.cards import Card
from virtual_gpu.native.build import shim_variables


def link_package(scratch: Path) -> None:
    """Link our two packages into `scratch`, so that workers do not see the rest of the controller's libraries."""
    for name in ("shardbench", "virtual_gpu"):
        (scratch / name).symlink_to(PACKAGE.with_name(name))


def worker_variables(python: Path, settings: Settings, import_root: Path, card: Card | None = None) -> dict[str, str]:
    """The environment variables of a worker. Libraries read some at import, so they hold for a whole warm process."""
    ours = ("WANDB_", "PYTHONHOME", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    # A worker reaches no service, and what a library prints of its environment would land in the run folder.
    variables = {
        key: text for key, text in os.environ.items() if not (key.startswith(ours) or is_credential(key, text))
    }
    variables |= {
        "PATH": os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)]),  # ninja is there
        "PYTHONPATH": str(import_root),
        "PYTHONUNBUFFERED": "1",
        "SHARDBENCH_SCRATCH": str(import_root),
        "HF_HUB_OFFLINE": "1",
        "DS_ACCELERATOR": "cpu" if settings.device == "cpu" else "cuda",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # NVML's order
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking for a GPU then does not start CUDA
        # No pool of threads or processes may exist before the fork. Each rank sets its own thread count after it.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    variables |= toolkit_variables(python, variables)
    if card:
        variables |= shim_variables(python, card, cache_dir() / "shim")
    if inherited := os.environ.get("LD_LIBRARY_PATH"):
        # A cluster's CUDA module would supply some of torch's libraries, such as an nvJitLink too old for its cuSPARSE.
        own = sorted(python.parent.parent.glob("lib/python*/site-packages/nvidia/*/lib"))
        first = variables["LD_LIBRARY_PATH"].removesuffix(inherited)  # the shim, or the toolkit's
        variables["LD_LIBRARY_PATH"] = first + os.pathsep.join([*map(str, own), inherited])
    if settings.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif settings.alloc_conf != "default":
        variables["PYTORCH_CUDA_ALLOC_CONF"] = settings.alloc_conf
    return variables


def library_clash(error: str) -> str | None:
    """Advice for a worker that failed to start because the user's variables loaded another version of a library."""
    named = [name for name in ("LD_LIBRARY_PATH", "LD_PRELOAD") if os.environ.get(name)]
    if named and re.search(r"undefined symbol|symbol .* not defined|version `.*' not found", error):
        return f"Another version of a library may hide torch's own: unset {' and '.join(named)}, or unload its module"
    return None
