"""Lower bounds on memory, which reject work that surely cannot fit before anything is built for it."""

import re
from pathlib import Path
from typing import Any

import torch

from shardbench.schema.declare import chosen
from shardbench.schema.errors import Unsupported
from shardbench.schema.settings import Settings
from shardbench.worker import features
from shardbench.worker.failures import OverLimit
from shardbench.worker.loop.tasks import Task

MOST_POSITIONS = 2**26  # of one rank's step, whose batches the host builds beforehand


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _host_bytes() -> int:
    """Total RAM plus swap, read from /proc because psutil may not be installed."""
    return 1024 * sum(map(int, re.findall(r"^(?:Mem|Swap)Total: *(\d+)", Path("/proc/meminfo").read_text(), re.M)))


def check_masks_fit(config: Any) -> None:
    """Raise if GPT-2's causal masks, which grow with the square of `seq_len`, would not fit on the host."""
    if config.model_type == "gpt2" and features.gpt2_keeps_masks():
        masks = config.n_layer * config.n_positions**2
        if masks > _host_bytes():
            needs = f"GPT-2's causal masks for {config.n_positions:,} positions take {_size(masks)}"
            raise MemoryError(f"{needs}, and the host has {_size(_host_bytes())}. Lower seq_len.")


def check_step_fits(settings: Settings, task: Task) -> None:
    least, what = least_bytes(settings, task)
    needs = f"{what} of a batch of {settings.samples_per_pass:,} take at least {_size(least)}"
    if settings.device != "cuda" and not settings.virtual:
        if least > _host_bytes():
            raise MemoryError(f"{needs}, and it has {_size(_host_bytes())}")
    elif least > (card := torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory):
        raise torch.cuda.OutOfMemoryError(f"{needs}, and the GPU has {_size(card)}")
    if least > (limit := chosen(settings.memory_limit, least)):
        kind = OverLimit if settings.device == "cpu" else torch.cuda.OutOfMemoryError
        raise kind(f"{needs}, over the memory_limit of {_size(limit)}")
    if (positions := settings.grad_accumulation * settings.batch_size * sum(task.lengths)) > MOST_POSITIONS:
        advice = "lower grad_accumulation, batch_size or seq_len"
        raise Unsupported(f"a rank's step has {positions:,} positions, and the limit is {MOST_POSITIONS:,}: {advice}")


def least_bytes(settings: Settings, task: Task) -> tuple[int, str]:
    """The bytes and name of the larger of a micro-batch's hidden states and its logits, which any engine must hold."""
    source, target = task.lengths
    element = 4 if settings.precision == "fp32" else 2
    hidden = (
        2 * element * settings.samples_per_pass * max(source, target) * task.width
    )  # a block's input and its output
    predicted = settings.samples_per_pass * (target or source) // settings.layout.sequence
    rows = min(predicted, settings.loss_chunk_size or predicted)
    logits = 2 * (element if settings.quirks.fp16_loss else 4) * rows * task.classes  # and their log-softmax
    return max(
        (hidden // settings.layout.per_stage, "the hidden states"), (logits // settings.layout.tensor, "the logits")
    )
