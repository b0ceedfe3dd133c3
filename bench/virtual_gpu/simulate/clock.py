"""Python's handle on clock.c, which gives it the costs of one GPU model and cluster."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from virtual_gpu.costs import collectives, cost_model
from virtual_gpu.costs.collectives import Pattern
from virtual_gpu.costs.cost_model import Cause, CostModel, Work
from virtual_gpu.costs.draws import AS_MODELLED, Draw
from virtual_gpu.costs.topology import Cluster, Group

_PRICED_SIZES = [2**power for power in range(41)]  # as in clock.h, which interpolates between them


class Mark(NamedTuple):
    """A named point in a log, such as the start of a phase."""

    number: int
    name: str
    stream: list[float]  # when the stream got there, as the seconds that each `Cause` put on the critical path
    host_s: float
    kernels_s: float  # what the default stream's kernels until then would take with nothing to wait for


class _Moment(ctypes.Structure):
    _fields_ = (("by", ctypes.c_double * len(Cause)),)


class _Reading(ctypes.Structure):
    _fields_ = (("stream", _Moment), ("host_s", ctypes.c_double), ("kernels_s", ctypes.c_double))


class Span(ctypes.Structure):
    _fields_ = (("start_s", ctypes.c_double), ("seconds", ctypes.c_double))


def declare(library: Any) -> Any:
    """Tell ctypes the types of clock.c's functions, in the shim or in the simulator's own library."""
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    library.clock_create.restype = pointer
    library.clock_host.restype = _Moment
    library.clock_mark.restype, library.clock_ready_s.restype = _Reading, ctypes.c_double
    library.clock_set_cost.argtypes = [pointer, ctypes.c_int, ctypes.c_int, ctypes.c_double]
    library.clock_advance.argtypes, library.clock_advance.restype = [pointer, pointer, ctypes.c_double], Span
    library.clock_run.argtypes, library.clock_run.restype = [pointer, pointer, size, size, pointer, pointer], size
    return library


def _doubles(*values: float) -> Any:
    return (ctypes.c_double * len(values))(*values)


@functools.lru_cache(256)
def _price(model: CostModel, group: Group, pattern: Pattern, draw: Draw) -> Any:
    card = model.card
    times = (
        max(cost_model.KERNEL_S, draw.links * collectives.seconds(card, pattern, group, size)) for size in _PRICED_SIZES
    )
    taken = draw.overlap * collectives.multiprocessors_frac(card, group)
    return _doubles(collectives.takes_only_the_network(group), taken, *times)


class Clock:
    def __init__(
        self, library: Any, address: int, model: CostModel, cluster: Cluster, draw: Draw = AS_MODELLED
    ) -> None:
        self._draw = draw
        self.library, self.handle, self._model, self._cluster = library, ctypes.c_void_p(address), model, cluster
        launch_s = draw.host * (1 - cost_model.DISPATCH_FRAC) * model.card.operator_us / 1e6
        lag_frac = cost_model.slowest_card_lag(cluster.ranks)
        library.clock_set_constants(
            self.handle, _doubles(launch_s, cost_model.KERNEL_S, cost_model.QUEUE_DEPTH, lag_frac)
        )

    def set_work(self, number: int, work: Work) -> None:
        self.library.clock_set_cost(self.handle, number, *self._draw.applied_to(work, self._model.cost_of(work)))

    def set_communicator(self, number: int, members: Sequence[int]) -> None:
        group = self._cluster.group(members)
        for pattern in Pattern:
            self.library.clock_set_price(
                self.handle, number * len(Pattern) + pattern, _price(self._model, group, pattern, self._draw)
            )

    def mark(self, number: int, name: str) -> Mark:
        reading = self.library.clock_mark(self.handle, number)
        return Mark(number, name, list(reading.stream.by), reading.host_s, reading.kernels_s)
