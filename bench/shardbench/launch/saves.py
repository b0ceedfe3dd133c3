"""Waits until a command that really writes its files can be killed without cutting a save short."""

import contextlib
import os
import re
import time
from pathlib import Path

import psutil

_LOOK_S = 0.1
_IDLE_S = 5  # with no file open, no work going on and nothing written
_BUSY_S = 20  # with no file open. It may be preparing a save, but NCCL's threads are busy for ever
_STUCK_S = 120  # with a file open, and no byte added to it
_BUSY_CORES = 0.1
# These stay open for as long as a job runs, and lose nothing when it is killed.
_LOGS = re.compile(r"^/(dev/(?!shm/.*/)|proc/|sys/)|\.(log|out|err|lock|wandb|db|sqlite3?)(-\w+)?$|tfevents")
_TEXT_LOGS = (".txt", ".csv", ".jsonl")


def _files_being_saved(processes: list[psutil.Process], ours: list[Path]) -> dict[str, tuple[int, int]]:
    """The size and time of each file that is open for writing, and is neither a log nor ours."""
    found = {}
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            for file in process.open_files():
                path = Path(file.path)
                is_a_log = file.fd <= 2 or file.flags & os.O_APPEND or _LOGS.search(file.path)
                if file.mode != "r" and not is_a_log and not any(map(path.is_relative_to, ours)):
                    found[file.path] = (path.stat().st_size, path.stat().st_mtime_ns)
    return found


def _usage(processes: list[psutil.Process]) -> tuple[float, int]:
    """The CPU seconds used and the bytes written to disk so far."""
    seconds, written = 0.0, 0
    for process in processes:
        with contextlib.suppress(psutil.Error, AttributeError):  # only Linux counts the bytes
            seconds += sum(process.cpu_times()[:4])
            written += process.io_counters().write_bytes
    return seconds, written


def _running() -> list[psutil.Process]:
    running = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            running += [child] if child.status() != psutil.STATUS_ZOMBIE else []
    return running


def wait_for_saves(limit_s: float, ours: list[Path]) -> None:
    """Wait for this process's descendants.

    A save may be on a thread or in another process, and may be of many files.
    """
    began = written_at = looked_at = time.monotonic()
    files, usage = dict[str, tuple[int, int]](), _usage(_running())
    while (processes := _running()) and time.monotonic() < began + limit_s:
        before, files, now = files, _files_being_saved(processes, ours), time.monotonic()
        if files != before:
            written_at = now
        is_saving = any(not name.endswith(_TEXT_LOGS) for name in files)
        if now - written_at > (_STUCK_S if is_saving else _BUSY_S):
            return
        if now - looked_at >= _IDLE_S:
            earlier, usage = usage, _usage(processes)
            is_idle = abs(usage[0] - earlier[0]) < _BUSY_CORES * (now - looked_at) and usage[1] <= earlier[1]
            if is_idle and not is_saving and written_at <= looked_at:
                return
            looked_at = now
        time.sleep(_LOOK_S)
