"""What was seen of a job, and what was not."""

import itertools

from shardbench.report import units
from shardbench.schema.results import CaseResult, Coverage

PHASE_NAMES = {"setup": "set-up", "train": "training", "evaluate": "evaluation", "save": "saving"}


def rank_names(ranks: list[int]) -> str:
    """`rank 3`, or `ranks 0, 2-7`."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    names = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"rank{'s' * (len(ranks) > 1)} {units.first_few(names, 4)}"


def _listed(words: list[str], last: str) -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if words[1:] else words[0]


def _steps(coverage: Coverage, is_ours: bool) -> str:
    done = coverage.steps_run + coverage.steps_skipped
    of_all = f"{done:,} of {coverage.planned_steps:,} steps" if coverage.planned_steps else units.count(done, "step")
    steps = f"all {done:,} steps" if coverage.reached_end and not is_ours and done > 1 else of_all
    return (
        f"{steps} ({coverage.steps_skipped:,} skipped as repeats)" if coverage.steps_skipped and not is_ours else steps
    )


def coverage_line(case: CaseResult) -> str | None:
    if case.status != "ok" or not (coverage := case.coverage):
        return None
    ranks, is_ours = case.settings.layout.ranks, not case.settings.command
    seen = [phase["name"] for phase in case.phases or [] if phase["name"] not in coverage.phases_not_seen]
    some = _listed([str(rank) for rank in coverage.ranks_run], "and")
    on = f", on rank{'s' * (len(coverage.ranks_run) > 1)} {some} of {ranks}"
    on = on if len(coverage.ranks_run) < ranks else ", on every rank" if ranks > 1 else ""
    line = f"Covered: {_listed([PHASE_NAMES[name] for name in seen], 'and')}, {_steps(coverage, is_ours)}{on}."
    if is_ours:
        return f"{line} The built-in loop does not evaluate or save."
    if not coverage.reached_end:
        unseen = ["later steps", *(PHASE_NAMES[name] for name in coverage.phases_not_seen)]
        return f"{line} Not covered: {_listed(unseen, 'and')}, because {coverage.stopped_because}."
    if any(finding["code"] == "unknown_value_used" for finding in case.findings):
        return f"{line} A real job may be longer, since the script acts on a made-up value."
    return line


def peak_place(case: CaseResult) -> str:
    """Where the peak is, if that is not in training or not on every rank."""
    phase = max(case.phases or [], key=lambda each: each["peak_allocated_bytes"] or 0, default=None)
    sets = sorted(case.ranks or [], key=lambda each: each.peak_allocated_bytes or 0)
    during = f", in {PHASE_NAMES[phase['name']]}" if phase and phase["name"] in ("evaluate", "save") else ""
    return during + (f", on {rank_names(sets[-1].ranks)}" if len(sets) > 1 else "")


def job_time_line(case: CaseResult) -> str | None:
    if not (case.job_time_s and case.coverage):
        return None
    left_out = ["imports", "data loading", "disk writes"] + ["later evaluations or saves"] * (
        not case.coverage.reached_end
    )
    time = units.duration(case.job_time_s) if case.job_time_s < 60 else units.hours(case.job_time_s)
    return f"The whole job is predicted to take {time}, not counting {_listed(left_out, 'and')}."
