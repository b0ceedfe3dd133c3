"""The jobs of `calibrate` and `selfcheck`, which need no warm process: `PARENT JOB FOLDER`.

Where FOLDER has a stand_in.json, the virtual card that it describes takes the real one's place.
"""

import contextlib
import importlib.util
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from shardbench.schema.calibration import GpuFacts
from shardbench.schema.engines import ENGINES
from shardbench.schema.json_files import read_json, write_json
from shardbench.schema.spec import Spec, TrialFiles
from shardbench.worker import features
from shardbench.worker.loop.describe import model_facts
from shardbench.worker.loop.engines import import_engines
from shardbench.worker.loop.predict import predict
from shardbench.worker.loop.rank import run_rank
from shardbench.worker.microbenchmarks import time_everything
from shardbench.worker.patches.virtual_engines import adapt_engine
from shardbench.worker.processes import die_with_parent
from shardbench.worker.record import inventory
from virtual_gpu.costs.cards import Card
from virtual_gpu.costs.topology import Cluster
from virtual_gpu.gpu import VirtualGpu
from virtual_gpu.patches.torch_patches import adapt_torch


def _facts(count: int) -> GpuFacts:
    card = torch.cuda.get_device_properties(0)
    installed = [name for name, engine in ENGINES.items() if importlib.util.find_spec(engine.package)]
    missing = import_engines([name for name in installed if ENGINES[name].package == "torch"])
    sizes = card.total_memory // 2**20, 10 * card.major + card.minor, card.multi_processor_count
    engines = [name for name in installed if name not in missing]
    return GpuFacts(card.name, *sizes, count, engines, inventory.versions(torch.device("cuda")))


def _resolve(files: TrialFiles) -> None:
    """Resolve the spec's `auto` settings from the model and the libraries, as the controller does for other trials."""
    spec = Spec.read(files.spec)
    facts, stack = model_facts(spec), features.stack(import_engines([spec.settings.engine]))
    settings = replace(spec.settings, options=spec.settings.options.for_worker(facts, stack))
    attention = settings.attention if settings.attention in facts.attention else "eager"
    replace(spec, settings=replace(settings, attention=attention)).write(files.spec)


def main(parent: str, job: str, name: str) -> bool:
    die_with_parent(int(parent))
    folder, files = Path(name), TrialFiles(Path(name))
    stand_in = Card(**read_json(path)) if (path := folder / "stand_in.json").exists() else None
    if stand_in or job == "predict":
        adapt_torch()
    if job in ("train", "predict"):
        _resolve(files)
    if job == "predict":
        predict(folder)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpu = VirtualGpu(stand_in, Cluster(ranks, ranks)) if stand_in else None
    rendezvous = {} if gpu else {"init_method": (folder / "rendezvous").as_uri()}
    with gpu or contextlib.nullcontext():
        if job == "train":
            if gpu:
                adapt_engine(Spec.read(files.spec).settings, gpu)
            return run_rank(folder, rendezvous)
        torch.cuda.set_device(rank)
        if job == "facts":
            write_json(files.outcome, _facts(stand_in.gpus_per_node if stand_in else torch.cuda.device_count()))
            return True
        dist.init_process_group("nccl", rendezvous.get("init_method"), rank=rank, world_size=ranks)
        timings = time_everything()
        dist.barrier(device_ids=[rank])
        if rank == 0:
            write_json(files.outcome, timings)
    return True


if __name__ == "__main__":
    os._exit(int(not main(*sys.argv[1:])))  # NCCL's own shutdown can hang
