"""Constructs a model without its weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Parameters made inside this block have no storage, while buffers are real.

    `torch.device("meta")` would also empty the buffers, and only a model's constructor knows their values (causal
    masks, rotary frequencies). This is undone before any engine sees the model, so results do not list it as a patch.
    """
    register = nn.Module.register_parameter

    def register_empty(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and not parameter.is_meta:  # one that is already meta is being tied
            parameter = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        register(module, name, parameter)

    nn.Module.register_parameter = register_empty
    try:
        yield
    finally:
        nn.Module.register_parameter = register
