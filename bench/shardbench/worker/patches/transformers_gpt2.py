"""A patch that lets GPT-2 keep packed rows apart in an older transformers."""

import functools
from typing import Any

from shardbench.worker import features
from virtual_gpu.hooks.registry import patch


def allow_square_masks() -> None:
    if features.gpt2_flattens_masks():
        gpt2_square_masks()


@patch
def gpt2_square_masks() -> None:
    """GPT-2 flattens a mask of every pair of positions, though its attention can use one. transformers 4.51 and older.

    So the attention layers are given it directly, and keep it for recomputation until the next forward pass.
    """
    from transformers.models.gpt2.modeling_gpt2 import GPT2Attention, GPT2LMHeadModel

    run_model, attend = GPT2LMHeadModel.forward, GPT2Attention.forward

    @functools.wraps(run_model)
    def hand_out_mask(model: Any, *args: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        is_square = attention_mask is not None and attention_mask.dim() == 4
        for layer in model.modules():
            if isinstance(layer, GPT2Attention):
                layer.square_mask = attention_mask if is_square else None
        return run_model(model, *args, attention_mask=None if is_square else attention_mask, **kwargs)

    def attend_with_mask(layer: Any, *args: Any, **kwargs: Any) -> Any:
        mask = getattr(layer, "square_mask", None)
        return attend(layer, *args, **(kwargs if mask is None else kwargs | {"attention_mask": mask}))

    setattr(GPT2LMHeadModel, "forward", hand_out_mask)  # noqa: B010
    setattr(GPT2Attention, "forward", attend_with_mask)  # noqa: B010
