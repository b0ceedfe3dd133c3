"""What was seen of a job beyond its timed steps on rank 0: its phases, its ranks, and the memory of its hosts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from shardbench.analysis.statistics import worst
from shardbench.schema.declare import chosen
from shardbench.schema.records import (
    JOB_PHASES,
    Job,
    JobPhase,
    Metrics,
    PhasePeak,
    RankRecords,
    RankReport,
    TrialRecords,
)
from shardbench.schema.results import Coverage, RankPeaks, Result, TrialResult

_GIB = 2**30
_ALIKE = 1.01  # ranks whose peaks are within this factor are shown as one set


def last_job_record(trial: TrialRecords) -> Job:
    return trial.ranks[0].job[-1] if trial.ranks[0].job else Job()


def _phase_of(name: JobPhase, rows: list[Metrics]) -> PhasePeak:
    fullest = max(rows, key=lambda row: row.get("memory/peak_allocated_bytes") or 0)
    return PhasePeak(
        name=name,
        step=fullest.get("step"),
        peak_allocated_bytes=fullest.get("memory/peak_allocated_bytes"),
        peak_reserved_bytes=worst(row.get("memory/peak_reserved_bytes") for row in rows),
        peak_host_bytes=worst(row.get("host/peak_tensor_bytes", row.get("host/rss_bytes")) for row in rows),
    )


def _report_of(rank: RankRecords) -> RankReport:
    """A command's rank has made its own. Our loop has only set-up and training, whose peaks are in its records."""
    if not rank.job:
        parts: dict[JobPhase, list[Metrics]] = {"setup": [*rank.built], "train": [*rank.step]}
        phases = [_phase_of(name, rows) for name, rows in parts.items() if rows]
    else:
        phases = rank.job[-1]["phases"]
    traced = rank.inspected[0].get("memory/peak_allocated_bytes") if rank.inspected else None  # all that a CPU has
    phases = [
        phase | {"peak_allocated_bytes": phase["peak_allocated_bytes"] or traced} if phase["name"] == "train" else phase
        for phase in phases
    ]
    return (rank.job[-1] if rank.job else RankReport()) | {"phases": phases}


def reports(trial: TrialRecords) -> dict[int, RankReport]:
    """By rank, for each that ran and was not dropped."""
    others = {int(rank): report for rank, report in last_job_record(trial).get("other_ranks", {}).items()}
    every = {rank: _report_of(records) for rank, records in trial.by_rank.items()} | others
    for rank in trial.by_rank if trial.settings.virtual else ():
        every[rank] |= {"is_a_stage": True}
    return {rank: report for rank, report in every.items() if report.get("phases") and "dropped" not in report}


def _with_uneven_shares(ran: dict[int, RankReport], trial: TrialRecords) -> dict[int, RankReport]:
    """Where our loop's ranks differ only in their share of the optimizer's state, the others follow from rank 0."""
    inspected = trial.ranks[0].inspected
    shares = inspected[0]["effective"].get("optimizer_elements_by_rank") if inspected else None
    if not (shares and shares[0] and (at_peak := inspected[0]["at_peak"])):
        return ran

    def with_share(phase: PhasePeak, share: int) -> PhasePeak:
        more = round(at_peak["optimizer_state_bytes"] * (share / shares[0] - 1)) if phase["name"] == "train" else 0
        allocated, reserved = phase["peak_allocated_bytes"] or 0, phase["peak_reserved_bytes"] or 0
        return phase | {"peak_allocated_bytes": allocated + more, "peak_reserved_bytes": reserved + more}

    return {
        rank: {"phases": [with_share(each, share) for each in ran[0]["phases"]]} for rank, share in enumerate(shares)
    }


