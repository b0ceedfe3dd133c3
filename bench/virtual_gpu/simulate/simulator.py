"""Runs the ranks' logs side by side, and makes each collective wait for the ranks that take part in it.

A rank with no log is taken to do what the logged ones do, and so never to keep them waiting. A receive waits until
its bytes have been sent. A send does not wait for its receiver.
"""

import bisect
import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from virtual_gpu.costs.collectives import Pattern
from virtual_gpu.costs.cost_model import CostModel
from virtual_gpu.costs.draws import AS_MODELLED, Draw
from virtual_gpu.hooks.compiler import compiled, sources_in
from virtual_gpu.simulate.clock import Clock, Mark, Span, declare
from virtual_gpu.simulate.work_log import Action, Entry, WorkLog

_LIBRARY = "libvgpu-clock.so"


class Deadlock(Exception):
    """Ranks would wait for each other for ever."""


@functools.cache
def clock_library(cache: Path) -> Any:
    """Compiles clock.c into `cache`, once. In a process that has the shim, that serves as well."""
    return declare(ctypes.CDLL(str(compiled([_LIBRARY], sources_in(Path(__file__).parent), cache) / _LIBRARY)))


class Timeline:
    """A rank's log with its clock. After the simulation it says when each entry ran."""

    def __init__(self, log: WorkLog, model: CostModel, library: Any, draw: Draw = AS_MODELLED) -> None:
        count = len(log.entries) // ctypes.sizeof(Entry)
        self.log, self.entries, self.spans = log, (Entry * count).from_buffer_copy(log.entries), (Span * count)()
        self.position: int = 0
        self._clock = Clock(library, library.clock_create(), model, log.cluster, draw)
        weakref.finalize(self, library.clock_destroy, self._clock.handle)
        for number, work in enumerate(log.works):
            self._clock.set_work(number, work)
        for number, communicator in enumerate(log.communicators):
            self._clock.set_communicator(number, communicator.members)

    def run(self, stops: bytes | None) -> list[Entry] | None:
        """Run to the next collective that has messages, or whose communicator is set in `stops`.

        Returns that collective's messages, or None at the log's end.
        """
        messages: list[Entry] = []
        while True:
            place, at_any = (self.entries, self.position, len(self.entries)), b"\1" * len(self.log.communicators)
            self.position = self._clock.library.clock_run(
                self._clock.handle, *place, at_any if messages else stops, self.spans
            )
            if self.position == len(self.entries):
                return None
            if self.entries[self.position].action == Action.COLLECTIVE:
                return messages
            messages.append(self.entries[self.position])
            self.position += 1

    def ready_s(self) -> float:
        return float(self._clock.library.clock_ready_s(self._clock.handle, ctypes.byref(self.entries[self.position])))

    def run_collective(self, peers_ready_s: float) -> None:
        entry = ctypes.byref(self.entries[self.position])
        self.spans[self.position] = self._clock.library.clock_advance(self._clock.handle, entry, peers_ready_s)
        self.position += 1

    @functools.cached_property
    def mark_positions(self) -> list[int]:
        actions = memoryview(self.log.entries).cast("i")[:: ctypes.sizeof(Entry) // ctypes.sizeof(ctypes.c_int32)]
        mark = int(Action.MARK)
        return [position for position, action in enumerate(actions) if action == mark]

    def marks(self, first: int, last: int) -> list[Mark]:
        labels = (self.entries[position].label for position in self.mark_positions[first : last + 1])
        return [self._clock.mark(number, self.log.labels[label]) for number, label in enumerate(labels, first)]

    @property
    def changed_polls(self) -> int:
        """How often the rank, asking whether an event had finished, would now have had the other answer."""
        return int(self._clock.library.clock_changed_polls(self._clock.handle))


class _Link:
    """The bytes that one rank sends to another, in order."""

    def __init__(self) -> None:
        self.received = 0.0
        self._sent, self._times_s = [0.0], [0.0]  # the total after each send, and when that began

    def send(self, size: float, time_s: float) -> None:
        self._sent.append(self._sent[-1] + size)
        self._times_s.append(time_s)

    def sent_by_s(self) -> float | None:
        """When all that the receiver has asked for was under way, or None if it is not yet."""
        return self._times_s[bisect.bisect_left(self._sent, self.received)] if self.received <= self._sent[-1] else None


_Links = dict[tuple[int, int], _Link]  # by sender and receiver


class _Waiting:
    """A rank at a collective, with the logged ranks that it still needs."""

    def __init__(self, timeline: Timeline, messages: list[Entry], logged: set[int], links: _Links) -> None:
        log, entry = timeline.log, timeline.entries[timeline.position]
        communicator = log.communicators[number := entry.work // len(Pattern)]
        self.timeline, self.rank, self.name = timeline, log.rank, log.labels[entry.label]
        self.ready_s = self.peers_ready_s = timeline.ready_s()
        # Every rank makes the communicators of one group in the same order.
        self.call = communicator.members, log.communicators[:number].count(communicator), self.name
        is_between_two = bool(messages) or entry.work % len(Pattern) == Pattern.SEND
        self.members = set() if is_between_two else logged.intersection(communicator.members) - {self.rank}
        self.senders = {each.work for each in messages if each.action == Action.RECEIVE_FROM} & logged
        for message in messages:
            if message.action == Action.SEND_TO:
                links[self.rank, message.work].send(message.amount, self.ready_s)
            else:
                links[message.work, self.rank].received += message.amount

    def meet(self, others: dict[int, "_Waiting"]) -> None:
        for other in [others[rank] for rank in self.members if rank in others]:
            if other.call == self.call and self.rank in other.members:
                self.members.remove(other.rank)
                other.members.remove(self.rank)
                self.peers_ready_s = max(self.peers_ready_s, other.ready_s)
                other.peers_ready_s = max(other.peers_ready_s, self.ready_s)

    def can_go_on(self, links: _Links) -> bool:
        for sender in list(self.senders):
            if (sent_s := links[sender, self.rank].sent_by_s()) is not None:
                self.senders.remove(sender)
                self.peers_ready_s = max(self.peers_ready_s, sent_s)
        return not (self.members or self.senders)


def _stuck(waiting: dict[int, _Waiting], ranks: set[int]) -> Iterator[str]:
    for rank in sorted(ranks):
        if each := waiting.get(rank):
            peers = ", ".join(map(str, sorted(each.members | each.senders)))
            yield f"rank {rank} waits in {each.name} for rank {peers}"
        else:
            yield f"rank {rank} has ended"


def simulate(logs: Sequence[WorkLog], model: CostModel, library: Any, draw: Draw = AS_MODELLED) -> list[Timeline]:
    """A timeline for each log. `library` is from `clock_library`."""
    timelines = [Timeline(log, model, library, draw) for log in logs]
    logged, running, waiting = {log.rank for log in logs}, timelines, dict[int, _Waiting]()
    links: _Links = defaultdict(_Link)
    # A collective that no other logged rank takes part in has nobody to wait for.
    stops = {log.rank: bytes(len(logged.intersection(each.members)) > 1 for each in log.communicators) for log in logs}
    while running:
        for timeline in running:
            if (messages := timeline.run(stops[timeline.log.rank] if logs[1:] else None)) is not None:
                waiting[timeline.log.rank] = _Waiting(timeline, messages, logged, links)
                waiting[timeline.log.rank].meet(waiting)
        released = [waiting.pop(rank) for rank, each in list(waiting.items()) if each.can_go_on(links)]
        for each in released:
            each.timeline.run_collective(each.peers_ready_s)
        running = [each.timeline for each in released]
    if waiting:
        raise Deadlock("; ".join(_stuck(waiting, logged)))
    return timelines
