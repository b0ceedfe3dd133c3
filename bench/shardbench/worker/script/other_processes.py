"""Counts the processes that share a rank's virtual GPU, such as one that runs a teacher or a reward model.

Each has a clock and an allocator of its own, so it leaves their readings in a file, where the rank finds them.
"""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import torch

from shardbench.schema.json_files import read_json, write_json
from virtual_gpu.native import runtime


class Usage(NamedTuple):
    seconds: float
    peak_allocated_bytes: int
    peak_reserved_bytes: int


def _folder() -> Path:
    return Path(os.environ["SHARDBENCH_SITE"])


def publish_usage() -> None:
    """Write this process's usage. Call this whenever a result leaves the GPU, before another process can have it."""
    usage = Usage(sum(runtime.now()), torch.cuda.max_memory_allocated(0), torch.cuda.max_memory_reserved(0))
    write_json(_folder() / f"usage-{os.getpid()}", usage)


class OtherProcesses:
    def __init__(self) -> None:
        self.running: list[Usage] = []
        self._charged_s: dict[Path, float] = {}

    def new_seconds(self) -> float:
        """The GPU seconds that the other processes have used since the last call."""
        self.running, seconds = [], 0.0
        for path in _folder().glob("usage-*"):
            pid = int(path.name.removeprefix("usage-"))
            with contextlib.suppress(FileNotFoundError):
                if pid != os.getpid() and (usage := Usage(*read_json(path))).peak_reserved_bytes:
                    seconds += usage.seconds - self._charged_s.get(path, 0)
                    self._charged_s[path] = usage.seconds
                    self.running += [usage] if Path(f"/proc/{pid}").exists() else []
        return seconds
