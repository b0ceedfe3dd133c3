"""Initial weights, one parameter at a time, the same for every engine, world size and library version.

All are values that bf16 can hold. ColossalAI derives its fp32 master weights from the 16-bit copy and FSDP does not,
so anything finer would start the two from different points.
"""

import hashlib
import math
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import safe_open

from shardbench.schema.errors import BadInput
from shardbench.schema.spec import Spec

_T5_FAMILIES = ("t5", "mt5", "umt5", "longt5")
_TEXT = "language_model."
_BYTE_STD = math.sqrt((256**2 - 1) / 12)


class Weights(Protocol):
    def get(self, names: list[str], shape: torch.Size) -> torch.Tensor:
        """The fp32 value of the parameter that goes by `names`: several when it is tied."""


class NoWeights:
    """Uninitialised weights for the virtual GPU, which never reads them."""

    def get(self, names: list[str], shape: torch.Size) -> torch.Tensor:
        return torch.empty(shape)


class RandomWeights:
    """Uniform noise from PCG64's raw bits, a stream that NumPy keeps stable, seeded by the parameter's name."""

    def __init__(self, seed: int, config: Any) -> None:
        self._seed = seed
        self._config = config

    def get(self, names: list[str], shape: torch.Size) -> torch.Tensor:
        name = names[0]
        if ".lora_B." in name or ".lora_embedding_A." in name:  # an adapter starts by changing nothing
            return torch.zeros(shape)
        if len(shape) < 2:  # a bias, or a normalisation's gain
            return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        digest = hashlib.sha256(f"{self._seed}/{name}".encode()).digest()
        words = np.random.PCG64(int.from_bytes(digest, "little")).random_raw(-(-shape.numel() // 8))
        noise = torch.from_numpy(words.view(np.int8))[: shape.numel()].float()
        return noise.add_(0.5).mul_(self._std(name, shape) / _BYTE_STD).bfloat16().float().view(shape)

    def _std(self, name: str, shape: torch.Size) -> float:
        if self._config.model_type not in _T5_FAMILIES:
            return 0.02
        # T5 scales neither its embeddings nor its attention scores, and counts on its initial weights to do so.
        if name == "shared.weight":
            return 1.0
        if name.endswith(".q.weight"):
            return float((shape[1] * self._config.d_kv) ** -0.5)
        return float(shape[1] ** -0.5)


class PretrainedWeights:
    """Reads single tensors from a folder's safetensors files."""

    def __init__(self, folder: Path, base_prefix: str) -> None:
        self._prefix = f"{base_prefix}."  # a checkpoint saved without its head lacks this
        self._stored: dict[str, tuple[Path, str]] = {}
        for path in sorted(folder.glob("model*.safetensors")):
            with safe_open(path, "pt") as file:
                self._stored |= {key: (path, key) for key in file.keys()}  # noqa: SIM118 (it is no mapping)
        # A multimodal checkpoint has its text model under `language_model.model.` or `model.language_model.`.
        self._stored |= {key.replace(_TEXT, "", 1): place for key, place in self._stored.items() if _TEXT in key}

    def _places(self, names: list[str]) -> list[tuple[Path, str]]:
        keys = (key for name in names for key in (name, name.removeprefix(self._prefix)))
        return [self._stored[key] for key in keys if key in self._stored]

    def has(self, names: list[str]) -> bool:
        return bool(self._places(names))

    def find(self, names: list[str], shape: torch.Size) -> tuple[Path, str]:
        """The file and the key that a parameter is stored under."""
        if not self.has(names):
            raise BadInput(f"the pretrained weights have no {names[0]}")
        path, key = self._places(names)[0]
        with safe_open(path, "pt") as file:
            stored = file.get_slice(key).get_shape()
        if stored != list(shape):
            raise BadInput(f"the pretrained {key} has shape {stored}, but the model needs {list(shape)}")
        return path, key

    def get(self, names: list[str], shape: torch.Size) -> torch.Tensor:
        path, key = self.find(names, shape)
        with safe_open(path, "pt") as file:
            return file.get_tensor(key).bfloat16().float()


def weights_for(spec: Spec, model: Any) -> Weights:
    if spec.card:
        return NoWeights()
    if spec.settings.pretrained and spec.model_dir:
        return PretrainedWeights(Path(spec.model_dir), model.base_model_prefix)
    return RandomWeights(spec.settings.seed, model.config)
