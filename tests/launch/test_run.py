"""The controller against the fake worker."""

import itertools
import json
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import shardbench
from shardbench.config.cards import all_cards
from shardbench.envs.variables import worker_variables
from shardbench.launch import jobs
from shardbench.schema.settings import Settings
from support import fake_worker as faults
from support.harness import is_running, run_cli, start_cli, wait_for


def test_a_failure_ends_its_case_and_the_sweep_goes_on(fake_run):
    found = [(case["status"], len(case["launches"])) for case in fake_run.summary["cases"]]
    assert found == [("ok", 3), ("ok", 3), ("unsupported", 0), ("crashed", 1), ("oom", 1), ("diverged", 1)]
    assert fake_run.code == 1


@pytest.mark.parametrize(
    ("seed", "reason"), [(faults.CRASH, "ValueError: planted"), (faults.OOM, "CUDA out of memory")]
)
def test_the_cause_is_reported_and_not_a_secondary_failure_on_another_rank(fake_run, seed, reason):
    case = fake_run.case(seed=seed)
    assert (case["reason"], case["rank"], case["phase"], case["step"]) == (reason, 1, "backward", 0)
    assert f"(rank 1, step 0, backward): {reason}" in fake_run.stdout


def test_repeats_are_interleaved_and_every_other_round_runs_backwards(fake_run):
    engines = [line.split()[2] for line in fake_run.stderr.splitlines() if ": ok" in line]
    assert engines == ["fsdp", "gemini", "gemini", "fsdp", "fsdp", "gemini"]


def test_rounds_are_added_to_an_open_race_until_it_is_decided_or_the_limit_is_met(fake, tmp_path):
    job = [*fake, f"seed=0,{faults.CLOSE_RACE},{faults.ENDLESS_RACE}", "max_repeats=6", "steps=2"]
    run = run_cli(*job, out=tmp_path)
    races = [(pair["rounds"], pair["faster"]) for pair in run.summary["comparisons"] if pair["subject"] == ["engine"]]
    assert races == [(3, "gpt2-tiny_fsdp_seed-0"), (5, f"gpt2-tiny_fsdp_seed-{faults.CLOSE_RACE}"), (6, None)]
    assert "over 6 rounds: too close to call" in run.stdout

    # The table's figures come from the rounds that all its rows share.
    assert len({case["tokens_per_s"] for case in run.cases(engine="fsdp")}) == 1

    close, endless = (tmp_path / "trials" / f"gpt2-tiny_gemini_seed-{seed}" for seed in faults.RACES)
    shutil.rmtree(endless / "6")
    (close / "4" / "outcome.json").write_text("damaged")
    assert shardbench.load(tmp_path).summary["unfinished"] == [close.name, endless.name]
    resumed = run_cli(*job, out=tmp_path)
    assert (resumed.stderr.count(": ok"), resumed.summary["comparisons"]) == (2, run.summary["comparisons"])

    outcome = endless / "6" / "outcome.json"
    outcome.write_text(outcome.read_text().replace('"ok"', '"crashed"'))
    case = shardbench.load(tmp_path).summary["cases"][-1]
    assert (case["status"], case["findings"][-1]["code"]) == ("ok", "added_round_failed")


@pytest.fixture
def run_here(fake_python, tmp_path, monkeypatch):
    """In this process, where the fake worker can play the virtual GPU too."""
    monkeypatch.setattr("shardbench.envs.variables.shim_variables", lambda *_: {})
    usual = {"env": fake_python, "model": "gpt2-tiny", "engine": "fsdp", "wandb.mode": "disabled"}
    return lambda **settings: shardbench.run(None, usual | settings, tmp_path / "run")


def test_predictions_wait_for_every_measured_round(run_here, capsys):
    run_here(repeats=2, device=["virtual:a100-40gb", "cpu"])
    launched = [line for line in capsys.readouterr().err.splitlines() if ": ok" in line]
    assert ["predicted" in line for line in launched] == [False, False, True]


def test_what_an_unnamed_config_sets_is_said(fake):
    assert (
        "from cfg/benchmark.yaml: engine=fsdp,gemini activation_checkpointing=true\n"
        in run_cli(*fake, "--dry-run").stderr
    )


def test_each_model_has_its_own_attention(fake, tmp_path):
    run = run_cli("cfg/benchmark.yaml", fake[0], fake[2], "repeats=1", out=tmp_path / "b")
    assert [case["settings"]["attention"] for case in run.summary["cases"]] == ["sdpa", "sdpa", "eager", "eager"]
    assert "No config was named" not in run.stderr


def test_a_small_dev_shm_is_not_a_full_disk(fake, tmp_path):
    run = run_cli(*fake, "engine=fsdp", f"seed={faults.NO_SHARED_MEMORY},0", "repeats=1", out=tmp_path)
    assert [case["status"] for case in run.summary["cases"]] == ["crashed", "ok"]
    assert "--shm-size" in run.stdout


def test_a_bug_of_ours_in_a_resumed_run_is_not_called_damage(run_here, monkeypatch):
    run = run_here(repeats=1)
    shutil.rmtree(run.folder / "trials")
    assert [row["status"] for row in run.rows()] == ["ok"]  # a Run holds what it was given
    monkeypatch.setattr(jobs, "oom_kills", lambda: {}["ours"])
    with pytest.raises(KeyError):
        run_here(repeats=1)


