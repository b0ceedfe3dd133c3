"""What measuring costs: shardbench's step time beside a bare loop's, its monitors, and its time between trials."""

import argparse
import bisect
import contextlib
import itertools
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console

import shardbench
from shardbench.analysis.series import by_name
from shardbench.analysis.statistics import mean_interval
from shardbench.envs.install import python_for
from shardbench.envs.machine import survey
from shardbench.envs.variables import link_package, worker_variables
from shardbench.schema.json_files import RecordReader
from shardbench.store.folder import RunFolder, Trial

CASE = {"model": "gpt2-tiny", "precision": "bf16", "activation_checkpointing": False, "repeats": 1, "threads": 1}


def family_of(process: subprocess.Popen[str]) -> list[psutil.Process]:
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def signal_all(family: list[psutil.Process], number: signal.Signals) -> None:
    for each in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.send_signal(number)


def pin(ranks: list[psutil.Process]) -> None:
    """A shared machine's cores differ in speed, so both sides' ranks get the same ones."""
    for rank, core in zip(ranks, sorted(os.sched_getaffinity(0), reverse=True), strict=False):
        for thread in rank.threads():
            os.sched_setaffinity(thread.id, {core})


def start_bare(trial: Trial, scratch: Path) -> subprocess.Popen[str]:
    settings = trial.case.settings
    python = python_for(settings.env, Console(stderr=True))
    torchrun = [str(python), "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    script = [f"--nproc-per-node={settings.world_size}", str(Path(__file__).with_name("bare_loop.py"))]
    variables = worker_variables(python, settings, scratch) | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [*torchrun, *script, str(trial.files.spec)]
    bare = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    said = list(itertools.takewhile(lambda line: "training" not in line.split(), bare.stdout or []))
    if bare.poll():
        raise SystemExit("".join(said))
    return bare


def by_turn(steps: list[list[float]], turns: list[float]) -> dict[int, float]:
    """The median step of each turn, from each step's seconds and its end. One that was stopped is left out."""
    found: dict[int, list[float]] = {}
    for seconds, ended in steps:
        if (turn := bisect.bisect(turns, ended)) == bisect.bisect(turns, ended - seconds) < len(turns):
            found.setdefault(turn, []).append(seconds)
    return {turn: statistics.median(times) for turn, times in found.items()}


def race(case: dict[str, Any], out: Path, scratch: Path, turn_s: float) -> tuple[float, float, Trial]:
    """Our step, and its ratio to the bare loop's. Ours is a whole `shardbench run`, with its controller and W&B.

    A shared machine's speed jumps by tens of percent within a second. So each is stopped in turn, and a turn is held
    only against those beside it.
    """
    command = [sys.executable, "-m", "shardbench", *(f"{key}={value}" for key, value in case.items()), f"--out={out}"]
    ours = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True)
    while not any('"built"' in path.read_text() for path in out.glob("trials/*/1/rank0.jsonl")):
        if ours.poll() is not None:
            raise SystemExit(f"{command} did not train")
        time.sleep(0.05)
    families = {ours: family_of(ours)}
    signal_all(families[ours], signal.SIGSTOP)
    folder = RunFolder(out)
    bare = start_bare(trial := folder.trial(folder.cases[0], 0), scratch)
    started = (RecordReader(trial.files.records(rank)).read()[0] for rank in range(case["world_size"]))
    pin([psutil.Process(record["pid"]) for record in started])
    pin(psutil.Process(bare.pid).children())
    families[bare], turns = family_of(bare), []
    for waiting, running in itertools.cycle([(ours, bare), (bare, ours)]):
        signal_all(families[waiting], signal.SIGSTOP)
        turns.append(time.time())
        signal_all(families[running], signal.SIGCONT)
        if running.poll() is not None:
            signal_all(families[waiting], signal.SIGCONT)
            break
        time.sleep(turn_s)
    ours.wait()
    if "steps=" not in (said := bare.communicate()[0]):
        raise SystemExit(f"The bare loop failed:\n{said}")
    theirs = by_turn(json.loads(said.partition("steps=")[2].splitlines()[0]), turns)
    trial = folder.trial(folder.cases[0], 0)
    ranks = zip(*([by_name(step) for step in rank.step if step["timed"]] for rank in trial.ranks), strict=True)
    own = by_turn([[max(rank[key] for rank in step) for key in ("time/step_s", "time")] for step in ranks], turns)
    pairs = [(own[turn], theirs[beside]) for turn in own for beside in (turn - 1, turn + 1) if beside in theirs]
    if len(pairs) < len(turns) / 2:
        raise SystemExit(f"{len(turns)} turns gave only {len(pairs)} pairs of whole steps. Give a longer --turn.")
    return statistics.median(own.values()), statistics.median(a / b for a, b in pairs), trial


def steps(engine: str, ranks: int, options: argparse.Namespace, scratch: Path) -> None:
    case = CASE | {"engine": engine, "model": options.model, "steps": options.steps, "warmup_steps": 5}
    case |= {"world_size": ranks}
    races = [race(case, scratch / f"{engine}-{ranks}-{n}", scratch, options.turn) for n in range(options.pairs)]
    steps_s, ratios, ran = zip(*races, strict=True)
    low, high = mean_interval(list(ratios)) or (math.nan, math.nan)
    records = [step for trial in ran for rank in trial.ranks for step in rank.step if step["timed"]]
    probes_s = [by_name(step)["last_probes_s"] for step in records]
    print(f"{engine}, world_size={ranks}: {1000 * statistics.median(steps_s):.1f} ms,", end=" ")
    print(f"{statistics.geometric_mean(ratios) - 1:+.1%} over the bare loop's", end=" ")
    print(f"(95% interval {low - 1:+.1%} to {high - 1:+.1%}, {len(races)} pairs).", end=" ")
    print(f"Monitors: {1000 * statistics.median(probes_s):.2f} ms a step and rank, at the median.", flush=True)


def trials(model: str, scratch: Path) -> None:
    """From one trial's outcome to the next's, less that trial's building and stepping. The inspection step counts."""
    case = CASE | {"model": model, "engine": ["fsdp", "gemini"], "repeats": 5}
    folder = RunFolder(shardbench.run(None, case, scratch / "trials", quiet=True).folder)
    ended = sorted(((t.files.outcome.stat().st_mtime, t) for t in folder.finished_trials()), key=lambda pair: pair[0])
    extra = []
    for (before, _), (after, trial) in itertools.pairwise(ended):
        rank = trial.ranks[0]
        building = by_name(rank.built[0])["time"] - dict[str, Any](rank.joined[0])["time"]
        own = building + sum(step["time/step_s"] for step in rank.step)
        extra.append(after - before - own)
    print(f"A trial, beyond its set-up and steps: median {statistics.median(extra):.2f} s, most {max(extra):.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2-tiny", help="a GPT-2 preset")
    parser.add_argument("--engines", nargs="+", choices=("fsdp", "gemini"), default=("fsdp", "gemini"))
    parser.add_argument("--ranks", nargs="+", type=int, default=(1, 2))
    parser.add_argument("--pairs", type=int, default=12)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--turn", type=float, default=0.2, help="in seconds. It must hold two steps")
    options, machine = parser.parse_args(), survey()
    print(f"Measured on {machine.cores} cores of {machine.processor}, with {len(machine.gpus)} GPUs.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        link_package(Path(scratch))
        for ranks, engine in itertools.product(options.ranks, options.engines):
            steps(engine, ranks, options, Path(scratch))
        trials(options.model, Path(scratch))


if __name__ == "__main__":
    main()
