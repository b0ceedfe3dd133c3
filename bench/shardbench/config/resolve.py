"""Replaces each `auto` with a value, and finds the cases that cannot run. Pure functions of what they are given."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from shardbench.config.cards import virtual_card
from shardbench.config.commands import command_case
from shardbench.config.environments import environment_refusal, stack_refusal, with_environments
from shardbench.config.model_checks import model_refusal, training_refusal
from shardbench.config.sizing import largest_fitting
from shardbench.schema.declare import AUTO, chosen
from shardbench.schema.engines import ENGINES
from shardbench.schema.errors import SetupFailed
from shardbench.schema.facts import Gpu, Machine
from shardbench.schema.model_facts import ModelFacts
from shardbench.schema.presets import AUTO_PRESETS, PRESETS
from shardbench.schema.settings import Asked, Case, Settings
from shardbench.schema.split_checks import split_refusal

_RANKS_PER_CORE = 8


def for_machine(sweep: Sequence[Asked], machine: Machine) -> list[Case]:
    """Resolve every setting that can be decided without a worker."""
    if machine.gpu_faults and not machine.gpus and any(case.device in (AUTO, "cuda") for case in sweep):
        advice = "Check it with nvidia-smi, or give device=cpu or a virtual GPU."
        raise SetupFailed(f"{'; '.join(machine.gpu_faults)}, so no GPU can be used. {advice}")
    ours = iter(_loop_cases([settings for settings in sweep if not settings.command], machine))
    return [command_case(each, seen_by(each, machine)) if each.command else next(ours) for each in sweep]


def _loop_cases(sweep: Sequence[Asked], machine: Machine) -> list[Case]:
    cases = [_placed(settings, seen_by(settings, machine)) for settings in with_environments(sweep, machine)]

    def free_bytes(case: Settings) -> int:
        return min((gpu.free_bytes for gpu in seen_by(case, machine).gpus if case.device != "cpu"), default=0)

    presets = {
        model: largest_fitting(named, min(map(free_bytes, named)))
        for model in AUTO_PRESETS
        if (named := [case for case in cases if case.model == model])
    }
    cases = [_with_model(case, presets.get(case.model, case.model)) for case in cases]
    return [Case(settings, _refusal(settings, seen_by(settings, machine))) for settings in cases]


def seen_by(settings: Asked, machine: Machine) -> Machine:
    """The machine as a case sees it. A virtual case has as many nodes of its GPU model as it wants."""
    if not (card := virtual_card(settings)):
        return machine
    gpus = [Gpu(card.title, card.memory_bytes, card.memory_bytes, card.architecture)] * card.gpus_per_node
    return replace(machine, gpus=gpus, nodes=2**16)


def for_workers(cases: list[Case], machine: Machine) -> list[Case]:
    """Resolve the remaining settings, once workers have described the models and libraries.

    Cases that may be compared, which are those of one model and source, get the same kernels.
    """
    rivals: dict[tuple[str, str], list[tuple[Settings, ModelFacts]]] = defaultdict(list)
    for case in cases:
        if case.facts and not case.refusal:
            rivals[case.settings.source, case.settings.model].append((case.settings, case.facts))
    kernels = {model: _kernels(described) for model, described in rivals.items()}

    def finished(case: Case) -> Case:
        shared = kernels.get((case.settings.source, case.settings.model)) or _kernels([])
        return _finished(case, seen_by(case.settings, machine), *shared)

    return [case if case.settings.command else finished(case) for case in cases]


def _kernels(described: list[tuple[Settings, ModelFacts]]) -> tuple[Any, Any]:
    """The attention kernel and the checkpointing method that all the described cases support."""
    methods = [facts.checkpoint_impl for settings, facts in described if settings.activation_checkpointing]
    methods += [["torch"] for settings, _ in described if settings.checkpoints_selectively]
    return _shared([facts.attention for _, facts in described], "eager"), _shared([*filter(None, methods)], "torch")


def distinct(cases: list[Case]) -> tuple[list[Case], list[int]]:
    """Drop duplicate cases. Also return each original case's index among those that remain."""
    keys = [json.dumps(case.settings.flat(), sort_keys=True) for case in cases]
    kept = dict(zip(keys, cases, strict=True))
    places = {key: place for place, key in enumerate(kept)}
    return list(kept.values()), [places[key] for key in keys]


def _shared(offers: list[list[str]], otherwise: str) -> Any:
    common = (choice for offer in offers[:1] for choice in offer if all(choice in other for other in offers))
    return next(common, otherwise)


