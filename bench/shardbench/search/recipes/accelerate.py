"""A plan's choice as a config for `accelerate launch`, and so for Hugging Face's Trainer."""

import shlex
from pathlib import Path
from typing import Any

import yaml

from shardbench.report import units
from shardbench.schema.engines.deep_speed import DeepSpeedOptions
from shardbench.schema.engines.pytorch import DdpOptions, Fsdp2Options, FsdpOptions
from shardbench.schema.json_files import to_json
from shardbench.schema.records import Effective
from shardbench.schema.settings import Settings

_DEEPSPEED_FILE = "accelerate_ds_config.json"
_LEFT_TO_THE_SCRIPT = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
_OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw-8bit": "adamw_bnb_8bit", "adafactor": "adafactor", "sgd": "sgd"}


def accelerate_lacks(settings: Settings) -> str | None:
    """Name the parts of a set-up that an accelerate config cannot express."""
    options, reduced = settings.options, settings.reduce_dtype
    is_fsdp = isinstance(options, FsdpOptions | Fsdp2Options)
    usual_groups = [1, settings.layout.ranks, *[settings.layout.ranks_per_node] * isinstance(options, FsdpOptions)]
    own_type = settings.master_weights if settings.engine == "ddp" else settings.precision
    needs = {
        settings.engine: not is_fsdp and settings.engine not in ("deepspeed", "ddp"),
        "shard_group_size": is_fsdp and options.shards(settings) not in usual_groups,
        "reduce_dtype": settings.engine != "deepspeed" and reduced not in ("auto", own_type),
        "split of layers or sequences like ours": settings.layout.is_split,
        "fp8 like ours": settings.precision == "fp8",
        "loss_chunk_size": settings.loss_chunk_size,
        "checkpoint_every": settings.checkpoint_every > 1,
        "checkpoint_policy": settings.checkpoint_policy != "full",
    }
    return " or ".join(name for name, needed in needs.items() if needed) or None


def accelerate_differences(settings: Settings, effective: Effective) -> list[str]:
    """Say where a Trainer script under the config needs more memory or time than the plan, and what to do."""
    options, found = settings.options, []
    # Passes that skip the reduction keep their gradients outside the buckets, so the plan has that copy too.
    reduces_every_pass = settings.world_size > 1 and settings.grad_accumulation == 1
    if isinstance(options, DdpOptions) and options.gradient_as_bucket_view and reduces_every_pass:
        trainable = effective.get("trainable_parameters", effective["parameters"])
        size = units.size(trainable * (4 if settings.master_weights == "fp32" else 2))
        found.append(
            f"Trainer does not set DDP's gradient_as_bucket_view, so each GPU needs up to {size} more for a second "
            "copy of the gradients. A script of your own can set it in DistributedDataParallelKwargs."
        )
    if options.offloads(settings):
        if (settings.optimizer, settings.optimizer_kernel) == ("adamw", "auto"):
            faster = "DeepSpeedCPUAdam" if settings.engine == "deepspeed" else "torch's fused one, where it exists"
            found.append(
                f"The offloaded optimizer is torch's unfused AdamW, which is slower than the plan's: {faster}."
            )
        found.append(
            "accelerate launch gives each rank one thread, which slows the offloaded optimizer. Set OMP_NUM_THREADS to "
            "a rank's share of the cores."
        )
    if settings.packing:
        found.append("The script must pack the rows itself, and keep them apart as plan_setup.py says.")
    return found


def _is_mixed(settings: Settings) -> bool:
    return settings.precision not in ("fp32", settings.master_weights) or (
        settings.engine == "deepspeed" and settings.precision != "fp32"
    )


def _fsdp(settings: Settings, options: FsdpOptions | Fsdp2Options) -> dict[str, Any]:
    values: dict[str, Any] = {"version": 1 if isinstance(options, FsdpOptions) else 2}
    if isinstance(options, FsdpOptions):
        values |= {
            "sharding_strategy": options.sharding_strategy.lstrip("_"),
            "backward_prefetch": options.backward_prefetch.replace("none", "NO_PREFETCH"),
            "forward_prefetch": options.forward_prefetch,
            "use_orig_params": options.use_orig_params,
        }
    else:
        values["reshard_after_forward"] = options.reshard_after_forward
    values |= {
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "activation_checkpointing": settings.activation_checkpointing,
        "offload_params": options.offloads(settings),
        "cpu_ram_efficient_loading": False,
        "state_dict_type": "SHARDED_STATE_DICT",
    }
    return {f"fsdp_{key}": value for key, value in values.items()}


