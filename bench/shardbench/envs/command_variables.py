"""The environment variables of a user's command: their own, and the few that load the observer."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from shardbench.schema.declare import chosen
from shardbench.schema.paths import PACKAGE, cache_dir
from shardbench.schema.settings import Settings
from shardbench.schema.spec import TrialFiles
from virtual_gpu import CannotPredict
from virtual_gpu.hooks.compiler import compiled, sources_in
from virtual_gpu.isolation.services import service_variables

_OBSERVER = PACKAGE / "worker" / "script"
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK")
KEPT_FOR_COMMANDS = "SHARDBENCH_JOB_"  # before the name of each Slurm variable that our own step replaces
_NVIDIA_SMI = """#!/bin/sh
if [ $# = 0 ]; then exec echo "This is shardbench's virtual GPU."; fi
echo "The virtual GPU's nvidia-smi answers no queries. Give the number of GPUs in the command, or ask torch.cuda." >&2
exit 1
"""


def _with_the_jobs_slurm_variables(variables: dict[str, str]) -> dict[str, str]:
    """A command sees the whole allocation, and not our step on one node, so that its own srun can use every node.

    It is started once. Lightning takes SLURM_NTASKS to mean that srun has started a copy for each GPU, so that is
    dropped, unless the command's own srun may need it to start several tasks on a node.
    """
    kept = (name for name in variables if name.startswith(KEPT_FOR_COMMANDS + "SLURM_"))
    if of_the_job := {name.removeprefix(KEPT_FOR_COMMANDS): variables[name] for name in kept}:
        ours = ("SLURM_", KEPT_FOR_COMMANDS)
        variables = {name: text for name, text in variables.items() if not name.startswith(ours)} | of_the_job
    has_one_task_a_node = variables.get("SLURM_NTASKS") == variables.get("SLURM_JOB_NUM_NODES")
    is_in_a_step = variables.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    dropped = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE") if has_one_task_a_node or is_in_a_step else ()
    return {name: text for name, text in variables.items() if name not in dropped}


def _before(first: object, name: str, variables: dict[str, str]) -> dict[str, str]:
    return {name: os.pathsep.join(filter(None, [str(first), variables.get(name)]))}


def users_variables(python: Path | None) -> dict[str, str]:
    """The variables as the user's shell had them, with `python`'s environment activated."""
    variables = {"PATH": os.defpath} | {key: text for key, text in os.environ.items() if key not in _RANK_VARIABLES}
    for name in ("PYTHONPATH", "PYTHONSAFEPATH"):  # which run_benchmark.sh sets for the controller
        if (theirs := variables.pop(f"SHARDBENCH_USERS_{name}", None)) is not None:
            variables[name] = theirs
    return variables | (_before(python.parent, "PATH", variables) if python else {})


def _folder_with_nvidia_smi(site: Path) -> Path:
    """Many scripts log nvidia-smi's table. If this machine has the real program, it describes another GPU."""
    (folder := site / "programs").mkdir(exist_ok=True)
    (folder / "nvidia-smi").write_text(_NVIDIA_SMI)
    (folder / "nvidia-smi").chmod(0o755)
    return folder


def command_variables(
    settings: Settings, python: Path | None, trial: Path, scratch: Path, site: Path
) -> dict[str, str]:
    """A command's variables. `scratch` links to our packages, and `site` is an empty folder for the trial."""
    variables = _with_the_jobs_slurm_variables(users_variables(python))
    shutil.copy(_OBSERVER / "sitecustomize.py", site)
    variables |= _before(site, "PYTHONPATH", variables) | {"PYTHONUNBUFFERED": "1"}
    variables |= {"SHARDBENCH_TRIAL": str(trial), "SHARDBENCH_SCRATCH": str(scratch), "SHARDBENCH_SITE": str(site)}
    with contextlib.suppress(CannotPredict):  # with no compiler, a command that replaces PYTHONPATH goes unobserved
        folder = compiled(["libshardbench-site.so"], sources_in(_OBSERVER), cache_dir() / "shim")
        variables |= _before(folder, "LD_LIBRARY_PATH", variables)
        variables |= _before("libshardbench-site.so", "LD_PRELOAD", variables)
    if threads := chosen(settings.threads, 0):
        variables["OMP_NUM_THREADS"] = str(threads)
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if variables.get(name) != settings.alloc_conf:
            variables.pop(name, None)
    if settings.alloc_conf != "default":
        variables["PYTORCH_CUDA_ALLOC_CONF"] = settings.alloc_conf
    if settings.device != "cuda":
        variables["CUDA_VISIBLE_DEVICES"] = ""  # each Python process brings in the virtual GPU for itself
    if settings.virtual:
        variables |= _before(_folder_with_nvidia_smi(site), "PATH", variables)
    if not (settings.virtual or settings.write_files):  # where torch has it, although TMPDIR is about to change
        usual = Path(tempfile.gettempdir(), f"torchinductor_{os.environ.get('USER') or os.getuid()}")
        variables.setdefault("TORCHINDUCTOR_CACHE_DIR", str(usual))
    if not settings.changes_files:
        variables |= service_variables(variables) | {"VGPU_SERVICES_LOG": str(TrialFiles(trial).held_back_services)}
    return variables
