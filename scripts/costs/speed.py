"""How long answers take, in this checkout and beside an earlier commit, with the environments already made."""

import argparse
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardbench.envs.machine import survey
from shardbench.schema.json_files import read_json

ROOT = Path(__file__).resolve().parents[2]
_T5 = "model=t5-3b device=virtual:a100-80gb world_size=2 batch_size=8"
_LLAMA = "model=llama3-70b device=virtual:h100-80gb world_size=512 batch_size=1"
CASES = {
    "t5-fsdp": f"{_T5} engine=fsdp",
    "t5-gemini": f"{_T5} engine=gemini",
    "t5-fsdp-6-steps": f"{_T5} engine=fsdp warmup_steps=2 steps=4",
    **{f"70b-{engine}": f"{_LLAMA} engine={engine}" for engine in ("fsdp", "gemini", "fsdp2")},
}
JOBS = CASES | {
    "fit": "fit cfg/study-2023/gpt2-gemini.yaml",
    "plan": "plan model=gpt2-xl device=virtual:a100-40gb world_size=4",
    "default": "",
}
_WARM_UP = "model=gpt2-tiny device=virtual:a100-80gb engine=fsdp env=cai-latest,nightly,cai steps=1"


def run(checkout: Path, arguments: str, out: Path, kept: bool = False) -> float | None:
    """Its seconds, or None if this commit refuses it."""
    command, began = [str(checkout / "run_benchmark.sh"), *shlex.split(arguments), f"--out={out}"], time.monotonic()
    variables = os.environ | {"SHARDBENCH_KEEP_PREDICTIONS": str(int(kept))}
    done = subprocess.run(command, cwd=checkout, capture_output=True, env=variables)
    return None if done.returncode else time.monotonic() - began


def answers(name: str, summary: dict[str, Any]) -> Iterator[str]:
    if name in CASES:
        (case,) = summary["cases"]
        (launch,) = case["launches"]
        yield f"{launch['wall_s']:.1f} s beyond imports, in {launch['process_peak_bytes'] / 2**20:.0f} MiB"
        yield f"{case['peak_allocated_bytes']:,} bytes allocated and {case['peak_reserved_bytes']:,} reserved"
    for search in summary.get("searches") or []:
        yield f"batch {search['best']} in {len(search['probes']) + len(search['confirmations'])} launches"
    if name == "default":
        yield f"{sum(len(case['launches']) for case in summary['cases'])} trials"
    if plan := summary.get("plan"):
        best = plan["best"][0]
        yield f"{best['candidate']} at batch {best['batch_size']} in {len(plan['probes'])} launches"


def race(job: str, checkouts: dict[str, Path], options: argparse.Namespace, scratch: Path) -> None:
    """The commits take turns, because a shared machine's speed drifts."""
    times: dict[str, dict[str, list[float]]] = {"in all": {}, "beyond imports": {}}
    for turn, (commit, checkout) in enumerate([*checkouts.items()] * options.repeats):
        out = scratch / f"{job}-{turn}"
        if options.again:
            run(checkout, JOBS[job], out.with_suffix(".first"), kept=True)
        if not (seconds := run(checkout, JOBS[job], out, kept=options.again)):
            print(f"{job}, {commit}: it gives no answer", flush=True)
            continue
        summary = read_json(out / "summary.json")
        print(f"{job}, {commit}: {seconds:.1f} s in all; {'; '.join(answers(job, summary))}", flush=True)
        times["in all"].setdefault(commit, []).append(seconds)
        if job in CASES:
            times["beyond imports"].setdefault(commit, []).append(summary["cases"][0]["launches"][0]["wall_s"])
    for name, by_commit in times.items():
        for commit, runs in by_commit.items():
            median, beside = statistics.median(runs), commit != "now" and "now" in by_commit
            ratio = f", {median / statistics.median(by_commit['now']):.1f} times now's" if beside else ""
            print(f"{job}, {commit}: {median:.1f} s {name}, the median of {len(runs)}{ratio}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", metavar="COMMIT")
    parser.add_argument("--again", action="store_true", help="time a second asking, with the predictions kept")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    options, machine = parser.parse_args(), survey()
    print(f"Measured on {machine.cores} cores of {machine.processor}, with {len(machine.gpus)} GPUs.", flush=True)
    with tempfile.TemporaryDirectory() as name:
        scratch, checkouts = Path(name), {"now": ROOT}
        if options.beside:
            checkouts[options.beside] = scratch / "earlier"
            subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, scratch / "earlier"], check=True)
            subprocess.run(["git", "checkout", "--quiet", options.beside], cwd=scratch / "earlier", check=True)
        for side, checkout in enumerate(checkouts.values()):
            run(checkout, _WARM_UP, scratch / f"warm-up-{side}")
        for job in options.only:
            race(job, checkouts, options, scratch)


if __name__ == "__main__":
    main()
