"""Reduces one finished trial to its figures."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal, cast, get_args

from shardbench.accuracy import ranges
from shardbench.analysis import holders, series, whole_job
from shardbench.analysis.findings import Evidence, findings, unknown_value_findings
from shardbench.analysis.job_findings import job_findings
from shardbench.analysis.memory_split import memory_split
from shardbench.analysis.remedies import lacking_bytes, remedies_for
from shardbench.analysis.statistics import known, worst
from shardbench.schema.declare import chosen
from shardbench.schema.records import (
    HELD_PARTS,
    PHASES,
    Effective,
    Ending,
    Held,
    Metrics,
    TrainerFacts,
    TrialRecords,
    phase_peak,
)
from shardbench.schema.results import Cause, TrialResult, part_of
from shardbench.schema.settings import Settings

_Curve = Literal["step", "memory/peak_allocated_bytes", "memory/peak_reserved_bytes", "host/rss_bytes"]
_CURVES: tuple[_Curve, ...] = get_args(_Curve)


def trial_result(trial: TrialRecords) -> TrialResult:
    assert trial.outcome
    settings, rows = trial.settings, series.rows(trial)
    steps = rows[: trial.steps_done]
    joined = [record for rank in trial.ranks for record in rank.joined]
    built = [record for rank in trial.ranks for record in rank.built]
    inspected = [record for rank in trial.ranks for record in rank.inspected]
    effective = inspected[0]["effective"].copy() if inspected else Effective()
    if effective:
        effective.setdefault("parameters", built[0]["parameters"])
        effective["optimizer_state_elements"] = [each["effective"]["optimizer_state_elements"] for each in inspected]
    for pipeline in trial.ranks[0].pipeline:
        effective["pipeline_parallel"] = len(pipeline["stages"])
        effective["stage_ranks"] = pipeline["stages"]
        effective["approximated"] = [name for name in effective.get("approximated", []) if not name.startswith("recv ")]
    if trial.outcome.trainer:
        effective["trainer"] = cast(TrainerFacts, trial.outcome.trainer)
    if held_back := trial.outcome.held_back:
        effective["held_back_files"] = held_back.get("files", [])
        effective["held_back_services"] = held_back.get("services", [])

    result = TrialResult(
        **part_of(trial.outcome, Ending),
        settings=settings,
        repeat=trial.repeat + 1,
        launch=trial.outcome.launch,
        wall_s=trial.outcome.wall_s,
        versions=joined[0]["versions"] if joined else {},
        hardware=joined[0]["hardware"] if joined else {},
        effective=effective,
        process_peak_bytes=worst(last.get("process_peak_bytes") for rank in trial.ranks for last in rank.finished),
        missing_counters=inspected[0].get("missing_counters", []) if inspected else [],
        compile_time_s=worst(step.get("compile_time_s") for rank in trial.ranks for step in rank.step),
        losses=[row["train/loss"] for row in steps],
        optimizer_steps=sum(row["train/optimizer_step_applied"] for row in steps),
        curve=list(map(_memory_of, steps[:: 1 + len(steps) // 200])),
    )
    skipping = settings.quirks.skip_optimizer_step
    timed = [row for row in steps if row["train/timed"] and (row["train/optimizer_step_applied"] or skipping)]
    if result.status == "ok":
        result = _diverged(result, timed, settings) or _over_limit(result, trial) or result
    result = whole_job.with_whole_job(result, trial)
    if result.status == "ok":
        counted = rows if settings.device == "cpu" else steps  # following tensors could move the allocator's peak
        result = _with_later_peaks(_with_memory(_with_speed(result, timed), [*built, *counted], trial), trial)
        alike = timed if settings.command else steps[:1]  # two scripts need not take their data in one order
        result = replace(result, tokens_per_step=round(statistics.fmean(row["train/tokens"] for row in alike)))
        for pipeline in trial.ranks[0].pipeline:
            result.curve[-1]["schedule"] = pipeline["schedule"]
        for draws in trial.ranks[0].draws:
            result = replace(result, step_time_draws=draws["factors"])
        result = _with_ranges(replace(result, job_time_s=whole_job.job_time_s(result, trial)), settings)
    if result.status == "oom":
        result = _at_failure(result, trial)
    own = [[step for step in rank.step if step["timed"]] for rank in trial.ranks]
    found = findings(Evidence(settings, result, steps, own, _repeated_loss(trial)))
    found += job_findings(result, trial) + unknown_value_findings(trial.outcome.unknown_values or [])
    return replace(result, findings=(built[0]["findings"] if built else []) + found)


def _memory_of(row: Metrics) -> Metrics:
    return cast(Metrics, {key: row.get(key) for key in _CURVES})


def _with_ranges(result: TrialResult, settings: Settings) -> TrialResult:
    doubt = ranges.uncertainty_of(settings, result.effective, result.step_time_split_s or {})
    if not doubt or not result.step_time_s or not result.peak_reserved_bytes:
        return result
    low, high = ranges.around(result.peak_reserved_bytes, doubt.reserved)
    reserved = max(round(low), result.peak_allocated_bytes or 0), round(high)
    seconds = ranges.around(result.step_time_s, doubt.step_time)
    return replace(
        result, step_time_s_interval=seconds, peak_reserved_bytes_interval=reserved, unchecked=doubt.unchecked
    )


def _at_failure(result: TrialResult, trial: TrialRecords) -> TrialResult:
    rank = trial.by_rank.get(result.rank or 0, trial.ranks[0])  # which has the failure of any rank of a script
    records: list[Held] = [*rank.failed, *(rank.inspected if result.out_of_memory == "limit" else [])]
    if records and "learning" in records[0]:
        result = replace(result, effective=records[0]["learning"] | result.effective)
    if not records or "holders" not in records[0]:
        return result
    if "trainer" in result.effective and "savable" in records[0]:  # a pass may have more, as with DPO's pairs
        records[0]["savable"]["samples"] = result.effective["trainer"]["per_device_train_batch_size"]
    held, leaks = records[0], any("leak" in report for report in whole_job.reports(trial).values())
    remedies = [] if leaks else remedies_for(held, trial.settings, result.phase, "trainer" in result.effective)
    result = replace(result, lacking_bytes=lacking_bytes(held, trial.settings, result.phase in ("forward", "backward")))
    result = replace(result, peak_holders=held["holders"], failed_allocation=held.get("allocation"), remedies=remedies)
    return result if rank.failed else _with_step_memory(result, rank.inspected[0])


def _with_step_memory(result: TrialResult, inspected: Metrics) -> TrialResult:
    """Attach the memory through one step to the curve, which the report gets and summary.json does not."""
    if not result.curve or "step_memory" not in inspected:
        return result
    return replace(result, curve=[*result.curve[:-1], result.curve[-1] | {"step_memory": inspected["step_memory"]}])


def _repeated_loss(trial: TrialRecords) -> float | None:
    loss_sum = series.total(rank.inspected[0].get("loss_sum") if rank.inspected else None for rank in trial.ranks)
    return loss_sum and loss_sum / trial.ranks[0].step[0]["loss_tokens"]


def _over_limit(result: TrialResult, trial: TrialRecords) -> TrialResult | None:
    """Mark a CPU trial as `oom` if it passed `memory_limit`, since no allocator enforces the limit on CPU."""
    settings = trial.settings
    limit = chosen(settings.memory_limit, math.inf)
    peak, rank, phase = max(
        (series.by_name(records.inspected[0]).get(phase_peak(phase), 0), rank, phase)
        for rank, records in enumerate(trial.ranks)
        for phase in PHASES
    )
    if settings.device != "cpu" or peak <= limit:
        return None
    reason = f"live tensors reached {peak / 2**20:,.1f} MiB, over the memory_limit of {limit / 2**20:,.1f} MiB"
    return replace(result, status="oom", reason=reason, rank=rank, phase=phase, out_of_memory="limit")


def _diverged(result: TrialResult, timed: list[Metrics], settings: Settings) -> TrialResult | None:
    """Mark a trial that did not train as `diverged`. Its figures would mislead: it may have no optimizer state."""
    excused = settings.virtual or settings.quirks.fp16_loss or settings.quirks.skip_optimizer_step
    if settings.command:  # whose loss may be hidden from us, or scaled
        excused = excused or not result.losses or result.losses[0] is None or result.losses[-1] is not None
    if None in result.losses and not excused:
        return replace(result, status="diverged", reason="the loss is not finite", step=result.losses.index(None))
    reason = "every timed gradient overflowed, so no timed optimizer step was applied"
    return None if timed else replace(result, status="diverged", reason=reason)


def _with_speed(result: TrialResult, timed: list[Metrics]) -> TrialResult:
    rows, times = list(map(series.by_name, timed)), [row["time/step_s"] for row in timed]
    seconds = statistics.median(times)

    def rate(of: Callable[[Metrics], float | None]) -> float | None:
        """A step's mean work divided by the median step time."""
        work = [per_s * row["time/step_s"] for row in timed if (per_s := of(row)) is not None]
        return statistics.fmean(work) / seconds if work else None

    def parts(names: Iterable[Any]) -> dict[Any, float]:
        """The time of each named part, scaled so that the parts add up to the median step time."""
        recorded = [name for name in names if f"time/{name}_s" in rows[0]]
        return {name: seconds / sum(times) * sum(row[f"time/{name}_s"] for row in rows) for name in recorded}

    return replace(
        result,
        step_time_s=seconds,
        step_time_range_s=(min(times), max(times)),
        tokens_per_s=rate(lambda row: row["throughput/tokens_per_s"]),
        positions_per_s=rate(lambda row: row["throughput/positions_per_s"]),
        samples_per_s=rate(lambda row: row["throughput/samples_per_s"]),
        model_tflops_per_rank=rate(lambda row: row["throughput/model_tflops_per_rank"]),
        utilisation_frac=rate(lambda row: row["throughput/utilisation_frac"]),
        step_time_split_s=parts(get_args(Cause)) or None,
        phase_times_s=parts(PHASES),
        kernel_time_s=timed[-1].get("time/kernels_s"),
    )


