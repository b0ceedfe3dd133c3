"""A patch that keeps our launcher's frames out of the time that ColossalAI spends reading the Python stack."""

import inspect
import os
import sys
import traceback
from typing import Any

from virtual_gpu.hooks.registry import patch

_OUTERMOST = ("train_step", "run_training")


@patch
def colossalai_shallow_stack() -> None:
    """ColossalAI's logger calls `inspect.stack` in every backward pass, which reads each frame's source file.

    A forked rank has some 25 frames that a user's script would not, so only Gemini's step would be timed too long.
    The stack ends at our step, as a script's does at its loop.

    The logger keeps the frames in a cycle, so a step's inputs live until Python next collects garbage. That moment
    varies between launches, so a prediction gives it only the frames' names, which are all that it reads.
    """

    is_predicted = "VGPU_NAME" in os.environ

    def stack(context: int = 1) -> list[inspect.FrameInfo]:
        shown = []
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            held: Any = None if is_predicted else frame
            shown.append(inspect.FrameInfo(held, *inspect.getframeinfo(frame, context)))
            if frame.f_code.co_name in _OUTERMOST:
                break
        return shown

    inspect.stack = stack
