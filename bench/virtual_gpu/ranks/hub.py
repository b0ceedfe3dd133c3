"""Connects the ranks' processes to one matcher, which runs in a thread of the process that launches them."""

import contextlib
import os
import secrets
import socket
import struct
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from virtual_gpu.ranks.matching import Matcher

HUB_VARIABLE, RANK_VARIABLE = "VGPU_HUB", "VGPU_RANK"
_LOOK_S = 0.2
_CREDENTIALS = struct.Struct("iII")  # a process's id, user and group
_waiting_for_a_hub: list[Callable[[], None]] = []

ExitStatus = Callable[[], int | None]


def own_rank() -> int:
    """The rank that a hub has started this process as, or 0."""
    return int(os.environ.get(RANK_VARIABLE, 0))


def when_a_hub_runs(join: Callable[[], None]) -> None:
    """Call `join` now if a hub has launched this process, or else when this process starts one."""
    if HUB_VARIABLE in os.environ:
        join()
    else:
        _waiting_for_a_hub.append(join)


class Hub:
    """Besides matching calls, it passes each rank's latest report to rank 0."""

    def __init__(self, start_rank: Callable[[int], ExitStatus], ranks: list[int], starts_rank_0: bool = False) -> None:
        """Start `ranks` beside rank 0, which by default the caller starts. `start_rank` must set `RANK_VARIABLE`."""
        os.environ[HUB_VARIABLE] = name = f"virtual-gpu-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{name}")
        self._listener.listen()
        self._connections: list[Connection] = []
        self._of_rank: dict[int, Connection] = {}
        self._exit_status: dict[int, ExitStatus] = {}
        self._reports: dict[int, dict[str, Any]] = {}  # those that rank 0 has not had yet
        self._stages: set[int] = set()
        self._matcher = Matcher(lambda rank: self._exit_status.update({rank: start_rank(rank)}))
        if starts_rank_0:
            start_rank(0)
        for rank in ranks:
            self._matcher.start(rank, beyond_the_limit=True)
        threading.Thread(target=self._serve, daemon=True).start()
        while _waiting_for_a_hub:
            _waiting_for_a_hub.pop()()

    def _serve(self) -> None:
        try:
            self._serve_for_ever()
        except Exception:  # every rank would wait for an answer
            traceback.print_exc()
            os._exit(1)

    def _serve_for_ever(self) -> None:
        while True:
            exited = {rank: status for rank, poll in self._exit_status.items() if (status := poll()) is not None}
            ready = wait([self._listener, *self._connections], 0 if exited else _LOOK_S)
            for source in ready:
                self._accept() if source is self._listener else self._read(source)
            for rank, status in exited.items() if not ready else ():  # only now has all that they said been read
                self._note_exit(rank, status)
            self._send_answers()

    def _accept(self) -> None:
        """Messages are pickled, so only this user's processes are let in."""
        with self._listener.accept()[0] as caller:
            _, user, _ = _CREDENTIALS.unpack(
                caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            )
            if user == os.getuid():
                self._connections.append(Connection(caller.detach()))

    def _read(self, connection: Any) -> None:
        try:
            rank, action, arguments = connection.recv()
        except (EOFError, OSError):
            self._connections.remove(connection)
            return
        self._of_rank[rank] = connection
        if action == "report":
            self._reports.setdefault(rank, {}).update(*arguments)
        else:
            getattr(self._matcher, action)(rank, *arguments)

    def _note_exit(self, rank: int, status: int) -> None:
        del self._exit_status[rank]
        if self._matcher.has_ended(rank):
            return
        if status:
            self._reports.setdefault(rank, {})["dropped"] = f"its process ended with status {status}"
            self._matcher.leave(rank)
        else:
            self._matcher.end(rank, stopped=False, waits=False)

    def _send_answers(self) -> None:
        for rank, answer in self._matcher.take_answers():
            reports: dict[int, dict[str, Any]] = {}
            if rank == 0:
                for stage in (self._matcher.in_the_pipeline & self._matcher.running) - self._stages - {0}:
                    self._stages.add(stage)
                    self._reports.setdefault(stage, {})["is_a_stage"] = True
                reports, self._reports = self._reports, {}
            with contextlib.suppress(OSError):
                self._of_rank[rank].send((answer, reports))


class HubClient:
    """A rank's connection to the hub. An action is a method of `Matcher`, or `report`."""

    def __init__(self) -> None:
        self.on_reports: Callable[[dict[int, dict[str, Any]]], None] = lambda reports: None
        self._rank, self._name = own_rank(), os.environ[HUB_VARIABLE]
        self._connection: Connection | None = None

    def tell(self, action: str, *arguments: Any) -> None:
        if not self._connection:
            own = socket.socket(socket.AF_UNIX)
            own.setblocking(True)  # whatever default timeout the program has set
            own.connect(f"\0{self._name}")
            self._connection = Connection(own.detach())
        self._connection.send((self._rank, action, arguments))

    def ask(self, action: str, *arguments: Any) -> Any:
        self.tell(action, *arguments)
        assert self._connection
        answer, reports = self._connection.recv()
        if reports:
            self.on_reports(reports)
        return answer