def _with_memory(result: TrialResult, rows: list[Metrics], trial: TrialRecords) -> TrialResult:
    allocated = max(known(row.get("memory/peak_allocated_bytes") for row in rows))
    reserved = worst(row.get("memory/peak_reserved_bytes") for row in rows)
    fullest = max(trial.ranks, key=lambda rank: rank.inspected[0]["memory/peak_allocated_bytes"])
    held, last = fullest.inspected[0].get("at_peak"), fullest.step[-1]
    used = last.get("gpu/memory_used_bytes")
    outside = None if used is None else max(0, used - last["memory/reserved_bytes"])
    split = memory_split(held, allocated, reserved, outside) if held else None
    peaks = [row for row in rows if row.get("memory/peak_allocated_bytes") == allocated]
    step = peaks[-1].get("step")  # which the record of set-up lacks
    found = holders.at_peak(fullest.inspected[0], split, step) if split else None
    return replace(
        _with_step_memory(result, fullest.inspected[0]),
        peak_holders=found,
        peak_in_setup=holders.is_in_setup(fullest.inspected[0], step) if found else None,
        peak_allocated_bytes=allocated,
        peak_reserved_bytes=reserved,
        peak_rss_bytes=worst(row.get("host/rss_bytes") for row in rows),
        peak_host_tensor_bytes=worst(row.get("host/peak_tensor_bytes") for row in rows),
        alloc_retries=worst(row.get("memory/alloc_retries") for row in rows),
        outside_allocator_bytes=outside,
        forward_peak_bytes=worst(series.by_name(row).get(phase_peak("forward")) for row in rows),
        memory_split_bytes=split,
    )


