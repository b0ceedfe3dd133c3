"""Chooses the environment that a case runs in, or says why it cannot run in one."""

import re
from collections.abc import Sequence
from dataclasses import replace

from shardbench.config.cards import virtual_card
from shardbench.schema.declare import AUTO, chosen
from shardbench.schema.environments import ENVIRONMENTS
from shardbench.schema.facts import Gpu, Machine, Stack, has_kernels
from shardbench.schema.settings import Asked, Settings


def with_environments(sweep: Sequence[Asked], machine: Machine) -> list[Asked]:
    """Choose environments, the same one for every case if possible, so that versions never differ by accident.

    A case that none suits gets one that has its engine, to be refused in.
    """
    offers = [_suitable(case, machine) for case in sweep]
    open_offers = [offer for case, offer in zip(sweep, offers, strict=True) if case.env == AUTO and offer]
    common = [name for name in ENVIRONMENTS if all(name in offer for offer in open_offers)]
    return [
        replace(case, env=chosen(case.env, ((common or offer) if offer else _with_engine(case))[0]))
        for case, offer in zip(sweep, offers, strict=True)
    ]


def environment_refusal(settings: Settings, machine: Machine) -> str | None:
    """Why a case cannot run in its environment, as far as is known before any download."""
    if settings.env not in ENVIRONMENTS:
        return None
    if settings.env not in _with_engine(settings):
        return f"the {settings.env} environment has no {settings.engine}: {_advice(settings, machine)}"
    if obstacle := ENVIRONMENTS[settings.env].obstacle(_used(settings, machine)):
        return f"the {settings.env} environment {obstacle}: {_advice(settings, machine)}"
    return None


def stack_refusal(settings: Settings, stack: Stack, machine: Machine) -> str | None:
    named = f"{settings.env} (torch {stack.torch})"
    if reason := stack.missing_engines.get(settings.engine):
        return f"{settings.engine} cannot be imported in {named}: {reason}"
    needs = settings.options.needs(settings) + re.findall(r"(?:^|,)([a-z]\w+):", settings.alloc_conf)
    needs += ["torch.compile"] if settings.compile else []
    needs += {"adamw-8bit": ["bitsandbytes"], "adafactor": ["Adafactor"]}.get(settings.optimizer, [])
    needs += ["fp16 on CPU"] if (settings.precision, settings.device) == ("fp16", "cpu") else []
    if lacking := [feature for feature in needs if feature not in stack.features]:
        return f"{settings.engine} in {named} has no {lacking[0]}: use a newer environment"
    for gpu in _used(settings, machine).gpus:
        if not has_kernels(stack.architectures, gpu.architecture):
            can_be_remade = settings.env == "nightly" and not settings.virtual
            remade = "run `env update nightly` on this machine, or " if can_be_remade else ""
            return f"{named} has no kernels for the {gpu.name}: {remade}{_advice(settings, machine)}"
    return None


def _used(settings: Asked, machine: Machine) -> Machine:
    """The machine with only the GPUs that the case trains on. A virtual GPU needs no driver."""
    if card := virtual_card(settings):
        return replace(machine, gpus=[Gpu(card.title, 0, 0, card.architecture)], driver_cuda=None)
    return replace(machine, gpus=[]) if settings.device == "cpu" else machine


def _with_engine(settings: Asked) -> list[str]:
    return [name for name, environment in ENVIRONMENTS.items() if settings.engine in environment.engines]


def _suitable(settings: Asked, machine: Machine) -> list[str]:
    used = _used(settings, machine)
    return [name for name in _with_engine(settings) if not ENVIRONMENTS[name].obstacle(used)]


def _advice(settings: Settings, machine: Machine) -> str:
    suitable = _suitable(settings, machine)
    if others := [name for name in suitable if name != settings.env]:
        return f"use env={others[0]}"
    if not suitable and _suitable(settings, replace(machine, driver_cuda=None)):
        return "upgrade the driver"
    return f"name a Python of your own with env=PATH, whose torch suits the GPU and which has {settings.engine}"
