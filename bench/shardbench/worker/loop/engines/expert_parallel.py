"""transformers' expert parallelism under FSDP2: a rank holds whole experts, and tokens travel to them by all-to-all.

This file needs only torch and transformers, since a plan hands out a copy of it.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers.distributed.expert_parallel import apply_expert_parallelism


def split(block: nn.Module, mesh: Any, shard: Callable[..., Any]) -> None:
    """Share out a block's experts. `mesh` has the axes replicate, shard, expert and tensor, and `shard` is FSDP2's."""
    for layer in [module for module in block.modules() if "experts" in module._modules]:
        experts = layer.get_submodule("experts")
        plan = {name: "grouped_gemm" for name, _ in experts.named_parameters("experts")}
        apply_expert_parallelism(layer, mesh["expert"], mesh["tensor"], plan | {"experts": "ep_dispatch_experts"})
        copies = mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]
        sharded = shard(experts, mesh=copies)
        # An expert's gradient already sums the batches of all the ranks that send it tokens.
        sharded.set_gradient_divide_factor(float(copies.size() * mesh["expert"].size()))
        sharded.set_force_sum_reduction_for_comms(copies.size() > 1)  # gloo has no scaled sum
