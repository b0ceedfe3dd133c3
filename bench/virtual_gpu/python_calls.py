"""The host's time for the Python between operators, which for many small layers is more than the GPU's.

It goes by the number of calls, which is the same in every run, where this machine's own time would not be.
"""

import atexit
import ctypes
import functools
import re
from pathlib import Path
from types import CodeType

from virtual_gpu import runtime

# Whether an import or a compilation has work to do depends on what is cached.
_off_the_clock = [
    re.escape(f"{Path(__file__).parent}/") + r"(?!device_patches)",  # whose wrappers call the program's own code
    "<frozen importlib",
    r"/torch/(_dynamo/convert_frame|_inductor/compile_fx)\.py",
]


def leave_out(files: str) -> None:
    """A pattern for files whose functions, and all that they call, take no time. Give it before `begin`."""
    _off_the_clock.append(files)


@functools.cache
def _is_left_out(file: str) -> bool:
    return any(re.search(files, file) for files in _off_the_clock)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object)
def _is_off_the_clock(code: CodeType) -> bool:
    return _is_left_out(code.co_filename)


def begin() -> bool:
    """False for a Python that does not let its calls be followed."""

    def sample() -> None: ...

    atexit.register(runtime.library().vgpu_stop_charging_calls)
    given = ctypes.py_object(sample), ctypes.py_object(sample.__code__)
    return bool(runtime.library().vgpu_charge_calls(*given, _is_off_the_clock))
