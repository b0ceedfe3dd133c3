"""When a step counts as stalled, on a made-up clock."""

import itertools

import pytest

from shardbench.launch.stalls import StallWatch
from shardbench.schema.records import RankRecords, StoredCase, TrialRecords
from shardbench.schema.settings import Settings


def seconds_until_stalled(steps_s, busy=True, gap_s=1, **settings):
    """After steps of these lengths. None if it never is."""
    case = StoredCase("a", Settings.from_flat({"device": "cpu"} | settings), {}, None)
    trial = TrialRecords(case, 0, [RankRecords(built=[{}])], None)
    watch = StallWatch(trial, itertools.count(step=5 * busy).__next__)
    for seconds in steps_s:
        assert not any(watch.stalled_for(1) for _ in range(seconds - 1))
        trial.ranks[0].step.append({})
        assert not watch.stalled_for(1)
    return next((look for look in range(1, 1700) if watch.stalled_for(gap_s)), None)


@pytest.mark.parametrize(
    ("expected", "steps_s", "situation"),
    [
        (20, [], {"busy": False}),
        (301, [], {"busy": False, "device": "cuda"}),
        (301, [], {}),
        (61, [1] * 4, {}),
        (61, [1] * 4, {"gap_s": 3600}),  # a suspended job has not stalled
        (401, [40, 20, 20, 20], {}),
        (None, [], {"compile": True}),
        (None, [], {"steps": 1, "warmup_steps": 0}),
        (None, [1] * 13, {}),
        (6, [], {"stall_timeout_s": 5}),
        (None, [1] * 13, {"stall_timeout_s": 5}),
        (901, [1] * 4, {"stall_timeout_s": 900, "busy": False}),
    ],
)
def test_a_stall_is_noticed_as_soon_as_no_healthy_step_could_be_mistaken_for_one(expected, steps_s, situation):
    assert seconds_until_stalled(steps_s, **situation) == expected


def test_a_script_that_awaits_an_idle_optimizer_has_not_stalled():
    case = StoredCase("a", Settings.from_flat({"device": "cuda", "stall_timeout_s": 15}), {}, None)
    trial = TrialRecords(case, 0, [RankRecords(built=[{}])], None)
    watch = StallWatch(trial, None)
    for _ in range(32):
        assert not any(watch.stalled_for(1) for _ in range(10))
        trial.ranks[0].provisional.append({})
    assert any(watch.stalled_for(1) for _ in range(20))
