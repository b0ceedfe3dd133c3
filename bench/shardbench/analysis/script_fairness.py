"""Compares two cases of which one or both are a user's command, by what was seen of them and nothing else."""

from collections.abc import Iterator
from typing import Any

from shardbench.schema.results import OkCase

_ALIKE = 0.05  # two scripts that shuffle and pad the same data differently have steps of about the same size
_COUNTED = ("tokens_per_step", "positions_per_step", "seq_len")
_DISCLOSED = ("optimizer", "optimizer_kernel", "reduce_dtype", "torch", "transformers", "cpu_tuning")


def _seen(case: OkCase, beside_our_loop: bool) -> dict[str, Any]:
    """Under the names of the settings, where there are any, so that sweeping one makes it the subject."""
    settings, effective = case.settings, case.effective
    seen: dict[str, Any] = {
        "optimizer_state_bytes": effective.get("optimizer_state_bytes"),
        "other_parameters": effective.get("other_parameters", 0),
        "grad_accumulation": effective.get("passes_per_step") if settings.command else settings.grad_accumulation,
        "compile": effective.get("compiled") if settings.command else settings.compile,
        "seq_len": case.samples_per_s and case.positions_per_s and round(case.positions_per_s / case.samples_per_s),
        **{key: getattr(settings, key) for key in ("world_size", "nodes", "alloc_conf", "memory_limit")},
        "threads": settings.threads if settings.device == "cpu" else None,
        "outside_allocator_mib": settings.outside_allocator_mib,
    }
    if effective.get("unit") == "samples":
        seen["seq_len"] = None
    if beside_our_loop and (checkpointing := effective.get("checkpointing")):  # which names a method, and not layers
        seen["checkpointing"] = "none" if checkpointing == "none" else "on"
    return seen


def script_differences(
    a: OkCase, b: OkCase, work_a: dict[Any, Any], work_b: dict[Any, Any]
) -> Iterator[tuple[str, object, object, bool]]:
    """Each with its two values, and whether it is only disclosed. The `work` is what any case records."""
    mixed = not (a.settings.command and b.settings.command)
    first, second = work_a | _seen(a, mixed), work_b | _seen(b, mixed)
    places_itself = "auto" in (case.effective.get("placement_policy") for case in (a, b))
    for key, mine in first.items():
        theirs = second.get(key)
        if mine is not None and theirs is not None and mine != theirs:
            close = key in _COUNTED and abs(mine - theirs) <= _ALIKE * max(mine, theirs)
            yield key, mine, theirs, close or key in _DISCLOSED or (key == "offload" and places_itself)
