"""The arithmetic by which scripts/costs/measuring.py compares jobs that took turns."""

import runpy

import numpy as np
import pytest

from support.harness import ROOT

turns = runpy.run_path(str(ROOT / "scripts" / "costs" / "turns.py"))
Runner, Steps = turns["Runner"], turns["Steps"]
TICK_S, TURN_TICKS = 1e-4, 150


def by_turns(work_s, place, speeds):
    """One rank's steps of that much work, when it runs in every other turn of a machine with those speeds."""
    ticks = np.arange(len(speeds))
    done = np.cumsum(speeds * TICK_S * (ticks // TURN_TICKS % 2 == place))
    ends = TICK_S * np.searchsorted(done, np.arange(work_s / 2, done[-1], work_s))
    runner = Runner([], list(TICK_S * np.arange(place * TURN_TICKS, len(speeds), TURN_TICKS)))
    return Steps.of(runner, [np.stack([ends[:-1], ends[1:]], axis=1)], np.max)


def test_a_step_is_not_charged_for_the_time_that_it_was_stopped():
    assert Runner([], [10, 11, 15, 17]).seconds([[[10.5, 16], [16, 16.25]]]).tolist() == [[1.5, 0.25]]


@pytest.mark.parametrize("ratio", [0.98, 1, 1.02])
def test_a_small_difference_shows_through_a_machine_whose_speed_jumps(ratio):
    speeds = np.random.default_rng(0).uniform(0.5, 1, 100).repeat(6000)
    assert by_turns(0.05 * ratio, 0, speeds).over(by_turns(0.05, 1, speeds)) == pytest.approx(ratio, abs=0.003)
