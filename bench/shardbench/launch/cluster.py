"""Runs jobs on the nodes of a Slurm allocation.

Requests and files travel over srun's stdin and stdout, so the controller opens no port and needs no shared file system.
"""

import contextlib
import functools
import json
import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardbench.launch import slurm
from shardbench.launch.launcher import Job
from shardbench.schema import credentials
from shardbench.schema.errors import BadInput, SetupFailed, Unsupported
from shardbench.schema.facts import Gpu, Machine, Stack
from shardbench.schema.settings import Settings
from shardbench.store.mirror import apply_changes
from virtual_gpu import CannotPredict

EXPLAINED = (BadInput, SetupFailed, Unsupported, CannotPredict)


class _Remote:
    """The controller's end of `shardbench.launch.node`."""

    def __init__(self, host: str, number: int, gpus: int) -> None:
        self.host = host
        self._requests = 0
        command = slurm.node_command(host, number, gpus)
        try:
            pipes = subprocess.PIPE
            self._process = subprocess.Popen(
                command,
                env=os.environ | credentials.as_variables(),
                stdin=pipes,
                stdout=pipes,
                text=True,
                start_new_session=True,
            )
        except OSError as error:
            raise SetupFailed(f"{command[0]} cannot be started: {error.strerror}") from error

    def send(self, call: str, arguments: dict[str, Any]) -> None:
        self._requests += 1
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it
            request = json.dumps({"id": self._requests, "call": call, "with": arguments})
            print(request, file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        for line in self._process.stdout or []:
            # A cluster's prolog may print here too, and Ctrl-C can leave an earlier reply unread.
            if line.startswith(f'{{"id": {self._requests},'):
                reply = json.loads(line)
                if "error" in reply:
                    kind = {kind.__name__: kind for kind in EXPLAINED}[reply["kind"]]
                    raise kind(f"on {self.host}: {reply['error']}")
                return reply["answer"]
        raise SetupFailed(f"shardbench on {self.host} has stopped, for the reason above if it gave one.")

    def close(self) -> None:
        try:
            self._process.communicate(timeout=30)
        except (subprocess.TimeoutExpired, ValueError):
            self._process.terminate()


def _ask(nodes: list[_Remote], call: str, **arguments: Any) -> list[Any]:
    for node in nodes:
        node.send(call, arguments)
    return [node.receive() for node in nodes]


class SlurmLauncher:
    runs_several = False

    def __init__(self, hosts: list[str]) -> None:
        gpus = slurm.gpus_by_host()
        if len(set(gpus.values())) > 1:
            held = ", ".join(f"{count} on {host}" for host, count in gpus.items())
            raise BadInput(f"the nodes differ in their GPUs ({held}). Ask Slurm for them with --gpus-per-node.")
        self._nodes = [_Remote(host, number, gpus.get(host, 0)) for number, host in enumerate(hosts)]

    def survey(self) -> Machine:
        machines = [Machine(**m | {"gpus": [Gpu(**gpu) for gpu in m["gpus"]]}) for m in _ask(self._nodes, "survey")]
        cards = [", ".join(gpu.name for gpu in machine.gpus) or "no GPU" for machine in machines]
        for node, own in zip(self._nodes, cards, strict=True):
            if own != cards[0]:
                raise BadInput(f"the nodes differ: {self._nodes[0].host} has {cards[0]}, and {node.host} has {own}.")
        if len(self._nodes) > 1:
            self._rendezvous()  # a wrong one is refused before anything is installed
        fullest = min(machines, key=lambda machine: min((gpu.free_bytes for gpu in machine.gpus), default=0))
        return replace(fullest, nodes=len(machines), cores=min(machine.cores for machine in machines))

    def set_up(self, cases: list[Settings]) -> None:
        # The first goes alone: where the cache is shared, the others then have nothing left to do.
        for nodes in (self._nodes[:1], self._nodes[1:]):
            _ask(nodes, "set_up", cases=[case.flat() for case in cases])

    def stack(self, settings: Settings) -> Stack:
        stacks = [Stack(**stack) for stack in _ask(self._nodes, "stack", settings=settings.flat())]
        if len(versions := {stack.torch for stack in stacks}) > 1:
            found = " and ".join(sorted(versions))
            raise SetupFailed(f"the nodes have torch {found} in {settings.env}. Run `env update` on each of them.")
        return stacks[0]

    def _rendezvous(self) -> str:
        first = self._nodes[0]
        address, port = slurm.asked_rendezvous(first.host)
        return f"{address or first.host}:{_ask([first], 'free_port', address=address, port=port)[0]}"

    def start(self, job: str, settings: Settings, folder: Path) -> Job:
        nodes = self._nodes[: 1 if job == "describe" or settings.command or settings.virtual else settings.nodes]
        rendezvous = self._rendezvous() if len(nodes) > 1 else None
        methods = _ask(nodes, "start", job=job, settings=settings.flat(), rendezvous=rendezvous)

        def fetch() -> None:
            while any(changes := _ask(nodes, "changes")):
                for of_one_node in changes:
                    apply_changes(folder, of_one_node)

        def wait(seconds: float) -> int | None:
            deadline = time.monotonic() + seconds
            while True:
                exits = _ask(nodes, "wait", seconds=min(seconds, 0.25))
                fetch()
                if any(exits) or None not in exits:  # one node's failure leaves the others nothing to finish
                    return next(filter(None, exits), 0)
                if time.monotonic() >= deadline:
                    return None

        def dump_stacks() -> None:
            _ask(nodes, "dump_stacks")

        @functools.cache  # once only
        def end() -> None:
            _ask(nodes, "end")
            fetch()

        return Job(wait, dump_stacks, end, methods[0])

    def close(self) -> None:
        while self._nodes:
            self._nodes.pop().close()
