"""Patches that make each launcher start only a few ranks on the virtual GPU, and tell them the whole world's size.

None of them then waits for other nodes, or reaches for one. This imports no torch, since every process runs it.
"""

import functools
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from virtual_gpu.hooks.imports import when_imported
from virtual_gpu.hooks.registry import patch
from virtual_gpu.ranks.hub import HUB_VARIABLE, RANK_VARIABLE, ExitStatus, Hub

_LIGHTNING_LAUNCHERS = [
    f"{package}.strategies.launchers.subprocess_script"
    for package in ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")
]


_MOST_NAMED_RANKS = 2
_FIRST_FOLDER = str(Path.cwd())
_runs_several: list[bool] = []


def start_only_some_ranks(several: bool) -> None:
    """Run rank 0 alone, or with `several` also the ranks that are likely to differ from it."""
    _runs_several.append(several)
    when_imported("torch.distributed.launcher.api", virtual_torchrun)
    when_imported("torch.multiprocessing.spawn", virtual_spawn)
    when_imported("deepspeed.launcher.runner", virtual_deepspeed_launcher)
    when_imported("colossalai.cli.launcher.run", virtual_colossalai_launcher)
    for module in _LIGHTNING_LAUNCHERS:
        when_imported(module, virtual_lightning_launcher)


def _rank_variables(rank: int, nodes: int, per_node: int) -> dict[str, str]:
    world, node = nodes * per_node, rank // per_node
    sizes = {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": per_node, "GROUP_WORLD_SIZE": nodes, "ROLE_WORLD_SIZE": world}
    sizes |= {"RANK": rank, "LOCAL_RANK": rank % per_node, "GROUP_RANK": node, "ROLE_RANK": rank}
    sizes |= {"LOCAL_SIZE": per_node, "CROSS_SIZE": nodes, "CROSS_RANK": node}  # DeepSpeed's names
    return {name: str(size) for name, size in sizes.items()} | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def _start_other_ranks(world: int, words: list[str], start: Callable[[int], ExitStatus]) -> bool:
    """Start the last rank, and any that the script treats differently. Returns False if rank 0 is to run alone."""
    from shardbench.worker.patches.rank_conditions import ranks_treated_differently
    from virtual_gpu.ranks.peers import can_exchange

    if world == 1 or not _runs_several[-1] or not can_exchange() or HUB_VARIABLE in os.environ:
        return False
    paths = (Path(word) for word in words if re.fullmatch(r"\S{1,250}\.py", word))
    scripts = (path.read_bytes() for path in paths if path.is_file())
    named = sorted({rank for script in scripts for rank in ranks_treated_differently(script, world)})
    Hub(start, [world - 1, *named[:_MOST_NAMED_RANKS]])
    return True


def _start_process(rank: int, words: list[str], variables: dict[str, str], folder: str | None = None) -> ExitStatus:
    """Only rank 0's output is kept."""
    variables = os.environ | variables | {RANK_VARIABLE: str(rank)}
    return subprocess.Popen(words, env=variables, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).poll


def _launch(nodes: int, per_node: int, words_for: Callable[[int], list[str]]) -> NoReturn:
    """Run the job. `words_for` gives the command for a local rank."""

    def start(rank: int) -> ExitStatus:
        return _start_process(rank, words_for(rank % per_node), _rank_variables(rank, nodes, per_node))

    os.environ.update(_rank_variables(0, nodes, per_node))
    if not _start_other_ranks(nodes * per_node, words_for(0), start):
        _replace_this_process(words_for(0))
    status = subprocess.call(words_for(0))
    os._exit(status if status >= 0 else 128 - status)  # as a shell reports a signal


def _replace_this_process(words: list[str]) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os.execvp(words[0], words)


@patch
def virtual_torchrun() -> None:
    """torchrun's agent would wait for the other nodes. accelerate and ColossalAI go through it too. All versions."""

    def launch(config: Any, entrypoint: Callable[..., Any] | str, args: list[Any], *_: Any, **__: Any) -> Any:
        os.environ.update(TORCHELASTIC_RUN_ID=config.run_id or "none", TORCHELASTIC_RESTART_COUNT="0")
        if callable(entrypoint):
            os.environ.update(_rank_variables(0, config.max_nodes, config.nproc_per_node))
            return {0: entrypoint(*args)}

        def words_for(local_rank: int) -> list[str]:
            return [entrypoint, *(word.replace("${local_rank}", str(local_rank)) for word in args)]

        _launch(config.max_nodes, config.nproc_per_node, words_for)

    sys.modules["torch.distributed.launcher.api"].launch_agent = launch


def _run_spawned(function: Callable[..., Any], rank: int, args: Any) -> None:
    for output in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    try:
        function(rank, *args)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)  # which multiprocessing would not call


