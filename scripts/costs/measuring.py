"""What measuring costs: shardbench's step time beside a bare loop's, its monitors, and its time between trials."""

import argparse
import contextlib
import itertools
import math
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from rich.console import Console
from turns import Runner, Steps, take_turns

import shardbench
from shardbench.analysis.series import by_name
from shardbench.analysis.statistics import mean_interval
from shardbench.envs.install import python_for
from shardbench.envs.machine import survey
from shardbench.envs.variables import link_package, worker_variables
from shardbench.schema.json_files import RecordReader, read_json
from shardbench.store.folder import RunFolder, Trial

CASE = {"model": "gpt2-tiny", "precision": "bf16", "activation_checkpointing": False, "repeats": 1, "threads": 1}
LAUNCHES = {
    "under torchrun": "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={ranks}",
    "forked as ours are": "",
}


@dataclass(frozen=True)
class Race:
    step_s: float
    ratios: dict[str, float]  # to the bare loop's, by its launch
    monitors_s: float
    controller_frac: float  # of a core, with W&B and every other process that is no rank


def _start(command: list[Any], log: Path, closing: contextlib.ExitStack, **options: Any) -> psutil.Popen:
    job = psutil.Popen(command, stdout=closing.enter_context(log.open("w")), stderr=subprocess.STDOUT, **options)

    @closing.callback
    def end() -> None:
        """Or an interrupted race would leave stopped ranks."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in (*job.children(recursive=True), job):
                each.kill()

    return job


def _wait_a_moment(job: psutil.Popen, log: Path) -> None:
    if job.poll() is not None:
        raise SystemExit(f"{job.args} did not train:\n{log.read_text()}")
    time.sleep(0.05)


def start_ours(case: dict[str, Any], out: Path, closing: contextlib.ExitStack) -> tuple[psutil.Popen, Runner]:
    settings = (f"{key}={value}" for key, value in (case | {"stall_timeout_s": 600}).items())
    job = _start([sys.executable, "-m", "shardbench", *settings, f"--out={out}"], out.with_suffix(".log"), closing)
    while not any('"built"' in path.read_text() for path in out.glob("trials/*/1/rank0.jsonl")):
        _wait_a_moment(job, out.with_suffix(".log"))
    started = (RecordReader(path).read()[0] for path in sorted(out.glob("trials/*/1/rank*.jsonl")))
    runner = Runner([psutil.Process(record["pid"]) for record in started])
    runner.send(signal.SIGSTOP)
    return job, runner


def start_bare(trial: Trial, launch: str, folder: Path, closing: contextlib.ExitStack) -> psutil.Popen:
    folder.mkdir()
    settings = trial.case.settings
    python = python_for(settings.env, Console(stderr=True))
    script = [Path(__file__).with_name("bare_loop.py"), trial.files.spec, folder]
    variables = worker_variables(python, settings, folder.parent) | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [python, *launch.format(ranks=settings.world_size).split(), *script]
    return _start(command, folder / "log", closing, env=variables)


def _when_stopped(job: psutil.Popen, ranks: int, log: Path) -> Runner:
    while len(stopped := [each for each in job.children() if each.status() == psutil.STATUS_STOPPED]) < ranks:
        _wait_a_moment(job, log)
    return Runner(stopped)


def _our_steps(records: list[dict[str, Any]]) -> list[tuple[float, float]]:
    """A step's record is dated after its monitors, whose time is in the next."""
    ends = [(step, step["time"] - later["last_probes_s"]) for step, later in itertools.pairwise(records)]
    return [(end - step["time/step_s"], end) for step, end in ends]


def race(case: dict[str, Any], scratch: Path, turn_s: float) -> Race:
    """Ours is a whole `shardbench run`. Only ranks are stopped, so its controller's cost falls on all alike."""
    link_package(scratch)
    ranks, folders = case["world_size"], {name: scratch / f"bare-{place}" for place, name in enumerate(LAUNCHES)}
    with contextlib.ExitStack() as closing:
        job, ours = start_ours(case, scratch / "ours", closing)
        run = RunFolder(scratch / "ours")
        trial = run.trial(run.cases[0], 0)
        jobs = {name: start_bare(trial, LAUNCHES[name], folders[name], closing) for name in folders}
        bare = {name: _when_stopped(jobs[name], ranks, folders[name] / "log") for name in folders}
        for runner in (ours, *bare.values()):
            runner.pin()

        def cpu_seconds() -> dict[int, float]:
            others = (each for each in (job, *job.children(recursive=True)) if each not in ours.ranks)
            return {each.pid: sum(each.cpu_times()[:2]) for each in others}

        def is_over() -> bool:
            if any(each.poll() for each in (job, *jobs.values())):
                raise SystemExit("".join(log.read_text() for log in (*scratch.glob("*.log"), *scratch.glob("*/log"))))
            return any((folder / "rank0.json").exists() for folder in folders.values())

        before = cpu_seconds()
        take_turns([ours, *bare.values()], turn_s, is_over)
        used_s = sum(seconds - before.get(pid, 0) for pid, seconds in cpu_seconds().items())
        controller_frac = used_s / (ours.switches[-1] - ours.switches[0])
        for each in (job, *jobs.values()):
            each.wait()

    records = [[by_name(step) for step in rank.step if step["timed"]] for rank in run.trial(run.cases[0], 0).ranks]
    steps, ratios = Steps.of(ours, list(map(_our_steps, records)), np.max), {}
    for name, runner in bare.items():
        # With no barrier, one rank's delay is the other's in the next step. Taking the slowest would count it twice.
        theirs = Steps.of(runner, [read_json(folders[name] / f"rank{rank}.json") for rank in range(ranks)], np.mean)
        ratios[name] = steps.over(theirs)
    monitors_s = statistics.median(step["last_probes_s"] for rank in records for step in rank)
    return Race(statistics.median(steps.seconds), ratios, monitors_s, controller_frac)


def steps(engine: str, ranks: int, options: argparse.Namespace, scratch: Path) -> None:
    case = CASE | {"engine": engine, "model": options.model, "steps": options.steps, "warmup_steps": 5}
    case |= {"world_size": ranks}
    races = [race(case, Path(tempfile.mkdtemp(dir=scratch)), options.turn) for _ in range(options.pairs)]
    print(f"{engine}, world_size={ranks}: {1000 * statistics.median(each.step_s for each in races):.1f} ms a step.")
    for name in LAUNCHES:
        ratios = [each.ratios[name] for each in races]
        low, high = mean_interval(ratios) or (math.nan, math.nan)
        print(f"  {statistics.geometric_mean(ratios) - 1:+.2%} over a bare loop's {name}", end=" ")
        print(f"(95% interval {low - 1:+.2%} to {high - 1:+.2%}, {len(races)} pairs).")
    print(f"  Monitors: {1000 * statistics.median(each.monitors_s for each in races):.2f} ms a step and rank.", end=" ")
    print(f"Controller: {statistics.fmean(each.controller_frac for each in races):.1%} of a core.", flush=True)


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
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--turn", type=float, default=0.015, help="in seconds. A GPU runs on, so give it many steps")
    options, machine = parser.parse_args(), survey()
    print(f"Measured on {machine.cores} cores of {machine.processor}, with {len(machine.gpus)} GPUs.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for ranks, engine in itertools.product(options.ranks, options.engines):
            steps(engine, ranks, options, Path(scratch))
        trials(options.model, Path(scratch))


if __name__ == "__main__":
    main()
