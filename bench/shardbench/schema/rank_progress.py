"""Where each rank is, kept outside its process so that it can be read after a kill or during a hang."""

import hashlib
import mmap
import os
import struct
from pathlib import Path
from typing import Any

from shardbench.schema.records import JOB_PHASES, PHASES

_PHASES = (*JOB_PHASES, "barrier", *PHASES, "probes")  # the last is reading the counters, after a step
_LAYOUT = struct.Struct("qqq")  # moves so far, step, phase


def _stem(trial: Path) -> str:
    return f"at-{hashlib.sha256(os.fsencode(trial)).hexdigest()[:16]}"


class RankProgress:
    """A rank's step and phase. An update is one write to shared memory, so it is cheap enough for a timed step."""

    def __init__(self, trial: Path, rank: int) -> None:
        self.step: int | None = None
        self.phase, self._moves = "setup", 0
        self._shared: bytearray | mmap.mmap = bytearray(_LAYOUT.pack(0, -1, 0))
        if scratch := os.environ.get("SHARDBENCH_SCRATCH"):  # under the user's own torchrun, nobody would read it
            with (Path(scratch) / f"{_stem(trial)}.{rank}").open("w+b", buffering=0) as file:
                file.write(self._shared)
                self._shared = mmap.mmap(file.fileno(), _LAYOUT.size)

    def enter(self, phase: str) -> None:
        self.phase, self._moves = phase, self._moves + 1
        _LAYOUT.pack_into(self._shared, 0, self._moves, -1 if self.step is None else self.step, _PHASES.index(phase))


def collect(scratch: Path, trial: Path) -> dict[str, dict[str, Any]]:
    """Read each rank's last position, and remove its file."""
    found = {}
    for path in scratch.glob(f"{_stem(trial)}.*"):
        if len(data := path.read_bytes()) == _LAYOUT.size:
            moves, step, phase = _LAYOUT.unpack(data)
            found[path.suffix[1:]] = {"moves": moves, "step": None if step < 0 else step, "phase": _PHASES[phase]}
        path.unlink()
    return found
