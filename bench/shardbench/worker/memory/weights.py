"""The tensors that hold a model's master and working weights, under any engine."""

from collections.abc import Sequence
from typing import Any

import torch


def weights_of(models: Sequence[Any], optimizers: Sequence[torch.optim.Optimizer]) -> list[torch.Tensor]:
    found = [weight for each in optimizers for group in each.param_groups for weight in group["params"]]
    found += [weight for each in optimizers for weight in each.state]
    for model in models:
        found += [getattr(weight, "ds_tensor", weight) for weight in model.parameters()]
        manager = vars(model).get("chunk_manager")  # Gemini's parameters are only views, while a chunk is gathered
        for chunk in set(manager.tensor_chunk_map.values()) if manager else ():
            found += [chunk.cuda_shard, chunk.cpu_shard, chunk.cuda_global_chunk if chunk.keep_gathered else None]
    return [tensor for tensor in found if isinstance(tensor, torch.Tensor)]


def state_of(optimizers: Sequence[torch.optim.Optimizer]) -> list[torch.Tensor]:
    states = (state for optimizer in optimizers for state in optimizer.state.values() if isinstance(state, dict))
    return [value for state in states for value in state.values() if isinstance(value, torch.Tensor) and value.dim()]