def trainer_flags(settings: Settings) -> list[str]:
    """Trainer's flags for the settings that an accelerate config cannot express."""
    flags = [f"--per_device_train_batch_size={settings.batch_size}"]
    flags += [f"--gradient_accumulation_steps={settings.grad_accumulation}"]
    flags += [f"--max_grad_norm={settings.max_grad_norm:g}"]
    on_host = settings.optimizer == "adamw" and settings.options.offloads(settings)
    flags += [f"--optim={'adamw_torch' if on_host else _OPTIMIZERS[settings.optimizer]}"]
    flags += [f"--learning_rate={settings.lr:g}", "--lr_scheduler_type=constant"]
    flags += [f"--weight_decay={settings.weight_decay:g}", f"--adam_epsilon={settings.adam_eps:g}"]
    if isinstance(settings.options, DdpOptions):
        flags += [f"--ddp_bucket_cap_mb={settings.options.bucket_cap_mb}", "--ddp_find_unused_parameters=false"]
    # Left alone, Trainer accumulates whole gradients under FSDP.
    if settings.grad_accumulation > 1 and not getattr(settings.options, "no_sync", True):
        flags.append(shlex.quote('--accelerator_config={"gradient_accumulation_kwargs":{"sync_each_batch":true}}'))
    flags += [f"--{settings.precision}"] * _is_mixed(settings) + ["--torch_compile"] * settings.compile
    return flags + ["--gradient_checkpointing"] * (settings.activation_checkpointing and "fsdp" not in settings.engine)


def accelerate_files(folder: Path, settings: Settings, is_the_choice: bool, effective: Effective) -> dict[str, str]:
    options, files = settings.options, {}
    config: dict[str, Any] = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU"}
    config |= {"num_processes": settings.world_size, "num_machines": settings.nodes}
    if isinstance(options, DeepSpeedOptions):  # whose own file names the precision
        own = options.as_config(settings) | dict.fromkeys(_LEFT_TO_THE_SCRIPT, "auto")
        files[_DEEPSPEED_FILE] = to_json(own, indent=2) + "\n"
        section = {"deepspeed_config_file": str((folder / _DEEPSPEED_FILE).absolute())}
        section |= {"deepspeed_multinode_launcher": "standard"} if settings.nodes > 1 else {}
        config |= {
            "distributed_type": "DEEPSPEED",
            "deepspeed_config": section | {"zero3_init_flag": options.stage == 3},
        }
    else:
        config["mixed_precision"] = settings.precision if _is_mixed(settings) else "no"
        if isinstance(options, FsdpOptions | Fsdp2Options):
            config |= {"distributed_type": "FSDP", "fsdp_config": _fsdp(settings, options)}
        elif settings.world_size == 1:
            config["distributed_type"] = "NO"
    what = "The choice of `shardbench plan`."
    other = "accelerate cannot set up the choice of `shardbench plan`. This is the fastest set-up tried that it can."
    weights = settings.master_weights if settings.adapter == "none" else settings.precision
    notes = [what if is_the_choice else other, f"Give a Trainer script: {' '.join(trainer_flags(settings))}"]
    notes.append(
        f"It loads the model in {weights} with use_cache off, and trains on {settings.seq_len} tokens a sample."
    )
    notes += ["plan_setup.py shows its adapters and quantization."] * (settings.adapter != "none")
    notes += accelerate_differences(settings, effective)
    if settings.nodes > 1:
        notes.append("Start it on each node, with that node's --machine_rank and the first one's --main_process_ip.")
        config |= {"machine_rank": 0, "main_process_ip": "127.0.0.1", "main_process_port": 29500}
    header = "".join(f"# {note}\n" for note in notes)
    return {"accelerate.yaml": header + yaml.safe_dump(config, sort_keys=False, allow_unicode=True), **files}
