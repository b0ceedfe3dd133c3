"""The entry point of bench/gpt2.py and bench/t5.py, which reads one case before torch is imported."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from shardbench.config.sources import split_arguments
from shardbench.config.sweep import Sweep, load_sweep
from shardbench.envs.toolkit_variables import toolkit_variables
from shardbench.schema.declare import AUTO
from shardbench.schema.errors import BadInput, SetupFailed


def main(family: str) -> None:
    usage = f"torchrun --nproc_per_node N {sys.argv[0]} [CONFIG] [key=value ...] [--out DIR]"
    parser = argparse.ArgumentParser(usage=usage, description="One trial, in this Python. See docs/settings.md.")
    parser.add_argument("arguments", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help="a new folder for the results; by default, one under runs/")
    given = parser.parse_intermixed_args()
    try:
        sweep = _one_case(given.arguments, family)
        (settings,) = sweep.cases
        if settings.alloc_conf != AUTO:
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings.alloc_conf.replace("default", "")
        python = Path(sys.executable)
        os.environ.update(toolkit_variables(python, os.environ))
        os.environ["PATH"] = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])  # ninja is there
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        if settings.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

        from shardbench.app.torchrun_ranks import run

        status = run(sweep, given.out)
    except (BadInput, SetupFailed) as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"Error: {error}", file=sys.stderr, flush=True)
        status = 2 if isinstance(error, BadInput) else 1
    os._exit(status)  # an orderly exit could wait for ever on a collective that the others have left


def _one_case(arguments: list[str], family: str) -> Sweep:
    config, overrides = split_arguments(arguments, default=None)
    sweep = load_sweep(config, overrides, defaults=[f"model={family}-auto"])
    if "RANK" not in os.environ:
        raise BadInput(f"start this with torchrun, as in: torchrun --nproc_per_node 2 {sys.argv[0]} engine=fsdp")
    if len(sweep.cases) > 1:
        raise BadInput(f"these settings make {len(sweep.cases)} cases, and a launch runs one. run_benchmark.sh sweeps.")
    world_size = int(os.environ["WORLD_SIZE"])
    nodes = world_size // int(os.environ["LOCAL_WORLD_SIZE"])
    fixed = {"env": sys.executable, "world_size": world_size, "nodes": nodes, "repeats": 1, "launch": "plain"}
    (settings,) = sweep.cases
    if settings.virtual:
        raise BadInput("a virtual device needs no torchrun. Use run_benchmark.sh.")
    for key in fixed.keys() & {override.partition("=")[0] for override in overrides}:
        if getattr(settings, key) not in (AUTO, fixed[key]):
            raise BadInput(f"{key} cannot be chosen here: this launch has {key}={fixed[key]}.")
    return replace(sweep, cases=[replace(settings, **fixed)])  # type: ignore[arg-type]
