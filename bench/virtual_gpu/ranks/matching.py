"""Matches the collectives and messages of the ranks that run, and finds deadlocks. It has no torch and no processes.

A rank that does not run is taken to do what the last running rank of its group does, so nobody waits for it.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

MOST_RANKS = 10  # eight stages and a few more. Each is a process of up to a gigabyte

Question = tuple[int, ...]
Wishes = tuple[bool, ...]


class Call(NamedTuple):
    """A collective or a receive, and where in the program it was made."""

    name: str
    elements: int | None  # None where the ranks need not agree on it
    line: str
    step: int | None = None
    phase: str | None = None

    def __str__(self) -> str:
        size = "" if self.elements is None else f" of {self.elements:,} element{'s' * (self.elements != 1)}"
        return f"{self.name}{size}" + (f" at {self.line}" if self.line else "")


class Halt(NamedTuple):
    """The answer to a rank that cannot go on."""

    why: Literal["deadlock", "another rank stopped", "not needed"]
    reason: str = ""
    rank: int | None = None  # of a deadlock: the first rank that waits, and its call
    call: Call | None = None


@dataclass
class _Collective:
    members: list[int]
    calls: dict[int, Call] = field(default_factory=dict)
    values: dict[int, Any] = field(default_factory=dict)
    is_done: bool = False  # a rank that is started later gets the values that the others got


class _Wait(NamedTuple):
    kind: Literal["collective", "message", "vote", "end"]
    key: Any = None
    call: Call | None = None
    needs_the_sender: bool = False


class Matcher:
    """Each method is something that a rank does. A rank that waits finds its answer in `answers`, sooner or later."""

    def __init__(self, start_rank: Callable[[int], None]) -> None:
        self.running = {0}
        self.in_the_pipeline = {0}
        self.answers: list[tuple[int, Any]] = []
        self._start_rank, self._may_start_more = start_rank, True
        self._ended: set[int] = set()
        self._has_stopped, self._deadlock = False, list[Halt]()
        self._waits: dict[int, _Wait] = {}
        self._collectives: dict[tuple[str, int], _Collective] = {}
        self._counts: Counter[tuple[str, int]] = Counter()  # of collectives, by group and rank
        self._messages: dict[tuple[str, int, int], deque[Any]] = defaultdict(deque)  # by group, sender and receiver
        self._sends_to, self._receives_from = defaultdict[int, set[int]](set), defaultdict[int, set[int]](set)
        self._started = {0}

    def start(self, rank: int, beyond_the_limit: bool = False) -> None:
        has_room = beyond_the_limit or len(self._started) < MOST_RANKS
        if self._may_start_more and rank not in self._started and has_room:
            self._started.add(rank)
            self.running.add(rank)
            self._start_rank(rank)

    def collective(self, rank: int, group: str, members: list[int], call: Call, value: Any, waits: bool) -> None:
        """The answer is the value of each running member."""
        key = group, self._counts[group, rank]
        self._counts[group, rank] += 1
        collective = self._collectives.setdefault(key, _Collective(members))
        for other, theirs in collective.calls.items():
            if theirs[:2] != call[:2] and other in self.running and not collective.is_done:
                self._declare_deadlock({other: theirs, rank: call})
        collective.calls[rank] = call
        if not collective.is_done:
            collective.values[rank] = value
        if waits:
            self._waits[rank] = _Wait("collective", key, call)
        if self._is_complete(collective):
            self._settle()
            if not self._may_start_more:
                del self._collectives[key]

    def send(self, rank: int, group: str, peer: int, value: Any) -> None:
        """A `value` of None only shows that the ranks talk, and is not queued."""
        if value is not None and (peer in self.running or self._may_start_more):
            self._messages[group, rank, peer].append(value)
        self._sends_to[rank].add(peer)
        self._follow_the_pipeline()

    def expect(self, rank: int, peer: int) -> None:
        self._receives_from[rank].add(peer)
        self._follow_the_pipeline()

    def _follow_the_pipeline(self) -> None:
        """Start each next stage. Stages talk both ways, which the ranks of a ring do not."""
        while stages := {
            peer for rank in self.in_the_pipeline for peer in self._sends_to[rank] & self._receives_from[rank]
        }.difference(self.in_the_pipeline):
            self.in_the_pipeline |= stages
            for stage in sorted(stages):
                self.start(stage)

    def receive(self, rank: int, group: str, peer: int, call: Call) -> None:
        """The answer is the message, or None if its sender does not run.

        A rank outside rank 0's pipeline that has sent nothing yet waits all the same, since that may yet reach it.
        """
        needs_the_sender = rank not in self.in_the_pipeline and not self._sends_to[rank] - {peer}
        self._waits[rank] = _Wait("message", (group, peer, rank), call, needs_the_sender)

    def vote(self, rank: int, question: Question, wishes: Wishes) -> None:
        """The answer has each wish that any rank has, or is None if the ranks do not all come to this question."""
        self._waits[rank] = _Wait("vote", (question, wishes))

    def end(self, rank: int, stopped: bool, waits: bool) -> None:
        """The rank's program has ended, or has been `stopped` short. If it `waits`, it is for all the others to."""
        self._ended.add(rank)
        self._has_stopped |= stopped
        self._waits.pop(rank, None)
        if waits:
            self._waits[rank] = _Wait("end")

    def leave(self, rank: int) -> None:
        """The others go on as if this rank had never run."""
        self.running.discard(rank)
        self._waits.pop(rank, None)

    def has_ended(self, rank: int) -> bool:
        return rank in self._ended or rank not in self.running

    def take_answers(self) -> list[tuple[int, Any]]:
        self._settle()
        answers, self.answers = self.answers, []
        return answers

    def _is_complete(self, collective: _Collective) -> bool:
        return all(rank in collective.calls for rank in self.running if rank in collective.members)

    def _answer(self, rank: int, answer: Any) -> None:
        del self._waits[rank]
        self.answers.append((rank, answer))

    def _settle(self) -> None:
        for rank, wait in list(self._waits.items()):
            if self._deadlock:
                self._answer(rank, self._deadlock[0])
            elif wait.kind == "collective" and self._is_complete(collective := self._collectives[wait.key]):
                collective.is_done = True
                self._answer(rank, collective.values)
            elif wait.kind == "message" and self._messages[wait.key]:
                self._answer(rank, self._messages[wait.key].popleft())
            elif wait.kind == "message" and wait.key[1] not in self.running and not wait.needs_the_sender:
                self._answer(rank, None)
        if self._waits and self.running <= self._waits.keys() | self._ended:
            self._release_someone()

    def _release_someone(self) -> None:
        """Every rank waits or has ended. A vote gives way first, so that only the program's own calls deadlock."""
        votes = {rank: wait.key for rank, wait in self._waits.items() if wait.kind == "vote"}
        stuck = {rank: wait.call for rank, wait in self._waits.items() if wait.call}
        orphans = [rank for rank in stuck if self._waits[rank].needs_the_sender]
        orphans = [rank for rank in orphans if self._waits[rank].key[1] not in self.running]
        if self._has_stopped:
            for rank, wait in list(self._waits.items()):
                if wait.kind != "end" or not (votes or stuck):
                    self._answer(rank, None if wait.kind == "end" else Halt("another rank stopped"))
        elif orphans:
            if not self._start_ranks_towards(self._waits[orphans[0]].key[1]):
                self._answer(orphans[0], Halt("not needed"))
                self.leave(orphans[0])
                self._settle()
        elif votes:
            self._count(votes)
        elif unmatched := self._unmatched() | stuck:
            self._declare_deadlock(unmatched)
            self._settle()
        else:
            for rank in list(self._waits):
                self._answer(rank, None)

    def _start_ranks_towards(self, sender: int) -> bool:
        """Start a `sender` that is waited for, if it may be a stage of rank 0's pipeline. Stages are evenly spaced."""
        before, spacing = len(self.running), min(self._sends_to[0], default=0)
        if spacing and sender % spacing == 0:
            self.start(sender)
        return len(self.running) > before

    def _count(self, votes: dict[int, tuple[Question, Wishes]]) -> None:
        earliest = min(question for question, _ in votes.values())
        voters = {rank: wishes for rank, (question, wishes) in votes.items() if question == earliest}
        is_unanimous = voters.keys() == self.running
        self._may_start_more &= not is_unanimous  # a later rank could not skip what these have skipped
        for rank in voters:
            self._answer(rank, tuple(map(any, zip(*voters.values(), strict=True))) if is_unanimous else None)

    def _unmatched(self) -> dict[int, Call]:
        """Each rank's first collective that a running member never joined."""
        incomplete = [each for each in self._collectives.values() if not self._is_complete(each)]
        return {
            rank: call for each in reversed(incomplete) for rank, call in each.calls.items() if rank in self.running
        }

    def _declare_deadlock(self, calls: dict[int, Call]) -> None:
        sides = [f"rank {rank} waits in {calls[rank]}" for rank in sorted(calls)]
        if len(calls) == 1:
            sides += [f"rank {rank} has ended" for rank in sorted(self._ended & self.running - calls.keys())]
        self._deadlock.append(Halt("deadlock", ", while ".join(sides), min(calls), calls[min(calls)]))
