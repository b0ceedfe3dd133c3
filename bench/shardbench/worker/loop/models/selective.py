"""Selective checkpointing, which saves the operators that are costliest to recompute, as torchtitan chooses them."""

from collections import Counter
from typing import Any

import torch

from shardbench.schema.errors import Unsupported

_MATMULS = ("aten::mm", "aten::addmm")
_ALWAYS_KEPT = ("aten::_scaled_dot_product_", "_c10d_functional::reduce_scatter_tensor")


def check_available() -> None:
    if not hasattr(torch.utils.checkpoint, "create_selective_checkpoint_contexts"):
        raise Unsupported(f"torch {torch.__version__} has no selective checkpointing: use cai-latest or nightly")


def contexts() -> Any:
    """The checkpoint contexts for one micro-batch in one block."""
    checkpoint, matmuls = torch.utils.checkpoint, Counter[bool]()

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
        name = operator.name()
        if name in _MATMULS:
            matmuls[context.is_recompute] += 1
        kept = matmuls[context.is_recompute] % 2 if name in _MATMULS else name.startswith(_ALWAYS_KEPT)
        return checkpoint.CheckpointPolicy.MUST_SAVE if kept else checkpoint.CheckpointPolicy.PREFER_RECOMPUTE

    return checkpoint.create_selective_checkpoint_contexts(policy)
