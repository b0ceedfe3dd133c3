"""Each finding, from recorded results that provoke it, and from healthy ones that must not."""

import pytest

from shardbench.analysis.findings import Evidence, findings, over_launches
from shardbench.schema.results import MemorySplit, Result, TrialResult
from shardbench.schema.settings import Settings

GIB = 2**30
STEP = {
    "train/timed": 1,
    "train/loss": 5.0,
    "train/optimizer_step_applied": 1,
    "time/step_s": 1.0,
    "gpu/other_processes": 0,
    "gpu/throttled": 0,
    "memory/peak_reserved_bytes": 20 * GIB,
    "memory/alloc_retries": 0,
}
LAUNCH = {"status": "ok", "launch": "fork", "wall_s": 1, "process_peak_bytes": 1}
NEW_OOM = "Tried to allocate 6.00 GiB. 60 GiB is allocated by PyTorch, and {} is reserved by PyTorch but unallocated."
OLD_OOM = "Tried to allocate 6.12 GiB (GPU 0; {} GiB already allocated; 72.40 GiB reserved in total by PyTorch)"


def gathered(size):
    return MemorySplit(0, 0, 0, 0, size, None, None)


def codes(series=None, lagging=None, repeated_loss=4.0, quirks=None, host=None, **result):
    steps = [
        STEP | {"train/timed": int(n > 0)} | {key: values[n] for key, values in (series or {}).items()}
        for n in range(7)
    ]
    ranks = [[{"time/optimizer_s": 0.1} | own | (host or {})] * 6 for own in ({}, lagging or {})]
    healthy = {
        "status": "ok",
        "losses": [5.0] * 7,
        "effective": {"parameters": 10**9, "units": 25},
        "memory_split_bytes": gathered(GIB),
    }
    settings = Settings.from_flat({"device": "cuda", "world_size": 2, "fsdp.shard_group_size": 2} | (quirks or {}))
    found = findings(Evidence(settings, Result(**healthy | result), steps, ranks, repeated_loss))
    assert all(finding["message"] and finding["advice"] for finding in found)
    return [finding["code"] for finding in found]


@pytest.mark.parametrize(
    ("code", "evidence"),
    [
        ("loss_not_finite", {"status": "diverged", "losses": [5.0, None], "step": 1}),
        ("no_optimizer_step", {"status": "diverged"}),
        ("graph_breaks", {"effective": {"parameters": 10**9, "units": 25, "graph_breaks": 2}}),
        ("skipped_steps", {"series": {"train/optimizer_step_applied": [1, 1, 1, 0, 1, 1, 1]}}),
        ("loss_rose", {"series": {"train/loss": [5, 6, 9, 20, 40, 80, 90]}}),
        ("weights_unchanged", {"repeated_loss": 5.0}),
        ("not_sharded", {"effective": {"units": 1}}),
        ("not_sharded", {"effective": {"chunks": 1, "unsharded_chunks": 0}}),
        ("overhead_outweighs_sharding", {"memory_split_bytes": gathered(6 * GIB)}),
        ("overhead_outweighs_sharding", {"effective": {"parameters": 10**9, "chunk_padding_elements": 2 * 10**9}}),
        ("unsettled", {"series": {"time/step_s": [3, 1.5, 1.3, 1.1, 1, 1, 1]}}),
        ("rank_lags", {"lagging": {"time/optimizer_s": 0.3}}),
        ("host_busy", {"host": {"host/cpu_s": 0.5, "host/cores_busy_s": 1.9, "host/cores_idle_s": 0.1}}),
        ("card_shared", {"series": {"gpu/other_processes": [0, 0, 1, 1, 0, 0, 0]}}),
        ("throttled", {"lagging": {"throttle_reasons": ["hw_thermal"]}}),
        ("power_capped", {"lagging": {"throttle_reasons": ["power_cap"]}}),
        ("reserved_creeps", {"series": {"memory/peak_reserved_bytes": [n * GIB for n in range(20, 27)]}}),
        ("alloc_retries", {"series": {"memory/alloc_retries": [1, 1, 2, 3, 4, 5, 6]}}),
        ("oom_fragmentation", {"status": "oom", "reason": NEW_OOM.format("15.00 GiB")}),
        ("oom_fragmentation", {"status": "oom", "reason": OLD_OOM.format(53.64)}),
        ("quirks", {"quirks": {"quirks.hold_output": True}}),
    ],
)
def test_a_finding_is_provoked_and_no_other(code, evidence):
    assert codes(**evidence) == [code]


