"""Keeps our launch out of what a library pays to look at the Python stack."""

import inspect
import sys
import traceback

from virtual_gpu.registry import patch

_OUTERMOST = ("train_step", "run_rank")


@patch
def colossalai_shallow_stack() -> None:
    """ColossalAI's logger calls `inspect.stack` in every backward pass, which reads each frame's source file.

    A forked rank has some 25 frames that a user's script would not, so only Gemini's step would be timed too long.
    The stack ends at our step, as a script's does at its loop.
    """

    def stack(context: int = 1) -> list[inspect.FrameInfo]:
        shown = []
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            shown.append(inspect.FrameInfo(frame, *inspect.getframeinfo(frame, context)))
            if frame.f_code.co_name in _OUTERMOST:
                break
        return shown

    inspect.stack = stack
