"""Reads the `TrainingArguments` that a script gives transformers, and replaces those that the user has named."""

import functools
import importlib.util
import json
import sys
import traceback
from pathlib import Path
from typing import Any

from shardbench.schema.errors import nearest
from shardbench.schema.json_files import write_json
from shardbench.schema.records import TrainerFacts
from virtual_gpu.hooks.imports import when_imported
from virtual_gpu.hooks.registry import patch

_MODULE = "transformers.training_args"
_asked: list[tuple[str, Path]] = []


def follow(replacements: str, file: Path) -> None:
    """`replacements` is the setting `training_arguments`. What the script then trains with is written to `file`."""
    _asked.append((replacements, file))
    when_imported(_MODULE, observed_training_arguments)


def _replace(arguments: Any, replacements: str) -> None:
    for name, _, text in (pair.partition(":") for pair in replacements.split("+") if pair):
        if name not in vars(arguments):
            raise ValueError(f"training_arguments names '{name}'. Did you mean '{nearest(name, vars(arguments))}'?")
        try:
            setattr(arguments, name, json.loads(text.lower()))
        except ValueError:
            setattr(arguments, name, text)


def _facts(arguments: Any) -> TrainerFacts:
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
    return TrainerFacts(
        per_device_train_batch_size=arguments.per_device_train_batch_size,
        per_device_eval_batch_size=arguments.per_device_eval_batch_size,
        gradient_accumulation_steps=arguments.gradient_accumulation_steps,
        gradient_checkpointing=bool(arguments.gradient_checkpointing),
        optim=str(getattr(arguments.optim, "value", arguments.optim)),
        from_the_command_line="parse_args_into_dataclasses" in callers,
        has_bitsandbytes=importlib.util.find_spec("bitsandbytes") is not None,
    )


@patch
def observed_training_arguments() -> None:
    """`plan` and the remedies for an OOM need to know a Trainer's batch. All versions of transformers."""
    kind, ((replacements, file),) = sys.modules[_MODULE].TrainingArguments, _asked
    finish = kind.__post_init__

    @functools.wraps(finish)
    def replace_and_note(arguments: Any) -> None:
        _replace(arguments, replacements)
        finish(arguments)
        if not file.exists():
            write_json(file, _facts(arguments))

    kind.__post_init__ = replace_and_note
