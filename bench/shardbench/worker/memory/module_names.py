"""Names the module that a stack was in, or that a tensor belongs to, with no hook in the model.

A hook would make torch.compile compile again, and could not speak for a step that nobody traced.
"""

import inspect
import itertools
import linecache
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from shardbench.worker.memory.stacks import Stack, author

_WRAPPERS = {"_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module", "_orig_mod", "_forward_module"}
Name = tuple[str, ...]


@dataclass(frozen=True)
class _Forward:
    name: Name
    lines: range


def _walk(module: nn.Module, name: Name, seen: set[int]) -> Iterator[tuple[Name, nn.Module]]:
    """Like `named_modules`, which engines override. Members of a list all have the name `*`."""
    if id(module) not in seen:
        seen.add(id(module))
        yield name, module
        for key, child in module._modules.items():
            wrapper = key in _WRAPPERS or (key == "module" and len(name) == 1)
            # A ResNet's layer1 is a list, and a ViT's encoder_layer_1 is in one.
            numbered = key.isdigit() or any(isinstance(each, nn.Sequential | nn.ModuleList) for each in (module, child))
            if child is not None:
                word = re.sub(r"\d+$", "*", key) if numbered else key
                yield from _walk(child, name if wrapper else (*name, word), seen)


def _merged(names: Iterable[Name]) -> Name:
    """The longest name that all of `names` share."""
    distinct = list(set(names))
    alike = itertools.takewhile(lambda words: len(set(words)) == 1, zip(*distinct, strict=False))
    shared = tuple(words[0] for words in alike)
    if len(shared) > 1 or len({name[2:] for name in distinct}) > 1 or not all(name[2:] for name in distinct):
        return shared
    return (*shared, "*", *distinct[0][2:]) if shared else ()  # the same layer of an encoder and of a decoder


class ModuleNames:
    """The names of a set of models' modules. A model's class is shown only for the model itself, or among several."""

    def __init__(self, models: list[nn.Module]) -> None:
        self._modules: list[tuple[Name, nn.Module]] = []
        self._of_a_second_model: set[int] = set()  # which is of the same class as another, as a reference model is
        seen: set[int] = set()
        for model in sorted(models, key=lambda model: -sum(1 for _ in _walk(model, (), set()))):
            found = list(_walk(model, ("",), seen))
            title = [type(module).__name__ for name, module in found if len(name) == 1][-1:]
            if title and any(name[0] == title[0] for name, _ in self._modules):
                self._of_a_second_model |= {id(module) for _, module in found}
            self._modules += [((*title, *name[1:]), module) for name, module in found]
        self._several = len({name[0] for name, _ in self._modules}) > 1
        self._forwards: dict[tuple[str, str], set[_Forward]] = {}
        for name, module in self._modules:
            for forward in (type(module).forward, module.forward):
                if code := getattr(inspect.unwrap(forward), "__code__", None):
                    last = max(line or 0 for _, _, line in code.co_lines())
                    entry = _Forward(name, range(code.co_firstlineno, last + 1))
                    self._forwards.setdefault((code.co_filename, code.co_name), set()).add(entry)
        self._known: dict[Stack, str | None] = {}

    def text(self, names: Iterable[Name]) -> str | None:
        name = _merged(names)
        return ".".join(name if self._several or name[1:2] in ((), ("*",)) else name[1:]) or None

    def tensors(self) -> Iterator[tuple[Name, torch.Tensor]]:
        for name, module in self._modules:
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None:
                    yield (f"(the second {name[0]})",) if id(module) in self._of_a_second_model else name, tensor

    def of_stack(self, stack: Stack) -> str | None:
        if stack not in self._known:
            self._known[stack] = self.text(self._descend(stack))
        return self._known[stack]

    def _descend(self, stack: Stack) -> set[Name]:
        """The modules that a stack may be in. Each `forward` is a level deeper, and the calling line settles a tie."""
        inside: set[Name] = set()
        caller = ("", 0)
        for file, line, function in reversed(stack):
            running = {each.name for each in self._forwards.get((file, function), ()) if line in each.lines}
            below = {name for name in running if any(name[: len(outer)] == outer != name for outer in inside)}
            if inside and author(file) == "machinery" and "/nn/modules/" not in file:
                below = set()  # a wrapper, whose code is the same at every depth
            if found := below if inside else running:
                if len(found) > 1:
                    words = set(re.findall(r"\w+", linecache.getline(*caller)))
                    called = {name for name in found if next(p for p in reversed(name) if p != "*") in words}
                    nearest = min(map(len, called or found))
                    found = {name for name in called or found if len(name) == nearest}
                inside = found
            if author(file) != "machinery" or "/nn/modules/transformer" in file:
                caller = file, line
        return inside