def _placed(settings: Asked, machine: Machine) -> Settings:
    """Resolve the settings that depend on the machine. Those that depend on the model or libraries stay `auto`."""
    device = chosen(settings.device, "cuda" if machine.gpus else "cpu")
    gpus = [] if device == "cpu" else machine.gpus
    if settings.virtual:
        nodes = chosen(settings.nodes, 0)
        settings = replace(settings, world_size=chosen(settings.world_size, nodes * len(gpus) or 2))
        settings = replace(settings, repeats=1, threads=1)
    per_node = len(gpus) or (2 if machine.nodes == 1 else 1)
    world_size = chosen(settings.world_size, per_node * chosen(settings.nodes, machine.nodes))
    nodes = chosen(settings.nodes, min(machine.nodes, -(-world_size // per_node)))
    settings = replace(
        settings,
        device=device,
        world_size=world_size,
        nodes=nodes,
        precision=chosen(settings.precision, "bf16" if all(gpu.has_bf16 for gpu in gpus) else "fp16"),
        microbatches=chosen(settings.microbatches, settings.pipeline_parallel),
        alloc_conf=chosen(settings.alloc_conf, machine.alloc_conf if gpus else "default"),
        threads=chosen(settings.threads, max(1, machine.cores * nodes // world_size)),
    )
    placed = cast(Settings, settings)
    return replace(placed, options=placed.options.for_case(placed))


def _with_model(settings: Settings, model: str) -> Settings:
    preset = PRESETS.get(model)
    if preset is None:
        return replace(settings, model=model, tokenizer=chosen(settings.tokenizer, model))
    seq_len = chosen(settings.seq_len, settings.model_config.get("n_positions", preset.seq_len))
    tokenizer = chosen(settings.tokenizer, preset.hub_id if settings.pretrained and preset.hub_id else "bytes")
    target_len = chosen(settings.target_len, seq_len)
    return replace(settings, model=model, tokenizer=tokenizer, seq_len=seq_len, target_len=target_len)


def _refusal(settings: Settings, machine: Machine) -> str | None:
    if reason := environment_refusal(settings, machine):
        return reason
    if settings.nodes > machine.nodes:
        return f"nodes={settings.nodes} needs a Slurm allocation of that many, and this run has {machine.nodes}"
    if settings.world_size % settings.nodes:
        return f"world_size={settings.world_size} cannot be shared evenly among {settings.nodes} nodes"
    if settings.device == "cpu" and settings.layout.ranks_per_node > (most := _RANKS_PER_CORE * machine.cores):
        cores = f"{_RANKS_PER_CORE} to a core"
        return f"this machine takes at most {most} CPU ranks, {cores}: predict more, as in device=virtual:a100-80gb"
    if settings.compile and not settings.warmup_steps:
        return "compiling needs a warm-up step to happen in"
    if reason := split_refusal(settings) or training_refusal(settings):
        return reason
    quirks = settings.quirks
    if settings.loss_chunk_size and quirks.need_the_logits:
        return "with loss_chunk_size there are no full logits for a quirk to hold, or to take its own loss of"
    if quirks.flash_attention_1 and not settings.virtual:
        return "quirks.flash_attention_1 changes only a prediction"
    if quirks.fp32_norms and (settings.engine, settings.master_weights) != ("ddp", "fp32"):
        return "quirks.fp32_norms needs autocast, and so engine=ddp with master_weights=fp32"
    if (quirks.skip_optimizer_step or quirks.keep_gradients) and ENGINES[settings.engine].package != "torch":
        return f"{settings.engine} steps its own optimizer, so no quirk can skip the step or keep the gradients"
    if settings.device != "cpu":
        if not machine.gpus:
            return "this machine shows no GPU: use device=cpu"
        if (needed := settings.layout.ranks_per_node) > len(machine.gpus):
            if settings.virtual:
                fix = "use more nodes, or raise its gpus_per_node in cards.yaml"
                return (
                    f"it needs {needed} GPUs on a node, and a node of {settings.device} has {len(machine.gpus)}: {fix}"
                )
            return f"it needs {needed} GPUs on a machine, and this one shows {len(machine.gpus)}"
        if settings.working_type == "bf16" and (old := [gpu.name for gpu in machine.gpus if not gpu.has_bf16]):
            return f"the {old[0]} has no bf16: use precision=fp16"
        if settings.precision == "fp8" and (old := [gpu.name for gpu in machine.gpus if not gpu.has_fp8]):
            return f"the {old[0]} has no fp8, which came with Ada and Hopper: use precision=bf16"
    return settings.options.refusal(settings)


def _finished(case: Case, machine: Machine, attention: Any, checkpoint_impl: Any) -> Case:
    settings = replace(case.settings, attention=chosen(case.settings.attention, attention))
    settings = replace(settings, checkpoint_impl=chosen(settings.checkpoint_impl, checkpoint_impl))
    if case.facts is None or case.stack is None:
        return replace(case, settings=settings)
    settings = replace(settings.with_lengths(case.facts), options=settings.options.for_worker(case.facts, case.stack))
    refusal = case.refusal or stack_refusal(settings, case.stack, machine) or model_refusal(settings, case.facts)
    refusal = refusal or split_refusal(settings, case.facts) or settings.options.model_refusal(settings, case.facts)
    return replace(case, settings=settings, refusal=refusal)
