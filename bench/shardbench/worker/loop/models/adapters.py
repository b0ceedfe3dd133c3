"""LoRA through peft, and 4-bit layers through bitsandbytes, on a model that has no weights yet."""

import importlib
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardbench.schema.common_settings import Lora
from shardbench.schema.errors import BadInput, Unsupported, nearest


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unsupported(f"this environment has no usable {name} ({error}): use cai-latest or nightly") from error


def add_lora(model: Any, lora: Lora) -> None:
    """Add LoRA adapters and freeze all the rest. The model keeps its class, and its layers their places."""
    peft, arguments = _library("peft"), lora.arguments()
    names = [f".{name}" for name, _ in model.named_modules()]
    for key in ("target_modules", "modules_to_save"):  # peft minds only if none of them is there
        for asked in arguments[key] if isinstance(arguments[key], list) else []:
            if not any(name.endswith(f".{asked}") for name in names):
                guess = nearest(asked, {name.rpartition(".")[2] for name in names})
                raise BadInput(f"lora.{key}: this model has no module '{asked}'. Did you mean '{guess}'?")
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(**arguments, fan_in_fan_out=transposed), model)
    except ValueError as error:
        raise BadInput(f"peft cannot adapt this model: {error}. Name its layers in lora.target_modules.") from error
    for name, parameter in model.named_parameters():
        if ".modules_to_save." in name:  # which an older peft freezes again
            parameter.requires_grad = True


def make_4_bit(block: nn.Module, dtype: torch.dtype) -> dict[nn.Module, nn.Module]:
    """Replaces the block's linear layers, and returns each one's replacement.

    Their packed weights are typed as the other frozen ones, since an engine shards one type at a time.
    """
    if any(parameter.dim() > 2 for name, parameter in block.named_parameters() if "expert" in name):
        raise Unsupported("this transformers fuses the experts, and bitsandbytes cannot quantize them: use cai-latest")
    replaced = {}
    for parent in list(block.modules()):
        for name, layer in parent.named_children():
            if type(layer) in (nn.Linear, Conv1D):
                sizes = list(layer.get_parameter("weight").shape)[:: 1 if type(layer) is Conv1D else -1]
                options = {"compute_dtype": dtype, "quant_type": "nf4", "quant_storage": dtype, "device": "meta"}
                replaced[layer] = _library("bitsandbytes").nn.Linear4bit(*sizes, layer.bias is not None, **options)
                setattr(parent, name, replaced[layer])
    return replaced


def packed(layer: Any, value: torch.Tensor, device: torch.device) -> nn.Parameter:
    """The layer's 4-bit weight, which bitsandbytes quantizes as it moves to a device."""
    options = {"compress_statistics": True, "quant_type": "nf4", "quant_storage": layer.quant_storage}
    return _library("bitsandbytes").nn.Params4bit(value.contiguous(), False, **options, module=layer).to(device)
