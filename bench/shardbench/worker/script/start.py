"""Start-up code for each Python process of a command, any of which may turn out to be a rank."""

import faulthandler
import functools
import importlib.util
import os
import signal
import sys
from pathlib import Path

from shardbench.schema.declare import chosen
from shardbench.schema.spec import STACKS_SIGNAL, Spec, TrialFiles
from shardbench.worker.cpu_tuning import steady_cpu_rank
from shardbench.worker.patches import virtual_launchers
from shardbench.worker.script.variables import note_variable_lookups
from virtual_gpu import CannotPredict
from virtual_gpu.hooks.imports import when_imported
from virtual_gpu.isolation.notes import tell_the_controller
from virtual_gpu.isolation.services import hold_back_services
from virtual_gpu.ranks.hub import own_rank

_MOST_DEVICES = 127  # torch keeps a device's index in a signed byte


def start() -> None:
    files = TrialFiles(Path(os.environ["SHARDBENCH_TRIAL"]))
    spec, obstacle = Spec.read(files.spec), None
    if spec.card:
        if not own_rank() and any(os.environ.get(name, "0") not in ("0", "-1") for name in ("RANK", "LOCAL_RANK")):
            os._exit(0)  # only the ranks that we choose run, whoever started the others
        obstacle = _load_the_shim(spec)
        virtual_launchers.start_only_some_ranks(spec.settings.follows_the_whole_job)
    elif spec.settings.device == "cpu":
        steady_cpu_rank()
    if not spec.settings.changes_files:
        hold_back_services(tell_the_controller)
    note_variable_lookups()
    rank = os.environ.get("LOCAL_RANK", "")
    stacks = os.open(files.log(int(rank)), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666) if rank.isdecimal() else 2
    faulthandler.enable()
    if not any("compile_worker" in word for word in sys.orig_argv[1:2]):  # torch.compile's helper is no rank
        faulthandler.register(STACKS_SIGNAL, stacks)
    os.register_at_fork(after_in_child=_leave_stacks_to_the_parent)
    when_imported("torch", functools.partial(_attach, spec, files, obstacle))


def _leave_stacks_to_the_parent() -> None:
    faulthandler.unregister(STACKS_SIGNAL)
    signal.signal(STACKS_SIGNAL, signal.SIG_IGN)


def _attach(spec: Spec, files: TrialFiles, obstacle: CannotPredict | None) -> None:
    from shardbench.worker.script.attach import attach

    attach(spec, files, obstacle)


def _load_the_shim(spec: Spec) -> CannotPredict | None:
    """Restart this process with the shim built for its own torch, since the shim must be loaded at start-up."""
    torch = importlib.util.find_spec("torch")
    if torch is None or not torch.origin:
        return None
    assert spec.card
    most = spec.card["gpus_per_node"]
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > _MOST_DEVICES:  # such a launch is priced as several nodes anyway
        os.environ.update(LOCAL_WORLD_SIZE=str(most), LOCAL_RANK=str(int(os.environ.get("LOCAL_RANK", 0)) % most))
    listed = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    count = len(listed) or chosen(spec.settings.world_size, most)
    count = max(count if listed else min(count, most), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    devices = {"VGPU_DEVICES": str(count), "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}
    if os.environ.get("SHARDBENCH_SHIM_FOR") == torch.origin and "libcuda" in Path("/proc/self/maps").read_text():
        from virtual_gpu.patches.timers import virtual_timers

        os.environ.update(devices)
        virtual_timers()  # before the script has taken any by name
        return None

    from shardbench.schema.paths import cache_dir
    from virtual_gpu.costs.cards import Card
    from virtual_gpu.native.build import shim_variables

    try:
        shim = shim_variables(Path(sys.executable), Card(**spec.card), cache_dir() / "shim")
    except CannotPredict as error:
        return error
    shim["LD_PRELOAD"] = os.pathsep.join(filter(None, [shim["LD_PRELOAD"], os.environ.get("LD_PRELOAD")]))
    shim["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", shim["PYTHONHASHSEED"])
    os.execve(sys.executable, sys.orig_argv, os.environ | shim | devices | {"SHARDBENCH_SHIM_FOR": torch.origin})
