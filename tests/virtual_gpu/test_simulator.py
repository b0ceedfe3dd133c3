"""Small made-up logs, whose answers are arithmetic. Launches and latencies add only microseconds."""

from dataclasses import replace

import pytest

from shardbench.schema.paths import cache_dir
from support.logs import Rank
from virtual_gpu.costs.cards import CARDS
from virtual_gpu.costs.cost_model import CostModel, Operand
from virtual_gpu.simulate.simulator import Deadlock, clock_library, simulate
from virtual_gpu.simulate.step_times import step_times
from virtual_gpu.simulate.work_log import Action, WorkLog

H100 = CARDS["h100-80gb"]


def timelines(*ranks, card=H100):
    return simulate([rank.mark("end").log for rank in ranks], CostModel(card), clock_library(cache_dir() / "shim"))


def ends(*ranks, card=H100):
    return [sum(timeline.marks(0, 0)[0].stream) for timeline in timelines(*ranks, card=card)]


def about(*seconds):
    return pytest.approx(list(seconds), rel=1e-3)


def test_the_host_runs_ahead_of_the_gpu_until_it_waits():
    assert ends(Rank().kernel(3).host(2).kernel(1)) == about(4)
    assert ends(Rank().kernel(3).add(Action.HOST_WAITS_FOR_DEVICE).host(2).kernel(1)) == about(6)


def test_a_copy_on_another_stream_delays_only_what_waits_for_it():
    def copying():
        return Rank().add(Action.COPY_TO_DEVICE, 1, work=7, amount=5 * 0.8 * 64e9).record(0, stream=1).kernel(2)

    assert ends(copying().kernel(1)) + ends(copying().wait(0).kernel(1)) == about(3, 6)


def test_a_collective_waits_for_the_slowest_of_its_own_ranks():
    fast, slow = Rank(0, 3).kernel(1), Rank(1, 3).kernel(4)
    pair = [rank.collective(members=[0, 1]).kernel(1) for rank in (fast, slow)]
    assert ends(*pair, Rank(2, 3).kernel(9)) == about(5, 5, 9)


def test_ranks_with_no_log_keep_nobody_waiting():
    assert ends(Rank(0, 64).kernel(1).collective(), Rank(63, 64).kernel(2).collective()) == about(2, 2)


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 4), (4, 4), (4, 1)])
def test_a_pipeline_has_gpipes_bubble(stages, micro_batches):
    ranks = [Rank(stage, stages) for stage in range(stages)]
    for stage, rank in enumerate(ranks):
        for seconds, way in [(1, 1)] * micro_batches + [(2, -1)] * micro_batches:
            if 0 <= stage - way < stages:
                rank.exchange(source=stage - way)
            rank.kernel(seconds)
            if 0 <= stage + way < stages:
                rank.exchange(to=stage + way)
    assert ends(*ranks)[:1] == about((1 + 2) * (micro_batches + stages - 1))


def test_sends_round_a_ring_wait_for_the_neighbour_that_sends():
    ring = [Rank(rank, 4).kernel(1 + rank).exchange(to=(rank + 1) % 4, source=(rank - 1) % 4) for rank in range(4)]
    assert ends(*ring) == about(4, 2, 3, 4)


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([Rank(0, 2).collective(), Rank(1, 2)], "rank 0 waits in all_reduce for rank 1; rank 1 has ended"),
        (
            [Rank(0, 2).collective("all_gather"), Rank(1, 2).collective()],
            "all_gather for rank 1; rank 1 waits in all_re",
        ),
        ([Rank(r, 2).exchange(source=1 - r).exchange(to=1 - r) for r in (0, 1)], "rank 1 waits in recv for rank 0"),
    ],
)
def test_a_deadlock_names_each_sides_call(ranks, message):
    with pytest.raises(Deadlock, match=message):
        ends(*ranks)


def test_a_saved_log_takes_the_costs_that_it_is_simulated_with(tmp_path):
    rank, vector = Rank(0, 2, per_node=1), Operand((3 * 10**11,), (1,), "float32", 4)
    rank.log.works.append(("kernel", "neg", (vector,), (vector,)))
    rank.add(Action.LAUNCH_KERNEL).add(Action.CHARGE_KERNEL, work=len(rank.log.works) - 1, amount=1)
    rank.collective("all_gather", size=18e10).log.save(tmp_path / "log")
    for memory_gb_s, network_gb_s in [(3000, 80), (1000, 8)]:
        rank.log = WorkLog.load(tmp_path / "log")
        card = replace(H100, memory_gb_s=memory_gb_s, network_gb_s=network_gb_s)
        traffic_s, sending_s = 24e11 / (0.9 * memory_gb_s * 1e9), 9e10 / (0.9 * network_gb_s * 1e9 / 8)
        assert ends(rank, card=card) == pytest.approx([traffic_s + sending_s], rel=5e-3)


def test_micro_batches_that_were_left_out_count_as_the_second():
    rank = Rank()
    for seconds in (5, 1, 2):
        rank.mark("data").mark("forward").kernel(seconds)
    (timeline,) = timelines(rank.mark("optimizer").kernel(3))
    times = step_times(timeline.marks(0, 7), micro_batches_left_out=10)
    assert [times[f"time/{name}_s"] for name in ("step", "forward", "optimizer")] == about(21, 18, 3)
