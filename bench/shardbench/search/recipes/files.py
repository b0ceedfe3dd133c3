"""A plan's choice as files: a shardbench config, and the same set-up in the engine's own form."""

import dataclasses
from pathlib import Path
from typing import Any

import jinja2
import yaml

from shardbench.schema.declare import AUTO, chosen
from shardbench.schema.engines.base import SCALE_GROWTH_INTERVAL
from shardbench.schema.engines.deep_speed import DeepSpeedOptions
from shardbench.schema.json_files import to_json, write_text
from shardbench.schema.paths import PACKAGE
from shardbench.schema.records import Effective
from shardbench.schema.settings import Settings
from shardbench.search.recipes.accelerate import accelerate_files

# They describe the machine that made the plan, or follow from the keys that are kept.
_LEFT_TO_THE_RUN = ("threads", "repeats", "outside_allocator_mib", "tokenizer", "fsdp.cpu_offload")
_ALWAYS = ("model", "engine", "world_size", "batch_size", "activation_checkpointing", "offload", "loss_chunk_size")
_DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16", "fp32": "torch.float32"}
_KERNELS = {"torch-fused": ", fused=True", "torch-foreach": ", foreach=True", "torch-loop": ", foreach=False"}
_TEMPLATES = {"cai-zero1": "colossalai", "cai-zero2": "colossalai", "gemini": "colossalai", "torch-zero": "ddp"}
_TEMPLATES |= {"cai-hybrid": "colossalai"}
_MAKE_THEIR_MASTERS = ("deepspeed", "cai-zero1", "cai-zero2", "cai-hybrid")  # from weights in the compute type
# Patches that a model or a precision needed in the plan's own run: each one's module, and what happens without it.
_PATCHES = {
    "gemini_accumulation_after_overflow": ("colossalai_gemini_optimizer", "Gemini never recovers from an overflow"),
    "gemini_bare_parameters": ("colossalai_gemini_parameters", "Gemini reads parameters that it has freed"),
    "colossalai_scaled_mm": ("colossalai_fp8", "ColossalAI's fp8 fails from torch 2.5"),
    "colossalai_fp8_shapes": ("colossalai_fp8", "ColossalAI's fp8 fails on a layer whose width is no multiple of 16"),
    "shardformer_gpt2_without_loss": ("colossalai_shardformer", "the last stage computes a second loss"),
    "zero_bubble_accumulation": ("colossalai_shardformer", "the schedule loses gradients unless apex is installed"),
    "moe_plugin_in_fp32": ("colossalai_shardformer", "ColossalAI refuses split experts in fp32"),
    "gpt2_square_masks": ("transformers_gpt2", "GPT-2 cannot take that mask"),
    "recurrent_gemma_fresh_state": ("transformers_recurrent_gemma", "each batch starts from the last one's state"),
}


def config_values(settings: Settings) -> dict[str, Any]:
    """The keys that a run must be given to have these settings."""
    defaults, flat = Settings.from_flat({"engine": settings.engine}).flat(), settings.flat()
    left_out = set(_LEFT_TO_THE_RUN) - ({"tokenizer"} if settings.data != "synthetic" else set())
    left_out -= {"fsdp.cpu_offload"} if flat.get("fsdp.cpu_offload") != (settings.offload == "all") else set()
    left_out |= {"grad_accumulation"} if settings.global_batch_size != AUTO else set()
    left_out |= {"microbatches"} if settings.microbatches == settings.pipeline_parallel else set()
    values = {key: flat[key] for key in _ALWAYS}
    return values | {
        key: value for key, value in flat.items() if value != defaults.get(key, ...) and key not in left_out
    }


def config_text(settings: Settings) -> str:
    header = "# The choice of `shardbench plan`.\n"
    if settings.source == "predicted":
        header += "# It was predicted. To confirm it on real GPUs, run it with device=cuda.\n"
    return header + yaml.safe_dump(config_values(settings), sort_keys=False, allow_unicode=True)


