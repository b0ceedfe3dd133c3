"""Finds why a model cannot be trained with a case's settings."""

from dataclasses import replace

from shardbench.schema.common_settings import MOST_PASSES
from shardbench.schema.declare import chosen
from shardbench.schema.engines import ENGINES
from shardbench.schema.model_facts import KnownModel, ModelFacts
from shardbench.schema.model_outline import outline_of
from shardbench.schema.presets import CONFIG_KEYS
from shardbench.schema.settings import Settings


def training_refusal(settings: Settings) -> str | None:
    """Why a case cannot train, as far as is known without a worker, and so in a dry run."""
    if reason := _settings_refusal(settings):
        return reason
    if outline := outline_of(settings):
        settings = replace(settings, options=settings.options.for_model(outline))
        engine = settings.options
        return (
            _outline_refusal(settings, outline) or engine.refusal(settings) or engine.model_refusal(settings, outline)
        )
    return _layerdrop_refusal(settings)


def _settings_refusal(settings: Settings) -> str | None:
    """Why the settings cannot train any model."""
    ranks, whole = settings.layout.data, chosen(settings.global_batch_size, settings.samples_per_step)
    if whole != settings.samples_per_step:
        takers = "ranks" if settings.layout.group == 1 else "group of ranks" if ranks == 1 else "groups of ranks"
        return f"global_batch_size={whole} is not a multiple of batch_size={settings.batch_size} on {ranks} {takers}"
    if settings.grad_accumulation > MOST_PASSES:
        needed = f"{settings.grad_accumulation:,} micro-batches"
        return f"global_batch_size={whole} takes {needed}, of at most {MOST_PASSES:,}"
    if settings.quantization != "none" and settings.adapter == "none":
        return "quantized weights cannot be trained themselves: add adapter=lora"
    if settings.master_weights == "bf16" and settings.working_type != "bf16":
        return f"master_weights=bf16 needs precision=bf16, not {settings.precision}"
    if settings.precision == "fp8" and (reason := _fp8_refusal(settings)):
        return reason
    if settings.reduce_dtype == "bf16" and settings.precision == "fp16":
        return "fp16 gradients cannot be reduced in bf16"
    if settings.checkpoints_selectively and settings.checkpoint_impl == "transformers":
        return "the transformers method checkpoints every block, whole: use checkpoint_impl=torch"
    if settings.optimizer == "adamw-8bit" and settings.options.offloads(settings):
        return "bitsandbytes' 8-bit AdamW keeps its state on the GPU, so it cannot be offloaded"
    return None


def _fp8_refusal(settings: Settings) -> str | None:
    recipe = settings.fp8.recipe
    if recipe not in settings.options.fp8_recipes:
        able = [name for name, entry in ENGINES.items() if recipe in entry.options.fp8_recipes]
        return f"{settings.engine} has no {recipe} fp8: use engine={' or '.join(able)}"
    if settings.adapter != "none":
        return "fp8 replaces the linear layers that an adapter wraps: use precision=bf16"
    if ENGINES[settings.engine].package == "colossalai" and settings.device == "cpu":
        return "ColossalAI's fp8 needs a GPU: predict it, as with device=virtual:h100-80gb"
    if ENGINES[settings.engine].package == "colossalai" and settings.tensor_parallel > 1:
        return "ColossalAI's tensor-parallel layers bypass its fp8, and would compute in bf16: use tensor_parallel=1"
    if (tokens := settings.samples_per_pass * chosen(settings.seq_len, 0) // settings.layout.sequence) % 16:
        return f"an fp8 matmul takes a multiple of 16 tokens, and a forward pass has {tokens}: change seq_len"
    return None


def model_refusal(settings: Settings, model: ModelFacts) -> str | None:
    named = f"{settings.model} in {settings.env}"
    if model.skips_idle_experts and settings.engine != "fsdp" and settings.layout.ranks > 1 and not settings.virtual:
        waiting = f"{settings.engine}'s ranks would wait for each other"
        return f"{named} skips an expert that gets no token, and {waiting}: use engine=fsdp, or one of our environments"
    if reason := _outline_refusal(settings, model):
        return reason
    if settings.packing and model.packing_obstacle:
        return f"{named} cannot keep packed rows apart, since {model.packing_obstacle}: use packing=false"
    if settings.packing and (chunk := model.attention_chunk) and settings.seq_len > chunk:
        return f"packing has no mask for {settings.model}'s chunked attention: use seq_len={chunk}, or packing=false"
    if settings.attention not in model.attention:
        return f"{named} has no {settings.attention} attention: use attention={model.attention[0]}"
    if settings.activation_checkpointing and settings.checkpoint_impl not in model.checkpoint_impl:
        cache = " with use_cache on" if settings.use_cache else ""
        return f"{named} cannot be checkpointed{cache} by the {settings.checkpoint_impl} method"
    if (most := model.max_target_positions) and settings.target_len > most:
        return f"target_len={settings.target_len} is more than the {most} positions of {settings.model}'s decoder"
    return None


def _outline_refusal(settings: Settings, model: KnownModel) -> str | None:
    if settings.packing and model.is_encoder_decoder:
        return "packing joins texts for a causal model, and an encoder-decoder model has an input and a target"
    if settings.precision == "fp8" and model.family == "gpt2":
        return "torchao and ColossalAI convert only linear layers to fp8, and GPT-2's are Conv1D: use precision=bf16"
    if model.family in CONFIG_KEYS and model.key_value_heads and model.heads % model.key_value_heads:
        sizes = f"{model.key_value_heads} key-value heads do not divide its {model.heads} heads"
        return f"{settings.model}'s {sizes}: change model_config.num_key_value_heads"
    if model.max_positions and chosen(settings.seq_len, 0) > model.max_positions:
        return f"seq_len={settings.seq_len} is more than the {model.max_positions} positions of {settings.model}"
    return _layerdrop_refusal(settings)


def _layerdrop_refusal(settings: Settings) -> str | None:
    """Refuse layerdrop. Even if all ranks drop the same layers, most engines wait for every gradient."""
    keys = [key for key, rate in settings.model_config.items() if key.endswith("layerdrop") and rate]
    if not keys or (settings.engine, settings.layout.ranks) == ("fsdp", 1):
        return None
    return (
        f"model_config.{keys[0]} skips layers at random, and {settings.engine} would hang or abort waiting for them: "
        "set it to 0, or use engine=fsdp with world_size=1"
    )
