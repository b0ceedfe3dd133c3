"""What is known of a model that a script calls, beside its inputs, that may change how much memory a call needs."""

import contextlib
import inspect
import sys
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardbench.schema.commands import is_users
from shardbench.worker.script.skipping.examples import Examples

_PLAIN = (bool, int, float, str)


def _is_the_scripts(thing: Any) -> bool:
    """Whether a class or a function is defined in the user's own files."""
    module = sys.modules.get(getattr(getattr(thing, "func", thing), "__module__", None) or "")
    return is_users(getattr(module, "__file__", None) or "<frozen>")


def _is_a_setting(name: str) -> bool:
    return name[0] != "_" and name != "training"


def _names_in(code: CodeType) -> Iterator[str]:
    """The globals, attributes and keys that a function's code mentions."""
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else [constant] * isinstance(constant, str)


def _functions_of(classes: Iterable[type]) -> list[FunctionType]:
    """The script's methods of these classes, and its functions that they call by name."""
    waiting = [
        each
        for kind in classes
        for base in kind.__mro__
        if _is_the_scripts(base)
        for name, each in vars(base).items()
        if name != "__init__"
    ]
    found: dict[FunctionType, None] = {}
    while waiting:
        function = inspect.unwrap(each) if inspect.isfunction(each := waiting.pop()) else None
        if inspect.isfunction(function) and function not in found and _is_the_scripts(function):
            found[function] = None
            waiting += map(function.__globals__.get, _names_in(function.__code__))
    return list(found)


def _entries(holder: Any, names: list[str]) -> list[Any]:
    """The values with these names in a config, such as parsed arguments or a dict."""
    entries = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    return [entries[name] for name in names if name in entries]


class KnownModel:
    """It keeps neither the model nor its parameters alive."""

    def __init__(self) -> None:
        self.examples: dict[Hashable, Examples] = defaultdict(Examples)
        self.communicates = False  # in a call with no gradients
        self.was_run_last = True
        self.has_hooks = False
        """Whether the script has hooks on it, which take values out of a call by another way than its output."""
        self._parameters: list[weakref.ref[nn.Parameter]] = []
        self._own_modules: list[weakref.ref[nn.Module]] = []
        self._checkpointing: list[weakref.ref[nn.Module]] = []  # those with transformers' switch for it
        self._names: list[str] = []  # all that the code of the script's own modules mentions
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._closures: list[weakref.ref[FunctionType]] = []
        self._hooks_ever_added = -1

    def look_at(self, model: nn.Module) -> None:
        """Walk the model again if it has been run, or a hook has been added to anything, since the last look."""
        if self.was_run_last or self._hooks_ever_added != RemovableHandle.next_id:
            self._hooks_ever_added, modules = RemovableHandle.next_id, list(model.modules())
            hooks = (
                hook for each in modules for hook in (*each._forward_hooks.values(), *each._forward_pre_hooks.values())
            )
            self.has_hooks = any(map(_is_the_scripts, hooks))
            self._parameters = list(map(weakref.ref, model.parameters()))
            self._own_modules = [weakref.ref(each) for each in modules if _is_the_scripts(type(each))]
            self._checkpointing = [weakref.ref(each) for each in modules if "gradient_checkpointing" in vars(each)]
            self._read_the_code(dict.fromkeys(map(type, modules)))

    def _read_the_code(self, classes: Iterable[type]) -> None:
        names = {function: list(dict.fromkeys(_names_in(function.__code__))) for function in _functions_of(classes)}
        self._names = sorted({name for own in names.values() for name in own})
        self._globals = [(each.__globals__, name) for each in names for name in names[each] if name in each.__globals__]
        self._closures = [weakref.ref(function) for function in names if function.__closure__]

    def trainable(self) -> bytes:
        """A flag for each parameter."""
        with torch._C.DisableTorchFunction():
            return bytes(getattr(parameter(), "requires_grad", False) for parameter in self._parameters)

    def attributes(self) -> tuple[Any, ...]:
        """The numbers and strings that the model's code can see, such as a resolution that a curriculum raises."""
        own = [vars(module) for each in self._own_modules if (module := each()) is not None]
        found = [value for attributes in own for name, value in attributes.items() if _is_a_setting(name)]
        found += [scope.get(name) for scope, name in self._globals]
        for cell in (cell for each in self._closures for cell in getattr(each(), "__closure__", ())):
            with contextlib.suppress(ValueError):  # it has no value yet
                found.append(cell.cell_contents)
        holders = {id(each): each for each in found if type(each) not in _PLAIN}.values()
        found += [value for holder in holders for value in _entries(holder, self._names)]
        found += [getattr(module(), "gradient_checkpointing", None) for module in self._checkpointing]
        return tuple(value for value in found if type(value) in _PLAIN)
