"""Why a case cannot be split by tensor, sequence, pipeline stage or expert."""

from dataclasses import replace

from shardbench.schema.declare import chosen
from shardbench.schema.engines import ENGINES
from shardbench.schema.layout import CHUNKS_PER_STAGE, DEGREES, Layout
from shardbench.schema.model_facts import KnownModel
from shardbench.schema.model_outline import outline_of
from shardbench.schema.settings import Settings


def split_refusal(settings: Settings, model: KnownModel | None = None) -> str | None:
    """Why a case cannot be split. Without `model`, the preset or config.json is used, if there is one."""
    layout = settings.layout
    if not layout.is_split:
        return None
    if model := model or outline_of(settings):
        settings = replace(settings, options=settings.options.for_model(model))
    for key in (key for key in DEGREES if getattr(settings, key) > 1):
        able = [name for name, entry in ENGINES.items() if _splits(entry.options.splits.get(key, ()), model)]
        if settings.engine not in able:
            what = f" for {model.family} models" if model and key in settings.options.splits else ""
            others = f"use engine={' or '.join(able)}" if able else "nor has any other engine"
            return f"{settings.engine} has no {key}{what}: {others}"
    if undivided := _undivided(settings, layout, model):
        return _with_valid_degrees(settings, model, undivided)
    if layout.pipeline > 1 and (reason := _pipeline_refusal(settings, model)):
        return reason
    if layout.expert > 1 and settings.adapter != "none":
        return "expert_parallel trains the experts themselves, so it cannot go with an adapter"
    if {*settings.quirks.named()} - {"compile_loss", "flash_attention_1"}:
        return "of the quirks, only compile_loss and flash_attention_1 can go with a split"
    if layout.tensor > 1 and settings.loss_chunk_size:
        return "tensor_parallel splits the loss by vocabulary, so it cannot go with loss_chunk_size"
    if layout.sequence > 1 and settings.packing:
        return "attention under sequence_parallel takes no mask, so it cannot keep packed rows apart: use packing=false"
    if layout.sequence > 1 and (settings.attention == "eager" or settings.use_cache):
        return "sequence_parallel needs attention=sdpa, and use_cache=false"
    if layout.sequence > 1 and model and model.sliding_window and model.sliding_window < chosen(settings.seq_len, 0):
        return f"sequence_parallel has no sliding window, and this model's is {model.sliding_window} positions"
    return None


def _pipeline_refusal(settings: Settings, model: KnownModel | None) -> str | None:
    stages, schedule = settings.pipeline_parallel, settings.pipeline_schedule
    microbatches, chunks = chosen(settings.microbatches, stages), stages * CHUNKS_PER_STAGE[schedule]
    if schedule not in settings.options.schedules:
        return f"{settings.engine} has no {schedule} schedule: use {' or '.join(settings.options.schedules)}"
    if settings.batch_size % microbatches:
        advice = f"use batch_size={settings.batch_size + -settings.batch_size % microbatches}"
        return f"batch_size={settings.batch_size} cannot be cut evenly into {microbatches} microbatches: {advice}"
    if microbatches < stages or (chunks > stages and microbatches % stages):
        needed = "a multiple of" if chunks > stages else "at least"
        return f"{schedule} with {stages} stages needs {needed} {stages} microbatches, and not {microbatches}"
    if model and 0 < model.blocks < chunks:
        return f"{schedule} with {stages} stages needs at least {chunks} blocks, and the model has {model.blocks}"
    if settings.adapter != "none" or settings.use_cache:
        return "a pipeline cannot go with an adapter, or with use_cache"
    return None


def _splits(families: tuple[str, ...], model: KnownModel | None) -> bool:
    return model.family in families if model else bool(families)


def _undivided(settings: Settings, layout: Layout, model: KnownModel | None) -> str | None:
    if layout.ranks % layout.group:
        return f"world_size={layout.ranks}"
    if layout.data % layout.expert:
        return f"the {layout.data} data-parallel ranks"
    if model and model.experts % layout.expert:
        return f"the model's {model.experts} experts"
    if model and not settings.options.divides_heads(layout, model.heads, model.key_value_heads):
        shared = f" and {model.key_value_heads} key-value heads" if model.key_value_heads != model.heads else ""
        return f"the model's {model.heads} heads{shared}"
    if model and model.feed_forward and model.feed_forward % layout.tensor:
        return f"the model's feed-forward width of {model.feed_forward}"
    multiple = settings.options.length_multiple(layout)
    for key in ("seq_len", "target_len") if model and model.family == "t5" else ("seq_len",):
        if chosen(length := getattr(settings, key), 0) % multiple:
            return f"{key}={length} into {multiple} pieces"
    return None


def _with_valid_degrees(settings: Settings, model: KnownModel | None, undivided: str) -> str:
    layout, asked, would = settings.layout, [], []
    for key, axis in zip(DEGREES, ("tensor", "sequence", "pipeline", "expert"), strict=True):
        if getattr(layout, axis) > 1:
            others = (replace(layout, **{axis: degree}) for degree in range(1, layout.ranks + 1))
            degrees = [str(getattr(other, axis)) for other in others if not _undivided(settings, other, model)]
            asked.append(f"{key}={getattr(layout, axis)}")
            would += [f"{key}={','.join(degrees)}"] if degrees else []
    key = undivided.partition("=")[0]
    if key in ("seq_len", "target_len"):
        would.append(
            f"{key}={getattr(settings, key) + -getattr(settings, key) % settings.options.length_multiple(layout)}"
        )
    advice = f"these would: {' or '.join(would)}" if would else "lower both"
    return f"{' with '.join(asked)} does not divide {undivided}, and {advice}"
