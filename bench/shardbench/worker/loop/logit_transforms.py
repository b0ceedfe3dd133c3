"""Captures the transforms that a model applies after its output head, such as Gemma 2's soft cap or BART's bias."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_STEPS = {"mul": "mul", "rmul": "mul", "imul": "mul", "div": "div", "truediv": "div", "itruediv": "div"}
_STEPS |= {"add": "add", "radd": "add", "iadd": "add", "tanh": "tanh"}


class LogitTransforms(TorchFunctionMode):
    """A mode that records arithmetic on `placeholder` without doing it. `apply` replays that on real logits."""

    placeholder: torch.Tensor | None = None

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[tuple[str, Any]] = []

    def is_placeholder(self, value: Any) -> bool:
        """Compare by storage, because an engine may wrap the placeholder in a new tensor."""
        with torch._C.DisableTorchFunction():
            if self.placeholder is None or not isinstance(value, torch.Tensor) or value.shape != self.placeholder.shape:
                return False
            return value.data_ptr() == self.placeholder.data_ptr() and not self.placeholder._version

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        if name in ("to", "type_as", "type") and self.is_placeholder(args[0]):
            return args[0]
        if (step := _STEPS.get(name)) and not kwargs:
            logits, *others = args if step == "div" or self.is_placeholder(args[0]) else args[::-1]
            if self.is_placeholder(logits) and not any(getattr(each, "requires_grad", False) for each in others):
                self._steps.append((step, others[0] if others else None))
                return logits
        return function(*args, **(kwargs or {}))

    def apply(self, logits: torch.Tensor) -> tuple[torch.Tensor, list[Any]]:
        """Return the transformed logits, and the factors whose product is the transform's derivative."""
        slopes = []
        for step, operand in self._steps:
            if step == "tanh":
                logits = logits.tanh()
                slopes.append(1 - logits.float().square())
            else:
                logits = getattr(logits, step)(operand).view(logits.shape)
                slopes += {"mul": [operand], "div": [1 / operand] if step == "div" else []}.get(step, [])
        return logits, slopes
