"""A patch that lets DeepSpeed's Ulysses run every causal model."""

from typing import Any

import torch

from virtual_gpu.hooks.registry import patch


@patch
def ulysses_output_by_heads() -> None:
    """Ulysses joins the heads of its attention's output, which GPT-2 does itself. All versions."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    joined = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def by_heads(layer: Any, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        output, weights = joined(layer, query, *args, **kwargs)
        return output.unflatten(-1, (query.shape[1], -1)), weights

    ALL_ATTENTION_FUNCTIONS["sdpa"] = by_heads
