"""Calls into the shim, which was loaded as this process started."""

import ctypes
import functools
import itertools
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from virtual_gpu import CannotPredict
from virtual_gpu.costs.cost_model import CostModel, Work
from virtual_gpu.costs.topology import Cluster
from virtual_gpu.simulate.clock import Clock, Mark, declare
from virtual_gpu.simulate.work_log import Action, Communicator, Entry, WorkLog

NO_WORK, DISPATCH, SUBCLASS = 0, 2, 3  # of shim.h's works

_log = WorkLog()  # its tables. The shim has its entries
_work_numbers = {work: number for number, work in enumerate(_log.works)}
_label_numbers = {label: number for number, label in enumerate(_log.labels)}
_clocks: list[Clock] = []  # the last is in use
_held: list[object] = []  # what the shim has only the address of
_joining: list[int] = []
_tables = threading.RLock()


@functools.cache
def library() -> Any:
    """Raises AttributeError if a real driver is loaded in the shim's place."""
    loaded: Any = ctypes.PyDLL("libcuda.so.1")  # no call blocks, so the interpreter's lock is kept
    loaded.clock_set_cost, loaded.clock_set_price = loaded.vgpu_set_cost, loaded.vgpu_set_price  # which take its lock
    declare(loaded)
    loaded.vgpu_charge.argtypes = loaded.vgpu_host_works.argtypes = [ctypes.c_int, ctypes.c_double]
    loaded.vgpu_message.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_double]
    loaded.vgpu_launch.argtypes, loaded.vgpu_mark.argtypes = [ctypes.c_void_p], [ctypes.c_void_p, ctypes.c_int]
    loaded.vgpu_pinned_bytes.restype = loaded.vgpu_held_bytes.restype = ctypes.c_size_t
    loaded.vgpu_copy_log.restype, loaded.vgpu_done_s.restype = ctypes.c_size_t, ctypes.c_double
    loaded.vgpu_unknown_call.restype = loaded.vgpu_uncosted_library.restype = ctypes.c_char_p
    loaded.vgpu_outside_bytes.restype = ctypes.c_size_t
    loaded.vgpu_clock.restype = ctypes.c_void_p
    loaded.vgpu_now.restype = loaded.clock_host.restype
    return loaded


def begin(model: CostModel, cluster: Cluster, rank: int = 0) -> None:
    """Give the shim its costs. Call it again when a program's first process group has shown the cluster."""
    _log.rank, _log.cluster = rank, cluster
    _clocks.append(Clock(library(), library().vgpu_clock(), model, cluster))
    for number, work in enumerate(_log.works):
        _clocks[-1].set_work(number, work)
    _held.append(add_communicator := ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(_add_communicator))
    ctypes.c_void_p.in_dll(library(), "vgpu_add_communicator").value = ctypes.cast(
        add_communicator, ctypes.c_void_p
    ).value
    card = model.card
    os.environ["VGPU_DRIVER_MIB"] = str(int(min(card.driver_mib, card.context_mib)))
    for name, mib in (("context", card.context_mib), ("communicator", card.communicator_mib or 0)):
        ctypes.c_size_t.in_dll(library(), f"vgpu_{name}_bytes").value = int(mib * 2**20)


def outside_bytes() -> int:
    """What the driver, the context and the NCCL communicators that have been used hold beside torch's allocator."""
    return int(library().vgpu_outside_bytes())


def _add_communicator(ranks: int) -> int:
    """Two ranks of a larger group are a pair that sends and receives, and are priced as any hop of that group."""
    world = _log.cluster.ranks
    named = _joining if ranks in (len(_joining), 2) and ranks < world else []
    _log.communicators.append(Communicator(list(named or range(world if ranks == 2 else ranks)), ranks))
    _clocks[-1].set_communicator(len(_log.communicators) - 1, _log.communicators[-1].members)
    next_group([])
    return len(_log.communicators) - 1


def next_group(members: Sequence[int]) -> None:
    """Names the ranks of the communicator that is about to be made, which NCCL is never told."""
    _joining[:] = members
    library().vgpu_next_group(len(members))


def number_of(work: Work) -> int:
    """The number under which the log refers to a piece of work."""
    if (number := _work_numbers.get(work)) is None:
        with _tables:
            _clocks[-1].set_work(number := len(_log.works), work)
            _log.works.append(work)
            _work_numbers[work] = number
    return number


def label_number(label: str) -> int:
    if (number := _label_numbers.get(label)) is None:
        with _tables:
            _label_numbers[label] = number = len(_log.labels)
            _log.labels.append(label)
    return number


def label(name: str = "kernel") -> None:
    """Names the kernels that this thread launches from now on."""
    library().vgpu_label(label_number(name))


def host_works(work: Work, amount: float = 1) -> None:
    library().vgpu_host_works(number_of(work), amount)


def log_message(sends: bool, peer: int, size: int) -> None:
    """Name the rank at the other end of a send or receive that is about to be launched. NCCL is not always told."""
    library().vgpu_message(Action.SEND_TO if sends else Action.RECEIVE_FROM, peer, size)


def now() -> list[float]:
    """The host's time, as the seconds that each `Cause` has put on the critical path."""
    return list(library().vgpu_now().by)


def done_s() -> float:
    """The time at which the host and the default stream will have done all their work so far."""
    return float(library().vgpu_done_s())


def mark(name: str) -> Mark:
    """Log a named point on the current stream. It takes no time."""
    stream = sys.modules["torch"].cuda.current_stream().cuda_stream
    return _clocks[-1].mark(library().vgpu_mark(stream, label_number(name)), name)


def log_so_far() -> WorkLog:
    entries = ctypes.c_void_p()
    count = library().vgpu_copy_log(ctypes.byref(entries))
    copied = ctypes.string_at(entries, count * ctypes.sizeof(Entry))
    library().free(entries)
    return replace(_log, entries=copied)


def save_log(path: Path) -> None:
    """The file appears whole, since another rank may be waiting to read it."""
    log_so_far().save(partial := path.with_name(f".{path.name}"))
    partial.replace(path)


def latest_unknown() -> ctypes.c_char_p:
    """The shim's own variable, which is cheap enough to read after every operator."""
    return ctypes.c_char_p.in_dll(library(), "vgpu_latest_unknown")


def refusal(what: str) -> CannotPredict:
    """An error to raise. It also counts as an unknown call, in case the program swallows it."""
    _held.append(text := what.encode())
    library().unknown_call(text)
    library().cudaGetLastError()
    return CannotPredict(f"the virtual GPU does not know {what}")


def uncosted_libraries() -> list[str]:
    """The files of extensions that have launched kernels outside any operator."""
    names = map(library().vgpu_uncosted_library, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def unknown_call() -> str | None:
    name: bytes | None = library().vgpu_unknown_call()
    return name.decode() if name else None
