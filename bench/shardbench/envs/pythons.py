"""Finds a Python of the version that an environment is pinned for."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


def _candidates(version: str) -> Iterator[str]:
    yield str(Path(sys.base_prefix) / "bin" / f"python{version}")
    for name in (f"python{version}", "python3"):
        if found := shutil.which(name):
            yield found
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    yield from map(str, sorted(pyenv.glob(f"versions/{version}.*/bin/python"), reverse=True))


def find_python(version: str) -> str | None:
    """Find a Python of this version. Candidates are run, since a pyenv shim on PATH may lead nowhere."""
    question = "import sys; print('%d.%d' % sys.version_info[:2], sys.executable)"
    for candidate in _candidates(version):
        try:
            answer = subprocess.run([candidate, "-c", question], capture_output=True, text=True, timeout=30).stdout
        except (OSError, subprocess.TimeoutExpired):
            continue
        found, _, executable = answer.strip().partition(" ")
        if found == version:
            return executable
    return None
