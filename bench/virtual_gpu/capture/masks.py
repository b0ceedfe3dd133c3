"""Notices a choice among options that a script has masked, where the scores have no values to hold the mask.

The fast path hides the operators between the mask and the choice, so the two are matched by the number of options.
"""

from typing import Any

import torch

from virtual_gpu.capture import choices, values
from virtual_gpu.capture.callers import callers, is_the_scripts
from virtual_gpu.capture.origins import Origin, mark, origin_of
from virtual_gpu.capture.unknown_reads import UnknownReads
from virtual_gpu.hooks.storages import storage_of

_FILLS = {"full", "full_like", "new_full"}
_MASKS = {"masked_fill", "where", "add", "fill", "index_put", "index_fill", "scatter", "copy", "_to_copy"}


def _is_a_masked_score(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() and value.numel() > 0 and choices.rules_some_out(value)
    return isinstance(value, int | float) and value <= choices.MASKED_SCORE


class Masks:
    def __init__(self, unknown_reads: UnknownReads) -> None:
        self._unknown_reads = unknown_reads
        self._lines: dict[int, tuple[str, int]] = {}  # where a mask was applied, by its number of options
        self._filled: set[int] = set()  # widths of tensors made all of -inf, which a later write turns into masks

    def see(self, name: str, args: Any, read: list[torch.Tensor], result: Any) -> None:
        if name in choices.CHOOSERS:
            self._see_choice(args[0], result[-1] if isinstance(result, tuple) else result)
        elif (name in _FILLS or name.removesuffix("_") in _MASKS) and isinstance(result, torch.Tensor):
            self._see_write(name, args, read, result)

    def _see_write(self, name: str, args: Any, read: list[torch.Tensor], scores: torch.Tensor) -> None:
        is_attention = scores.dim() > 3
        if is_attention or not scores.is_floating_point() or not values.is_unknown([scores]):
            return
        if not (caller := next(callers(), None)) or not is_the_scripts(caller):
            return
        positions = [tensor for tensor in read if not tensor.is_floating_point()]
        if values.is_unknown(positions) or origin_of(positions) == Origin.CHOSEN:
            return  # as in top-k filtering, which favours no option
        storage = storage_of(scores)
        whole = storage.nbytes() // scores.element_size() if storage is not None else 0
        is_a_part = scores.numel() < whole
        widths = {whole, *scores.stride()} - {1} if is_a_part else set(scores.shape[-1:])
        if name in _FILLS:
            self._filled |= widths if any(map(_is_a_masked_score, args[1:])) else set()
        elif any(map(_is_a_masked_score, args)) or ((positions or is_a_part) and widths & self._filled):
            self._lines |= dict.fromkeys(widths, (caller.f_code.co_filename, caller.f_lineno))

    def _see_choice(self, scores: torch.Tensor, chosen: torch.Tensor) -> None:
        line = self._lines.get(scores.shape[-1]) if scores.dim() else None
        if line and chosen.dtype == torch.int64 and origin_of([chosen]) == Origin.CHOSEN:
            if (caller := next(callers(), None)) and is_the_scripts(caller):
                mark(chosen, Origin.UNKNOWN)  # so that it is reported if it decides anything
            else:  # a library's branches are not followed
                self._unknown_reads.tell(*line)
