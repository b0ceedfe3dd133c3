"""The model's own arithmetic per sample: forward and backward, with no credit for recomputation."""

import re

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.models.configure import has_experts

# Cross-attention's keys and values lie in the decoder, but are computed from the source positions.
_ON_SOURCE = re.compile(r"(^|\.)encoder\.|\.(EncDecAttention\.[kv]|encoder_attn\.[kv]_proj)(\.|$)")


def flops_per_sample(model: Blueprint) -> int | None:
    """Return None for a model that does not use each weight once per position, or has no attention to count."""
    config = model.config
    heads = getattr(config, "num_attention_heads", None)
    if heads is None or has_experts(config):
        return None
    seq_len, target_len = model.task.lengths

    multiplies = sum(
        module.weight.numel()
        * (seq_len if not target_len or _ON_SOURCE.search(name) else target_len)
        * (1 if module.weight.requires_grad else 2 / 3)  # a frozen weight has no gradient to compute
        for name, module in model.module.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and not name.endswith("original_module")
    )
    head_width = getattr(config, "d_kv", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    for block in model.blocks:
        on_source = not target_len or _ON_SOURCE.search(block.name)
        pairs = seq_len * seq_len if on_source else target_len * (target_len + seq_len)
        multiplies += 2 * pairs * heads * head_width  # scores, then values; a causal mask earns no discount
    return int(6 * multiplies)  # a multiply and an add, once forward and twice backward