def _stand_ins(ran: dict[int, RankReport], ranks: int) -> list[int]:
    """For each rank of the job, the one that ran and behaves as it does: its stage's, or else the last."""
    stages = sorted(rank for rank, report in ran.items() if report.get("is_a_stage") or not rank)
    last = max(ran)

    def stand_in(rank: int) -> int:
        return stages[rank // stages[1] % len(stages)] if len(stages) > 1 else last

    return [rank if rank in ran else stand_in(rank) for rank in range(ranks)]


def _peaks(report: RankReport) -> tuple[int | None, int | None]:
    phases = report["phases"]
    return worst(p["peak_allocated_bytes"] for p in phases), worst(p["peak_reserved_bytes"] for p in phases)


def _rank_sets(ran: dict[int, RankReport], stand_ins: list[int]) -> list[RankPeaks]:
    sets: list[RankPeaks] = []
    stood_for = defaultdict[int, list[int]](list)
    for member, stand_in in enumerate(stand_ins):
        stood_for[stand_in].append(member)
    for rank, report in sorted(ran.items()):
        (allocated, reserved), members = _peaks(report), stood_for[rank]
        for place, known in enumerate(sets):
            low, high = sorted((allocated or 0, known.peak_allocated_bytes or 0))
            if high <= _ALIKE * low:
                peaks = worst([allocated, known.peak_allocated_bytes]), worst([reserved, known.peak_reserved_bytes])
                sets[place] = RankPeaks(sorted(known.ranks + members), *peaks)
                break
        else:
            sets.append(RankPeaks(members, allocated, reserved))
    return sets


def _phases(ran: dict[int, RankReport]) -> Iterator[PhasePeak]:
    """Each phase with the worst rank's peaks."""
    for name in JOB_PHASES:
        if own := [phase for report in ran.values() for phase in report["phases"] if phase["name"] == name]:
            yield max(own, key=lambda phase: phase["peak_allocated_bytes"] or 0) | {
                "peak_reserved_bytes": worst(phase["peak_reserved_bytes"] for phase in own),
                "peak_host_bytes": worst(phase["peak_host_bytes"] for phase in own),
            }


def _node_host_peak(ran: dict[int, RankReport], stand_ins: list[int], per_node: int) -> tuple[int, JobPhase]:
    """The most that one node's ranks hold together in one phase. They are taken to peak in it at the same time."""
    totals: dict[tuple[int, JobPhase], int] = defaultdict(int)
    for rank, stand_in in enumerate(stand_ins):
        for phase in ran[stand_in]["phases"]:
            totals[rank // per_node, phase["name"]] += phase["peak_host_bytes"] or 0
    fullest = max(totals, key=totals.__getitem__)
    return totals[fullest], fullest[1]


def _coverage(trial: TrialRecords, ran: dict[int, RankReport]) -> Coverage:
    if job := last_job_record(trial):
        counts = job["steps_run"], job["steps_skipped"], job["reached_end"], job["stopped_because"]
        return Coverage(*counts, sorted(ran), job.get("planned_steps") or None, job.get("phases_not_seen", []))
    steps = trial.ranks[0].step
    skipped = sum("same_as_step" in step for step in steps)
    ended = not trial.settings.command and trial.all_finished
    return Coverage(len(steps) - skipped, skipped, ended, None if ended else "it had done its steps", sorted(ran))


def with_whole_job(result: TrialResult, trial: TrialRecords) -> TrialResult:
    if not (ran := reports(trial)):
        return result
    layout, coverage, ran = trial.settings.layout, _coverage(trial, ran), _with_uneven_shares(ran, trial)
    stand_ins = _stand_ins(ran, layout.ranks)
    host_bytes, host_phase = _node_host_peak(ran, stand_ins, layout.ranks_per_node)
    result = replace(
        result,
        coverage=coverage,
        phases=list(_phases(ran)),
        ranks=_rank_sets(ran, stand_ins),
        peak_node_host_bytes=host_bytes,
    )
    limit = chosen(trial.settings.host_memory, None)
    if result.status == "ok" and limit and host_bytes > limit:
        reason = f"a node needs {host_bytes / _GIB:,.1f} GiB of RAM, and host_memory is {limit / _GIB:,.1f} GiB"
        return replace(result, status="oom", reason=reason, phase=host_phase, out_of_memory="host")
    return _with_a_later_oom(result, trial, ran) if result.status == "ok" else result


def _with_a_later_oom(result: TrialResult, trial: TrialRecords, ran: dict[int, RankReport]) -> TrialResult:
    """A leak that was not followed to its end still fills the memory, if the job is known to go on for that long.

    One that has not yet outlasted an epoch may be cleared at the epoch's end.
    """
    job, limit = last_job_record(trial), chosen(trial.settings.host_memory, None)
    done, epoch = job.get("steps_run", 0) + job.get("steps_skipped", 0), job.get("steps_per_epoch", 0)
    last_step = min(job.get("planned_steps", 0), epoch) if done <= epoch else job.get("planned_steps", 0)
    placed = ((rank, report) for rank, report in ran.items() if "leak" in report and report["leak"]["kept_at"])
    fills = [(report["fills_at_step"], rank, "device") for rank, report in placed]
    if limit and (step := step_that_fills_the_host(result, trial, limit)):
        fills.append((step, 0, "host"))
    if job.get("reached_end") or not fills or min(fills)[0] >= last_step:
        return result
    step, rank, memory = min(fills)
    reason = f"memory grows with each step, and fills the {memory} at about step {step:,} of {job['planned_steps']:,}"
    return replace(result, status="oom", reason=reason, rank=rank, step=step, phase="train", out_of_memory=memory)


def step_that_fills_the_host(result: Result, trial: TrialRecords, limit: int) -> int | None:
    """None if no rank's host tensors keep growing."""
    ran, layout = reports(trial), trial.settings.layout
    on_a_node = _stand_ins(ran, layout.ranks)[: layout.ranks_per_node] if ran else []
    rate = sum(ran[rank]["host_leak"]["bytes_per_step"] for rank in on_a_node if "host_leak" in ran[rank])
    if not (rate and result.coverage):
        return None
    done = result.coverage.steps_run + result.coverage.steps_skipped
    return max(1, done + (limit - (result.peak_node_host_bytes or 0)) // rate)


def job_time_s(result: TrialResult, trial: TrialRecords) -> float | None:
    """A predicted command's whole time, if its length is known. A step's time is scaled by its positions."""
    job = last_job_record(trial)
    if "other_phases_s" not in job or not result.step_time_s:
        return None
    steps = job["steps_run"] + job["steps_skipped"] if job["reached_end"] else job.get("planned_steps", 0)
    return steps * job["mean_step_size"] * result.step_time_s + job["other_phases_s"] if steps else None
