"""DTensor's tensor parallelism for transformers' Llama and its kin, GPT-2 and T5, with or without peft's LoRA.

As in torchtitan, heads, feed-forward widths and the vocabulary are split, and between those layers the sequence is.
The logits are a DTensor, for `loss_parallel`. This file needs only torch, since a plan hands out a copy of it.
"""

import re
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

_COLUMNS = re.compile(r"(q|k|v|gate|up)_proj|c_attn|c_fc|[qkv]|wi(_[01])?")
_ROWS = re.compile(r"(o|down|c)_proj|w?o")
_BY_POSITION = Shard(1)


def split_from(block: nn.Module, mesh: Any) -> None:
    """Split the sequence at a stack's first block. Earlier tensors, such as the mask, cover the whole sequence."""

    def own_positions(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        whole = DTensor.from_local(args[0], mesh, [Replicate()])
        return whole.redistribute(placements=[_BY_POSITION]).to_local(), *args[1:]

    block.register_forward_pre_hook(own_positions)


def split(unit: nn.Module, mesh: Any) -> None:
    """Split the layers of a block, or those of the model outside its sharded blocks."""
    holders: dict[nn.Parameter, list[nn.Module]] = {}
    for module in unit.modules():
        if (weight := module._parameters.get("weight")) is not None and not isinstance(weight, DTensor):
            holders.setdefault(weight, []).append(module)
    tied = [modules for modules in holders.values() if len(modules) > 1]
    _split_children(unit, mesh, set())
    for first, *others in tied:
        for other in others:
            other.weight = first.weight
    if whole := [name for name, parameter in unit.named_parameters() if not isinstance(parameter, DTensor)]:
        raise NotImplementedError(f"tensor_parallel has no rule for {whole[0]}")


def _split_children(parent: Any, mesh: Any, seen: set[nn.Module]) -> None:
    for name, layer in list(parent.named_children()):
        if layer in seen or isinstance(layer, FSDPModule) or next(layer.parameters(), None) is None:
            continue
        seen.add(layer)
        if _COLUMNS.fullmatch(name) or _ROWS.fullmatch(name):
            _split_projection(parent, name, mesh)
        elif styles := _styles(name):
            _apply(layer, mesh, *styles)
        else:
            _split_children(layer, mesh, seen)
    for size in ("split_size", "n_heads", "inner_dim"):  # by which GPT-2's and T5's attention shape their tensors
        if size in vars(parent):
            vars(parent)[size] //= mesh.size()


def _styles(name: str) -> list[Any]:
    def norm(gives_a_plain_tensor: bool) -> list[Any]:
        layouts: Any = {"output_layouts": _BY_POSITION, "desired_output_layouts": Replicate()}
        return [SequenceParallel(), PrepareModuleOutput(**layouts, use_local_output=gives_a_plain_tensor)]

    if re.fullmatch(r"\w+_layernorm|ln_[12]|layer_norm", name):
        return norm(False)  # so that the gradients of the layers after it are summed before they are reduced
    if name in ("norm", "ln_f", "final_layer_norm"):
        return norm(True)
    if name in ("q_norm", "k_norm"):  # whose input is split by heads
        return [SequenceParallel(sequence_dim=2, use_local_output=True)]
    if name in ("embed_tokens", "wte", "shared"):
        return [RowwiseParallel(input_layouts=Replicate())]
    return {
        "wpe": [ColwiseParallel(output_layouts=Replicate())],
        "relative_attention_bias": [ColwiseParallel()],
        "lm_head": [ColwiseParallel(use_local_output=False)],
    }.get(name, [])


def _split_projection(parent: Any, name: str, mesh: Any) -> None:
    layer, by_columns = getattr(parent, name), _COLUMNS.fullmatch(name)
    adapted = hasattr(layer, "base_layer")
    base = _as_linear(layer.base_layer if adapted else layer)
    setattr(*((layer, "base_layer") if adapted else (parent, name)), base)
    downs, ups = (list(layer.lora_A.values()), list(layer.lora_B.values())) if adapted else ([], [])
    for linear in (base, *ups) if by_columns else (base, *downs):
        if name == "c_attn":  # a rank needs its own heads of each of the query, the key and the value
            for each in linear.parameters():
                each.data = each.data.unflatten(0, (3, mesh.size(), -1)).transpose(0, 1).flatten(0, 2)
        _apply(linear, mesh, ColwiseParallel() if by_columns else RowwiseParallel(output_layouts=_BY_POSITION))
    for narrow in downs if by_columns else ups:
        whole_output = ColwiseParallel(output_layouts=Replicate(), use_local_output=False)
        _apply(narrow, mesh, whole_output if by_columns else SequenceParallel(use_local_output=True))


def _as_linear(layer: Any) -> nn.Module:
    """torch's styles do not know GPT-2's Conv1D, which is a linear layer with its weight transposed."""
    if isinstance(layer, nn.Linear):
        return layer
    linear = nn.Linear(layer.nx, layer.nf, device="meta")
    with torch.no_grad():
        linear.weight, linear.bias = nn.Parameter(layer.weight.t().contiguous(), layer.weight.requires_grad), layer.bias
    return linear


def _apply(layer: nn.Module, mesh: Any, *styles: Any) -> None:
    if any(layer.children()):  # an adapted embedding or head, which `split` then refuses
        return
    trains = [parameter.requires_grad for parameter in layer.parameters()]
    for style in styles:
        parallelize_module(layer, mesh, style, src_data_rank=None)  # every rank has made the same weights
    for parameter, needed in zip(layer.parameters(), trains, strict=True):
        parameter.requires_grad_(needed)  # SequenceParallel thaws them
