"""Runs conda, mamba or micromamba, whichever the user has."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

from shardbench.schema.errors import BadInput, SetupFailed, nearest

TOOLS = ("micromamba", "mamba", "conda")


def _program(tool: str) -> str | None:
    # In an activated shell these are shell functions, and a variable holds the program's path.
    named = [os.environ.get(variable, "") for variable in ("MAMBA_EXE", "CONDA_EXE")]
    return shutil.which(tool) or next((path for path in named if Path(path).name == tool), None)


def any_tool() -> str | None:
    return next(filter(_program, TOOLS), None)


def create_command(tool: str, prefix: Path, packages: list[str]) -> list[str]:
    program = _program(tool)
    if program is None:
        raise SetupFailed(f"{tool} is not on PATH.")
    return [program, "create", "--yes", "--prefix", str(prefix), "--override-channels", "-c", "conda-forge", *packages]


def python_of(name: str) -> Path:
    """The Python of the user's conda environment called `name`."""
    prefixes = [Path(active) for active in [os.environ.get("CONDA_PREFIX")] if active]
    for program in filter(None, map(_program, TOOLS)):
        with contextlib.suppress(OSError, ValueError, KeyError, subprocess.TimeoutExpired):
            listing = subprocess.run([program, "env", "list", "--json"], capture_output=True, timeout=60).stdout
            prefixes += map(Path, json.loads(listing)["envs"])
    known = {"base" if (prefix / "condabin").is_dir() else prefix.name: prefix for prefix in reversed(prefixes)}
    if name not in known:
        hint = f"Did you mean 'conda:{nearest(name, known)}'?" if known else "No conda, mamba or micromamba lists any."
        raise BadInput(f"there is no conda environment '{name}'. {hint}")
    if not (known[name] / "bin" / "python").exists():
        raise BadInput(f"the conda environment '{name}' ({known[name]}) has no Python.")
    return known[name] / "bin" / "python"
