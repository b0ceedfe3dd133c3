"""Predicts runs that have been measured on real GPUs, and sets the two side by side."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from shardbench.analysis.study_2023 import MEASURED
from shardbench.analysis.validation import Pair, spreads
from shardbench.app.results import load_summary
from shardbench.app.run import Destination, open_run
from shardbench.config.cards import device_like, on_card
from shardbench.config.sweep import load_sweep
from shardbench.report.console import short_path
from shardbench.report.validation import print_validation
from shardbench.schema.errors import BadInput, check_among
from shardbench.schema.json_files import write_json
from shardbench.schema.naming import swept_keys
from shardbench.schema.paths import bundled
from shardbench.schema.results import Result
from shardbench.schema.scoreboard import FIGURES
from shardbench.schema.settings import Asked, WandbSettings

Measurement = tuple[str, Asked, Result]  # its name, how to predict it, and its figures


def of_the_study(series: list[str], steps: int | None = None) -> list[Measurement]:
    measurements: list[Measurement] = []
    for name in dict.fromkeys(series or MEASURED):
        check_among("series", name, MEASURED)
        (settings,) = load_sweep(bundled(f"cfg/study-2023/{name}.yaml"), []).cases
        settings = replace(settings, steps=steps - settings.warmup_steps) if steps else settings
        for batch_size, used, reserved, retries, seconds in MEASURED[name]:
            figures = Result(status="ok", alloc_retries=retries, step_time_s=seconds)
            figures = replace(figures, peak_allocated_bytes=round(used * 2**20), peak_reserved_bytes=reserved * 2**20)
            measurements.append((f"{name} {batch_size}", replace(settings, batch_size=batch_size), figures))
    return measurements


def of_a_run(folder: Path) -> list[Measurement]:
    measurements: list[Measurement] = []
    for case in load_summary(folder).cases:
        if case.settings.device == "cuda" and case.status in ("ok", "oom") and case.hardware:
            device = device_like(gpu := case.hardware["device_name"])
            if device is None:
                raise BadInput(f"no virtual card matches the {gpu}. docs/virtual-gpu.md says how to add one.")
            measurements.append((case.label, replace(on_card(case.settings, device), launch="auto"), case))
    if not measurements:
        raise BadInput(f"{folder} has no case that ran on a real GPU, so there is nothing to check against.")
    return measurements


def _scored(result: Result) -> dict[str, Any]:
    return {key: getattr(result, key) for key in ("status", *FIGURES)}


def validate(measurements: list[Measurement], to: Destination, console: Console) -> bool:
    """Returns whether every prediction gave an answer."""
    asked = [settings for _, settings, _ in measurements]
    with open_run(asked, {"validate": True}, WandbSettings(mode="disabled"), to) as opened:
        cases = opened.resolve(asked)
        opened.take_folder()
        ids = opened.set_cases(cases, [key for key in swept_keys(asked) if key in ("env", "batch_size", "alloc_conf")])
        with opened.reporting():
            opened.run_cases()
    run = opened.finished
    by_id = {case.id: case for case in run.summary.cases}
    pairs = [Pair(name, figures, by_id[case_id]) for (name, _, figures), case_id in zip(measurements, ids, strict=True)]
    spread = spreads(pairs)
    rows = [
        {"name": pair.name, "id": pair.predicted.id, "errors": {key: pair.error(key) for key in spread}}
        | {"measured": _scored(pair.measured), "predicted": _scored(pair.predicted)}
        for pair in pairs
    ]
    write_json(run.folder.path / "validation.json", {"cases": rows, "errors": spread})
    print_validation(pairs, console)
    console.print(f"\nResults: {short_path(run.folder.path)}")
    return not run.summary.has_failures
