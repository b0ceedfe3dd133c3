"""What is known of a model that a script calls, beside its inputs, that may change how much memory a call needs."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Hashable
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

    def trainable(self) -> bytes:
        """A flag for each parameter."""
        with torch._C.DisableTorchFunction():
            return bytes(getattr(parameter(), "requires_grad", False) for parameter in self._parameters)

    def attributes(self) -> tuple[Any, ...]:
        """The numbers and strings in the script's own modules, such as a resolution that a curriculum raises."""
        entries = (entry for module in self._own_modules for entry in getattr(module(), "__dict__", {}).items())
        return tuple(
            value for name, value in entries if type(value) in _PLAIN and name[0] != "_" and name != "training"
        )
