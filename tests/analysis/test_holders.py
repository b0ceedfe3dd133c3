"""Holders are fitted to the split, and each remedy is offered only where it applies."""

import shutil
from dataclasses import replace

import pytest

import shardbench
from shardbench.analysis import holders
from shardbench.analysis.job_findings import job_findings
from shardbench.analysis.remedies import remedies_for
from shardbench.schema.records import RankRecords, StoredCase, TrialRecords
from shardbench.schema.results import MemorySplit, Result
from shardbench.schema.settings import Settings
from support.harness import TESTS

SPLIT = MemorySplit(100, 0, 0, 300, 20, None, None)
OURS = Settings.from_flat({"engine": "ddp", "device": "cuda", "world_size": 4, "batch_size": 8, "seq_len": 64})


def holder(size, part, module="m"):
    return {"bytes": size, "part": part, "module": module, "where": None}


def test_holders_are_fitted_to_the_split_and_the_rest_is_named():
    record = {"memory/peak_allocated_bytes": 390, "holders": [holder(250, "activations"), holder(120, "gathered")]}
    assert holders.at_peak(record, SPLIT, 2) == [
        holder(250, "activations"),
        holder(100, "parameters"),
        holder(30, "activations", "(the peak was higher in step 2, which was not traced)"),
        holder(20, "gathered"),
        holder(20, "activations", "(kernels' workspaces and rounding)"),
    ]


def test_a_peak_in_setup_has_its_own_holders():
    record = {"memory/peak_allocated_bytes": 200, "holders": [], "setup_holders": [holder(420, "parameters")]}
    assert holders.at_peak(record, SPLIT, None) == [holder(420, "parameters")]


def advice(settings, **savable):
    held = {"holders": [holder(700, "activations"), holder(400, "parameters")], "savable": savable}
    remedies = remedies_for(held | {"allocation": holder(100, "activations")}, settings)
    return {remedy.change: remedy.saves_bytes for remedy in remedies}


def test_our_loop_is_advised_in_settings():
    assert advice(OURS, checkpointing_bytes=500, loss_bytes=80, unused_bytes=150) == {
        "activation_checkpointing=true": 500,
        "batch_size=4": 400,
        "engine=fsdp": 300,
        "alloc_conf=expandable_segments:True": 150,
        "loss_chunk_size=64": 70,
    }
    done = replace(OURS, activation_checkpointing=True, batch_size=1, alloc_conf="expandable_segments:True")
    assert list(advice(done, checkpointing_bytes=500, unused_bytes=150)) == ["engine=fsdp"]


@pytest.mark.parametrize(("seq_len", "offered"), [(64, ["sequence_parallel=2"]), (63, [])])
def test_a_split_is_offered_only_if_it_would_run(seq_len, offered):
    sizes = {"device": "cuda", "world_size": 4, "nodes": 1, "batch_size": 1, "seq_len": seq_len, "attention": "sdpa"}
    changes = advice(Settings.from_flat(sizes | {"engine": "deepspeed", "precision": "bf16"}))
    assert [change for change in changes if "_parallel" in change] == offered


@pytest.mark.parametrize(("sharded", "words"), [(True, "Sharding over 8 GPUs"), (False, "Sharding the model")])
def test_a_command_is_advised_in_plain_words(sharded, words):
    batch, sharding = advice(replace(OURS, command="python train.py"), sharded=sharded)
    assert batch.startswith("Halving the batch") and sharding.startswith(words)


def test_a_leak_that_ended_in_a_failure_is_a_finding():
    leak = {"variable": "losses", "kept_at": "train.py:9", "made_at": "train.py:5", "at_least": False}
    failed = RankRecords(failed=[{"leaks": [leak | {"bytes_per_step": 512, "nodes_per_step": 28}]}])
    (finding,) = job_findings(
        Result(status="oom"),
        TrialRecords(StoredCase("a", Settings(world_size=2), {}, None), 0, [RankRecords(), failed], None),
    )
    assert finding["code"] == "memory_leak" and finding["message"].startswith("train.py:9 keeps")
    assert "made at train.py:5" in finding["message"] and "512 bytes" in finding["message"]


def test_an_old_folder_has_none(tmp_path):
    cases = shardbench.load(shutil.copytree(TESTS / "store" / "format-1" / "run", tmp_path / "run")).summary["cases"]
    assert [case["peak_holders"] for case in cases] == [None] * 5
