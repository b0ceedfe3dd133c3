"""How a worker finds the toolkit that worker/adam_kernels.py has installed. It needs the standard library alone."""

import os
import re
from collections.abc import Mapping
from pathlib import Path


def cuda_version(environment: Path) -> str | None:
    for path in environment.glob("lib/python*/site-packages/torch/version.py"):
        if found := re.search(r"^cuda\b.*= *'(\d+\.\d+)", path.read_text(), re.MULTILINE):
            return found[1]
    return None


def is_current(prefix: Path) -> bool:
    """Whether the toolkit matches torch's CUDA version, which an update of nightly can change."""
    return prefix.is_dir() and (prefix / f"ready-{cuda_version(prefix.parent)}").exists()


def toolkit_variables(python: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that point torch's extension builder at the toolkit in `python`'s environment, if any."""
    prefix = python.parents[1] / "toolkit" if len(python.parents) > 1 else None
    if prefix is None or not is_current(prefix):
        return {}
    target = prefix / "targets" / "x86_64-linux"
    searched = {"CPATH": target / "include", "LIBRARY_PATH": target / "lib", "LD_LIBRARY_PATH": prefix / "runtime"}
    return {
        "CUDA_HOME": str(prefix),
        # nvcc accepts only compilers that it knows, and conda-forge installs one of those with it.
        "CC": str(prefix / "bin" / "x86_64-conda-linux-gnu-gcc"),
        "CXX": str(prefix / "bin" / "x86_64-conda-linux-gnu-g++"),
        **{name: os.pathsep.join(filter(None, [str(path), variables.get(name)])) for name, path in searched.items()},
    }
