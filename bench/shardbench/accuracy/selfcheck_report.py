"""The results of `selfcheck`: Markdown for a terminal or a bug report, and a file of runs for `validate`."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardbench.accuracy.ranges import Figure
from shardbench.accuracy.scoring import Row, figure_cells, score
from shardbench.report import units
from shardbench.schema.calibration import GpuFacts
from shardbench.schema.json_files import write_json
from shardbench.schema.presets import PRESETS
from shardbench.schema.results import Result
from shardbench.schema.settings import MODEL_CONFIG

_TITLES: dict[Figure, str] = {
    "step_time_s": "step",
    "peak_allocated_bytes": "allocated",
    "peak_reserved_bytes": "reserved",
}


@dataclass(frozen=True)
class CheckedCase:
    name: str
    settings: dict[str, Any]
    real: Result
    predicted: Result
    scored: Row


@dataclass(frozen=True)
class LossCheck:
    engines: list[str]
    steps: int
    largest_gap: float | None
    within_the_allowance: bool


@dataclass(frozen=True)
class Selfcheck:
    """The contents of selfcheck.json."""

    gpu: GpuFacts
    stand_in: bool  # a virtual GPU took the real one's place, so nothing was measured
    card: str  # the GPU model that the predictions are for
    card_matched: bool  # found by its name. Otherwise it is the nearest model, with this GPU's sizes
    cases: list[CheckedCase]
    losses: LossCheck | None


def _rows(case: CheckedCase) -> list[list[str]]:
    name = f"{case.name} ({'a script' if case.settings.get('command') else case.settings['engine']})"
    if not case.scored.errors:
        return [[name, "status", case.real.status, case.predicted.status, "", ""]]
    likely = units.between(case.predicted.step_time_s_interval, units.duration)
    step, *memory = ([title, *figure_cells(case.scored, figure).values()] for figure, title in _TITLES.items())
    real = {phase["name"]: phase["peak_allocated_bytes"] for phase in case.real.phases or []}
    for phase in case.predicted.phases or []:
        measured, predicted = real.get(phase["name"]), phase["peak_allocated_bytes"]
        if phase["name"] in ("evaluate", "save") and measured and predicted:
            error = f"{predicted / measured - 1:+.2%}"
            memory.append([f"allocated, {phase['name']}", units.size(measured), units.size(predicted), error])
    return [[name, *step, likely], *(["", *cells, ""] for cells in memory)]


def aligned_table(rows: list[list[str]]) -> list[str]:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled]


def _remark(name: str, which: str, side: Result) -> list[str]:
    return [] if side.status in ("ok", "oom") else [f"- {name}, {which}: {side.status}: {side.reason}"]


def _loss_sentence(losses: LossCheck | None) -> str:
    if not losses:
        return "Losses were not compared."
    engines = " and ".join(losses.engines)
    if losses.largest_gap is None:
        return f"The losses of {engines} could not be compared: see the logs in the losses folders."
    verdict = "within" if losses.within_the_allowance else "**beyond**"
    gap = f"differ by at most {losses.largest_gap:.2g} over {losses.steps} steps"
    return f"The losses of {engines} {gap}, which is {verdict} the allowance for a fair comparison."


def _cells_of_our_loop(case: CheckedCase, folder: Path) -> dict[str, Any]:
    settings, model = case.settings, case.settings["model"]
    if sizes := {
        key.removeprefix(MODEL_CONFIG): size for key, size in settings.items() if key.startswith(MODEL_CONFIG)
    }:
        (folder / "models").mkdir(exist_ok=True)
        config = PRESETS[model].config() | sizes | {"model_type": PRESETS[model].family}
        write_json(folder / "models" / f"{(model := f'selfcheck-{case.name}')}.json", config)
    return {
        "model": model,
        "engine": {"gemini": "colossalai"}.get(settings["engine"], settings["engine"]),
        "batch_per_gpu": settings["batch_size"],
        "seq_len": settings["seq_len"],
        "checkpointing": "full" if settings["activation_checkpointing"] else "none",
        "attention": case.real.effective.get("attention", settings["attention"]),
        "offload": settings["offload"],
        "optimizer": "adamw" if settings["optimizer_kernel"] == "torch" else "adamw_fused",
    }


def write_runs_file(folder: Path, check: Selfcheck) -> None:
    """Write the cases that trained as runs.csv. A stand-in measured nothing, so its rows have no results."""
    rows = []
    for case in (case for case in check.cases if case.real.status == "ok"):
        real, by_script = case.real, bool(case.settings.get("command"))
        row = {"id": case.name, "source": "selfcheck", "card": check.gpu.name.removeprefix("virtual "), "gpus": 1}
        row |= {"model": case.name} if by_script else _cells_of_our_loop(case, folder)
        row |= {"precision": case.settings["precision"], "torch": check.gpu.versions["torch"]}
        if not check.stand_in:
            row |= {"status": "ok", "step_time_s": real.step_time_s}
            row |= {
                f"peak_{name}_mib": getattr(real, f"peak_{name}_bytes") / 2**20 for name in ("allocated", "reserved")
            }
        rows.append(row)
    needed = ["id", "source", "model", "card", "gpus", "engine", "batch_per_gpu", "seq_len"]
    columns = dict.fromkeys([*needed, *(column for row in rows for column in row)])
    with (folder / "runs.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, columns)
        table.writeheader()
        table.writerows(rows)


def markdown(check: Selfcheck) -> str:
    gpu, real = check.gpu, "stand-in" if check.stand_in else "measured"
    lines = ["# shardbench selfcheck", ""]
    if check.stand_in:
        lines += [
            "**Nothing ran on a GPU.** The virtual GPU took the real one's place, so both sides are predicted.",
            "",
        ]
    versions = ", ".join(f"{name} {version}" for name, version in gpu.versions.items())
    card = f"virtual:{check.card}" + ("" if check.card_matched else ", the nearest card, with this one's sizes")
    lines += [f"- GPU: {gpu.name}, {gpu.memory_mib:,} MiB", f"- Software: {versions}", f"- Predicted for: {card}"]
    if others := {case.predicted.versions.get("torch") for case in check.cases} - {None, gpu.versions["torch"]}:
        lines.append(f"- Predicted with another torch: {', '.join(sorted(map(str, others)))}")
    header = ["case", "figure", real, "predicted", "error", "its interval"]
    lines += ["", *aligned_table([header, *(row for case in check.cases for row in _rows(case))]), ""]
    fits = score([case.scored for case in check.cases if case.real.status in ("ok", "oom")]).fit_or_oom
    lines.append(f"Fit or OOM agrees in {fits.hits} of {units.count(fits.of, 'case')} that gave both answers.")
    lines.append(_loss_sentence(check.losses))
    for case in check.cases:
        lines += _remark(case.name, real, case.real) + _remark(case.name, "predicted", case.predicted)
    return "\n".join(lines) + "\n"
