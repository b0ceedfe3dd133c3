"""Temporary folders that the next run removes if their owner was killed."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

SHARED_MEMORY, SHORT_TMP = Path("/dev/shm"), Path("/tmp")
_PREFIX = "shardbench-"  # so that a person who finds one knows whose it is


def _lock_name() -> str:
    """The lock file's name includes the machine's, because some shared file systems hide locks from other machines."""
    return f".in-use-on-{socket.gethostname()}"


def remove_tree(folder: Path) -> None:
    for parent, folders, _ in os.walk(folder):
        for each in (Path(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not each.is_symlink():
                    each.chmod(0o700)  # a command may have made it read-only
    shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned() -> None:
    """The kernel drops a lock when its owner ends, however it ends."""
    for parent in {Path(tempfile.gettempdir()), SHORT_TMP, SHARED_MEMORY}:
        for folder in parent.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError), (folder / _lock_name()).open("r+b") as lock:
                if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_tree(folder)


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder that only this user can read."""
    remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with (folder / ".new").open("wb") as lock:
            with contextlib.suppress(OSError):  # on a file system with no locks, no other run removes the folder
                fcntl.flock(lock, fcntl.LOCK_EX)
                (folder / ".new").rename(folder / _lock_name())
            (contents := folder / "s").mkdir()
            yield contents
    finally:
        remove_tree(folder)