def _with_later_peaks(result: TrialResult, trial: TrialRecords) -> TrialResult:
    """Raise the peaks of the timed steps to those of any phase and any rank."""
    phases, split, timed_peak = result.phases or [], result.memory_split_bytes, result.peak_allocated_bytes or 0
    if not (trial.ranks[0].job or "optimizer_elements_by_rank" in result.effective):
        return result
    highest = max(phases, key=lambda phase: phase["peak_allocated_bytes"] or 0)
    allocated = max(timed_peak, highest["peak_allocated_bytes"] or 0)
    reserved = worst([result.peak_reserved_bytes, *(phase["peak_reserved_bytes"] for phase in phases)])
    result = replace(result, peak_allocated_bytes=allocated, peak_reserved_bytes=reserved)
    if trial.settings.virtual:
        result = replace(result, peak_host_tensor_bytes=worst(phase["peak_host_bytes"] for phase in phases))
    if split and reserved:
        split = replace(split, allocator_cache=reserved - allocated)
    if split and result.peak_holders and allocated > timed_peak:
        reported = [report.get("holders", []) for report in whole_job.reports(trial).values()]
        found = holders.of_a_later_peak([result.peak_holders, *reported], allocated, highest)
        parts: dict[str, Any] = {part: holders.total(found, part) for part in HELD_PARTS}
        split, result = replace(split, **parts), replace(result, peak_holders=found, peak_in_setup=False)
    return replace(result, memory_split_bytes=split)
