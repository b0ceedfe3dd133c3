"""Where a run's jobs happen: on this machine, or on the nodes of a cluster."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from shardbench.schema.facts import Machine, Stack
from shardbench.schema.settings import Settings

NOT_STARTED = "not started"


@dataclass
class Job:
    wait: Callable[[float], int | None]  # the exit status, or None if that many seconds pass first
    dump_stacks: Callable[[], None]  # has each rank write its stack to its log
    end: Callable[[], None]  # kills what is left, and returns once it is gone
    start_method: str  # "fork", or why not
    cpu_seconds: Callable[[], float] | None = None  # what its processes have used, where they are on this machine


def later(start: Callable[[], Job], once: Callable[[], bool]) -> Job:
    """A job that is started only when a condition holds, and until then seems to be running."""
    started: list[Job] = []

    def wait(seconds: float) -> int | None:
        if not started and not once():
            time.sleep(seconds)
            return None
        if not started:
            started.append(start())
            job.start_method = started[0].start_method
        return started[0].wait(seconds)

    def dump_stacks() -> None:
        for each in started:
            each.dump_stacks()

    def end() -> None:
        for each in started:
            each.end()

    job = Job(wait, dump_stacks, end, NOT_STARTED)
    return job


class Launcher(Protocol):
    runs_several: bool
    """Whether several jobs may run at once."""

    def survey(self) -> Machine: ...

    def set_up(self, cases: list[Settings]) -> None:
        """Check the data, download the models and make the environments that `cases` need."""

    def stack(self, settings: Settings) -> Stack: ...

    def start(self, job: str, settings: Settings, folder: Path) -> Job:
        """Start one of `shardbench.worker.server.JOBS`. Its files appear in `folder`."""

    def close(self) -> None: ...
