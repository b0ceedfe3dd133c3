"""Checks a case that runs the user's own command, and settles what is known of it before it runs."""

import difflib
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from shardbench.config.sources import Entry, Written
from shardbench.schema import commands
from shardbench.schema.common_settings import VIRTUAL
from shardbench.schema.declare import AUTO, chosen
from shardbench.schema.errors import BadInput
from shardbench.schema.facts import Machine
from shardbench.schema.settings import SCRIPT, VARS, Asked, Case, Settings

_SHELL_OPERATOR = re.compile(r"\|\|?|&&?|;|\d?>>?(&\d)?|<")
_SETTLED_LATER = ("device", "world_size", "precision")


def as_override(words: list[str]) -> str:
    """Turn the words after `--` into a `command=...` argument."""
    if not words:
        raise BadInput("no command follows `--`. Write one, as in: -- torchrun --nproc-per-node 8 train.py")
    # One word with spaces is a whole command that was put in quotes.
    text = words[0] if len(words) == 1 and " -" in words[0] else shlex.join(words)
    return 'command="' + text.replace('"', '""') + '"'


def whole_commands(entry: Entry) -> Entry:
    """Join a list into one command if it is plainly that command's words. Any other list is a sweep."""
    texts = [written.text for written in entry.values]
    if len(texts) == 1 or all(" " in text or text.endswith(".sh") for text in texts):
        return entry
    return replace(entry, values=[Written(shlex.join(texts), entry.where)])


def parse_command(text: str) -> str:
    if "\0" in text:
        raise BadInput("command holds a zero byte.")
    try:
        words = [word for word in shlex.split(text) if word != "\n"]  # which a backslash leaves at a line's end
    except ValueError as error:
        raise BadInput(f"command cannot be split into words: {str(error).lower()}.") from error
    if not commands.program_of(words):
        raise BadInput("command names no program.")
    if operators := [word for word in shlex.split(text, posix=False) if _SHELL_OPERATOR.fullmatch(word)]:
        raise BadInput(f"no shell reads command, so '{operators[0]}' would be an argument. Write: bash -c '...'")
    return shlex.join(words)


def with_defaults(values: dict[str, Any], where: Mapping[str, str]) -> dict[str, Any]:
    """Add a command's defaults to a case. Refuse a key that would do nothing, or a placeholder with no value."""
    if "command" not in values:
        if unused := [key for key in values if key.startswith(VARS) or (key == "training_arguments" and values[key])]:
            raise BadInput(f"{where[unused[0]]}: {unused[0]} is for a command, and this case has none.")
        return values
    defaults: dict[str, Any] = {"model": SCRIPT, "engine": SCRIPT}
    if values.get("device", "").startswith(VIRTUAL):  # where every settled step is the same
        defaults |= {"warmup_steps": 2, "steps": 2}
    known = Settings.from_flat(defaults | values).flat()
    used = commands.keys_used(known)
    for key in sorted(values.keys() - used - commands.APPLY_TO_ANY):
        name = key.removeprefix(VARS)
        raise BadInput(f"{where[key]}: {key} would do nothing, since the command has no {{{name}}}.")
    for key in sorted(used - values.keys()):
        if known[key] in (AUTO, SCRIPT) and key not in (*_SETTLED_LATER, "seq_len"):
            raise BadInput(f"{where['command']}: the command has {{{key}}}, so give {key} a value.")
    _check_spelling(known, where["command"])
    return defaults | ({"seq_len": 512} if "seq_len" in used else {}) | values


def check_global_batches(cases: list[Asked]) -> None:
    """Only a plan holds a command's global batch, unless a placeholder takes it."""
    for case in (case for case in cases if case.command and case.global_batch_size != AUTO):
        if "global_batch_size" not in commands.keys_used(case.flat()):
            lacking = "the command has no {global_batch_size}"
            raise BadInput(f"global_batch_size would do nothing, since {lacking}. `plan` can hold it.")


def _check_spelling(known: dict[str, Any], where: str) -> None:
    """Refuse unknown placeholders. Braces in a word with spaces are inline code, unless they nearly name a key."""
    names = [key.removeprefix(VARS) for key in known]
    for word in shlex.split(known["command"]):
        for name in (name for name in commands.placeholders(word) if not commands.key_for(name, known)):
            close = difflib.get_close_matches(name, names, 1, cutoff=0.85)
            if close or not re.search(r"\s", word):
                hint = f"Did you mean {{{close[0]}}}?" if close else f"Give it as {VARS}{name}=VALUE."
                raise BadInput(f"{where}: nothing fills the command's {{{name}}}. {hint}")


def command_case(asked: Asked, machine: Machine) -> Case:
    """Resolve a command's settings. `world_size` is left to its launcher, unless the command has a placeholder."""
    device = chosen(asked.device, "cuda" if machine.gpus else "cpu")
    gpus, used = [] if device == "cpu" else machine.gpus, commands.keys_used(asked.flat())
    settings = replace(asked, device=device, alloc_conf=chosen(asked.alloc_conf, machine.alloc_conf))
    if "precision" in used:
        usual: Any = "bf16" if all(gpu.has_bf16 for gpu in gpus) else "fp16"
        settings = replace(settings, precision=chosen(asked.precision, usual))
    if "world_size" in used:
        settings = replace(settings, world_size=chosen(asked.world_size, len(gpus) or 2))
    if settings.virtual:
        settings = replace(settings, repeats=1, threads=1)
    refusal = "this machine shows no GPU: use device=cpu, or predict, as in device=virtual:h100-80gb"
    return Case(cast(Settings, settings), refusal if device != "cpu" and not gpus else None)
