"""Times this machine's GPUs, and adds a GPU model with their rates to cards.yaml.

Like `selfcheck`, it needs the standard library alone.
"""

import argparse
import json
import os
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path

from shardbench.accuracy import standalone
from shardbench.accuracy.fit_rates import calibrated
from shardbench.accuracy.selfcheck_report import aligned_table
from shardbench.launch.bare import BareLauncher
from shardbench.report.units import short_path
from shardbench.schema.calibration import Timings
from shardbench.schema.common_settings import VIRTUAL
from shardbench.schema.declare import AUTO
from shardbench.schema.errors import BadInput, check_among
from shardbench.schema.json_files import write_text
from shardbench.schema.paths import cards_file
from virtual_gpu.costs.cards import virtual_cards

_LIMIT_S = 600


def _options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("shardbench calibrate", description=__doc__.partition("\n")[0])
    parser.add_argument("--name", default="mine", help="the name of the new GPU model")
    parser.add_argument("--like", metavar="GPU", help="the GPU model that gives what cannot be timed here")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the file to add it to, by default your cards.yaml")
    parser.add_argument("--env", "--python", default=AUTO, help="one of our environments, or a Python that has torch")
    parser.add_argument("--device", default="cuda", help="virtual:GPU takes the real one's place, to try the command")
    return parser.parse_args([re.sub("^(env|device)=", r"--\1=", word) for word in arguments])


def _check_free(name: str, path: Path) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", name):
        raise BadInput(f"a GPU model's name has lower-case letters, digits, dots and dashes, unlike '{name}'.")
    earlier = path.read_text("utf-8") if path.exists() else ""
    if name in virtual_cards() or re.search(rf"(?im)(^|[{{,] *)[\"']?{re.escape(name)}[\"']? *:", earlier):
        raise BadInput(f"there is a GPU model '{name}' already. Choose another with --name.")
    if re.match(r"(\s*#.*\n)*\s*\{", earlier):
        raise BadInput(f"{path} is one mapping in braces, which cannot be added to. Choose another file with --out.")


def _calibrate(options: argparse.Namespace) -> bool:
    path, built_in, device = options.out or cards_file(), virtual_cards(), options.device.lower()
    _check_free(options.name, path)
    if os.environ.get("SHARDBENCH_CARDS") and not options.out and not path.exists():
        _write(path, "")  # or reading the GPU models would refuse a file that is missing
    if options.like:
        check_among("GPU model", options.like, built_in)
    stand_in = standalone.stand_in_for(device, standalone.known_cards())
    launcher = BareLauncher(standalone.python_to_use(device, options.env), stand_in)
    gpu = launcher.facts()
    print(f"Timing {gpu.count} x {gpu.name}, for a minute or two.", file=sys.stderr, flush=True)
    timed = Timings(**launcher.ask("calibrate", gpu.count, _LIMIT_S))

    like = options.like or standalone.card_name(built_in, gpu)
    card = replace(calibrated(built_in[like], gpu, timed), matches="(?!)" if stand_in else f"^{re.escape(gpu.name)}$")
    before, after = asdict(built_in[like]), asdict(card)
    after = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in after.items()}
    entry = {"like": like} | {key: value for key, value in after.items() if value != before[key] or key == "title"}
    if standalone.has("yaml", "pydantic"):
        from shardbench.config.cards import checked_card

        checked_card(options.name, entry, built_in, "these timings give no usable GPU model")

    origin = f"Predicted on {device} in a real GPU's place" if stand_in else "Measured"
    origin += f", by calibrate, on {gpu.count} x {gpu.name} with torch {gpu.versions['torch']}."
    rows = [[key, f"{before[key]:,g}", f"{after[key]:,g}"] for key in entry if not isinstance(entry[key], str)]
    print(origin, "", *aligned_table([["field", like, options.name], *rows]), sep="\n")
    _add(path, options.name, entry, origin)
    untimed = "network" if timed.all_gather_s else "links between GPUs and the network"
    named = "" if path == cards_file() else f"SHARDBENCH_CARDS={short_path(path)} and "
    print(f"\nThe {untimed} could not be timed here, so those of the {like} are used.")
    print(f"A node is taken to hold {card.gpus_per_node} of these GPUs. If yours differ, add gpus_per_node.")
    print(f"Added to {short_path(path)}. Predict for it with {named}device={VIRTUAL}{options.name}.")
    return True


def _add(path: Path, name: str, entry: dict[str, object], origin: str) -> None:
    """Append a GPU model, and keep the file's own text. JSON's values are also YAML's."""
    earlier = path.read_text("utf-8").rstrip() if path.exists() else ""
    fields = "".join(f"  {key}: {json.dumps(value)}\n" for key, value in entry.items())
    _write(path, f"{earlier}\n\n# {origin}\n{json.dumps(name)}:\n{fields}".lstrip("\n"))


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path.resolve(), text)  # a link stays one
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}.") from error


def main(arguments: list[str]) -> int:
    return standalone.exit_status(lambda: _calibrate(_options(arguments)))
