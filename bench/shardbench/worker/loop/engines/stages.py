"""Cuts a causal model of transformers into pipeline stages, each of which still runs the model's own forward pass.

So masks and rotary embeddings stay the model's. This file needs only torch, since a plan hands out a copy of it.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_EMBEDDINGS, _LAST_NORMS = ("embed_tokens", "wte", "wpe"), ("norm", "ln_f")


def block_counts(blocks: int, head_in_blocks: float, stages: int, chunks_per_stage: int = 1) -> list[int]:
    """The blocks in each chunk, in the model's order, so that the slowest stage is as fast as it can be.

    The last chunk also computes the output head. Chunks are dealt out to the stages in turn.
    """
    counts = [1] * (stages * chunks_per_stage)

    def load(chunk: int) -> tuple[float, float, int]:
        stage = chunk % stages
        of_stage = sum(counts[stage::stages]) + head_in_blocks * (stage == stages - 1)
        # Among equals the later one, since earlier stages hold the activations of more micro-batches.
        return of_stage, counts[chunk] + head_in_blocks * (chunk == len(counts) - 1), -chunk

    for _ in range(blocks - len(counts)):
        counts[min(range(len(counts)), key=load)] += 1
    return counts


def blocks_of_each(counts: list[int]) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def stack_name(model: Any) -> str:
    return next(name for name, child in model.base_model.named_children() if isinstance(child, nn.ModuleList))


def modules_of(model: Any, blocks: range) -> list[nn.Module]:
    """The modules whose parameters a stage with these blocks holds."""
    body = dict(model.base_model.named_children())
    stack = body[stack_name(model)]
    names = _EMBEDDINGS * (blocks.start == 0) + _LAST_NORMS * (blocks.stop == len(stack))
    head = [model.get_output_embeddings()] * (blocks.stop == len(stack))
    return [*(body[name] for name in names if name in body), *(stack[index] for index in blocks), *head]


class _StandIn(nn.Module):
    def __init__(self, function: Callable[[Any], torch.Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, first: Any, *_: Any, **__: Any) -> torch.Tensor:
        return self._function(first)


def _with_children(module: Any, children: dict[str, nn.Module]) -> Any:
    twin = copy.copy(module)
    twin._modules = dict(module._modules) | children
    return twin


class Stage(nn.Module):
    """Takes the stage before's hidden states, and returns its own. The last returns whatever `run` does.

    Under tensor parallelism those states cover only some positions, so the model's own code is shown a placeholder
    of the whole shape in their place.
    """

    _hidden: Any  # while it runs: the states that it has received, and then its own

    def __init__(self, model: Any, blocks: range, run: Callable[[nn.Module, dict[str, Any]], Any]) -> None:
        """`run` calls the stage's part of the model with the stage's keyword arguments."""
        super().__init__()
        body, stack, self._run = model.base_model, getattr(model.base_model, stack_name(model)), run
        self.is_last, self._width = blocks.stop == len(stack), model.config.hidden_size
        own, children, outer = [stack[index] for index in blocks], dict[str, nn.Module](), dict[str, nn.Module]()
        if blocks.start:
            own.insert(0, _StandIn(lambda _: self._hidden))
            children |= {
                name: _StandIn(lambda tokens: self._placeholder(tokens.shape))
                for name in _EMBEDDINGS
                if name in body._modules
            }
            children |= {"drop": nn.Identity()} if "drop" in body._modules else {}
        if not self.is_last:
            children |= {name: _StandIn(self._keep) for name in _LAST_NORMS if name in body._modules}
            outer["lm_head"] = nn.Identity()
        body = _with_children(body, children | {stack_name(model): nn.ModuleList(own)})
        self.model = _with_children(model, outer | {model.base_model_prefix: body})

    def _placeholder(self, shape: torch.Size) -> Any:
        return self._hidden.new_zeros(()).expand(*shape, self._width)

    def _keep(self, hidden: torch.Tensor) -> Any:
        self._hidden = hidden
        return self._placeholder(self._shape)

    def forward(self, hidden: Any = None, **inputs: Any) -> Any:
        self._hidden, self._shape = hidden, inputs["input_ids"].shape
        result = self._run(self.model, inputs)
        hidden, self._hidden = self._hidden, None
        return result if self.is_last else hidden
