"""Expands a config and its overrides into the settings of each case."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from shardbench.config.commands import with_defaults
from shardbench.config.keys import KEYS, PRICE, Checked, check
from shardbench.config.sources import ConfigFile, parse_override, read_config
from shardbench.schema.common_settings import OF_CHECKPOINTING, OF_PIPELINES, VIRTUAL, idle_keys
from shardbench.schema.credentials import Masks
from shardbench.schema.declare import AUTO
from shardbench.schema.errors import BadInput, nearest
from shardbench.schema.facts import Machine
from shardbench.schema.presets import AUTO_PRESETS, CONFIG_KEYS, PRESETS
from shardbench.schema.settings import MODEL_CONFIG, VARS, Asked, Settings, SlurmSettings, WandbSettings

MAX_CASES = 10_000
_RUN_SECTIONS = ("wandb.", "slurm.")

Grid = dict[str, Checked]


@dataclass(frozen=True)
class Sweep:
    cases: list[Asked]
    wandb: WandbSettings
    slurm: SlurmSettings
    cases_if_no_gpu: list[Asked] = field(default_factory=list)
    given: frozenset[str] = frozenset()  # the keys that the user wrote
    from_file: tuple[str, ...] = ()  # as key=value: what the config changes, and the command line has left

    def say_implied(self, config: str, log: Console) -> None:
        """Tell the user which settings came from a config that they did not name."""
        if self.from_file:
            keys = " ".join(Masks.of_the_launch().words(self.from_file))
            log.print(f"No config was named, so these come from {config}: {keys}")

    def on(self, machine: Machine) -> list[Asked]:
        """With no GPU, the default run's CPU cases only show that the engines train alike, so one launch will do."""
        if machine.gpus or not self.cases_if_no_gpu:
            return self.cases
        return [replace(case, repeats=1) for case in self.cases] + self.cases_if_no_gpu


def load_sweep(config: Path | None, overrides: list[str], defaults: Iterable[str] = ()) -> Sweep:
    """Expand a sweep. Precedence, lowest first: the defaults, the file, a `cases:` entry, the command line."""
    file = read_config(config) if config else ConfigFile([], [])
    in_file = check(file.entries)
    base = check(map(parse_override, defaults)) | in_file
    entries, commanded = [check(case) for case in file.cases], check(map(parse_override, overrides))
    for entry in entries:
        if misplaced := next((key for key in entry if key.startswith(_RUN_SECTIONS)), None):
            raise BadInput(f"{entry[misplaced].where}: {misplaced} belongs to the whole run, not to one case.")

    grids = [base | entry | commanded for entry in entries or [{}]]
    wandb, slurm = (
        {key.removeprefix(prefix): given.values[0] for key, given in grids[0].items() if key.startswith(prefix)}
        for prefix in _RUN_SECTIONS
    )
    per_engine = [_split_by_engine(grid) for grid in grids]
    count = sum(math.prod(len(given.values) for given in grid.values()) for split in per_engine for grid in split)
    if count > MAX_CASES:
        raise BadInput(f"this sweep has {count:,} cases, and the limit is {MAX_CASES:,}.")

    cases = [case for grid, split in zip(grids, per_engine, strict=True) for case in _expand(grid, split)]
    used = {key for split in per_engine for grid in split for key in grid}
    for key, given in commanded.items():
        if key not in used and not key.startswith(_RUN_SECTIONS):
            raise BadInput(f"{given.where}: no case of this run uses that engine, so {key} would do nothing.")
    for key, given in (pair for grid in grids for pair in grid.items()):
        if (unused := _unused(key, cases)) and given.values != [KEYS[key].default if key in KEYS else None]:
            raise BadInput(f"{given.where}: {unused}, so {key} would do nothing.")
    written = frozenset(in_file).union(commanded, *entries)
    changed = [e for e in file.entries if e.key in KEYS and in_file[e.key].values != [KEYS[e.key].default]]
    from_file = tuple(f"{e.key}={','.join(v.text for v in e.values)}" for e in changed if e.key not in commanded)
    masks = Masks(case.flat() for case in cases)
    cases = [Settings.from_flat(masks.settings(case.flat())) for case in cases]
    masks.keep_for_the_launch()
    return Sweep(cases, WandbSettings(**wandb), SlurmSettings(**slurm), given=written, from_file=from_file)


