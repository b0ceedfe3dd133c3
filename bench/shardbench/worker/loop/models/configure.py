"""Builds a transformers config from a case's settings."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from shardbench.schema.errors import BadInput, Unsupported, nearest
from shardbench.schema.json_files import read_json
from shardbench.schema.model_sizes import check_size
from shardbench.schema.presets import PRESETS
from shardbench.schema.records import Finding
from shardbench.schema.settings import Settings
from shardbench.schema.spec import Spec
from shardbench.worker import features


def dropout_rates(config: Any) -> dict[str, float]:
    """Every dropout rate of the config, whatever its family calls them. Skipping whole layers is no dropout."""
    numbers = {key: value for key, value in vars(config).items() if type(value) in (int, float)}
    return {key: value for key, value in numbers.items() if "dropout" in key or key.endswith("pdrop")}


def has_experts(config: Any) -> bool:
    """Whether the model is a mixture of experts. Private keys are skipped: transformers 5 gives every config one."""
    return any("expert" in key and value for key, value in vars(config).items() if not key.startswith("_"))


def positions(config: Any, side: str) -> int | None:
    """The most positions that the model's "encoder" or "decoder" takes. XLNet says -1 for no limit."""
    most = getattr(config, f"max_{side}_position_embeddings", None) or getattr(config, "max_position_embeddings", None)
    return most if most and most > 0 else None


def make_config(spec: Spec) -> tuple[Any, list[Finding]]:
    """The config, and findings for the parts of a config.json that were left out."""
    settings = spec.settings
    findings: list[Finding] = []
    if spec.model_dir is None:
        preset = PRESETS[settings.model]
        family, values = preset.family, preset.config()
        if "n_positions" in values:
            values["n_positions"] = max(values["n_positions"], settings.seq_len)
    else:
        values = read_json(Path(spec.model_dir) / "config.json")
        findings += _drop_quantization(values, settings)
        if text := _text_model(values):
            whole, values = values.get("model_type"), text
            message = f"Only the text model of this {whole} config, a {text['model_type']}, was trained."
            findings.append(Finding(code="text_model_only", message=message, advice="The whole needs more memory."))
        family = values.pop("model_type", None)
        for key in ("torch_dtype", "dtype"):  # the engine decides the types
            values.pop(key, None)

    config_class = _config_class(family)
    overrides = {config_class.attribute_map.get(key, key): value for key, value in settings.model_config.items()}
    for key, value in settings.model_config.items():
        check_size(f"model_config.{key}", key, value)
    for key in values.keys() - overrides.keys():
        check_size(f"{key} in the config of {settings.model}", key, values[key])
    stock = config_class(**values)
    for key in settings.model_config:
        if not hasattr(stock, key):
            raise BadInput(f"{settings.model} has no model_config.{key}. Did you mean '{nearest(key, vars(stock))}'?")
    values |= dict.fromkeys(dropout_rates(stock), settings.dropout) | {"use_cache": settings.use_cache}
    values |= {key: 0.0 for key in vars(stock) if key.endswith("layerdrop")}  # every step runs every layer
    # Overrides go through the constructor, because it derives other fields from them.
    config = config_class(**values | overrides)
    config._own_head = (values | overrides).get("tie_word_embeddings", family != "mt5") is False
    return config, findings


def untie_head(model: Any, config: Any) -> None:
    """transformers 5 ties the head of Flan-T5 and mT5 to the embeddings, whatever their config says."""
    head = model.get_output_embeddings()
    if config._own_head and head is not None and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))


def _config_class(family: str | None) -> Any:
    if family not in transformers.CONFIG_MAPPING:
        raise LookupError(f"transformers {transformers.__version__} has no model type {family!r}")
    return transformers.CONFIG_MAPPING[family]


def _text_model(whole: dict[str, Any]) -> dict[str, Any] | None:
    """The values of a multimodal config's language model. What they leave out, the whole model's class knows."""
    given = whole.get("text_config") or {}
    text = {key: whole[key] for key in ("tie_word_embeddings",) if key in whole} | given
    if text.get("model_type"):
        return text
    kind = _config_class(whole.get("model_type"))
    if not given and not features.has_text_config(kind):
        return None
    known = kind(**{key: copy.deepcopy(value) for key, value in whole.items() if key != "model_type"}).text_config
    return (text if given else known.to_dict()) | {"model_type": known.model_type}


def _drop_quantization(values: dict[str, Any], settings: Settings) -> list[Finding]:
    parts = [part for part in (values, values.get("text_config")) if isinstance(part, dict)]
    found = [scheme for part in parts if (scheme := part.pop("quantization_config", None))]
    if not found:
        return []
    named = f"quantization_config ({found[0].get('quant_method', 'no method named')})"
    if settings.pretrained:
        advice = "use pretrained=false, or the unquantized model"
        raise Unsupported(f"{settings.model} has a {named}, and quantized weights cannot be trained: {advice}")
    message = f"The model's {named} was ignored, and it was trained unquantized."
    return [Finding(code="quantization_ignored", message=message, advice="These are not a quantized model's figures.")]
