"""The setting names of the 2023 FSDP study (github.com/cirquit/fsdp-profiling), accepted in place of ours."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from shardbench.config.sources import Entry, Written

_RENAMED = {
    "model_name": "model",
    "sharding_strategy": "fsdp.sharding_strategy",
    "fsdp_activation_checkpointing": "activation_checkpointing",
    "max_step_count": "steps",
    "memory_snapshotting": "memory_snapshot",
    "enable_profiler": "profile",
}
_OFFLOAD, _MIXED, _FP16 = "cpu_offloading", "use_mixed_precision", "use_fp16"
OLD_NAMES = (*_RENAMED, _OFFLOAD, _MIXED, _FP16)


def translate(entries: list[Entry], as_bool: Callable[[str, Written], bool]) -> list[Entry]:
    """Rename the study's keys among the entries of one file, one of its cases, or the command line."""
    switches = {entry.key: entry for entry in entries if entry.key in (_MIXED, _FP16)}
    translated = []
    for entry in entries:
        if entry.key in _RENAMED:
            values = [replace(value, text=value.text.removeprefix("ShardingStrategy.")) for value in entry.values]
            translated.append(replace(entry, key=_RENAMED[entry.key], values=values))
        elif entry.key == _OFFLOAD:
            values = [replace(value, text="all" if as_bool(_OFFLOAD, value) else "none") for value in entry.values]
            translated.append(replace(entry, key="offload", values=values))
        elif entry.key not in switches:
            translated.append(entry)
        elif entry is not switches[entry.key]:  # given twice, which is reported as such
            translated.append(replace(entry, key="precision", values=[Written("auto", entry.where)]))
    if switches:
        mixed, fp16 = (
            [as_bool(key, v) for v in switches[key].values] if key in switches else [None] for key in (_MIXED, _FP16)
        )
        names = (
            "fp32" if use_mixed is False else {True: "fp16", False: "bf16", None: "auto"}[use_fp16]
            for use_mixed, use_fp16 in itertools.product(mixed, fp16)
        )
        first = next(iter(switches.values()))
        values = [Written(name, first.where) for name in dict.fromkeys(names)]
        translated.append(replace(first, key="precision", values=values))
    return translated
