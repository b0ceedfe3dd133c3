"""Notes which environment variables a command looks up, since a result may depend on any of them."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardbench.schema.spec import VARIABLES_FILE
from virtual_gpu.hooks.imports import when_imported

_is_compiling: Callable[[], bool] = bool  # until torch is imported


def _follow_the_compiler() -> None:
    """Stop noting lookups while torch.compile traces one, because writing to a file there would break its graph."""
    global _is_compiling
    torch = sys.modules["torch"]
    _is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)


def note_variable_lookups() -> None:
    log, noted = Path(os.environ["SHARDBENCH_SITE"], VARIABLES_FILE), set[str]()
    listed: dict[str, str] = {}
    environ: Any = type(os.environ)
    own_lookup, own_names = environ.__getitem__, environ.__iter__

    def names(variables: Any) -> Iterator[str]:
        for name in own_names(variables):
            listed[name] = name
            yield name

    def lookup(variables: Any, name: str) -> Any:
        # Copying the whole environment looks up every name, by the very object that `names` has just made.
        if not _is_compiling() and isinstance(name, str) and name not in noted and listed.get(name) is not name:
            noted.add(name)
            with contextlib.suppress(OSError, UnicodeError), log.open("a") as file:
                print(name, file=file)
        return own_lookup(variables, name)

    environ.__getitem__, environ.__iter__ = lookup, names
    when_imported("torch", _follow_the_compiler)
