"""Compares the work that two cases did. Each difference is the comparison's subject, is disclosed, or is unfair."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from shardbench.schema.declare import AUTO
from shardbench.schema.layout import DEGREES
from shardbench.schema.presets import PRESETS
from shardbench.schema.results import Difference, DifferenceKind, OkCase, Result
from shardbench.schema.settings import MODEL_CONFIG, effect_of

# Rounding alone keeps engines this close at a loss of 5 that has not moved yet.
_LOSS_TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 2e-2, "fp8": 1e-1}
_READ_BACK = (
    "weights batches parameters checkpointing attention use_cache dropout "
    "compute_dtype master_dtype reduce_dtype optimizer optimizer_kernel offload "
    "trainable_parameters quantization optimizer_class checkpointed_blocks quirks optimizer_state_bytes"
).split()
_LAUNCH_SETTINGS = "world_size nodes alloc_conf memory_limit outside_allocator_mib link_gb_s network_gb_s".split()
_SPOILING_FINDINGS = ("weights_unchanged", "card_shared", "launches_differ", "stale_parameters")
_STEP_SIZES = ("tokens_per_step", "positions_per_step", "seq_len")
_SIMILAR_SIZE = 0.05  # two scripts that shuffle and pad the same data differently have steps this close in size


def observed_work(case: OkCase) -> dict[str, Any]:
    """What a case really did, whether our loop or a user's command ran it. None is unknown, and cannot differ."""
    effective: Mapping[str, Any] = case.effective
    return {key: effective.get(key) for key in _READ_BACK} | {
        "other_parameters": effective.get("other_parameters", 0),
        "tokens_per_step": case.tokens_per_step,
        "positions_per_step": case.positions_per_s and round(case.positions_per_s * case.step_time_s),
        "skipped_steps": len(case.losses) - case.optimizer_steps,
        "hardware": case.hardware.get("device_name"),
        "cpu_tuning": case.hardware.get("cpu_tuning", "none") if case.settings.device == "cpu" else None,
        "source": case.source,
        "cost_model": effective.get("cost_model", 1) if case.source == "predicted" else None,
        "torch": case.versions.get("torch"),
        "transformers": case.versions.get("transformers"),
    }


def _observable_settings(case: OkCase) -> dict[str, Any]:
    """The settings that are known even for a user's command, because we launch it with them or see them in it."""
    settings, effective = case.settings, case.effective
    samples_per_s = case.samples_per_s if effective.get("unit") != "samples" else None
    return {key: getattr(settings, key) for key in _LAUNCH_SETTINGS} | {
        "threads": settings.threads if settings.device == "cpu" else None,
        "grad_accumulation": effective.get("passes_per_step", None if settings.command else settings.grad_accumulation),
        "compile": effective.get("compiled", None if settings.command else settings.compile),
        "seq_len": round((case.positions_per_s or 0) / samples_per_s) if samples_per_s else None,
    }


def _changed_settings(a: OkCase, b: OkCase) -> Iterator[tuple[str, object, object]]:
    """The settings in which two cases of our loop differ. Giving a preset its own size changes nothing."""

    def value(case: OkCase, flat: dict[str, Any], key: str) -> object:
        if key in flat:
            return flat[key]
        preset = PRESETS.get(case.settings.model)
        return (preset.config() if preset else {}).get(key.removeprefix(MODEL_CONFIG), "its default")

    mine, theirs = a.settings.flat(), b.settings.flat()
    for key in mine | theirs:
        if (in_a := value(a, mine, key)) != (in_b := value(b, theirs, key)):
            yield key, in_a, in_b


def mismatched_losses(a: Result, b: Result, *precisions: str) -> tuple[float, float] | None:
    """The two losses that lie furthest beyond what rounding explains, if any do.

    Rounding is relative, so the allowance grows with the loss. It also reaches the loss through every update, so the
    allowance grows faster with how far the loss has moved.
    """
    pairs = [(x, y) for x, y in zip(a.losses, b.losses, strict=False) if x is not None and y is not None]
    least, moved, beyond = max(_LOSS_TOLERANCE[precision] for precision in precisions), 0.0, []
    for x, y in pairs:
        moved = max(moved, min(abs(x - pairs[0][0]), abs(y - pairs[0][1])))
        if abs(x - y) > least * max(1, (min(x, y) + 4 * moved) / 5):
            beyond.append((x, y))
    return max(beyond, key=lambda pair: abs(pair[0] - pair[1]), default=None)