def _uses_own_adam(settings: Settings, effective: Effective) -> bool:
    """Whether ColossalAI or DeepSpeed updates the weights with its own kernel. On CPU, whether it would on a GPU."""
    if settings.device != "cpu":
        return settings.optimizer == "adamw" and not effective["optimizer_kernel"].startswith("torch")
    bf16_on_host = settings.working_type == "bf16" and settings.options.offloads(settings)
    would_not_clip = settings.engine == "gemini" and bf16_on_host and settings.max_grad_norm > 0
    return (settings.optimizer, settings.optimizer_kernel) == ("adamw", "auto") and not would_not_clip


def _helpers(settings: Settings) -> list[str]:
    """The modules of ours that plan_setup.py imports, of which it is given copies."""
    used = {"tensor_parallel": settings.tensor_parallel > 1, "stages": settings.pipeline_parallel > 1}
    used |= {"expert_parallel": settings.expert_parallel > 1, "float8": settings.precision == "fp8"}
    return [name for name in used if used[name] and settings.engine == "fsdp2"]


def engine_text(settings: Settings, effective: Effective) -> str:
    """A Python module with one function, which sets a model up as the plan did."""
    library = "bitsandbytes" if settings.optimizer == "adamw-8bit" else "torch"
    own_adam = _uses_own_adam(settings, effective)
    gemini_with_torch = settings.engine == "gemini" and not own_adam
    selective = settings.activation_checkpointing and settings.checkpoint_policy == "selective_op"
    applied = effective.get("patches", [])
    patches = {f"{module}.{name}": otherwise for name, (module, otherwise) in _PATCHES.items() if name in applied}
    splits_with_colossalai = settings.engine in ("gemini", "cai-hybrid") and settings.layout.group > 1
    borrowed = gemini_with_torch, selective, patches, splits_with_colossalai, settings.loss_chunk_size, settings.packing
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template(f"{_TEMPLATES.get(settings.engine, settings.engine)}.py.jinja").render(
        s=settings,
        applied=applied,
        helpers=_helpers(settings),
        options=dataclasses.asdict(settings.options),
        dtype=_DTYPES[settings.working_type],
        master=_DTYPES[settings.master_weights],
        loaded=_DTYPES[settings.working_type if settings.engine in _MAKE_THEIR_MASTERS else settings.master_weights],
        reduced=_DTYPES[chosen(settings.reduce_dtype, settings.working_type)],
        optimizer=f"{library}.optim.{settings.optimizer_spec.name}",
        lora=", ".join(f"{name}={value!r}" for name, value in settings.lora.arguments().items()),
        trainable="[each for each in model.parameters() if each.requires_grad]"
        if settings.adapter != "none"
        else "model.parameters()",
        arguments=", ".join(f"{name}={value}" for name, value in settings.optimizer_spec.arguments.items()),
        kernel=_KERNELS.get(effective["optimizer_kernel"], ""),
        own_adam=own_adam,
        gemini_with_torch=gemini_with_torch,
        selective=selective,
        patches=patches,
        needs_shardbench=any(borrowed),
        offloads=settings.options.offloads(settings),
        blocks_per_chunk=effective.get("blocks_per_chunk"),
        schedule=effective.get("pipeline_schedule"),
        growth_interval=SCALE_GROWTH_INTERVAL,
    )


def write_recipes(
    folder: Path, settings: Settings, effective: Effective, for_accelerate: Settings | None
) -> dict[str, str]:
    """Write a plan's files and return their text. An existing file may have been edited, so it is left alone."""
    files = {"plan.yaml": config_text(settings)}
    if isinstance(settings.options, DeepSpeedOptions):
        kernel = {} if _uses_own_adam(settings, effective) else {"torch_adam": True}
        optimizer = {"type": settings.optimizer_spec.name, "params": {**settings.optimizer_spec.arguments, **kernel}}
        config = settings.options.as_config(settings) | (
            {"optimizer": optimizer} if settings.optimizer == "adamw" else {}
        )
        files["ds_config.json"] = to_json(config, indent=2) + "\n"
    files["plan_setup.py"] = engine_text(settings, effective)
    for name in _helpers(settings):
        files[f"{name}.py"] = (PACKAGE / "worker" / "loop" / "engines" / f"{name}.py").read_text(encoding="utf-8")
    if for_accelerate:
        files |= accelerate_files(folder, for_accelerate, for_accelerate == settings, effective)
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        if not (folder / name).exists():
            write_text(folder / name, text)
    return files