def test_the_folder_is_taken_before_set_up_and_not_left_behind_by_a_failed_one(tmp_path):
    (python := tmp_path / "python").write_text(
        f"#!/bin/sh\ntouch {tmp_path}/began\nwhile [ -e {tmp_path}/began ]; do sleep 0.1; done"
    )
    python.chmod(0o755)
    first = start_cli(f"env={python}", out=tmp_path / "runs" / "a")
    wait_for((tmp_path / "began").exists)
    second = run_cli(f"env={sys.executable}", out=tmp_path / "runs" / "a")
    (tmp_path / "began").unlink()
    first.communicate()
    assert (second.code, "another run is writing" in second.stderr) == (2, True)
    assert (first.returncode, (tmp_path / "runs").exists()) == (1, False)


def test_predictions_for_an_edited_card_are_not_resumed(run_here, monkeypatch):
    card = run_here(device="virtual:a100-40gb") and all_cards()["a100-40gb"]
    monkeypatch.setitem(all_cards(), "a100-40gb", replace(card, memory_mib=30000))
    with pytest.raises(shardbench.BadInput, match=f"its memory_mib was {card.memory_mib}, and is now 30000"):
        run_here(device="virtual:a100-40gb")


def test_too_many_cpu_ranks_are_refused_at_once_and_the_first_line_says_so(fake, tmp_path):
    run = run_cli(*fake, "world_size=50000", out=tmp_path)
    assert (run.code, "CPU ranks, 8 to a core" in run.stdout) == (0, True)
    assert "cannot be run." in run.stdout.splitlines()[0]
    assert run_cli(*fake, "world_size=50000", "--strict", out=tmp_path).code == 1


def test_oom_and_unsupported_are_answers(fake, tmp_path):
    run = run_cli(*fake, f"seed={faults.OOM}", "precision=fp32", out=tmp_path)
    assert ([case["status"] for case in run.summary["cases"]], run.code) == (["oom", "unsupported"], 0)


def test_a_hang_times_out_and_the_sweep_goes_on(fake, tmp_path):
    run = run_cli(*fake, "engine=fsdp", f"seed={faults.HANG},0", "timeout_s=3", "repeats=1", out=tmp_path)
    assert ([case["status"] for case in run.summary["cases"]], run.code) == (["timeout", "ok"], 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("launch", ["auto", "plain"])
def test_a_stopped_controller_leaves_its_results_and_no_worker(fake, tmp_path, number, launch):
    process = start_cli(*fake, "engine=fsdp", f"seed={faults.SECOND_LAUNCH_HANGS}", f"launch={launch}", out=tmp_path)
    wait_for((tmp_path / "trials" / "gpt2-tiny_fsdp" / "2" / "rank0.jsonl").exists)
    workers = psutil.Process(process.pid).children(recursive=True)
    assert len(workers) == 2
    process.send_signal(number)
    _, stderr = process.communicate()
    wait_for(lambda: not any(map(is_running, workers)), 30)
    assert "Traceback" not in stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (len(summary["cases"][0]["launches"]), summary["unfinished"]) == (1, ["gpt2-tiny_fsdp"])


def test_workers_get_their_own_alloc_conf_and_none_of_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_SERVICE", "x")
    monkeypatch.setenv("HF_TOKEN", "x")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:1")
    stock = Settings(device="cuda", alloc_conf="default")
    plain, expandable = (
        worker_variables(Path("/env/bin/python"), settings, Path("/shim"))
        for settings in (stock, replace(stock, alloc_conf="expandable_segments:True"))
    )
    assert not {"WANDB_SERVICE", "HF_TOKEN", "PYTORCH_CUDA_ALLOC_CONF"} & plain.keys()
    assert (expandable["PYTORCH_CUDA_ALLOC_CONF"], plain["PYTHONPATH"]) == ("expandable_segments:True", "/shim")


def test_a_python_without_torch_says_what_it_lacks(tmp_path):
    run = run_cli(f"env={sys.executable}", out=tmp_path / "run")
    assert run.code == 1
    assert "No module named 'torch'" in run.stderr and "Traceback" not in run.stderr


@pytest.mark.parametrize(("kills", "expected"), [(0, ("crashed", None)), (1, ("oom", "host"))])
def test_a_killed_rank_is_out_of_host_memory_only_if_linux_counted_a_kill(
    fake_python, tmp_path, monkeypatch, kills, expected
):
    counter = itertools.count(step=kills)
    monkeypatch.setattr(jobs, "oom_kills", lambda: next(counter))
    settings = {
        "env": fake_python,
        "model": "gpt2-tiny",
        "engine": "fsdp",
        "seed": faults.KILLED,
        "wandb.mode": "disabled",
    }
    (case,) = shardbench.run(None, settings, tmp_path, quiet=True).summary["cases"]
    assert (case["status"], case["out_of_memory"], case["rank"]) == (*expected, 1)


def test_a_dry_run_lists_cases_refusals_and_downloads_and_touches_nothing(tmp_path):
    (tmp_path / "my données.csv").write_text("input,target\na,b\n")
    job = ["model=t5-small", "pretrained=true", "data=my données.csv", "precision=fp32", "batch_size=1,2"]
    run = run_cli("--dry-run", *job, out="out", cwd=tmp_path, env={"SHARDBENCH_CACHE": str(tmp_path / "cache")})
    assert (run.code, [path.name for path in tmp_path.iterdir()]) == (0, ["my données.csv"])
    for words in (
        "2 cases, in 6 launches",
        "t5-small fsdp batch_size=2: 2 x cpu, fp32, in cai-latest",
        "t5-small gemini batch_size=1: Gemini has no fp32 mode",
        "the cai-latest environment, up to 3.2 GB",
        "the config and weights of google-t5/t5-small",
        "the tokenizer of google-t5/t5-small",
    ):
        assert words in run.stdout
