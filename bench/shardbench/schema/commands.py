"""A user's own command: its words, its `{key}` placeholders, and its name."""

import itertools
import re
import shlex
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

# Not a shell's `${NAME}`, nor a template's `{{name}}`.
_PLACEHOLDER = re.compile(r"(?<![${])\{([A-Za-z_][\w.-]*)\}")

GENERATED_FILE = r"/torchinductor_|/\w\w/c[a-z0-9]{50,}\.py$"
"""The code that torch.compile writes, wherever its cache is."""

APPLY_TO_ANY = frozenset(
    "write_files whole_job whole_job_timeout_s skip_steps host_memory training_arguments global_batch_size "
    "command device env world_size steps warmup_steps repeats max_repeats timeout_s stall_timeout_s alloc_conf "
    "link_gb_s network_gb_s "
    "memory_limit outside_allocator_mib threads memory_split memory_snapshot train_tokens price_per_gpu_hour".split()
)
"""The settings that reach a command with no placeholder."""


def key_for(name: str, values: Mapping[str, Any]) -> str | None:
    """The flat key that fills `{name}`. A variable comes before a setting."""
    return next((key for key in (f"vars.{name}", name) if key in values and key != "command"), None)


def placeholders(text: str) -> list[str]:
    return _PLACEHOLDER.findall(text)


def keys_used(values: Mapping[str, Any]) -> set[str]:
    return {key for name in placeholders(values["command"]) if (key := key_for(name, values))}


def words(values: Mapping[str, Any]) -> list[str]:
    """A command's words with placeholders filled in. It is split first, so a value stays one word."""

    def fill(found: re.Match[str]) -> str:
        if (key := key_for(found[1], values)) is None:
            return found[0]
        if key == "device" and values[key] != "cpu":
            return "cuda"
        return str(values[key]).lower() if isinstance(values[key], bool) else str(values[key])

    return [_PLACEHOLDER.sub(fill, word) for word in shlex.split(values["command"])]


def program_of(command: list[str]) -> str:
    """A command's first word after any `NAME=value`."""
    return next((word for word in command if not re.match(r"\w+=", word)), "")


def script_name(command: str) -> str:
    """A command's name as its author would give it: the script, else the module, else the program."""
    parts = shlex.split(command)
    scripts = [PurePath(word).name for word in parts if re.fullmatch(r"[^=\n]+\.(py|sh)", word) and " -" not in word]
    modules = [word for flag, word in itertools.pairwise(parts) if flag in ("-m", "--module")]
    modules = [name for name in modules if not name.startswith(("torch.distributed", "accelerate.", "deepspeed."))]
    return "_".join([*scripts, *modules, PurePath(program_of(parts)).name][0].split())


def is_users(file: str) -> bool:
    """Whether a frame's file is the user's own code, and not Python's, a library's or ours."""
    others = r"^<frozen|/lib/python3[^/]*/|-packages/|/(shardbench/worker|virtual_gpu)/"
    return not re.search(f"{others}|{GENERATED_FILE}", file)
