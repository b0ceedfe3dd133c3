"""Finds the types, attention, cache and checkpointing that our model really uses, in one untimed step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardbench.worker.dtypes import dtype_name
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.models.configure import dropout_rates

_OUTPUTS = ("logits", "hidden_states", "encoder_last_hidden_state", "encoder_hidden_states")
_CACHES = ("past_key_values", "cache_params", "state", "mems")  # a transformer's, Mamba's, RWKV's and XLNet's


@contextmanager
def observe_forward(model: Blueprint, seen: dict[str, Any]) -> Iterator[None]:
    """Fills in `seen` while a step runs inside the block."""

    def note_output(module: Any, inputs: Any, output: Any) -> None:
        # A stage before the last has hidden states, and has not used the head.
        computed = next(output[name] for name in _OUTPUTS if name in output)
        seen["compute_dtype"] = dtype_name(getattr(model.task.sliced_head, "dtype", computed.dtype))
        # Some checkpointing turns the cache off.
        seen["use_cache"] = any(getattr(output, name, None) is not None for name in _CACHES)

    hook = model.module.register_forward_hook(note_output)
    yield
    hook.remove()
    modules = list(model.module.modules())
    wrapped = sum("_checkpoint_wrapped_module" in module._modules for module in modules)
    seen["checkpointed_blocks"] = wrapped or len(model.blocks) * model.module.is_gradient_checkpointing
    states = (vars(module).get("quant_state") for module in modules)
    seen["quantization"] = next((state.quant_type for state in states if state), "none")
    seen["checkpointing"] = "torch" if wrapped else "transformers" if model.module.is_gradient_checkpointing else "none"
    seen["attention"] = model.config._attn_implementation
    seen["dropout"] = max(dropout_rates(model.config).values(), default=0.0)
