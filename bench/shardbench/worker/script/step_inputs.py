"""Counts one step's inputs, its loss, and whether the optimizer applied it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardbench.schema.records import Step
from virtual_gpu.hooks.storages import local

_MAIN_INPUTS = ("input_ids", "tokens", "inputs_embeds", "pixel_values")


def _named_tensors(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif depth < 4 and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else (("", item) for item in value[:16]):
            yield from _named_tensors(item, str(key), depth + 1)


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Copy to the host without waiting. The copy may be read once the step has ended."""
    with torch._C.DisableTorchFunction():
        return local(tensor).detach().to("cpu", non_blocking=True, copy=tensor.numel() == 1)


def _padding_in(mask: torch.Tensor) -> int:
    """Count a mask's zeros. A mask of only zeros has no padding: the virtual GPU did not compute its values."""
    return mask.numel() - (int(mask.count_nonzero()) or mask.numel())


@dataclass
class ModelCall:
    """The inputs of one forward pass."""

    model: int
    is_training: bool
    shape: list[int] | None = None
    has_tokens: bool = False
    samples: int = 0
    positions: int = 0
    padding: int = 0
    mask: torch.Tensor | None = None  # a GPU's attention mask, whose padding is counted after the step


class StepInputs:
    def __init__(self, virtual: bool) -> None:
        self._virtual = virtual  # the virtual GPU computes no loss
        self.calls: list[ModelCall] = []
        self._stepped = self.was_replayed = False
        self._losses: list[tuple[torch.Tensor, float]] = []
        self._overflows: list[torch.Tensor] = []

    def prepend(self, earlier: "StepInputs") -> None:
        self.calls[:0], self._losses[:0], self._overflows[:0] = earlier.calls, earlier._losses, earlier._overflows
        self._stepped |= earlier._stepped

    def add_call(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Tokens are the elements of an integer input. With any other input, a sample counts as one."""
        self.calls.append(call := ModelCall(id(model), model.training))
        tensors = [pair for pair in _named_tensors([*args, kwargs]) if pair[1].dim()]
        if not tensors:
            return
        named = dict(tensors)
        name, main = next(((name, named[name]) for name in _MAIN_INPUTS if name in named), tensors[0])
        call.has_tokens = name == "inputs_embeds" or not (main.is_floating_point() or main.element_size() == 1)
        rows = main.shape[:2] if name == "inputs_embeds" else main.shape
        call.shape, call.samples = list(rows), rows[0] if len(rows) > 1 or not call.has_tokens else 1
        call.positions = rows.numel() if call.has_tokens else rows[0]
        call.positions += named["decoder_input_ids"].numel() if "decoder_input_ids" in named else 0
        if call.has_tokens and (mask := named.get("attention_mask")) is not None and mask.shape == rows:
            if mask.is_cuda:
                call.mask = _to_host(mask)
            else:  # keeping it would count as the script's memory
                call.padding = _padding_in(mask)

    def _main_calls(self) -> list[ModelCall]:
        """The calls of the first model. If it took tokens, those of the model that took the most of them.

        Calls in evaluation mode count only where there are no others, since a script may forget `train()`.
        """
        by_model: dict[int, list[ModelCall]] = {}
        for call in [call for call in self.calls if call.is_training] or self.calls:
            by_model.setdefault(call.model, []).append(call)
        first = next(iter(by_model.values()), [])
        if not first or not first[-1].has_tokens:
            return first
        with_tokens = (calls for calls in by_model.values() if calls[-1].has_tokens)
        return max(with_tokens, key=lambda calls: sum(call.positions for call in calls))

    def add_loss(self, loss: Any, weight: float) -> None:
        if isinstance(loss, torch.Tensor) and loss.numel() == 1 and not self._virtual:
            self._losses.append((_to_host(loss), weight))

    def add_update(self, optimizer: Any) -> None:
        self._stepped = True
        if isinstance(found := getattr(optimizer, "found_inf", None), torch.Tensor):  # a fused kernel skips by itself
            self._overflows.append(_to_host(found))

    def shapes(self) -> dict[str, Any]:
        calls = self._main_calls()
        shape = next((call.shape for call in calls if call.shape), None)
        unit = "tokens" if calls and calls[-1].has_tokens else "samples"
        return {"input_shape": shape, "passes_per_step": len(calls), "unit": unit}

    def positions(self) -> int:
        calls = self._main_calls()
        return sum(call.positions for call in calls) or max(1, len(calls))

    def read(self, sharing: int) -> Step:
        """This rank's share of the step, when `sharing` ranks work on one batch."""
        calls, positions = self._main_calls(), self.positions()
        padding = sum(call.padding if call.mask is None else _padding_in(call.mask) for call in calls)
        return Step(
            samples=(sum(call.samples for call in calls) or max(1, len(calls))) / sharing,
            positions=max(1, positions // sharing),
            tokens=max(1, (positions - padding) // sharing),
            loss_sum=sum(float(loss) * weight for loss, weight in self._losses) if self._losses else None,
            applied=self._stepped and not any(map(float, self._overflows)),
            loss_scale=None,
            grad_norm_squared=None,
        )
