"""The keys that `fit` and `tune` can search, and the sizes that each may take."""

import math
from dataclasses import dataclass, replace
from typing import Any

from shardbench.config.cards import card_of
from shardbench.config.sizing import estimated_bytes
from shardbench.schema.declare import chosen
from shardbench.schema.model_facts import ModelFacts
from shardbench.schema.presets import PRESETS
from shardbench.schema.settings import Asked, Settings

KEYS_OF = {"fit": ("batch_size", "seq_len"), "tune": ("loss_chunk_size", "gemini.min_chunk_size_m")}
MOST_TRIED = 65_536
_LONGEST = 2**20
_CHUNK_SIZES = 64  # at least this many lie between nothing and the whole


@dataclass(frozen=True)
class Sizes:
    """The search counts from 1 to `count`, in steps of `unit`."""

    unit: Any
    count: int
    start: int


def with_value(settings: Asked, key: str, value: Any) -> Settings:
    if key == "seq_len" and settings.target_len == settings.seq_len:
        settings = replace(settings, target_len=value)
    return Settings.from_flat(settings.flat() | {key: value})


def _likely_batch(settings: Settings) -> int:
    """A batch to start from: the case's own, doubled while a rough estimate says that it fits a virtual GPU."""
    batch, preset = settings.batch_size, PRESETS.get(settings.model)
    if settings.virtual and preset and not settings.command:
        room = min(card_of(settings.device).memory_bytes, chosen(settings.memory_limit, math.inf))
        while estimated_bytes(preset, replace(settings, batch_size=2 * batch)) < room:
            batch *= 2
    return batch


def sizes_of(key: str, settings: Settings, model: ModelFacts | None, step: int | None, most: int | None) -> Sizes:
    """The sizes to search. `step` is at most `most`, and `model` is None for a user's command."""
    if key in KEYS_OF["fit"]:
        # GPT-2 with random weights is built with as many positions as it is given.
        is_gpt2 = settings.model in PRESETS and PRESETS[settings.model].family == "gpt2"
        grows = is_gpt2 and not settings.pretrained and "n_positions" not in settings.model_config
        positions = None if key != "seq_len" or grows or not model else model.max_positions
        whole: float = min(most or (MOST_TRIED if key == "batch_size" else _LONGEST), positions or math.inf)
        unit: Any = step or (1 if key == "batch_size" else min(8, whole))  # other lengths would miss the tensor cores
        unit = math.lcm(
            unit,
            settings.options.length_multiple(settings.layout) if key == "seq_len" else chosen(settings.microbatches, 1),
        )
        start = (_likely_batch(settings) if key == "batch_size" else settings.seq_len) // unit
    else:
        assert model
        whole = settings.batch_size * settings.target_len if key == "loss_chunk_size" else model.parameters / 2**20
        whole = min(whole, most or math.inf)
        unit = 2 ** math.floor(math.log2(whole / _CHUNK_SIZES))
        unit, start = step or (max(1, unit) if key == "loss_chunk_size" else unit), 1
    count = max(1, int(whole // unit))
    return Sizes(unit, count, min(max(1, start), count))
