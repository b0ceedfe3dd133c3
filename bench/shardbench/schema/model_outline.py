"""Reads a model's outline from a preset or a local config.json, so that a dry run can refuse what will not fit it."""

import json
from pathlib import Path
from typing import Any

from shardbench.schema.declare import chosen
from shardbench.schema.model_facts import ModelOutline
from shardbench.schema.presets import PRESETS
from shardbench.schema.settings import Settings

_HEADS = ("n_head", "num_heads", "num_attention_heads")
FEED_FORWARD_KEYS = ("intermediate_size", "n_inner", "d_ff")
EXPERTS_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_ALWAYS_WINDOWED = ("mistral", "mixtral")  # other families have a further switch for their sliding_window


def outline_of(settings: Settings) -> ModelOutline | None:
    """A model's outline. None for a model on the hub, and for a config that only transformers can interpret."""
    config = _config_of(settings)

    def size(*names: str) -> int | None:
        values = (source[name] for source in (settings.model_config, config) for name in names if name in source)
        value = next(values, None)
        return value if type(value) is int and value > 0 else None

    family, heads = config.get("model_type"), size(*_HEADS)
    is_multimodal = "text_config" in config or "vision_config" in config
    if not isinstance(family, str) or not heads or is_multimodal:
        return None
    is_encoder_decoder = bool(config.get("is_encoder_decoder", family == "t5"))
    positions = size("max_position_embeddings", *["n_positions"] * (family == "gpt2"))
    blocks = size("num_hidden_layers", "n_layer", "num_layers") or 0
    return ModelOutline(
        family=family,
        heads=heads,
        key_value_heads=size("num_key_value_heads") or heads,
        is_encoder_decoder=is_encoder_decoder,
        max_positions=None if is_encoder_decoder else positions,
        sliding_window=size("sliding_window") if family in _ALWAYS_WINDOWED else None,
        feed_forward=size(*FEED_FORWARD_KEYS),
        blocks=blocks + ((size("num_decoder_layers") or blocks) if family == "t5" else 0),
        experts=size(*EXPERTS_KEYS) or 0,
    )


def _config_of(settings: Settings) -> dict[str, Any]:
    """The model's config, or an empty one. The run itself reports a missing or damaged file."""
    if preset := PRESETS.get(settings.model):
        config = preset.config() | {"model_type": preset.family}
        if "n_positions" in config and not settings.pretrained:  # random weights gain the positions that they need
            config["n_positions"] = max(config["n_positions"], chosen(settings.seq_len, 0))
        return config
    folder = Path(settings.model)
    try:
        stored = json.loads((folder / "config.json").read_bytes()) if folder.is_absolute() else {}
    except (OSError, ValueError, RecursionError):
        return {}
    return stored if isinstance(stored, dict) else {}
