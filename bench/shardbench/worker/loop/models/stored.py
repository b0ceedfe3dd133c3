"""Parameters as a checkpoint stores them, which is the same in every version of transformers.

transformers 5 renames some as it loads them, and fuses a layer's experts into one. Weights are made, read and digested
in the stored form, so that a model starts from the same point in every environment.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from shardbench.worker import features


@dataclass(frozen=True)
class Part:
    names: list[str]  # several when it is tied
    shape: torch.Size
    fused: bool = False  # the parameter holds its values in another order, or beside those of others


class StoredForm:
    def __init__(self, model: Any) -> None:
        self._convert = features.checkpoint_converter(model)

    def parts(self, parameters: list[Part]) -> list[list[Part]]:
        """The stored parts of each parameter. A parameter that is only a piece of a stored tensor is its own part."""
        found = [self._parts(parameter) for parameter in parameters]
        claims = Counter(part.names[0] for parts in found for part in parts)
        return [
            parts if all(claims[part.names[0]] == 1 for part in parts) else [own]
            for own, parts in zip(parameters, found, strict=True)
        ]

    def _parts(self, parameter: Part) -> list[Part]:
        if self._convert is None:
            return [parameter]
        empty = torch.empty(parameter.shape, device="meta")
        try:
            stored = {key: piece for name in parameter.names for key, piece in self._convert({name: empty}).items()}
        except (KeyError, ValueError, RuntimeError):  # the conversion needs other parameters too
            return [parameter]
        if all(piece is empty for piece in stored.values()):
            return [Part(list(stored), parameter.shape)]
        whole = sum(piece.numel() for piece in stored.values()) == empty.numel()
        return [Part([key], piece.shape, fused=True) for key, piece in stored.items()] if whole else [parameter]

    def places(self, name: str, shape: torch.Size) -> dict[str, torch.Tensor]:
        """The positions of each part's values in the flattened parameter, found by converting indices as if values."""
        assert self._convert
        dtype = torch.int32 if shape.numel() < 2**31 else torch.int64
        return self._convert({name: torch.arange(shape.numel(), dtype=dtype).view(shape)})
