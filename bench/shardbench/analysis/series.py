"""Merges the ranks' records into one row of metrics per step."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from shardbench.analysis.statistics import known, worst
from shardbench.schema.records import Metrics, Step, TrialRecords
from virtual_gpu.costs.cards import peak_tflops

_PER_RANK = ("time/", "memory/", "gpu/", "host/", "gemini/")
_MOST_RANKS_SHOWN = 16


def by_name(record: Metrics) -> dict[str, Any]:
    """A record as a plain dict, for metrics whose names are built at run time."""
    return cast(dict[str, Any], record)


def total(values: Iterable[float | None]) -> float | None:
    """The sum, or None if any part is unknown or was not finite."""
    parts = list(values)
    return None if None in parts else math.fsum(known(parts))


def _merged(trial: TrialRecords, records: Sequence[Metrics], step: int, more: Mapping[str, object]) -> Metrics:
    """One row with each counter's worst value over the ranks, and the first few ranks' own values."""
    ranks = list(map(by_name, records))
    row = {key: worst(record.get(key) for record in ranks) for key in ranks[0] if "/" in key}
    for rank, record in zip(trial.by_rank, ranks[:_MOST_RANKS_SHOWN], strict=False):
        row |= {f"rank{rank}/{key.replace('/', '_')}": record[key] for key in record if key.startswith(_PER_RANK)}
    return cast(Metrics, {**row, "step": step, **more})


def _step_row(trial: TrialRecords, step: int) -> Metrics:
    settings, first = trial.settings, trial.ranks[0]
    ranks, sharing = [rank.step[step] for rank in trial.ranks], 1
    for pipeline in first.pipeline:
        ranks = [cast(Step, {**record, **pipeline["step_times"][step]}) for record in ranks]
        sharing = pipeline["sharing"]
    slowest = max(ranks, key=lambda record: record["time/step_s"])
    seconds = slowest["time/step_s"]
    # The virtual rank stands for all, and the ranks of one data-parallel group have the same tokens.
    tokens = sum(record["tokens"] for record in ranks) * settings.layout.data // len(ranks) // sharing
    positions = sum(record["positions"] for record in ranks) * settings.layout.data // len(ranks) // sharing
    samples = sum(record.get("samples", 0) for record in ranks) * settings.layout.data / len(ranks) / sharing
    loss_sum, squares = total(r["loss_sum"] for r in ranks), total(r["grad_norm_squared"] for r in ranks)
    applied = any(record["applied"] for record in ranks)

    flops = first.built[0]["flops_per_sample"]
    tflops = flops and flops * settings.samples_per_step / settings.layout.ranks / seconds / 1e12
    peak = None if settings.precision == "fp32" else peak_tflops(first.joined[0]["hardware"]["device_name"])
    times = {key: value for key, value in by_name(slowest).items() if key.startswith("time/")}  # so that phases add up
    derived: Metrics = {
        "train/timed": int(slowest["timed"]),
        "train/loss": None if loss_sum is None else loss_sum / slowest["loss_tokens"],
        "train/grad_norm": math.sqrt(max(squares, 0)) if applied and squares is not None else None,
        "train/loss_scale": slowest["loss_scale"],
        "train/optimizer_step_applied": int(applied),
        "train/tokens": tokens,
        "train/positions": positions,
        "train/padding_frac": 1 - tokens / positions,
        "throughput/tokens_per_s": tokens / seconds,
        "throughput/positions_per_s": positions / seconds,
        "throughput/samples_per_s": (samples or settings.samples_per_step) / seconds,
        "throughput/model_tflops_per_rank": tflops,
        "throughput/utilisation_frac": tflops / peak if tflops and peak else None,
    }
    return _merged(trial, ranks, step, {**times, **derived})


def rows(trial: TrialRecords, start: int = 0) -> list[Metrics]:
    """The steps from `start` that every rank has done, then the inspection step, which has memory counters only."""
    found = [_step_row(trial, step) for step in range(start, trial.steps_done)]
    if all(rank.inspected for rank in trial.ranks) and start <= trial.steps_done:
        found.append(_merged(trial, [rank.inspected[0] for rank in trial.ranks], trial.steps_done, {}))
    return found
