"""Chooses the largest preset that safely fits the GPUs. The estimate is meant to be high, and is never reported."""

from shardbench.schema.declare import chosen
from shardbench.schema.presets import AUTO_PRESETS, PRESETS, Preset
from shardbench.schema.settings import Settings

_HEADROOM = 0.75  # of free memory; the rest is for the allocator's cache
_OUTSIDE_ALLOCATOR_BYTES = 2 * 2**30


def parameter_count(preset: Preset) -> int:
    """Count the parameters of the matrices, which are all but a fraction of a percent."""
    if shared := preset.fields.get("num_key_value_heads"):
        experts = preset.fields.get("num_local_experts") or preset.fields.get("num_experts", 1)
        inner = experts * preset.fields.get("moe_intermediate_size", preset.feed_forward)
        per_layer = preset.width * (2 * (preset.heads + shared) * preset.head_width + 3 * inner)
        return int(preset.layers * per_layer + 2 * preset.vocabulary * preset.width)
    attention = 4 * preset.width * preset.heads * preset.head_width
    feed_forward = 2 * preset.width * preset.feed_forward
    per_layer = attention + feed_forward if preset.family == "gpt2" else 3 * attention + 2 * feed_forward
    return preset.layers * per_layer + preset.vocabulary * preset.width


def estimated_bytes(preset: Preset, settings: Settings) -> int:
    positions = max(chosen(settings.seq_len, preset.seq_len), chosen(settings.target_len, 0))
    tokens = settings.batch_size * positions / settings.layout.group
    element = 4 if settings.precision == "fp32" else 2
    blocks, attentions = (2 * preset.layers, 1.5) if preset.family == "t5" else (preset.layers, 1)

    per_parameter = settings.optimizer_spec.held_bytes + 8  # an fp32 gradient, and a working copy with its own
    state = per_parameter * parameter_count(preset) / settings.options.shards(settings)
    if settings.adapter != "none":  # as if no engine sharded what is frozen
        state = (1 if settings.quantization == "nf4" else element) * parameter_count(preset)
    gathered = 3 * element * (parameter_count(preset) / blocks + preset.vocabulary * preset.width)
    scores = 0 if preset.fields and settings.attention != "eager" else 4 * attentions * preset.heads * positions
    block = element * tokens * (10 * preset.width + 6 * attentions * preset.heads * preset.head_width + scores)
    block += element * tokens * (2 if preset.family == "t5" else 6) * preset.feed_forward
    recomputed = settings.activation_checkpointing / settings.checkpoint_every
    kept = recomputed * element * tokens * preset.width + (1 - recomputed) * block
    logits = 14 * min(tokens, settings.loss_chunk_size or tokens) * preset.vocabulary
    return int(state + gathered + blocks * kept + 2 * block + logits)


def largest_fitting(cases: list[Settings], free_bytes: int) -> str:
    """One preset for all of `cases`, which name the same automatic model, so that they stay comparable.

    CPU ranks get the tiny one. A GPU never does, even if it is full or its memory is unknown: an honest
    out-of-memory says more.
    """
    tiny, *candidates = AUTO_PRESETS[cases[0].model]
    if any(case.device == "cpu" for case in cases):
        return tiny
    budget = _HEADROOM * free_bytes - _OUTSIDE_ALLOCATOR_BYTES
    fitting = [name for name in candidates if all(estimated_bytes(PRESETS[name], case) <= budget for case in cases)]
    return fitting[-1] if fitting else candidates[0]
