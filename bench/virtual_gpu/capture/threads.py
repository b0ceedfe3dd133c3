"""A dispatch mode belongs to one thread, and programs load weights and pin batches in others."""

import os
import threading
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _push_mode

from virtual_gpu.capture import fast_path
from virtual_gpu.hooks.registry import patch

_modes: list[Any] = []


class _Thread(threading.local):
    is_followed = False


_own = _Thread()


def follow_threads(mode: Any) -> None:
    _modes.append(mode)
    virtual_threads()


def in_the_background() -> bool:
    """Whether this thread runs beside the main one, so that its work on the host takes none of the step's time."""
    return _own.is_followed


@patch
def virtual_threads() -> None:
    """A thread that Python starts would compute for real, and fill the host's memory. All versions."""
    run = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def followed(thread: threading.Thread) -> None:
        _own.is_followed = True
        fast_path.leave_thread()
        _push_mode(_modes[-1])
        try:
            run(thread)
        finally:
            if _get_current_dispatch_mode():
                _pop_mode()

    threading.Thread._bootstrap_inner = followed  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=lambda: setattr(threading.Thread, "_bootstrap_inner", run))
