"""A rank's log: all that it did, in order, with what each piece of work was and no time for any."""

import ctypes
import enum
import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from virtual_gpu.costs.cost_model import Operand, Work
from virtual_gpu.costs.topology import Cluster

Action = enum.IntEnum(
    "Action",
    "HOST_WORKS LAUNCH_KERNEL CHARGE_KERNEL COPY_TO_DEVICE COPY_TO_HOST COLLECTIVE RECORD_EVENT STREAM_WAITS"
    " HOST_WAITS_FOR_EVENT POLL_EVENT HOST_WAITS_FOR_STREAM HOST_WAITS_FOR_DEVICE MARK REPLAY_GRAPH"
    " SEND_TO RECEIVE_FROM",
    start=0,
)
"""What an entry does. clock.h explains each."""

# The shim knows these by number: see shim.h.
_UNITS = "nothing python_call dispatch subclass malloc freed_byte mapped_page pinned_byte pageable_byte"
_LABELS = "kernel all_gather reduce_scatter all_reduce reduce broadcast gather all_to_all send recv send_recv"


class Entry(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("action", "stream", "work", "label")),
        ("amount", ctypes.c_double),
    )


class Communicator(NamedTuple):
    members: list[int]
    size: int  # NCCL makes one of two ranks for a send, and all that we know is the larger group that they are in


@dataclass
class WorkLog:
    """An entry refers to its work, its label and its communicator by their places in these lists."""

    rank: int = 0
    cluster: Cluster = field(default_factory=Cluster)
    works: list[Work] = field(default_factory=lambda: [("unit", name) for name in _UNITS.split()])
    labels: list[str] = field(default_factory=_LABELS.split)
    communicators: list[Communicator] = field(default_factory=list)
    entries: bytes = b""

    def save(self, path: Path) -> None:
        tables = vars(self) | {"cluster": vars(self.cluster), "works": list(map(_encoded, self.works)), "entries": None}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("tables.json", json.dumps(tables))
            archive.writestr("entries", self.entries)

    @classmethod
    def load(cls, path: Path) -> "WorkLog":
        with zipfile.ZipFile(path) as archive:
            tables, entries = json.loads(archive.read("tables.json")), archive.read("entries")
        works, communicators = map(_decoded, tables["works"]), (Communicator(*row) for row in tables["communicators"])
        return cls(tables["rank"], Cluster(**tables["cluster"]), [*works], tables["labels"], [*communicators], entries)


def _encoded(value: Any) -> Any:
    if isinstance(value, Operand):
        return value._asdict()
    return list(map(_encoded, value)) if isinstance(value, tuple) else value


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return Operand(*map(_decoded, value.values()))
    return tuple(map(_decoded, value)) if isinstance(value, list) else value