def _unused(key: str, cases: list[Asked]) -> str | None:
    if key.startswith("lora.") and all(case.adapter != "lora" for case in cases):
        return "no case has adapter=lora"
    if key.startswith("fp8.") and all(case.precision != "fp8" for case in cases):
        return "no case has precision=fp8"
    if key in OF_PIPELINES and not any(case.pipeline_parallel > 1 or case.command for case in cases):
        return "no case has a pipeline_parallel above 1"
    if key in OF_CHECKPOINTING and not any(case.activation_checkpointing or case.command for case in cases):
        return "no case has activation_checkpointing=true"
    if key.partition(".")[0] == PRICE and all(case.train_tokens == AUTO and not case.command for case in cases):
        return "no train_tokens is given"
    if key.startswith(f"{PRICE}.") and all(case.price_per_gpu_hour == AUTO for case in cases):
        return f"no case has device={VIRTUAL}{key.partition('.')[2]}"
    return None


def _for_one_case(values: dict[str, Any]) -> dict[str, Any]:
    """Pick the price of the case's own GPU, and drop the swept values that only other cases use."""
    card = values.get("device", "").removeprefix(VIRTUAL)
    own = {PRICE: values[f"{PRICE}.{card}"]} if f"{PRICE}.{card}" in values else {}
    idle = idle_keys(values)
    return {key: value for key, value in values.items() if not key.startswith((f"{PRICE}.", *idle))} | own


def _split_by_engine(grid: Grid) -> list[Grid]:
    """One grid for each engine, so that an engine's options sweep only its own cases."""
    if "command" in grid and "engine" not in grid:
        return [{key: given for key, given in grid.items() if not key.startswith(_RUN_SECTIONS)}]
    engines = grid.get("engine", Checked([Settings.engine], "the defaults"))

    def concerns(key: str, engine: str) -> bool:
        sections = MODEL_CONFIG, VARS, "quirks.", "lora.", "fp8.", f"{PRICE}.", f"{engine}."
        return "." not in key or key.startswith(sections)

    return [
        {key: given for key, given in grid.items() if concerns(key, engine)}
        | {"engine": Checked([engine], engines.where)}
        for engine in engines.values
    ]


def _expand(whole: Grid, split: list[Grid]) -> list[Asked]:
    """Every combination of a grid. The engine varies fastest, so that cases to be compared are neighbours."""
    ordered: list[tuple[tuple[int, ...], Asked]] = []
    for grid in split:
        for picks in itertools.product(*(enumerate(given.values) for given in grid.values())):
            chosen = dict(zip(grid, picks, strict=True))
            place = tuple(chosen[key][0] for key in whole if all(key in other for other in split))
            values = _for_one_case({key: value for key, (_, value) in chosen.items()})
            values = with_defaults(values, {key: given.where for key, given in grid.items()})
            _check_together(values, grid)
            ordered.append((place, Settings.from_flat(values)))
    return [settings for _, settings in sorted(ordered, key=lambda pair: pair[0])]


def _check_together(values: dict[str, Any], grid: Grid) -> None:
    if values.get("global_batch_size", AUTO) != AUTO and "grad_accumulation" in values:
        where = grid["grad_accumulation"].where
        raise BadInput(f"{where}: grad_accumulation follows from global_batch_size, so give only one of them.")
    model = values.get("model", Settings.model)
    preset = PRESETS.get(AUTO_PRESETS.get(model, [model])[0])
    if preset is None or "command" in values:
        return
    if values.get("pretrained") and preset.hub_id is None:
        published = [name for name, other in PRESETS.items() if other.hub_id and other.family == preset.family]
        where = grid["pretrained"].where
        raise BadInput(f"{where}: {model} has no pretrained weights. These do: {', '.join(published)}.")
    known = [MODEL_CONFIG + key for key in CONFIG_KEYS[preset.family]]
    for key in values:
        if key.startswith(MODEL_CONFIG) and key not in known:
            raise BadInput(f"{grid[key].where}: {model} has no {key}. Did you mean '{nearest(key, known)}'?")