@patch
def virtual_spawn() -> None:
    """`torch.multiprocessing.spawn` would start every rank. Rank 0 runs in this process instead. All versions."""

    class Ended:
        def join(self, *_: Any, **__: Any) -> bool:
            return True

        def pids(self) -> list[int]:
            return []

    def start(
        fn: Any,
        args: Any = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
        **_: Any,
    ) -> Any:
        def start_rank(rank: int) -> ExitStatus:
            process = multiprocessing.get_context("spawn").Process(target=_run_spawned, args=(fn, rank, args))
            os.environ[RANK_VARIABLE] = str(rank)  # there is no other way to give it a variable
            try:
                process.start()
            finally:
                del os.environ[RANK_VARIABLE]
            return lambda: process.exitcode

        os.environ["VGPU_SPAWNED"] = str(nprocs)
        if start_method == "spawn":
            _start_other_ranks(nprocs, sys.argv, start_rank)
        fn(0, *args)
        return None if join else Ended()

    sys.modules["torch.multiprocessing.spawn"].start_processes = start


@patch
def virtual_deepspeed_launcher() -> None:
    """DeepSpeed's launcher would log in to each node of a hostfile. All versions."""
    runner = sys.modules["deepspeed.launcher.runner"]

    def main(words: list[str] | None = None) -> NoReturn:
        given = runner.parse_args(words)
        hosts = runner.fetch_hostfile(given.hostfile) or {"localhost": int(os.environ["VGPU_DEVICES"])}
        slots = list(runner.parse_inclusion_exclusion(hosts, given.include, given.exclude).values())
        nodes = given.num_nodes if given.num_nodes > 0 else len(slots)
        python = [] if given.no_python else [sys.executable, "-u", *(["-m"] if given.module else [])]

        def words_for(local_rank: int) -> list[str]:
            flag = [] if given.no_local_rank else [f"--local_rank={local_rank}"]
            return [*python, given.user_script, *flag, *given.user_args]

        _launch(nodes, given.num_gpus if given.num_gpus > 0 else len(slots[0]), words_for)

    runner.main = main


@patch
def virtual_colossalai_launcher() -> None:
    """ColossalAI's launcher would log in to each node to start torchrun. Only the first starts, here. All versions."""
    run = sys.modules["colossalai.cli.launcher.run"]
    run.HostInfo.is_host_localhost = staticmethod(lambda *_, **__: True)
    run.MultiNodeRunner.connect = lambda *_, **__: None
    run.MultiNodeRunner.send = lambda runner, hostinfo, cmd: _replace_this_process(["sh", "-c", f"exec {cmd}"])


@patch
def virtual_lightning_launcher() -> None:
    """Lightning does not export the ranks per node, and those that it starts end at once. All versions."""

    def adapt(module: str) -> None:
        launcher = sys.modules[module]._SubprocessScriptLauncher
        start_ranks = launcher._call_children_scripts

        def start_counted_ranks(self: Any) -> None:
            os.environ["VGPU_SPAWNED"] = str(self.num_processes)
            start_ranks(self)

            def start(rank: int) -> ExitStatus:
                node, local_rank = divmod(rank, self.num_processes)
                place = {"NODE_RANK": str(node), "LOCAL_RANK": str(local_rank)}
                return _start_process(rank, [sys.executable, *sys.orig_argv[1:]], place, _FIRST_FOLDER)

            _start_other_ranks(self.num_processes * self.num_nodes, sys.argv, start)

        launcher._call_children_scripts = start_counted_ranks

    for module in _LIGHTNING_LAUNCHERS:
        when_imported(module, functools.partial(adapt, module))
