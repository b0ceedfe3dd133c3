"""After an out-of-memory error: how much is lacking, and the changes that would save memory."""

import re
from collections.abc import Iterator
from dataclasses import replace

from shardbench.analysis.holders import total
from shardbench.schema.declare import chosen
from shardbench.schema.layout import ACTIVATION_DEGREES
from shardbench.schema.records import OTHER_RANKS, Held, Holder, trains_most_parameters
from shardbench.schema.results import Remedy
from shardbench.schema.settings import Settings
from shardbench.schema.split_checks import split_refusal

_CHUNKS = 8
_LEAST_SAVING = 0.02  # of what was held
# By a script's engine: how it offloads, and the share of the weights and the optimizer's state that this moves.
_OFFLOADING = {
    "gemini": ("the optimizer to the host, with GeminiPlugin(offload_optim_frac=1),", 12 / 14),
    "cai-zero": ("the optimizer to the host, with the plugin's cpu_offload=True,", 1 / 2),
    "deepspeed": ("the optimizer to the host, with offload_optimizer in DeepSpeed's config,", 12 / 16),
    "fsdp": ("the weights and the optimizer to the host, with cpu_offload=CPUOffload(offload_params=True),", 1),
    "fsdp2": ("the weights and the optimizer to the host, with offload_policy=CPUOffloadPolicy(),", 1),
}
_TRAINER_FLAGS = {  # by the start of a remedy
    "Checkpointing": "--gradient_checkpointing true",
    "Halving the batch": "--per_device_train_batch_size and --gradient_accumulation_steps",
    "Halving the evaluation": "--per_device_eval_batch_size",
    "A smaller optimizer": "--optim adamw_bnb_8bit or adafactor",
    "Dropping the frozen": "in TRL's DPO, --precompute_ref_log_probs true and no ref_model",
}


def lacking_bytes(held: Held, settings: Settings, is_training: bool) -> int | None:
    """A lower bound, since the step had not always reached its peak. None where the memory was only fragmented."""
    holders, savable, failed = held.get("holders", []), held.get("savable", {}), held.get("allocation")
    if "room_bytes" not in savable:
        return None
    limit = chosen(settings.memory_limit, 2**62) - savable.get("outside_bytes", 0)
    at_the_failure = total(holders) + (failed["bytes"] if failed else 0)
    if failed and failed["part"] == "activations" and is_training:  # the next step has the optimizer's state as well
        at_the_failure += max(0, savable.get("moments_bytes", 0) - total(holders, "optimizer_state"))
    at_the_update = savable.get("state_bytes", 0) + total(holders, "gradients")
    return max(0, max(at_the_failure, at_the_update) - min(savable["room_bytes"], limit)) or None


def remedies_for(held: Held, settings: Settings, phase: str | None = None, has_a_trainer: bool = False) -> list[Remedy]:
    """Changes that would save memory, largest first. More GPUs, LoRA and bf16 weights come last.

    Savings count the failed allocation and what would follow.
    """
    holders, failed = held.get("holders", []), held.get("allocation")
    refused = [failed] if failed and settings.device != "cpu" else []  # on CPU it was made, and is among them
    least = max(1, _LEAST_SAVING * total(holders + refused))
    of_the_phase = {"evaluate": _changes_to_an_evaluation, "save": _changes_to_a_save}.get(phase or "", _changes)
    ranks, found = chosen(settings.world_size, 1), []
    for setting, words, size in (change for change in of_the_phase(held, refused, settings) if change[2] >= least):
        flags = next((f" ({flag})" for start, flag in _TRAINER_FLAGS.items() if words.startswith(start)), "")
        text = re.sub(r",?$", rf"{flags}\g<0>", words, count=1) if has_a_trainer else words
        needs_more_gpus = f"world_size={2 * ranks}" in setting
        found.append((needs_more_gpus, -size, Remedy(text if settings.command else setting, round(size))))
    last = _changes_to_the_weights(held) if of_the_phase is _changes else ()
    ordered = [remedy for *_, remedy in sorted(found, key=lambda each: each[:2])]
    return ordered + [Remedy(words, round(size)) for words, size in last if size >= least]


def _changes_to_the_weights(held: Held) -> Iterator[tuple[str, float]]:
    """Changes to a script that save much and alter its results the most, so they are listed last."""
    savable = held.get("savable", {})
    learning, moments = held.get("learning", {}), savable.get("moments_bytes", 0)
    gradients = moments / 2
    if trains_most_parameters(learning):
        yield "LoRA, which changes what is learned and suits only fine-tuning,", moments + gradients
    if learning.get("master_dtype") == "fp32" and savable.get("engine") in ("none", "ddp", "fsdp", "fsdp2"):
        yield (
            "Keeping the weights in bf16, which changes what is learned,",
            (savable.get("state_bytes", 0) + gradients) / 2,
        )


def _changes_to_an_evaluation(held: Held, refused: list[Holder], _: Settings) -> Iterator[tuple[str, str, float]]:
    activations = [holder for holder in held.get("holders", []) + refused if holder["part"] == "activations"]
    gathered = total([holder for holder in activations if "/trainer_pt_utils.py" in (holder["where"] or "")])
    if held.get("savable", {}).get("evaluates_with_gradients"):
        yield "", "Evaluating under torch.no_grad()", total(activations)
    words = "Reducing the logits with Trainer's preprocess_logits_for_metrics, or setting eval_accumulation_steps,"
    yield "", words, gathered
    yield "", "Halving the evaluation's batch", (total(activations) - gathered) / 2


def _changes_to_a_save(held: Held, refused: list[Holder], _: Settings) -> Iterator[tuple[str, str, float]]:
    words = "Saving a sharded checkpoint, or gathering it to rank 0's host (offload_to_cpu and rank0_only),"
    yield "", words, total(held.get("holders", []) + refused, "gathered")


