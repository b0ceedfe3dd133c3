"""Keeps the rows of a packed sample apart: each has its own positions, and attends only to itself."""

import functools
import inspect
import re
import sys
from typing import Any

import torch
from torch import nn

from shardbench.worker import features

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def row_masks(config: Any, position_ids: torch.Tensor, dtype: torch.dtype) -> Any:
    """The model's attention_mask for samples whose positions start from 0 again in each row.

    A model uses such a mask in place of its own, so the mask must have the model's sliding window too.
    """
    window = getattr(config, "sliding_window", None) if _applies_window(config) else None
    kinds = set(getattr(config, "layer_types", None) or [])
    layers_add_window = not kinds and getattr(config, "cache_implementation", None) == "hybrid"  # as Gemma 2's did
    if not window or window >= position_ids.shape[1] or layers_add_window or kinds == {"full_attention"}:
        return _mask(position_ids, dtype)
    windowed = _mask(position_ids.clamp(max=window - 1), dtype)
    if "full_attention" in kinds:
        return {"full_attention": _mask(position_ids, dtype), "sliding_attention": windowed}
    return windowed


@functools.cache
def _source_of(name: str) -> str:
    """The source of the model whose config class is in the module `name`."""
    return inspect.getsource(sys.modules.get(name.replace(".configuration_", ".modeling_"), sys.modules[name]))


def _applies_window(config: Any) -> bool:
    """Whether the model's own mask has a window. A config may name one that training ignores, as Moshi's does."""
    source = _source_of(type(config).__module__)
    return ("create_sliding_window_causal_mask" if "create_causal_mask" in source else "sliding_window") in source


def _mask(reach: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An additive attention mask, under which each position sees itself and the `reach` positions before it."""
    places = torch.arange(reach.shape[1], device=reach.device)
    hidden = (places > places[:, None]) | (places < (places - reach)[:, None, :, None])
    return torch.zeros(hidden.shape, dtype=dtype, device=hidden.device).masked_fill_(hidden, torch.finfo(dtype).min)


def packing_obstacle(model: Any) -> str | None:
    """The reason that positions and a mask would not keep this causal model's rows apart, or None."""
    config = model.config
    other_layers = set(getattr(config, "layer_types", None) or []) - _ATTENTION_LAYERS
    convolves = any(isinstance(module, nn.Conv1d) for module in model.modules())
    if other_layers or convolves or getattr(model, "_is_stateful", False):
        return "it has layers that a mask does not reach, such as recurrent ones"
    text_modules = [module for module in model.modules() if "Vision" not in type(module).__name__]
    causal = {module.is_causal for module in text_modules if hasattr(module, "is_causal")}
    if causal == {False} or not getattr(config, "is_causal", True):
        return "its attention also looks ahead, as an encoder's does"
    if not features.takes_positions(model) or getattr(config, "alibi", False):
        return "it cannot be told where a row's positions start"
    if config.model_type != "gpt2" and not features.takes_square_masks(model):
        return "in this version of transformers it takes no mask between positions"
    if re.search(r"if attention_mask is not None:\s+causal_mask = self\._update", _source_of(type(config).__module__)):
        return "in this version of transformers it makes no causal mask for rows that are not packed"
    return None
