"""Has a program's own timers read the virtual clock, so that the speed which it prints is the prediction."""

import ctypes
import datetime
import functools
import gc
import re
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from virtual_gpu import tool_packages
from virtual_gpu.hooks.registry import patch
from virtual_gpu.native import runtime

_READING_S = 1e-6  # no two readings are the same, and a loop that waits for a time comes to an end
_monotonic, _sleep = time.monotonic, time.sleep


@functools.cache
def _is_the_programs(file: str, module: str) -> bool:
    """Whether this code should see virtual time. Python's, torch's and our own time limits keep to real time."""
    if module.partition(".")[0] in tool_packages or re.search(r"-packages/torch/(?!utils/benchmark)", file):
        return False
    is_pythons = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages/" not in file
    return not is_pythons or file.endswith("/timeit.py")


class _Clock:
    """Follows real time until the program first gives the virtual GPU work, so downloads keep their time limits."""

    def __init__(self) -> None:
        self._began: float | None = None
        self._readings = 0

    def lead_s(self, caller: FrameType) -> float:
        """How far it is ahead of real time."""
        is_the_programs = _is_the_programs(caller.f_code.co_filename, str(caller.f_globals.get("__name__")))
        if not is_the_programs or not (virtual := sum(runtime.now())):
            return 0
        self._began = self._began or _monotonic()
        self._readings += 1
        return virtual + self._readings * _READING_S - (_monotonic() - self._began)


_CLOCK = _Clock()


class _Timer:
    """Replaces a function of `time`.

    It is an object, because a function would become a method where a class keeps it.
    """

    def __init__(self, name: str) -> None:
        self._real: Callable[..., Any] = getattr(time, name)
        self.__name__, self.__qualname__, self.__module__ = name, name, "time"

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self) -> Any:
        lead_s = _CLOCK.lead_s(sys._getframe(1))
        return self._real() + (round(lead_s * 1e9) if self.__name__.endswith("_ns") else lead_s)


class _Sleep(_Timer):
    def __call__(self, seconds: float = 0) -> None:
        """Sleep for real too, since the program may be waiting for another process."""
        _sleep(seconds)
        if threading.current_thread() is threading.main_thread() and _CLOCK.lead_s(sys._getframe(1)):
            runtime.host_works(("unit", "host_second"), seconds)


@patch
def virtual_timers() -> None:
    """The host's time says only how long the prediction took. All versions of Python."""
    for name in ("time", "perf_counter", "monotonic"):
        vars(time).update({each: _Timer(each) for each in (name, f"{name}_ns")})
    time.sleep = _Sleep("sleep")  # type: ignore[assignment]
    (methods,) = gc.get_referents(vars(datetime.datetime))  # a subclass in its place would break compiled extensions
    real_now = methods["now"]

    def now(kind: type, tz: datetime.tzinfo | None = None) -> Any:
        lead = datetime.timedelta(seconds=_CLOCK.lead_s(sys._getframe(1)))
        return real_now(kind, tz) + lead if lead else real_now(kind, tz)

    methods["now"] = classmethod(now)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))