def _changes(held: Held, refused: list[Holder], settings: Settings) -> Iterator[tuple[str, str, float]]:
    """Each change as a setting of our loop and in words for a script's author, with the bytes that it would save."""
    holders, savable = held.get("holders", []) + refused, held.get("savable", {})
    if strays := [holder for holder in holders if holder["module"] == OTHER_RANKS]:
        yield "", "Having each rank use its own GPU, as with map_location in torch.load,", total(strays)
        return
    if not settings.activation_checkpointing:
        words = "Checkpointing every layer's activations"
        yield "activation_checkpointing=true", words, savable.get("checkpointing_bytes", 0)

    to_come = savable.get("loss_to_come_bytes", 0)
    tokens = settings.samples_per_pass * chosen(settings.target_len, chosen(settings.seq_len, 0))
    chunk = min(settings.loss_chunk_size or tokens, tokens // settings.layout.sequence) // _CHUNKS
    if (chunk or settings.command) and settings.layout.tensor == 1 and settings.engine != "cai-hybrid":
        words = f"Computing the logits and the loss in {_CHUNKS} chunks"
        yield f"loss_chunk_size={chunk}", words, (savable.get("loss_bytes", 0) + to_come) * (1 - 1 / _CHUNKS)

    activations = 0 if held.get("leaks") else total(holders, "activations") + to_come  # a leak is no one batch's
    batch = savable.get("samples", settings.batch_size)
    if settings.pipeline_parallel > 1 and settings.samples_per_pass % 2 == 0 and settings.pipeline_schedule != "gpipe":
        yield f"microbatches={2 * settings.microbatches}", "", activations / 2
    elif (half := batch // 2) and settings.pipeline_parallel == 1:
        words = "Halving the batch, with gradient accumulation,"
        yield f"batch_size={half}", words, activations * (1 - half / batch)
    elif not settings.command:
        for key in [key for key in ACTIVATION_DEGREES if _is_possible(settings, **{key: 2 * getattr(settings, key)})][
            -1:
        ]:
            yield f"{key}={2 * getattr(settings, key)}", "", activations / 2

    state = max(total(holders, "parameters", "optimizer_state"), savable.get("state_bytes", 0))
    yield from _changes_to_the_state(state, held, settings)
    yield _more_sharding(state + total(holders, "gradients"), held, settings)

    unused, option = savable.get("unused_bytes", 0), "expandable_segments:True"
    is_on = option in settings.alloc_conf or savable.get("expandable_segments")
    if refused and unused >= refused[0]["bytes"] / 2 and not is_on:
        yield f"alloc_conf={option}", f"PYTORCH_CUDA_ALLOC_CONF={option}", unused


def _changes_to_the_state(state: int, held: Held, settings: Settings) -> Iterator[tuple[str, str, float]]:
    """`state` is the bytes of the weights and of the optimizer's state."""
    savable = held.get("savable", {})
    smaller = "A smaller optimizer, such as 8-bit Adam, which changes what is learned,"
    moments = savable.get("moments_bytes", 0)
    if settings.command:
        words = "Dropping the frozen second model, by computing its outputs beforehand,"
        yield "", words, savable.get("frozen_model_bytes", 0)
        engine = savable.get("engine", "none")
        if engine in _OFFLOADING and not savable.get("offloads"):
            yield "", f"Offloading {_OFFLOADING[engine][0]}", state * _OFFLOADING[engine][1]
        if engine in ("none", "ddp", "fsdp"):
            yield "", smaller, moments * 3 / 4
    elif settings.device != "cpu" and settings.offload == "none":
        for offload, saved in (("optimizer", moments * 3 / 2), ("all", state)):
            if _is_possible(settings, offload=offload):
                yield f"offload={offload}", "", min(saved, state)
                break
        if settings.optimizer == "adamw" and _is_possible(settings, optimizer="adamw-8bit"):
            yield "optimizer=adamw-8bit, which changes what is learned,", "", moments * 3 / 4


def _is_possible(settings: Settings, **changes: object) -> bool:
    """The engine's options are reset, as they suit the old settings."""
    changed = Settings.from_flat(settings.flat() | changes)
    changed = replace(changed, options=type(changed.options)())
    return not (split_refusal(changed) or changed.options.for_case(changed).refusal(changed))


def _more_sharding(state: int, held: Held, settings: Settings) -> tuple[str, str, float]:
    ranks = chosen(settings.world_size, 1)
    if settings.command:
        savable = held.get("savable", {})
        shards, is_whole = 1.0, not (savable.get("sharded") or savable.get("engine") in ("gemini", "fsdp", "fsdp2"))
    elif settings.engine == "torch-zero":
        shards, is_whole = 1 / (0.5 + 0.5 / ranks), True  # Adam's state is half of all, and only that is sharded
    else:
        shards = settings.options.shards(settings)
        is_whole = shards < ranks or (ranks == 1 and settings.engine not in ("fsdp", "fsdp2", "gemini"))
    if not is_whole:
        return f"world_size={2 * ranks}", f"Sharding over {2 * ranks} GPUs", state / 2
    wanted = max(2, ranks)
    change = "engine=fsdp" if settings.engine != "fsdp" else "fsdp.sharding_strategy=FULL_SHARD"
    change = "engine=fsdp2" if settings.layout.is_split else change
    change += f" world_size={wanted}" if wanted > ranks else ""
    words = f"Sharding the model over {wanted} GPUs, with FSDP or ZeRO-3,"
    buckets = total(held.get("holders", []), "gathered") if shards == 1 and ranks > 1 else 0  # DDP's are whole too
    return change, words, (state + buckets) * (1 - shards / wanted)
