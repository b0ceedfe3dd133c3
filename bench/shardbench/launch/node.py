"""One node of a cluster. It answers the controller's requests, a JSON line each way, and works as a local run does."""

import contextlib
import json
import os
import shutil
import socket
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console

from shardbench.launch.cluster import EXPLAINED
from shardbench.launch.launcher import Job
from shardbench.launch.local import LocalLauncher
from shardbench.launch.slurm import RENDEZVOUS
from shardbench.schema.errors import BadInput
from shardbench.schema.settings import Settings
from shardbench.store.mirror import Changes, Mirror
from virtual_gpu.isolation.scratch import scratch_folder


class Node:
    def __init__(self, number: int, launcher: LocalLauncher, scratch: Path) -> None:
        self._number, self._launcher, self._folder = number, launcher, scratch / "job"
        self._job: Job | None = None

    def survey(self) -> dict[str, Any]:
        return asdict(self._launcher.survey())

    def set_up(self, cases: list[dict[str, Any]]) -> None:
        self._launcher.set_up([Settings.from_flat(case) for case in cases])

    def stack(self, settings: dict[str, Any]) -> dict[str, Any]:
        return asdict(self._launcher.stack(Settings.from_flat(settings)))

    def free_port(self, address: str | None, port: int) -> int:
        """`port`, or any for 0. Listening also shows that `address` is this node's: the ranks would only wait."""
        try:
            with socket.create_server((address or "", port)) as server:
                return int(server.getsockname()[1])
        except (OSError, UnicodeError, TypeError) as error:  # the last two are for a name that cannot be encoded
            fix = f"{RENDEZVOUS} must give an address of this node, the job's first, and a free port."
            raise BadInput(f"the rendezvous cannot listen: {error}. {fix}") from error

    def start(self, job: str, settings: dict[str, Any], rendezvous: str | None) -> str:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        self._mirror = Mirror(self._folder, f"node{self._number}." if self._number else "")
        self._job = self._launcher.start(job, Settings.from_flat(settings), self._folder, self._number, rendezvous)
        return self._job.start_method

    def wait(self, seconds: float) -> int | None:
        assert self._job
        return self._job.wait(seconds)

    def changes(self) -> Changes:
        return self._mirror.changes()

    def dump_stacks(self) -> None:
        assert self._job
        self._job.dump_stacks()

    def end(self) -> None:
        if self._job:
            self._job.end()


def serve(number: int, console: Console) -> None:
    """Returns when stdin closes, which it also does when the controller is killed."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nothing else may write where the replies go
    with (
        scratch_folder() as scratch,
        contextlib.closing(LocalLauncher(console)) as launcher,
    ):
        node = Node(number, launcher, scratch)
        try:
            for request in map(json.loads, sys.stdin):
                reply: dict[str, Any]
                try:
                    reply = {"answer": getattr(node, request["call"])(**request["with"])}
                except EXPLAINED as error:
                    reply = {"error": str(error), "kind": type(error).__name__}
                print(json.dumps({"id": request["id"], **reply}), file=replies)
        finally:
            node.end()
