"""A patch that lets RecurrentGemma train for more than one micro-batch."""

from typing import Any

from virtual_gpu.hooks.registry import patch


@patch
def recurrent_gemma_fresh_state() -> None:
    """RecurrentGemma with no cache starts each batch from the last one's state, whose graph is gone. transformers 4."""
    from transformers.models.recurrent_gemma.modeling_recurrent_gemma import RecurrentGemmaRglru

    forward = RecurrentGemmaRglru.forward

    def forward_afresh(unit: Any, *args: Any, **kwargs: Any) -> Any:
        unit.recurrent_states = None
        return forward(unit, *args, **kwargs)

    RecurrentGemmaRglru.forward = forward_afresh
