"""Names for a run's cases, made from what sets each apart."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardbench.schema.commands import script_name
from shardbench.schema.common_settings import OF_PIPELINES, idle_keys
from shardbench.schema.declare import AUTO
from shardbench.schema.settings import SCRIPT, VARS, Asked

MOST_KEYS_NAMED = 3
_PATHS = ("model", "data", "env", "tokenizer")


def _short(key: str, value: Any) -> str:
    if key in _PATHS and Path(value).is_absolute():
        path = Path(value)
        return (path.parents[1] if key == "env" and path.parent.name == "bin" else path).name
    if key in ("memory_limit", "host_memory") and isinstance(value, int):
        return f"{value / 2**30:g}GiB" if value % 2**28 == 0 else f"{value / 2**20:g}MiB"
    return str(value).lower() if isinstance(value, bool) else str(value)


def swept_keys(sweep: Sequence[Asked]) -> list[str]:
    """The keys, other than model and engine, that the user gave several values. Ask before resolving `auto`."""
    cases = [settings.flat() for settings in sweep]

    def varies(key: str) -> bool:
        absent_counts = key.startswith("model_config.")
        users = [case for case in cases if key not in idle_keys(case)] or cases
        kinds = ([case for case in users if bool(case["command"]) == theirs] for theirs in (False, True))
        return any(len({repr(case.get(key)) for case in kind if key in case or absent_counts}) > 1 for kind in kinds)

    keys = dict.fromkeys(key for case in cases for key in case)
    implied = {"model", "engine", *["price_per_gpu_hour"] * (bool(cases) and varies("device"))}
    implied |= {"grad_accumulation"} if all(settings.global_batch_size != AUTO for settings in sweep) else set()
    return [key for key in keys if key not in implied and varies(key)]


def variant(settings: Asked, swept: list[str]) -> dict[str, str]:
    flat = settings.flat()
    unnamed = ("command", *OF_PIPELINES * (settings.pipeline_parallel == 1))
    return {key: _short(key, flat[key]) for key in swept if key in flat and key not in unnamed}


def _own_words(command: str, cases: Sequence[Asked]) -> dict[str, str]:
    """The words that tell a command apart from others that run a script of the same name."""
    rivals = {c.command for c in cases if c.command and script_name(c.command) == script_name(command)} - {command}
    shared = set(shlex.split(command)).intersection(*map(shlex.split, rivals))
    own = [word for word in shlex.split(command) if word not in shared]
    return {"command": "_".join(" ".join(own).split())[:60]} if own else {}


def variants(cases: Sequence[Asked], swept: list[str]) -> list[dict[str, str]]:
    """Each case's values of the swept keys. When there are many keys, only those where it departs from the rest."""
    named = [variant(settings, swept) for settings in cases]
    for settings, own in zip(cases, named, strict=True):
        own |= _own_words(settings.command, cases) if settings.command else {}
    if len(swept) <= MOST_KEYS_NAMED or any(settings.command for settings in cases):
        return named
    usual = {
        key: Counter(v[key] for v in named if key in v).most_common(1)[0][0]
        for key in dict.fromkeys(k for v in named for k in v)
    }
    usual |= dict.fromkeys((key for key in swept if key.startswith("model_config.")), "")
    return [{key: value for key, value in values.items() if value != usual[key]} for values in named]


def model_name(model: str) -> str:
    return _short("model", model)


def _what_runs(settings: Asked) -> list[str]:
    names = [model_name(settings.model), settings.engine]
    return [script_name(settings.command), *(name for name in names if name != SCRIPT)] if settings.command else names


def label(settings: Asked, variant: dict[str, str]) -> str:
    swept = (value if key == "command" else f"{key.removeprefix(VARS)}={value}" for key, value in variant.items())
    return " ".join([*_what_runs(settings), *swept])


def labels(cases: Sequence[Asked], swept: list[str]) -> list[str]:
    return list(map(label, cases, variants(cases, swept)))


def label_without(label: str, *keys: str) -> str:
    return " ".join(word for word in label.split(" ") if word.partition("=")[0] not in keys)


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text)[:120].strip(".-")


def case_ids(cases: Sequence[Asked], named: list[dict[str, str]]) -> list[str]:
    """Ids that are safe as folder names, and unique even on a case-insensitive file system."""
    ids = []
    seen: Counter[str] = Counter()
    for settings, variant in zip(cases, named, strict=True):
        parts = _what_runs(settings)
        parts += [f"{key.rpartition('.')[2]}-{value}" for key, value in variant.items()]
        name = safe_name("_".join(parts)) or SCRIPT
        seen[name.lower()] += 1
        ids.append(name if seen[name.lower()] == 1 else f"{name}~{seen[name.lower()]}")
    return ids
