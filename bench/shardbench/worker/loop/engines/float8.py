"""torchao's fp8 training for the linear layers of a block. The output head stays in bf16, as in torchtitan.

This file needs only torch and torchao, since a plan hands out a copy of it.
"""

import dataclasses

from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training, precompute_float8_dynamic_scale_for_fsdp
from torchao.float8.float8_linear import Float8Linear


def convert(block: nn.Module, recipe: str, emulate: bool = False) -> None:
    """Call it before the block is split or sharded. With one scale for each weight, FSDP2 then gathers 8 bits."""

    def suits_the_kernel(layer: nn.Module, _: str) -> bool:
        return isinstance(layer, nn.Linear) and layer.in_features % 16 == layer.out_features % 16 == 0

    config = Float8LinearConfig.from_recipe_name(recipe)
    config = dataclasses.replace(config, enable_fsdp_float8_all_gather=recipe == "tensorwise", emulate=emulate)
    convert_to_float8_training(block, config=config, module_filter_fn=suits_the_kernel)


def after_step(model: nn.Module) -> None:
    """Find all the weights' scales in one all-reduce, which would otherwise take one for each weight."""
    precompute_float8_dynamic_scale_for_fsdp(model)


def is_used(model: nn.Module) -> bool:
    return any(isinstance(module, Float8Linear) for module in model.modules())
