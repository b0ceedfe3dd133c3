"""Combines trials into cases, and cases into the summary of a run."""

import statistics
from dataclasses import fields, replace
from typing import Any, cast

from shardbench.analysis import break_even, offloading, scaling
from shardbench.analysis.comparisons import comparisons, comparisons_of_answers
from shardbench.analysis.findings import over_launches
from shardbench.analysis.statistics import known, mean_interval
from shardbench.analysis.training_cost import training_cost
from shardbench.schema import results
from shardbench.schema.records import StoredCase
from shardbench.schema.results import CaseName, CaseResult, Figures, Launch, OkTrial, Result, TrialResult, part_of
from shardbench.schema.searches import Searches


def case_results(stored: list[StoredCase], trials: dict[str, list[TrialResult]]) -> list[CaseResult]:
    shared: dict[tuple[str, str], set[int]] = {}  # the rounds that every case of a model has trained in
    for case in stored:
        if rounds := {trial.repeat for trial in trials[case.id] if results.trained(trial)}:
            model = case.settings.source, case.settings.model
            shared[model] = shared.get(model, rounds) & rounds
    cases = {
        case.id: _case(case, trials[case.id], shared.get((case.settings.source, case.settings.model), set()))
        for case in stored
        if case.refusal or trials[case.id]
    }
    ok = list(filter(results.is_ok, cases.values()))
    for case_id, finding in [*scaling.findings(ok), *offloading.findings(ok), *break_even.findings([*cases.values()])]:
        cases[case_id].findings.append(finding)
    return list(cases.values())


def summarise(
    run: results.RunInfo, cases: list[CaseResult], found: Searches, unfinished: list[str], warnings: list[str]
) -> results.Summary:
    """Compare the cases and build the summary. Only `ok` cases are compared, so one that diverged never ranks."""
    ok = list(filter(results.is_ok, cases))
    pairs = comparisons_of_answers(ok, found) if found.searches or found.plan else comparisons(ok)
    swept = [] if found.plan else ok  # a plan's choices are alike only by chance
    sweeps = scaling.scaling(swept), offloading.offloading(swept)
    answers = *sweeps, found.searches, found.plan
    splits = break_even.break_even([] if found.plan or found.searches else cases)
    return results.Summary(results.FORMAT, run, unfinished, warnings, cases, pairs, *answers, break_even=splits)


def _case(stored: StoredCase, trials: list[TrialResult], shared_rounds: set[int]) -> CaseResult:
    """Combine a case's trials. Added rounds that some rivals skipped are left out, or drift would rank the rows."""
    every_ok, planned = list(filter(results.trained, trials)), stored.settings.repeats
    ok = [trial for trial in every_ok if trial.repeat <= planned or trial.repeat in shared_rounds] or every_ok
    failure = next((trial for trial in trials if trial.status != "ok"), None)
    if not trials:
        result = Result(status="unsupported", reason=stored.refusal)
    elif failure and (failure.repeat <= planned or not ok):
        result = failure
    else:
        result = replace(_over_trials(ok), findings=over_launches(every_ok, stored.settings, failure))
    settings = next((trial.settings for trial in trials if trial.settings), stored.settings)
    name = CaseName(stored.id, stored.label, stored.variant, settings, settings.source)
    launches = [Launch(**part_of(trial, Launch)) for trial in trials]
    case = CaseResult(**vars(name), **part_of(result, Result), launches=launches)
    if not results.is_ok(case):
        return case
    interval = mean_interval([trial.tokens_per_s for trial in ok])
    padding = max(0.0, round(1 - case.tokens_per_s / (case.positions_per_s or case.tokens_per_s), 6))
    derived: dict[str, Any] = {
        "padding_frac": padding,
        **training_cost(settings, case.tokens_per_s, case.job_time_s)._asdict(),
    }
    derived |= {"tokens_per_s_interval": interval, "offload_device_bytes": offloading.held(case)}
    return replace(cast(CaseResult, case), **derived)


def _over_trials(trials: list[OkTrial]) -> Result:
    """Take the worst of each counter, and geometric means of the rest so that rates and step time stay inverse."""
    figures: dict[str, Any] = {}
    for figure in fields(Figures):
        values = known(getattr(trial, figure.name) for trial in trials)
        is_counter = figure.type == int | None
        figures[figure.name] = (max if is_counter else statistics.geometric_mean)(values) if values else None
    result = Result(**part_of(trials[0], Result) | figures)

    fullest = max(trials, key=lambda trial: trial.peak_allocated_bytes)
    result = replace(result, peak_holders=fullest.peak_holders, peak_in_setup=fullest.peak_in_setup)
    split = fullest.memory_split_bytes
    if split and result.peak_reserved_bytes and result.peak_allocated_bytes:  # which may be two trials'
        split = replace(split, allocator_cache=result.peak_reserved_bytes - result.peak_allocated_bytes)
    times = [trial.step_time_s for trial in trials]
    scale = statistics.geometric_mean(times) / sum(times)
    phases = {name: scale * sum(trial.phase_times_s[name] for trial in trials) for name in trials[0].phase_times_s}
    return replace(result, memory_split_bytes=split, phase_times_s=phases)
