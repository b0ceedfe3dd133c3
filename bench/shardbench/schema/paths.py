"""Where shardbench's own files are."""

import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]


def bundled(relative: str) -> Path:
    """A file that ships with shardbench, named by its path in the checkout."""
    installed = PACKAGE / "_bundled"
    return (installed if installed.is_dir() else PACKAGE.parents[1]) / relative


def own_command() -> list[str]:
    """The command that starts this copy of shardbench."""
    runner = bundled("run_benchmark.sh")
    return [str(runner)] if runner.exists() else [sys.executable, "-m", "shardbench"]


def own_name() -> str:
    """The name by which a message should tell the user to start shardbench."""
    return "./run_benchmark.sh" if bundled("run_benchmark.sh").exists() else "shardbench"


def cache_dir() -> Path:
    """The per-user folder that holds environments."""
    if chosen := os.environ.get("SHARDBENCH_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardbench"


def cards_file() -> Path:
    """The file of the user's own GPU models."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "shardbench" / "cards.yaml"
    return Path(os.environ.get("SHARDBENCH_CARDS") or usual)
