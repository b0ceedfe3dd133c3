"""Changes a library once the program has imported it, so that no library is imported for our sake."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], None]]] = {}


class _Loader:
    """Wraps a module's own loader, to apply our changes once the module has run."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._own = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._own
        module.__loader__ = self._spec.loader = self._own
        self._own.exec_module(module)
        for change in _waiting.pop(self._spec.name, []):
            change()


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (changes := _waiting.pop(name, None)) is None:
            return None
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            _waiting[name] = changes
        if spec and spec.loader:
            spec.loader = _Loader(spec)
        return spec or None


_FINDER = _Finder()


def when_imported(name: str, change: Callable[[], None]) -> None:
    """Call `change` when the module has run, or now if it has. The module is then in `sys.modules`."""
    if name in sys.modules:
        change()
        return
    _waiting.setdefault(name, []).append(change)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
