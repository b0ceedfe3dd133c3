"""Looks over the GPUs and an environment."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from shardbench.envs import conda, install
from shardbench.envs.pythons import find_python
from shardbench.envs.variables import library_clash, link_package, worker_variables
from shardbench.schema.environments import ENVIRONMENTS, Environment
from shardbench.schema.facts import Health, Machine, has_kernels
from shardbench.schema.settings import Settings
from shardbench.worker import nvml
from virtual_gpu.isolation.scratch import scratch_folder

_SHARED_MEMORY = Path("/dev/shm")
_ENOUGH_SHARED_BYTES = 2**29  # Docker gives 64 MiB


@dataclass(frozen=True)
class Check:
    subject: str
    state: str  # ok, note or problem
    detail: str
    fix: str = ""


def ask_worker(python: Path, compile_kernels: bool = False) -> Health:
    with scratch_folder() as scratch:
        link_package(scratch)
        variables = worker_variables(python, Settings(device="cuda", alloc_conf="default"), scratch)
        command = [str(python), "-m", "shardbench.worker.health", "--compile" if compile_kernels else "--check"]
        done = subprocess.run(command, env=variables, cwd=scratch, capture_output=True, errors="replace")
    if done.returncode:
        return Health([], error=(done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1])
    return Health(**json.loads(done.stdout.splitlines()[-1]))


def check_gpus(machine: Machine) -> Iterator[Check]:
    for fault in machine.gpu_faults:
        yield Check("GPUs", "problem", fault, "Check it with nvidia-smi. A reset or a reboot often helps.")
    if not machine.gpus and machine.gpu_faults:
        return
    if not machine.gpus:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") is not None
        fix = "Unset CUDA_VISIBLE_DEVICES if it hides one." if hidden else "If there is one, install NVIDIA's driver."
        yield Check("GPUs", "note", "none, so runs train on CPU ranks", fix)
        return
    driver = f"{nvml.ask('SystemGetDriverVersion')}, for CUDA {machine.driver_cuda or 'of an unknown version'}"
    if _suited(machine):
        yield Check("Driver", "ok", driver)
    else:
        yield Check("Driver", "problem", f"{driver}: no environment can use these GPUs", _instead(machine))
    for number, gpu in enumerate(machine.gpus):
        detail = f"{gpu.name}, {gpu.free_bytes / 2**30:.2f} of {gpu.memory_bytes / 2**30:.2f} GiB free"
        if not gpu.memory_bytes:
            fix = "An automatic model will be the smallest. Choose another with model=."
            yield Check(f"GPU {number}", "note", f"{gpu.name}, whose memory the driver does not tell", fix)
        elif gpu.free_bytes < 0.9 * gpu.memory_bytes:
            yield Check(f"GPU {number}", "problem", detail, "Stop what uses it, or hide it with CUDA_VISIBLE_DEVICES.")
        else:
            yield Check(f"GPU {number}", "ok", detail)


def check_shared_memory(machine: Machine) -> Iterator[Check]:
    if (
        machine.gpus
        and _SHARED_MEMORY.is_dir()
        and (free := shutil.disk_usage(_SHARED_MEMORY).free) < _ENOUGH_SHARED_BYTES
    ):
        state = "problem" if len(machine.gpus) > 1 else "note"
        detail = f"{free / 2**20:.0f} MiB free, which NCCL may run out of between GPUs"
        yield Check("/dev/shm", state, detail, "Start the container with --shm-size=8g or --ipc=host.")


def _suited(machine: Machine) -> list[str]:
    return [name for name, environment in ENVIRONMENTS.items() if not environment.obstacle(machine)]


def _instead(machine: Machine) -> str:
    if suited := _suited(machine):
        return f"With env=auto, runs on these GPUs choose among {', '.join(suited)}."
    if _suited(replace(machine, driver_cuda=None)):
        return "Upgrade the driver."
    return "Name a Python of your own with env=PATH, or hide a GPU with CUDA_VISIBLE_DEVICES."


def check_environment(environment: Environment, machine: Machine) -> Iterator[Check]:
    name, folder = environment.name, install.folder_of(environment)
    if obstacle := install.platform_obstacle():
        yield Check(name, "problem", "cannot be made here", obstacle)
        return
    if obstacle := environment.obstacle(machine):
        yield Check(name, "note", obstacle, _instead(machine))
        return
    if not install.is_ready(environment):
        fix = f"`env create {name}`, or the first run that needs it, downloads {environment.download_gb:g} GB."
        if not find_python(environment.python) and not conda.any_tool():
            fix += f" It needs Python {environment.python}, which uv will try to download."
        yield Check(name, "note", "half made" if folder.exists() else "not made yet", fix)
        return
    health = ask_worker(folder / "bin" / "python")
    if health.error:
        fix = library_clash(health.error) or f"Delete {folder}, to make it again"
        yield Check(name, "problem", f"torch does not start: {health.error}", f"{fix}.")
        return
    contents = install.contents(environment)
    update = "`env update nightly` takes a torch for this machine." if name == "nightly" else ""
    if machine.gpus and health.cuda_error:
        yield Check(name, "problem", f"{contents}: CUDA {health.cuda} does not start: {health.cuda_error}", update)
    elif lacking := [gpu.name for gpu in machine.gpus if not has_kernels(health.architectures, gpu.architecture)]:
        yield Check(name, "note", f"its torch has no kernels for the {lacking[0]}", update)
        return
    else:
        yield Check(name, "ok", contents)
    for engine, kernels in (("gemini", "HybridAdam"), ("deepspeed", "DeepSpeed's Adam")):
        if engine in environment.engines and (obstacle := health.compile_obstacle):
            state = "problem" if machine.gpus and "--toolkit" in obstacle else "note"
            yield Check(name, state, f"{kernels} cannot compile", obstacle)
        elif engine in environment.engines:
            yield Check(name, "ok", f"{kernels} can compile")
