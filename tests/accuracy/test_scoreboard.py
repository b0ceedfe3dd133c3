"""`validate RUNS.csv`, on the real stack."""

import json

import pytest

from support.harness import run_cli

HEADER = "id,source,model,card,gpus,engine,batch_per_gpu,seq_len,checkpointing,grad_accumulation"
HEADER += ",status,step_time_s,peak_allocated_mib\n"
ROWS = [
    "slow,ours,llama-tiny,A100-80GB,2,fsdp,4,64,none,1,ok,1000,1",
    "wrong,ours,llama-tiny,A100-80GB,2,fsdp,4,64,full,1,oom,,",
    "selective,ours,llama-tiny,A100-80GB,2,fsdp,4,64,selective_op,1,,,",
    "three,ours,llama-tiny,A100-80GB,2,fsdp,4,64,none,3,,,",
    "four,ours,llama-tiny,A100-80GB,2,fsdp,4,64,none,4,,,",
    "thirteen,ours,llama-tiny,A100-80GB,2,fsdp,4,64,none,13,,,",
    "huge,theirs,llama-tiny,A100-80GB,16,fsdp,90000000,64,none,1,oom,,",
    "[red]tpu,theirs,llama-tiny,TPU v4,2,fsdp,4,64,none,1,ok,1,",
]


@pytest.fixture(scope="module")
def scored(real_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scoreboard")
    (folder / "runs.csv").write_text(HEADER + "\n".join(ROWS))
    run = run_cli("validate", folder / "runs.csv", out=folder / "out")
    assert run.code == 0, run.stdout + run.stderr
    board = json.loads((folder / "out" / "scoreboard.json").read_text())
    return run, board, {row["id"]: row for row in board["rows"]}


def test_every_row_is_predicted_or_explained_and_only_those_with_results_are_scored(scored):
    run, board, rows = scored
    assert [row["status"] for row in rows.values()] == [*["ok"] * 6, "oom", "unsupported"]
    assert (board["overall"]["rows"], board["overall"]["scored"]) == (8, 3)
    assert rows["slow"]["errors"]["step_time_s"] == pytest.approx(rows["slow"]["step_time_s"] / 1000 - 1)
    assert "[red]tpu: left out, as unsupported: no virtual GPU is the TPU v4" in run.stdout
    assert list(board["by_scale"]) == ["2 to 8 GPUs", "9 to 64 GPUs"]


def test_a_wrong_fit_is_scored_apart(scored):
    run, board, _ = scored
    tallies = {source: score["fit_or_oom"] for source, score in board["by_source"].items()}
    assert tallies == {"ours": {"hits": 1, "of": 2}, "theirs": {"hits": 1, "of": 1}}
    assert "wrong: it ran out of memory, and is predicted to fit" in run.stdout


def test_an_interval_is_around_the_prediction_and_can_miss(scored):
    _, board, rows = scored
    for figure in ("step_time_s", "peak_reserved_bytes"):
        low, high = rows["selective"][f"{figure}_interval"]
        assert low < rows["selective"][figure] < high
    assert board["covered"]["ours"]["step_time_s"] == {"hits": 0, "of": 1}


def test_selective_checkpointing_lies_between_none_and_full(scored):
    run = scored[0]
    cases = {case["id"]: case for case in run.summary["cases"]}
    none, selective, full = (cases[scored[2][name]["case"]] for name in ("slow", "selective", "wrong"))
    assert none["peak_allocated_bytes"] > selective["peak_allocated_bytes"] > full["peak_allocated_bytes"]


def test_passes_that_are_not_run_are_counted(scored):
    one, three, four, thirteen = (scored[2][name]["step_time_s"] for name in ("slow", "three", "four", "thirteen"))
    assert [four - three, (thirteen - three) / 10] == pytest.approx([(three - one) / 2] * 2, rel=0.05)
