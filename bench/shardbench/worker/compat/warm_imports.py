"""What the warm process does once for all its jobs, without starting CUDA, after which it could not fork."""

import contextlib
import importlib
import importlib.util
import inspect
import sys
from typing import Any
from unittest import mock

import torch

from shardbench.worker import nvml
from shardbench.worker.compat import features
from virtual_gpu.registry import patch


def before_colossalai() -> None:
    if not features.finds_gpus_without_cuda():
        if nvml.visible_cards():
            colossalai_import_on_old_torch()
    elif importlib.util.find_spec("bitsandbytes") and torch.cuda.is_available():
        colossalai_import_without_cuda()


def adapter_libraries() -> None:
    """They take seconds, which each job would otherwise pay. A job that needs a missing one says so."""
    with contextlib.suppress(Exception):
        _import_bitsandbytes()
    with contextlib.suppress(Exception):
        importlib.import_module("peft")


def caches() -> None:
    """Each would take every job a tenth of a second or more to fill. A version that has no such cache is left alone."""
    with contextlib.suppress(Exception):
        importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("gpt2")
    if "colossalai" in sys.modules:  # whose logger asks which module each frame is of
        with contextlib.suppress(Exception):
            importlib.import_module("rich.logging")
            importlib.import_module("rich.console")
            inspect.getmodule(compile("", "<of no module>", "exec"))  # only a miss makes it list them all


def _import_bitsandbytes() -> None:
    """It must see the GPU to load its kernels, and asks the GPU's kind, but chooses them by CUDA's version alone."""
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=(0, 0)):
        importlib.import_module("bitsandbytes")


@patch
def colossalai_import_on_old_torch() -> None:
    """On import it asks whether there is a GPU, and this torch would start CUDA to answer. torch 1.13."""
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
    """On import it asks the GPU its kind and number, for features that no engine here uses. ColossalAI 0.5."""
    with contextlib.suppress(Exception):  # importing the engine then says what is wrong
        _import_bitsandbytes()  # or ColossalAI would, below
        with mock.patch.multiple(
            torch.cuda, get_device_capability=mock.Mock(side_effect=RuntimeError), current_device=lambda: 0
        ):
            importlib.import_module("colossalai.booster.plugin")
