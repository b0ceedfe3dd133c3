"""Calls into the shim, which was loaded as this process started."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from virtual_gpu import CannotPredict, collectives
from virtual_gpu import cost_model as costs
from virtual_gpu.collectives import Pattern
from virtual_gpu.cost_model import Cause, CostModel
from virtual_gpu.topology import Cluster

_PRICED_SIZES = [2**power for power in range(41)]  # as in shim.h, which interpolates
_DOUBLES = ctypes.POINTER(ctypes.c_double)
_callbacks: list[object] = []  # the shim keeps only their addresses
_joining: list[int] = []


@functools.cache
def library() -> Any:
    """Raises AttributeError if a real driver is loaded in the shim's place."""
    loaded = ctypes.PyDLL("libcuda.so.1")  # no call blocks, so the interpreter's lock is kept
    loaded.vgpu_charge.argtypes = loaded.vgpu_host_works.argtypes = [ctypes.c_int, ctypes.c_double]
    loaded.vgpu_dispatch.argtypes = [ctypes.c_double]
    loaded.vgpu_launch.argtypes = [ctypes.c_void_p]
    loaded.vgpu_pinned_bytes.restype = ctypes.c_size_t
    loaded.vgpu_unknown_call.restype = loaded.vgpu_uncosted_library.restype = ctypes.c_char_p
    return loaded


def begin(model: CostModel, cluster: Cluster) -> None:
    """It may be called again. A communicator keeps the prices of the cluster in which it was made."""
    card = model.card

    def price(ranks: int, pattern: int, out: Any) -> None:
        """Two ranks of a larger group are a pair that sends and receives, and are priced as any hop of it."""
        named = _joining if ranks in (len(_joining), 2) and ranks < cluster.ranks else []
        group = cluster.group(named or range(cluster.ranks if ranks == 2 else ranks))
        times = (max(costs.KERNEL_S, collectives.seconds(card, Pattern(pattern), group, n)) for n in _PRICED_SIZES)
        sharing = collectives.takes_only_the_network(group), collectives.multiprocessors_frac(card, group)
        for place, value in enumerate((*sharing, *times)):
            out[place] = value
        if pattern == max(Pattern):
            next_group([])

    on_the_host = (frac * card.operator_us / 1e6 for frac in (costs.CALL_FRAC, 1 - costs.DISPATCH_FRAC))
    launching = *on_the_host, costs.KERNEL_S, costs.QUEUE_DEPTH
    allocating = costs.MAP_S, costs.MALLOC_S, costs.FREE_S_PER_BYTE
    copying = model.host_link_bytes_per_s, costs.PAGEABLE_FRAC
    constants = card.outside_mib * 2**20, *launching, *allocating, *copying, costs.slowest_card_lag(cluster.ranks)
    _callbacks.append(ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int, _DOUBLES)(price))
    library().vgpu_begin((ctypes.c_double * len(constants))(*constants), _callbacks[-1])


def next_group(members: Sequence[int]) -> None:
    """Names the ranks of the communicator that is about to be made, which NCCL is never told."""
    _joining[:] = members
    library().vgpu_next_group(len(members))


def now() -> list[float]:
    """The host's time, as the seconds that each `Cause` has put on the critical path."""
    moment = (ctypes.c_double * len(Cause))()
    library().vgpu_now(moment)
    return list(moment)


def kernel_seconds() -> float:
    """Of all that has been launched on the default stream, on the slowest card and with nothing to wait for."""
    return ctypes.c_double.in_dll(library(), "vgpu_kernels_s").value


def default_stream_free() -> list[float]:
    """When it has done all that was launched on it, in the form of `now`."""
    moment = (ctypes.c_double * len(Cause))()
    library().cudaEventRecord(moment, None)
    return list(moment)


def event_moment(event: Any) -> list[float]:
    """When a recorded `torch.cuda.Event` finishes, in the form of `now`."""
    if not event.cuda_event:
        raise ValueError("this event has not been recorded")
    return list((ctypes.c_double * len(Cause)).from_address(event.cuda_event))


def latest_unknown() -> ctypes.c_char_p:
    """The shim's own variable, which is cheap enough to read after every operator."""
    return ctypes.c_char_p.in_dll(library(), "vgpu_latest_unknown")


def refusal(what: str) -> CannotPredict:
    """An error to raise. It also counts as an unknown call, in case the program swallows it."""
    _callbacks.append(text := what.encode())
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