@pytest.mark.parametrize(
    "evidence",
    [
        {},
        {"series": {"time/step_s": [9, 1.2, 0.9, 1.1, 1.0, 1.0, 0.95]}},
        {"series": {"memory/peak_reserved_bytes": [n * GIB for n in (10, 20, 24, 24, 24, 24, 24)]}},
        {"series": {"memory/alloc_retries": [2] * 7}},
        {"host": {"host/cpu_s": 0.9, "host/cores_busy_s": 1.9, "host/cores_idle_s": 0.1}},
        {"host": {"host/cpu_s": 1, "host/cores_busy_s": 30, "host/cores_idle_s": 34}},
        {"series": {"train/loss": [1.0, 0.8, 2.5, 1.1, 0.9, 1.2, 2.9]}},
        {"lagging": {"time/optimizer_s": 0.12, "throttle_reasons": []}},
        {"effective": {"parameters": 10**9, "chunks": 9, "unsharded_chunks": 0, "chunk_padding_elements": 10**7}},
        {"status": "oom", "reason": NEW_OOM.format("900.00 MiB")},
        {"status": "oom", "reason": OLD_OOM.format(71.0)},
    ],
)
def test_what_is_ordinary_raises_none(evidence):
    assert codes(**evidence) == []


@pytest.mark.parametrize(
    ("times", "unsettled", "expected"),
    [
        ([1, 1.2, 0.95], [True, False, True], []),
        ([1, 1.2, 0.95], [True, True, True], ["unsettled"]),
        ([2, 1, 1], [False] * 3, ["speed_drifts"]),
    ],
)
def test_noise_in_one_launch_is_no_finding_and_half_the_speed_is(times, unsettled, expected):
    trials = [
        TrialResult(**LAUNCH, repeat=repeat, step_time_s=seconds, findings=[{"code": "unsettled"}] * has)
        for repeat, (seconds, has) in enumerate(zip(times, unsettled, strict=True), 1)
    ]
    assert [finding["code"] for finding in over_launches(trials, Settings(device="cpu", precision="bf16"))] == expected


@pytest.mark.parametrize(("most_gib", "expected"), [(37, []), (39, ["near_the_limit"])])
def test_a_prediction_whose_range_passes_the_room_on_the_card_is_near_the_limit(most_gib, expected):
    two_outside = {"gpu/memory_used_bytes": [22 * GIB] * 7, "memory/reserved_bytes": [20 * GIB] * 7}
    card, interval = {"device_memory_bytes": 40 * GIB}, (33 * GIB, most_gib * GIB)
    assert codes(two_outside, hardware=card, peak_reserved_bytes_interval=interval) == expected


@pytest.mark.parametrize(
    ("later", "expected"),
    [({"cpu_tuning": "SCHED_BATCH"}, []), ({"cpu_tuning": "SCHED_BATCH", "threads": 2}, ["launches_differ"])],
)
def test_a_run_that_began_before_ranks_were_tuned_can_be_resumed(later, expected):
    began = {"device_name": "EPYC", "threads": 1}
    trials = [
        TrialResult(**LAUNCH, repeat=repeat, step_time_s=1.0, hardware=hardware)
        for repeat, hardware in enumerate([began, began | later], 1)
    ]
    assert [each["code"] for each in over_launches(trials, Settings(device="cpu", precision="bf16"))] == expected
