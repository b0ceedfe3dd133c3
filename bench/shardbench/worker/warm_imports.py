"""Imports that the warm process does once for all its jobs. None may start CUDA, after which it could not fork."""

import contextlib
import importlib
import importlib.util
import inspect
import sys
from typing import Any
from unittest import mock

import torch

from shardbench.worker import features, nvml
from virtual_gpu.hooks.registry import patch


def before_colossalai() -> None:
    if not features.finds_gpus_without_cuda():
        if nvml.visible_cards():
            colossalai_import_on_old_torch()
    elif importlib.util.find_spec("bitsandbytes") and torch.cuda.is_available():
        colossalai_import_without_cuda()


def before_transformers() -> None:
    if importlib.util.find_spec("torchao") and torch.cuda.is_available():
        torchao_import_without_cuda()


def adapter_libraries() -> None:
    """Import peft and bitsandbytes, which would take each job seconds. A job that needs a missing one says so."""
    with contextlib.suppress(Exception):
        _import_bitsandbytes()
    with contextlib.suppress(Exception):
        importlib.import_module("peft")


def caches() -> None:
    """Fill library caches that would each take every job 0.1 s or more. A version without one is left alone."""
    with contextlib.suppress(Exception):
        importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("gpt2")
    if "colossalai" in sys.modules:  # whose logger asks which module each frame is of
        with contextlib.suppress(Exception):
            importlib.import_module("rich.logging")
            importlib.import_module("rich.console")
            inspect.getmodule(compile("", "<of no module>", "exec"))  # only a miss makes it list them all


def _import_bitsandbytes() -> None:
    """Import bitsandbytes without starting CUDA. It asks the GPU's capability, but picks kernels by CUDA's version."""
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=(0, 0)):
        importlib.import_module("bitsandbytes")


@patch
def colossalai_import_on_old_torch() -> None:
    """Importing ColossalAI asks whether there is a GPU, and this torch would start CUDA to answer. torch 1.13."""
    answers: dict[str, Any] = {"is_available": lambda: True, "current_device": lambda: 0}
    # Only its own attention kernels, which no engine here uses, need the card's kind.
    with (
        contextlib.suppress(Exception),
        mock.patch.multiple(torch.cuda, **answers, get_device_properties=_unknown_card),
    ):
        importlib.import_module("colossalai.booster.plugin")


def _unknown_card(device: object) -> object:
    return mock.Mock(major=0, minor=0)


@patch
def colossalai_import_without_cuda() -> None:
    """Importing ColossalAI queries the GPU, for features that no engine here uses. ColossalAI 0.5."""
    with contextlib.suppress(Exception):  # importing the engine then says what is wrong
        _import_bitsandbytes()  # or ColossalAI would, below
        with mock.patch.multiple(
            torch.cuda, get_device_capability=mock.Mock(side_effect=RuntimeError), current_device=lambda: 0
        ):
            importlib.import_module("colossalai.booster.plugin")


@patch
def torchao_import_without_cuda() -> None:
    """transformers imports torchao, which queries the GPU for MXFP8 kernels that no engine here uses. torchao 0.18."""
    with contextlib.suppress(Exception):  # importing the models then says what is wrong
        from torch._dynamo.device_interface import CudaInterface

        with (
            mock.patch.object(CudaInterface, "is_triton_capable", return_value=True),  # as every GPU since Volta is
            mock.patch.object(torch.cuda, "get_device_capability", return_value=(0, 0)),
        ):
            importlib.import_module("torchao.prototype.mx_formats")
