"""Turns the model named in a row of real runs into a preset with other sizes, or else a folder with its config."""

import hashlib
from pathlib import Path
from typing import Any

from shardbench.accuracy.ranges import PUBLISHED
from shardbench.schema.errors import BadInput
from shardbench.schema.json_files import read_json, write_json
from shardbench.schema.paths import cache_dir
from shardbench.schema.presets import CONFIG_KEYS, PRESETS

# Layers, width and heads, like the next. These are further sizes of ColossalAI's benchmarks.
_GPT2S = {"gpt2-2b": (40, 2048, 16), "gpt2-3b": (48, 2304, 16), "gpt2-4b": (64, 2304, 16), "gpt2-6b": (30, 4096, 16)}
_GPT2S |= {"gpt2-8b": (72, 3072, 24), "gpt2-15b": (78, 4096, 16)}
_GPT2S |= {"gpt2-10b": (50, 4096, 16)}
_MPTS = {"125m": (12, 768, 12), "350m": (24, 1024, 16), "760m": (24, 1536, 12)}


def _gpt2(layers: int, width: int, heads: int) -> dict[str, Any]:
    return {"n_layer": layers, "n_embd": width, "n_head": heads}


def _mpt(layers: int, width: int, heads: int, vocabulary: int = 50368) -> dict[str, Any]:
    """MPT's sizes as a GPT-2 config: with learned positions, llm-foundry's MPT has GPT-2's blocks."""
    return _gpt2(layers, width, heads) | {"vocab_size": vocabulary, "activation_function": "gelu"}


def _from_file(path: Path) -> tuple[str, dict[str, Any]]:
    try:
        config = read_json(path)
        if (family := config["model_type"]) == "mpt":
            sizes = _mpt(config["n_layers"], config["d_model"], config["n_heads"], config["vocab_size"])
            return "gpt2", sizes | {"n_inner": config.get("expansion_ratio", 4) * config["d_model"]}
        preset = next((name for name, each in PRESETS.items() if each.family == family and each.hub_id), None)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BadInput(f"{path} is not a model's config.json ({type(error).__name__}: {error}).") from error
    if preset is None:
        folder = cache_dir() / "models" / hashlib.sha256(path.read_bytes()).hexdigest()[:16] / path.stem
        if not (folder / "config.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / "config.json", config)
        return str(folder), {}
    unshared = {"num_key_value_heads": config.get("num_attention_heads")} if family not in ("gpt2", "t5") else {}
    return preset, unshared | {key: value for key, value in config.items() if key in CONFIG_KEYS[family]}


def model_of(name: str, folder: Path) -> tuple[str, dict[str, Any]]:
    """The `model` and `model_config` settings for a row's model. `folder` holds the file of runs."""
    known = name.lower()
    for path in (folder / "models" / f"{name}.json", PUBLISHED / "models" / f"{known}.json"):
        if "/" not in name and path.is_file():
            return _from_file(path)
    if known in _GPT2S and known not in PRESETS:
        return "gpt2", _gpt2(*_GPT2S[known])
    if known.startswith("mpt-") and known[4:] in _MPTS:
        return "gpt2", _mpt(*_MPTS[known[4:]])
    return name, {}
