"""Keeps our own monitors and hooks out of a prediction's time."""

import re
from pathlib import Path

from virtual_gpu import python_calls
from virtual_gpu.python_calls import Role


def leave_out_our_python() -> None:
    """Call it before the virtual GPU is made."""
    here = re.escape(f"{Path(__file__).parent}/")
    wrappers, onlookers = r"(observer/observer|compat/step_hooks)\.py", "(monitors/|observer/|compat/virtual_engines)"
    python_calls.assign({here + wrappers: Role.WRAPPER, here + onlookers: Role.ONLOOKER})
