"""Simulates a predicted trial from its logs, for the GPU and the links of its spec. It needs no torch."""

from collections.abc import Sequence
from typing import Any

from shardbench.schema.json_files import RecordReader
from shardbench.schema.spec import Spec, TrialFiles
from virtual_gpu.costs.cards import Card
from virtual_gpu.costs.cost_model import CostModel
from virtual_gpu.costs.draws import AS_MODELLED, DRAWS
from virtual_gpu.simulate.simulator import Timeline, simulate
from virtual_gpu.simulate.step_times import step_times
from virtual_gpu.simulate.trace import Part, schedule, write_trace
from virtual_gpu.simulate.work_log import WorkLog


def _model(files: TrialFiles) -> CostModel:
    spec = Spec.read(files.spec)
    assert spec.card
    return CostModel(Card(**spec.card | spec.settings.card_changes))


def _steps(files: TrialFiles, rank: int) -> list[list[int]]:
    """Where each of a rank's steps lies in its log."""
    return [record["log_marks"] for record in RecordReader(files.records(rank)).read() if "log_marks" in record]


def draws_record(files: TrialFiles, library: Any, stages: Sequence[int] = (0,)) -> dict[str, Any]:
    """The fields of rank 0's `draws` record: its last step's time under each draw, over the time as modelled."""
    logs, model = [WorkLog.load(files.work_log(rank)) for rank in stages], _model(files)
    first, last, left_out = max(_steps(files, 0))
    usual, *drawn = (
        step_times(simulate(logs, model, library, draw)[0].marks(first, last), left_out)["time/step_s"]
        for draw in (AS_MODELLED, *DRAWS)
    )
    return {"stages": list(stages), "factors": [round(seconds / usual, 5) for seconds in drawn]}


def simulate_trial(files: TrialFiles, library: Any, stages: Sequence[int] = (0,)) -> tuple[Timeline, list[Any]]:
    """Rank 0's timeline, and the schedule of a pipeline on the ranks `stages`. Also writes the last step's trace."""
    logs, last_steps = [WorkLog.load(files.work_log(rank)) for rank in stages], []
    timelines = simulate(logs, _model(files), library)
    for rank, timeline in zip(stages, timelines, strict=True):
        if steps := _steps(files, rank):
            last_steps.append(Part(timeline, *max(steps)[:2]))
    if last_steps:
        write_trace(files.trace(0), last_steps)
    return timelines[0], schedule(last_steps) if last_steps[1:] else []


def pipeline_record(files: TrialFiles, library: Any, stages: list[int]) -> dict[str, Any]:
    """The fields of rank 0's `pipeline` record."""
    timeline, bars = simulate_trial(files, library, stages)
    times = [step_times(timeline.marks(first, last), left_out) for first, last, left_out in _steps(files, 0)]
    return {"stages": stages, "step_times": times, "schedule": bars}
