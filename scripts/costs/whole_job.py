"""Times the prediction of a Trainer job of 10,000 steps that evaluates and saves, and takes its memory here.

The Python that `--python` names must have examples/requirements.txt.
"""

import argparse
import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
JOB = "examples/trainer.py --bf16 --max_steps 10000 --eval_strategy steps --eval_steps 500 --save_steps 1000".split()


def memory_bytes(process: psutil.Process) -> int:
    """The memory of a process and all that it has started, with shared pages counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            total += each.memory_full_info().pss
    return total


def predict(checkout: Path, python: Path, gpus: int) -> None:
    launcher = ["accelerate", "launch", "--config_file", "examples/accelerate/fsdp.yaml", f"--num_processes={gpus}"]
    launcher += [f"--num_machines={gpus // 8}", "--main_process_ip=127.0.0.1", "--main_process_port=1"]
    with tempfile.TemporaryDirectory() as scratch:
        settings = ["device=virtual:h100-80gb", f"env={python}", "wandb.mode=disabled", "--out", f"{scratch}/run"]
        command = [str(checkout / "run_benchmark.sh"), *settings, "--", *launcher, *JOB]
        began, peak_bytes = time.monotonic(), 0
        process = psutil.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, memory_bytes(process))
            time.sleep(1)
        (case,) = json.loads(Path(scratch, "run", "summary.json").read_text())["cases"]
    print(f"{checkout} on {gpus} GPUs, measured: {time.monotonic() - began:.0f} s and {peak_bytes / 1e9:.1f} GB.")
    print(f"  {case['status']}, {[phase['name'] for phase in case.get('phases') or []]}, {case.get('coverage')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", type=Path, required=True)
    parser.add_argument("--baseline", type=Path, help="another checkout, which is timed on 8 GPUs first")
    options = parser.parse_args()
    if options.baseline:
        predict(options.baseline, options.python, 8)
    for gpus in (8, 512):
        predict(ROOT, options.python, gpus)


if __name__ == "__main__":
    main()
