"""The host's time for the Python between operators, which for many small layers is more than the GPU's.

It goes by the number of calls, which is the same in every run, where this machine's own time would not be.
"""

import atexit
import ctypes
import enum
import functools
import os
import re
import sysconfig
from pathlib import Path
from types import CodeType

from virtual_gpu.native import runtime


class Role(enum.IntEnum):
    """Whether a Python function's calls take predicted time. The order is that of calls.c."""

    PROGRAM = 0
    ONLOOKER = 1  # nothing, and nor do the calls that it makes
    WRAPPER = 2  # nothing, but it calls the program
    HELPER = 3  # nothing where a wrapper calls it
    IMPORT = 4  # nothing, since it may be cached, until it launches a kernel and so shows itself to be the program


_OURS, _PYTHONS = (re.escape(f"{folder}/") for folder in (Path(__file__).parents[1], sysconfig.get_path("stdlib")))
# Each is looked for in FILE:FUNCTION, and the first that is found counts.
_roles = {
    _OURS + "patches/device_patches": Role.WRAPPER,
    _OURS: Role.ONLOOKER,
    "<frozen importlib": Role.IMPORT,
    r"/torch/(_dynamo/convert_frame|_inductor/compile_fx)\.py": Role.ONLOOKER,  # a compilation may be cached too
    # torch's way to a dispatch mode, which the fast path does not take.
    r"/torch/(_library/simple_registry|utils/_python_dispatch)\.py:(find_|__)torch_dispatch": Role.ONLOOKER,
    r"/_dtensor_spec\.py:__eq__": Role.ONLOOKER,  # which a cache calls for each collision of addresses
    # How often a wait for another thread or process goes round follows real time.
    _PYTHONS + r"(queue|threading|selectors|concurrent/.*|multiprocessing/(queues|connection))\.py": Role.ONLOOKER,
    r"/torch/utils/data/dataloader\.py:(_get_data|_try_put_index|_process_data)$": Role.ONLOOKER,
    _PYTHONS + r"contextlib\.py|/torch/(compiler/__init__|_jit_internal)\.py": Role.HELPER,
}


def assign(roles: dict[str, Role]) -> None:
    """Further patterns, for what observes the program. Give them before `begin`."""
    _roles.update(roles)


@functools.cache
def _patterns() -> list[tuple[re.Pattern[str], Role]]:
    return [(re.compile(pattern), role) for pattern, role in _roles.items()]


def _role_of(code: CodeType) -> Role:
    place = f"{code.co_filename}:{code.co_name}"
    return next((role for pattern, role in _patterns() if pattern.search(place)), Role.PROGRAM)


def begin() -> bool:
    """Start counting Python calls, and return whether that works.

    Each call then takes C stack, which limits recursion.
    """
    if os.environ.get("VGPU_PYTHON_CALLS") == "0":
        return False
    atexit.register(runtime.library().vgpu_stop_charging_calls)  # before this module is torn down
    return bool(runtime.library().vgpu_charge_calls(ctypes.py_object(_role_of), ctypes.py_object(_role_of.__code__)))
