"""Starts one trial's ranks on this node through torch.distributed.elastic, and watches them."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from torch.distributed.elastic import multiprocessing as elastic
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from shardbench.schema.json_files import write_json
from shardbench.schema.spec import Spec, TrialFiles
from shardbench.worker import features
from shardbench.worker.loop.rank import run_rank
from shardbench.worker.processes import die_with_parent, redirect_output


def launch_ranks(folder: Path, start_method: str) -> None:
    """Run the ranks by `fork` or `spawn`. When one rank fails, elastic ends the others."""
    files = TrialFiles(folder)
    spec = Spec.read(files.spec)
    launch = _on_one_node if spec.settings.nodes == 1 else _on_several_nodes
    # The controller clears its scratch folder even when it has had to kill this process.
    with tempfile.TemporaryDirectory(prefix="ranks-", dir=os.environ.get("SHARDBENCH_SCRATCH")) as scratch:
        failures = launch(spec, folder, start_method, scratch)
    write_json(files.exits, {rank: failure.exitcode for rank, failure in failures.items()})
    if failures:
        os._exit(1)


def _on_one_node(spec: Spec, folder: Path, start_method: str, scratch: str) -> dict[int, ProcessFailure]:
    """Start the ranks with a file as their rendezvous, so that no port is chosen or listened on."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
    ranks = range(spec.settings.world_size)
    sizes = {"WORLD_SIZE": str(len(ranks)), "LOCAL_WORLD_SIZE": str(len(ranks))}
    processes = elastic.start_processes(
        name="rank",
        entrypoint=_rank,
        args=dict.fromkeys(ranks, (folder, f"file://{scratch}/rendezvous", os.getpid())),
        envs={rank: {**sizes, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in ranks},
        start_method=start_method,
        **features.elastic_logs(scratch),
    )
    return dict(ended.failures) if (ended := processes.wait(period=0.1)) else {}


def _on_several_nodes(spec: Spec, folder: Path, start_method: str, scratch: str) -> dict[int, ProcessFailure]:
    """Start this node's ranks as `torchrun --nnodes N --node_rank R --master_addr ...` would."""
    config = LaunchConfig(
        min_nodes=spec.settings.nodes,
        max_nodes=spec.settings.nodes,
        nproc_per_node=spec.settings.layout.ranks_per_node,
        run_id="shardbench",
        rdzv_backend="static",
        rdzv_endpoint=str(spec.rendezvous),
        rdzv_configs={"rank": spec.node},
        max_restarts=0,
        monitor_interval=0.1,
        start_method=start_method,
        **features.elastic_logs(scratch),
    )
    try:
        elastic_launch(config, _rank)(folder, "env://", os.getpid())
    except ChildFailedError as error:
        return dict(error.failures)
    return {}


def _rank(folder: Path, init_method: str, agent: int) -> None:
    die_with_parent(agent)
    # A forked rank inherits elastic's Python handlers, which cannot run while it waits inside a collective.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    redirect_output(TrialFiles(folder).log(int(os.environ["RANK"])))
    if not run_rank(folder, {"init_method": init_method}):
        # elastic reports one exit only. If this failure is secondary to a killed rank's, it must see that one first.
        time.sleep(1)
        os._exit(1)  # an orderly exit could wait for ever on a collective that the others have left
