"""The real engines, each behind the interface in `base`. `shardbench.schema.engines` lists them."""

import importlib

from shardbench.schema.engines import ENGINES
from shardbench.worker.loop.engines.base import Engine


def engine_class(name: str) -> type[Engine]:
    module, attribute = ENGINES[name].implementation.split(":")
    found: type[Engine] = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    return found


def import_engines(names: list[str]) -> dict[str, str]:
    """Import the engines, and return the error of each that fails."""
    missing = {}
    for name in names:
        try:
            engine_class(name)
        except Exception as error:
            missing[name] = f"{type(error).__name__}: {error}"
    return missing
