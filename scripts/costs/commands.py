"""What the commands cost: help, refusing oversized configs, and `report` and `publish` as a run grows."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import shardbench
from shardbench.schema.json_files import read_json, write_json
from shardbench.schema.paths import own_command

OVERSIZED = {
    "size": "#" * 10**7,
    "nesting": "a: " + "[" * 200_000,
    "aliases": "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 20}]}}\n" for n in range(9)),
    "values": "seed: [" + "1," * 100_000 + "]",
    "cases": "cases:\n" + "- {seed: [1, 2]}\n" * 10_000,
}


def cost(*arguments: object, status: int = 0) -> tuple[float, float]:
    """Seconds, and the peak resident GiB of the largest process."""
    began, quiet = time.monotonic(), subprocess.DEVNULL
    variables = os.environ | {"WANDB_MODE": "offline"}
    process = subprocess.Popen([*own_command(), *map(str, arguments)], env=variables, stdout=quiet, stderr=quiet)
    _, ended, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ended) != status:
        sys.exit(f"{arguments} ended with {os.waitstatus_to_exitcode(ended)}")
    return time.monotonic() - began, usage.ru_maxrss / 2**20


def grown(run: Path, count: int, out: Path) -> Path:
    """A run folder of `count` cases: the real run's, over and over under other seeds."""
    stored = read_json(run / "run.json")
    cases = []
    for number in range(count):
        seed, place = divmod(number, len(stored["cases"]))
        case = stored["cases"][place]
        own = {"id": f"{case['id']}_seed-{seed}", "variant": case["variant"] | {"seed": str(seed)}}
        cases.append(case | own | {"settings": case["settings"] | {"seed": seed}})
        shutil.copytree(run / "trials" / case["id"], out / "trials" / cases[-1]["id"])
    write_json(out / "run.json", stored | {"cases": cases})
    return out


def main() -> None:
    for word, status in (("--help", 0), ("--dry-run", 0), ("modle=gpt2", 2)):
        print(f"{word}: {statistics.median(cost(word, status=status)[0] for _ in range(11)):.2f} s", flush=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for kind, text in OVERSIZED.items():
            (scratch / "big.yaml").write_text(text)
            print(f"Refusing a config for its {kind}: {cost(scratch / 'big.yaml', status=2)[0]:.2f} s", flush=True)
        real = shardbench.run(None, {"repeats": 1, "wandb.mode": "disabled"}, scratch / "real", quiet=True).folder
        for count in (100, 1000):
            folder = grown(real, count, scratch / str(count))
            for command in sys.argv[1:] or ("report", "publish"):
                seconds, gib = cost(command, folder)
                print(f"{command} of {count} cases: {seconds:.1f} s, {gib:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
