"""Searches, scaling and offloading with the real engines, on the virtual GPU."""

import json

import pytest

from support.harness import run_cli

pytestmark = pytest.mark.all

SMALL = ["model=gpt2", "model_config.n_layer=2", "device=virtual:a100-40gb", "wandb.mode=disabled"]
BRIEF = ["warmup_steps=2", "steps=1"]


@pytest.fixture(scope="module")
def swept(real_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scaling")
    cases = [
        {"engine": ["fsdp", "ddp"], "world_size": [2, 8, 64], "activation_checkpointing": [False, True]},
        {"engine": "fsdp", "world_size": 2, "activation_checkpointing": False, "offload": "all"},
        {"engine": "gemini", "world_size": 64, "batch_size": 1, "offload": ["none", "optimizer"]},
    ]
    (folder / "config.yaml").write_text(json.dumps({"cases": cases}))
    return run_cli(folder / "config.yaml", *SMALL, *BRIEF, "seq_len=64", out=folder / "run")


def test_the_scaling_split_adds_up_and_knows_what_shards(swept):
    entries = swept.summary["scaling"]
    assert len(entries) == 4
    parameters = swept.summary["cases"][0]["effective"]["parameters"]
    speed_of = {case["id"]: case["tokens_per_s"] for case in swept.summary["cases"]}
    for entry in entries:
        assert [row["world_size"] for row in entry["rows"]] == [2, 8, 64]
        for row in entry["rows"]:
            assert sum(row["parts_bytes"].values()) == row["peak_allocated_bytes"]
            assert min(row["parts_bytes"].values()) >= 0
            assert row["ideal_bytes"] == round(entry["rows"][0]["peak_allocated_bytes"] * 2 / row["world_size"])
            # A weight and two moments, and as many of the gradients as exist at the peak.
            per_parameter = row["parts_bytes"]["sharded"] * row["world_size"] / parameters
            assert 11.9 < per_parameter < 16.1 if "fsdp" in entry["label"] else per_parameter == 0
        # So small a job waits for the host, and gains more from FSDP's smaller optimizer step than its links cost.
        speeds = {row["world_size"]: speed_of[row["case"]] / row["world_size"] for row in entry["rows"]}
        assert [row["efficiency_frac"] for row in entry["rows"]] == pytest.approx(
            [s / speeds[2] for s in speeds.values()]
        )
        assert "fsdp" in entry["label"] or entry["rows"][-1]["efficiency_frac"] < 1
    assert "Ranks divide only the sharded state" in swept.stdout


def test_what_ranks_and_checkpointing_save_is_shown_alone_and_together(swept):
    def peak(ranks, checkpointed):
        found = swept.case(engine="fsdp", offload="none", world_size=ranks, activation_checkpointing=checkpointed)
        return found["peak_allocated_bytes"]

    savings = next(entry["savings"] for entry in swept.summary["scaling"] if entry["savings"])
    expected = [peak(2, False) - peak(*other) for other in ((64, False), (2, True), (64, True))]
    assert [savings[f"{name}_bytes"] for name in ("ranks", "checkpointing", "both")] == expected
    assert "both together" in (swept.folder / "report.html").read_text()


def test_a_ratio_of_predictions_has_a_winner_only_if_its_range_leaves_out_a_tie(swept):
    pairs = [pair for pair in swept.summary["comparisons"] if pair["fair"]]
    assert any(pair["faster"] for pair in pairs)
    for pair in pairs:
        low, high = pair["predicted_ratio_interval"]
        assert low < pair["speed_ratio"] < high
        assert pair["faster"] == (pair["a"] if low > 1 else pair["b"] if high < 1 else None)


def test_offloading_that_does_not_pay_is_flagged(swept):
    def flagged(case):
        return "offload_does_not_pay" in [finding["code"] for finding in case["findings"]]

    pays, does_not = swept.case(engine="fsdp", offload="all"), swept.case(engine="gemini", offload="optimizer")
    assert (flagged(pays), flagged(does_not)) == (False, True)
    assert does_not["peak_allocated_bytes"] >= swept.case(engine="gemini", offload="none")["peak_allocated_bytes"]
    assert 0 < pays["offload_device_bytes"] < pays["peak_allocated_bytes"]


def test_a_plan_is_within_2_percent_of_its_whole_space_and_its_config_runs(real_python, tmp_path):
    space = [*SMALL, "world_size=2", "seq_len=512", "engine=fsdp,gemini", "gemini.shard_param_frac=1", "offload=none"]
    space += ["loss_chunk_size=0,256", "memory_limit=4.5GB"]
    plan = run_cli("plan", *space, "--max=6", out=tmp_path / "plan").summary["plan"]
    rest = ["activation_checkpointing=false,true", "fsdp.sharding_strategy=FULL_SHARD,SHARD_GRAD_OP", *BRIEF]
    whole = run_cli(*space, *rest, "memory_split=false", "batch_size=1,2,3,4,5,6", out=tmp_path / "whole")
    cases = whole.summary["cases"]
    fitting = [c for c in cases if c["status"] == "ok" and c["peak_reserved_bytes"] + 1800 * 2**20 <= 0.9 * 4.5 * 2**30]
    assert len(cases) == 72 and 10 < len(fitting) < 62
    assert plan["best"][0]["tokens_per_s"] > 0.98 * max(case["tokens_per_s"] for case in fitting)
    assert len(plan["probes"]) < len(cases) / 2
    low, high = plan["best"][0]["needed_bytes_interval"]
    assert low < plan["best"][0]["needed_bytes"] < high

    (confirmed,) = run_cli(tmp_path / "plan" / "plan.yaml", "wandb.mode=disabled", out=tmp_path / "run").summary[
        "cases"
    ]
    assert confirmed["status"] == "ok"
    assert confirmed["tokens_per_s"] == pytest.approx(plan["best"][0]["tokens_per_s"], rel=0.01)


def test_when_nothing_fits_the_plan_names_the_fewest_gpus(real_python, tmp_path):
    job = [*SMALL[:1], *SMALL[2:], "seq_len=128", "engine=fsdp", "offload=none", "memory_limit=3GB"]
    run = run_cli("plan", *job, "world_size=1", "--headroom=0", out=tmp_path / "plan")
    fewest = run.summary["plan"]["fewest_gpus"]["world_size"]
    assert (run.code, run.summary["plan"]["best"]) == (0, [])
    assert f"The fewest GPUs that would do are {fewest}" in run.stdout
    lean = ["activation_checkpointing=true", "batch_size=1", *BRIEF]
    check = run_cli(*job, *lean, f"world_size={fewest - 1},{fewest}", out=tmp_path / "check")
    assert [case["status"] for case in check.summary["cases"]] == ["oom", "ok"]


def test_geminis_largest_batch_is_within_4_of_the_studys_98(python_of, tmp_path):
    run = run_cli("fit", "cfg/study-2023/gpt2-gemini.yaml", "wandb.mode=disabled", out=tmp_path)
    (search,) = run.summary["searches"]
    assert abs(search["best"] - 98) <= 4
    assert search["best_interval"][0] <= 98 <= search["best_interval"][1]


def test_a_chunked_loss_lowers_gpt2_xls_peak_by_30_percent(real_python, tmp_path):
    job = ["model=gpt2-xl", "engine=fsdp", "device=virtual:a100-80gb", "batch_size=32", "memory_split=false"]
    run = run_cli(*job, *BRIEF, "loss_chunk_size=0,2048", "wandb.mode=disabled", out=tmp_path)
    whole, chunked = (case["peak_allocated_bytes"] for case in run.summary["cases"])
    assert chunked < 0.7 * whole
