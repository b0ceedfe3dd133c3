"""The matcher, driven by made-up ranks."""

from virtual_gpu.ranks.matching import MOST_RANKS, Call, Halt, Matcher

WORLD = list(range(8))
REDUCE, BARRIER = Call("all_reduce", 4, "train.py:10"), Call("barrier", None, "train.py:20")


def matcher_of(*ranks):
    started = []
    matcher = Matcher(started.append)
    for rank in ranks:
        matcher.start(rank)
    return matcher, started


def test_a_collective_waits_for_the_running_members_only():
    matcher, _ = matcher_of(3, 7)
    matcher.collective(0, "even", [0, 2, 4, 6], REDUCE, "alone", True)
    assert matcher.take_answers() == [(0, {0: "alone"})]
    for rank in (0, 3):
        matcher.collective(rank, "world", WORLD, REDUCE, rank, True)
    assert matcher.take_answers() == []
    matcher.collective(7, "world", WORLD, REDUCE, 7, True)
    assert dict(matcher.take_answers()) == {rank: {0: 0, 3: 3, 7: 7} for rank in (0, 3, 7)}


def test_unlike_collectives_deadlock_with_each_sides_line():
    matcher, _ = matcher_of(7)
    matcher.collective(7, "world", WORLD, BARRIER, None, True)
    matcher.collective(0, "world", WORLD, REDUCE, None, False)
    ((rank, halt),) = matcher.take_answers()
    reason = "rank 0 waits in all_reduce of 4 elements at train.py:10, while rank 7 waits in barrier at train.py:20"
    assert (rank, halt) == (7, Halt("deadlock", reason, 0, REDUCE))


def test_a_collective_that_an_ended_rank_never_joined_is_a_deadlock():
    matcher, _ = matcher_of(7)
    matcher.collective(0, "world", WORLD, REDUCE, None, False)
    matcher.end(7, stopped=False, waits=False)
    matcher.end(0, stopped=False, waits=True)
    ((_, halt),) = matcher.take_answers()
    assert halt.reason == "rank 0 waits in all_reduce of 4 elements at train.py:10, while rank 7 has ended"


def test_a_rank_that_was_stopped_or_dropped_is_no_deadlock():
    for leave, answer in (("end", Halt("another rank stopped")), ("leave", {0: None})):
        matcher, _ = matcher_of(7)
        matcher.collective(0, "world", WORLD, BARRIER, None, True)
        matcher.end(7, stopped=True, waits=False) if leave == "end" else matcher.leave(7)
        assert matcher.take_answers() == [(0, answer)]


def test_a_vote_takes_any_ranks_wish_and_gives_way_to_a_rank_that_is_elsewhere():
    matcher, _ = matcher_of(7)
    matcher.vote(0, (5, 1), (False, False))
    matcher.vote(7, (5, 1), (True, False))
    assert matcher.take_answers() == [(0, (True, False)), (7, (True, False))]
    matcher.vote(0, (6, 1), (False, False))
    matcher.collective(7, "world", WORLD, BARRIER, None, True)
    assert matcher.take_answers() == [(0, None)]


def test_a_pipelines_stages_are_started_one_by_one_and_get_earlier_messages():
    matcher, started = matcher_of(7)
    for stage in (0, 2, 4):
        matcher.send(stage, "world", stage + 2, f"from {stage}")
        matcher.expect(stage, stage + 2)
    matcher.receive(6, "world", 4, Call("recv", None, ""))
    assert (started, matcher.take_answers()) == ([7, 2, 4, 6], [(6, "from 4")])


def test_the_last_rank_is_not_needed_if_it_is_in_another_pipeline():
    matcher, _ = matcher_of(7)
    matcher.receive(7, "world", 5, Call("recv", None, ""))
    matcher.collective(0, "world", WORLD, BARRIER, None, True)
    assert matcher.take_answers() == [(7, Halt("not needed")), (0, {0: None})]


def test_a_ring_starts_no_rank_and_no_job_starts_many():
    matcher, started = matcher_of()
    matcher.send(0, "world", 1, "value")
    matcher.expect(0, 7)
    matcher.receive(0, "world", 7, Call("recv", None, ""))
    assert (started, matcher.take_answers()) == ([], [(0, None)])
    for peer in range(1, 64):
        matcher.send(0, "world", peer, None)
        matcher.expect(0, peer)
    assert len(matcher.running) == MOST_RANKS


def test_the_last_rank_stays_while_it_may_be_a_stage_of_rank_0s_pipeline():
    matcher, started = matcher_of(2)
    matcher.receive(2, "world", 1, Call("recv", None, ""))
    matcher.send(0, "world", 1, "shapes")
    matcher.collective(0, "world", [0, 1, 2], BARRIER, None, True)
    assert (matcher.take_answers(), started) == ([], [2, 1])