def largest_loss_gap(a: OkCase, b: OkCase) -> float | None:
    """The largest difference in loss at any step. None for predictions and commands, which cannot be compared."""
    pairs = zip(a.losses, b.losses, strict=False) if same_loop(a, b) else ()
    return max((abs(x - y) for x, y in pairs if x is not None and y is not None), default=None)


def same_loop(a: OkCase, b: OkCase) -> bool:
    """Whether our loop ran both. A command has its own weights and batches, and only what was seen of it is known."""
    return not (a.settings.command or b.settings.command)


def _unequal(a: OkCase, b: OkCase) -> Iterator[tuple[str, Any, Any]]:
    """Each part of the work in which two cases differ, with the two values."""
    mine, theirs = observed_work(a), observed_work(b)
    if not same_loop(a, b):
        mine, theirs = mine | _observable_settings(a), theirs | _observable_settings(b)
    if bool(a.settings.command) != bool(b.settings.command):  # our loop names a method, and a command its layers
        for work in (mine, theirs):
            work["checkpointing"] = work["checkpointing"] if work["checkpointing"] in (None, "none") else "on"
    known = [key for key in mine if None not in (mine[key], theirs[key])]
    yield from ((key, mine[key], theirs[key]) for key in known if mine[key] != theirs[key])

    for key, in_a, in_b in _changed_settings(a, b) if same_loop(a, b) else ():
        effect = effect_of(key)
        already_judged = effect.judged == "read_back" and effect.shows_in[0] in known
        # An engine's `auto` option can resolve differently in each environment.
        shared_option = effect.judged == "engine_option" and a.settings.engine == b.settings.engine
        if (effect.changes_work and not already_judged) or shared_option:
            yield key, in_a, in_b
    for code in _SPOILING_FINDINGS:
        has_a, has_b = (any(finding["code"] == code for finding in case.findings) for case in (a, b))
        if has_a != has_b or (has_a and code == "launches_differ"):
            yield code, has_a, has_b
    if same_loop(a, b) and (mismatch := mismatched_losses(a, b, a.settings.precision, b.settings.precision)):
        yield "loss", round(mismatch[0], 4), round(mismatch[1], 4)


def _only_disclosed(key: str, in_a: Any, in_b: Any, a: OkCase, b: OkCase) -> bool:
    """Whether a difference leaves a comparison fair, because an engine, a machine or a script decided it."""
    mine, theirs, by_a_script = a.settings, b.settings, not same_loop(a, b)
    if key in _STEP_SIZES and by_a_script:
        return bool(abs(in_a - in_b) <= _SIMILAR_SIZE * max(in_a, in_b))
    gemini_decides = "auto" in (case.effective.get("placement_policy") for case in (a, b))
    rules = {
        "optimizer": by_a_script,
        "optimizer_kernel": by_a_script or mine.optimizer_kernel == theirs.optimizer_kernel,
        "reduce_dtype": by_a_script or (mine.precision, mine.reduce_dtype) == (theirs.precision, theirs.reduce_dtype),
        "offload": gemini_decides and (by_a_script or mine.offload == theirs.offload),
    }
    return rules.get(key, key in ("cpu_tuning", "torch", "transformers") or key.startswith(f"{mine.engine}."))


def differences(a: OkCase, b: OkCase, subject: Collection[str]) -> list[Difference]:
    """How the work of two cases differs. `subject` holds the keys that were varied on purpose."""
    mine, theirs = a.settings, b.settings
    intended = {name for key in subject for name in (key, *effect_of(key).shows_in)}
    if (mine.engine, mine.command) == (theirs.engine, theirs.command):
        intended |= {"torch", "transformers"}
    if AUTO not in (mine.global_batch_size, theirs.global_batch_size):  # it follows from keys that are judged too
        intended.add("grad_accumulation")
    if not set(DEGREES).isdisjoint(subject) and (mine.samples_per_step != theirs.samples_per_step or mine.dropout):
        intended |= {*effect_of("batch_size").shows_in}  # otherwise a split must not move the losses

    def kind(key: str, in_a: object, in_b: object) -> DifferenceKind:
        return "subject" if key in intended else "disclosed" if _only_disclosed(key, in_a, in_b, a, b) else "unfair"

    return [Difference(*found, kind(*found)) for found in _unequal(a, b)]
