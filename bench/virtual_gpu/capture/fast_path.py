"""Operators that come again are run and charged in C++, since the trip to Python takes most of a prediction's time.

Python still decides everything. It sees each signature (an operator, with its arguments' shapes and types) once, and
teaches fast_path.cpp its work if charging it was all that it had to do.
Without that library, Python sees every operator.
"""

import contextlib
import ctypes
import functools
import os
from typing import Any

_added: set[int] = set()  # operators, by address


@functools.cache
def _library() -> Any:
    if path := os.environ.get("VGPU_FAST_PATH_LIBRARY"):
        with contextlib.suppress(OSError):  # the compiler's C++ library may be newer than the one that torch has loaded
            loaded = ctypes.PyDLL(path)
            loaded.fast_path_begin.argtypes = [ctypes.c_void_p]
            return loaded
    return None


def begin(mode: object) -> None:
    """Take the fast path wherever `mode` is the only dispatch mode."""
    if library := _library():
        library.fast_path_begin(id(mode))


def add_free(operator: Any) -> None:
    """Hand C++ an operator that never launches a kernel, such as a view."""
    _add(operator, priced=False)


def learn(operator: Any, work: int, label: int) -> None:
    """Tell C++ that the operator, with arguments like those that it has just had, only needs this work logged."""
    if library := _library():
        _add(operator, priced=True)
        library.fast_path_learn(work, label)


def leave_thread() -> None:
    """Turn the fast path off for the calling thread."""
    if library := _library():
        library.fast_path_leave_thread()


def _add(operator: Any, priced: bool) -> None:
    if id(operator) not in _added and (library := _library()):
        _added.add(id(operator))
        library.fast_path_add(operator._schema.name.encode(), operator._schema.overload_name.encode(), priced)
