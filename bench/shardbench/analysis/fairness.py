"""Compares what two cases really did. Each difference is the comparison's subject, disclosed, or unfair."""

from collections.abc import Collection, Iterator
from typing import Any, Literal, get_args

from shardbench.analysis.script_fairness import script_differences
from shardbench.schema.declare import AUTO
from shardbench.schema.layout import DEGREES
from shardbench.schema.presets import PRESETS
from shardbench.schema.results import Difference, DifferenceKind, OkCase, Result
from shardbench.schema.settings import MODEL_CONFIG, Settings, effect_of

# Rounding alone keeps engines this close at a loss of 5 that has not moved yet.
_LOSS_TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 2e-2}

_OfTheModel = Literal["weights", "batches", "parameters", "checkpointing", "attention", "use_cache", "dropout"]
_OfTheEngine = Literal["compute_dtype", "master_dtype", "reduce_dtype", "optimizer", "optimizer_kernel", "offload"]
_OfTheMethod = Literal["trainable_parameters", "quantization", "optimizer_class", "checkpointed_blocks", "quirks"]
_ReadBack = Literal[_OfTheModel, _OfTheEngine, _OfTheMethod]
_Counted = Literal["tokens_per_step", "positions_per_step", "skipped_steps"]
Observed = Literal[_ReadBack, _Counted, "hardware", "cpu_tuning", "source", "cost_model", "torch", "transformers"]
_READ_BACK: tuple[_ReadBack, ...] = get_args(_ReadBack)
_SPOILERS = ("weights_unchanged", "card_shared", "launches_differ", "stale_parameters")  # findings that void a race


def observed_work(case: OkCase) -> dict[Observed, object]:
    """None is "not recorded", which cannot differ."""
    read_back: dict[Observed, object] = {key: case.effective.get(key) for key in _READ_BACK}
    return {
        **read_back,
        "tokens_per_step": case.tokens_per_step,
        "positions_per_step": case.positions_per_s and round(case.positions_per_s * case.step_time_s),
        "skipped_steps": len(case.losses) - case.optimizer_steps,
        "hardware": case.hardware.get("device_name"),
        # No release has tuned its ranks without recording it.
        "cpu_tuning": case.hardware.get("cpu_tuning", "none") if case.settings.device == "cpu" else None,
        "source": case.source,
        "cost_model": case.effective.get("cost_model", 1) if case.source == "predicted" else None,
        "torch": case.versions.get("torch"),
        "transformers": case.versions.get("transformers"),
    }


def parted_losses(a: Result, b: Result, *precisions: str) -> tuple[float, float] | None:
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


def largest_loss_gap(a: Result, b: Result) -> tuple[float, float, float] | None:
    """The gap and the two losses. None where a case is predicted, and so has none."""
    pairs = zip(a.losses, b.losses, strict=False)
    return max(((abs(x - y), x, y) for x, y in pairs if x is not None and y is not None), default=None)


def _as_set(settings: Settings) -> dict[str, Any]:
    """Giving a preset its own size changes nothing."""
    own = PRESETS[settings.model].config() if settings.model in PRESETS else {}
    return {MODEL_CONFIG + key: value for key, value in own.items()} | settings.flat()


def _loop_differences(
    a: OkCase, b: OkCase, first: dict[Observed, object], second: dict[Observed, object]
) -> Iterator[tuple[str, object, object, bool]]:
    """Each with its two values, and whether it is only disclosed."""
    mine, theirs = a.settings, b.settings
    places_itself = "auto" in (case.effective.get("placement_policy") for case in (a, b))
    forced: dict[Observed, bool] = {  # by an engine or a machine, whatever is asked of it
        "cpu_tuning": True,
        "torch": True,
        "transformers": True,
        "optimizer_kernel": mine.optimizer_kernel == theirs.optimizer_kernel,
        "reduce_dtype": (mine.precision, mine.reduce_dtype) == (theirs.precision, theirs.reduce_dtype),
        "offload": mine.offload == theirs.offload and places_itself,
    }
    recorded = [key for key in first if None not in (first[key], second[key])]
    for name in recorded:
        if first[name] != second[name]:
            yield name, first[name], second[name], forced.get(name, False)
    flat_a, flat_b = _as_set(mine), _as_set(theirs)
    for key in mine.flat() | theirs.flat():
        values, effect = (flat_a.get(key, "its default"), flat_b.get(key, "its default")), effect_of(key)
        if values[0] == values[1] or (effect.judged == "read_back" and effect.shows_in[0] in recorded):
            continue
        # An engine's `auto` option can resolve differently in each environment.
        if effect.changes_work or (effect.judged == "engine_option" and mine.engine == theirs.engine):
            yield key, *values, not effect.changes_work


def differences(a: OkCase, b: OkCase, subject: Collection[str]) -> list[Difference]:
    """`subject` holds the keys that were varied on purpose: `engine`, `env`, an engine's options, or one other."""
    mine, theirs = a.settings, b.settings
    intended = {name for key in subject for name in (key, *effect_of(key).shows_in)}
    if (mine.engine, mine.command) == (theirs.engine, theirs.command):
        intended |= {"torch", "transformers"}
    if AUTO not in (mine.global_batch_size, theirs.global_batch_size):  # it follows from keys that are judged too
        intended.add("grad_accumulation")
    if not set(DEGREES).isdisjoint(subject) and (mine.samples_per_step != theirs.samples_per_step or mine.dropout):
        intended |= {*effect_of("batch_size").shows_in}  # otherwise a split must not move the losses
    found: list[Difference] = []

    def note(key: str, in_a: object, in_b: object, disclosed: bool = False) -> None:
        kind: DifferenceKind = "subject" if key in intended else "disclosed" if disclosed else "unfair"
        found.append(Difference(key, in_a, in_b, kind))

    of_scripts = bool(mine.command or theirs.command)
    for each in (script_differences if of_scripts else _loop_differences)(a, b, observed_work(a), observed_work(b)):
        note(*each)
    for code in _SPOILERS:
        has_a, has_b = (any(finding["code"] == code for finding in case.findings) for case in (a, b))
        if has_a != has_b or (has_a and code == "launches_differ"):
            note(code, has_a, has_b)
    if not of_scripts and (parted := parted_losses(a, b, mine.precision, theirs.precision)):
        note("loss", round(parted[0], 4), round(parted[1], 4))
    return found
