"""Interrupted, damaged and contested run folders, against the fake worker."""

import json
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from support import fake_worker as faults
from support.harness import ROOT, run_cli, snapshot, start_cli, survivors, wait_for


def launched(run):
    return [line.split()[2].rstrip(":") for line in run.stderr.splitlines() if line.startswith("[")]


def launches(run):
    return [[launch["repeat"] for launch in case["launches"]] for case in run.summary["cases"]]


def test_the_same_command_redoes_only_what_is_missing_or_damaged(fake, tmp_path):
    first = run_cli(*fake, out=tmp_path)
    trials = tmp_path / "trials"
    (trials / "gpt2-tiny_fsdp" / "1" / "outcome.json").unlink()
    for name, lost in (("gpt2-tiny_fsdp/3/rank0.jsonl", 9), ("gpt2-tiny_gemini/2/rank1.jsonl", 900)):
        (trials / name).write_bytes((trials / name).read_bytes()[:-lost])

    said = run_cli("report", tmp_path)
    assert said.code == 0
    assert "trials/gpt2-tiny_fsdp/3/rank0.jsonl ends in a torn line" in said.stdout
    assert "trials/gpt2-tiny_gemini/2 is damaged" in said.stdout

    untouched = snapshot(trials, "*/3/*")
    again = run_cli(*fake, out=tmp_path)
    assert (again.code, launched(again), launches(again)) == (0, ["fsdp", "gemini"], [[1, 2, 3]] * 2)
    assert [case["tokens_per_s"] for case in again.summary["cases"]] == [
        c["tokens_per_s"] for c in first.summary["cases"]
    ]
    assert snapshot(trials, "*/3/*") == untouched
    assert launched(run_cli(*fake, out=tmp_path)) == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["steps=4"], "steps was its default, and is now 4"),
        (["engine=fsdp"], "it has 2 cases, and this command has 1"),
        (["fit", "memory_limit=1GB"], "another command made it"),
    ],
)
def test_other_settings_are_refused_and_nothing_is_overwritten(fake, tmp_path, arguments, words):
    run_cli(*fake, "repeats=1", out=tmp_path)
    before = snapshot(tmp_path)
    refused = run_cli(*arguments, *fake, "repeats=1", out=tmp_path)
    assert (refused.code, snapshot(tmp_path)) == (2, before)
    assert words in refused.stderr


@pytest.mark.parametrize("name", ["notes.txt", "run.json", "summary.json"])
def test_a_folder_that_is_not_ours_is_refused_untouched(fake, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    assert (run_cli(*fake, out=tmp_path).code, snapshot(tmp_path)) == (2, {name: b'{"mine": 1}'})


def test_a_folder_that_another_run_is_using_is_refused(fake, tmp_path):
    job = [*fake, "engine=fsdp", f"seed={faults.HANG}"]
    first = start_cli(*job, out=tmp_path)
    try:
        wait_for((tmp_path / "trials" / "gpt2-tiny_fsdp" / "1" / "rank0.jsonl").exists)
        second = run_cli(*job, out=tmp_path)
    finally:
        first.kill()
        first.communicate()
    assert (second.code, "another run is writing" in second.stderr) == (2, True)
    assert [path.name for path in (tmp_path / "trials" / "gpt2-tiny_fsdp").iterdir()] == ["1"]


@pytest.mark.parametrize("writer", ["controller", "rank"])
def test_a_full_disk_stops_the_run_and_blames_no_case(fake, tmp_path, writer):
    job, out = [*fake, "engine=fsdp", f"seed={faults.NO_SPACE}"], tmp_path / "mon étude"
    stopped = run_cli(*job, out=out, env={"FULL_DISK_FOR": writer, "MARK": str(out)})
    assert (stopped.code, launches(stopped), stopped.case()["status"], survivors(out)) == (1, [[1]], "ok", [])
    assert "the disk is full" in stopped.stderr and "Traceback" not in stopped.stderr
    resumed = run_cli(*job, out=out)
    assert (resumed.code, launched(resumed), launches(resumed)) == (0, ["fsdp"] * 2, [[1, 2, 3]])


@pytest.mark.all
def test_a_controller_killed_at_random_moments_loses_and_doubles_nothing(fake, tmp_path):
    command = [sys.executable, ROOT / "scripts" / "kill_and_resume.py", *fake, "seed=0,10,11,12"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "30 kills" in done.stdout


def test_a_signal_to_the_whole_job_is_not_taken_for_a_crash(fake, tmp_path):
    controller = start_cli(*fake, "engine=fsdp", f"seed={faults.HANG}", out=tmp_path)
    trial = tmp_path / "trials" / "gpt2-tiny_fsdp" / "1"
    wait_for((trial / "rank0.jsonl").exists)
    for worker in psutil.Process(controller.pid).children():
        worker.terminate()
    time.sleep(0.1)
    controller.terminate()
    controller.communicate()
    assert (controller.returncode, (trial / "outcome.json").exists()) == (143, False)


def test_changed_data_or_a_lost_engine_stops_a_resume(fake, tmp_path):
    (tmp_path / "rows.txt").write_text("some text")
    job, out = [*fake, "engine=fsdp", "repeats=1", f"data={tmp_path / 'rows.txt'}"], tmp_path / "run"
    run_cli(*job, out=out)
    shutil.rmtree(out / "trials")
    lost = run_cli(*job, out=out, env={"MISSING": '{"fsdp": "gone"}'})
    assert (lost.code, "cannot be resumed, because now fsdp cannot be imported" in lost.stderr) == (1, True)
    (tmp_path / "rows.txt").write_text("same size")
    changed = run_cli(*job, out=out)
    assert (changed.code, "the data's checksum was" in changed.stderr) == (2, True)


def test_a_trial_that_is_done_again_is_a_new_wandb_run(fake, tmp_path):
    for _ in range(2):
        shutil.rmtree(tmp_path / "trials", ignore_errors=True)
        run_cli(*fake[:2], "engine=fsdp", "repeats=1", out=tmp_path)
    assert len({path.name.split("-")[3] for path in tmp_path.glob("wandb/offline-run-*")}) == 2 + 1


@pytest.mark.parametrize("damage", [{"machine": {}}, {"request": {}}, {"request": []}, {"command": 3}])
def test_a_damaged_run_is_not_resumed_with_a_traceback(fake, tmp_path, damage):
    job = [*fake, "engine=fsdp", "repeats=1"]
    run_cli(*job, out=tmp_path)
    (tmp_path / "run.json").write_text(json.dumps(json.loads((tmp_path / "run.json").read_text()) | damage))
    refused = run_cli(*job, out=tmp_path)
    assert (refused.code, "is damaged" in refused.stderr) == (2, True)


def test_ranks_that_linger_and_a_closed_terminal_cost_no_result(fake, tmp_path):
    controller = start_cli(*fake, "engine=fsdp", "repeats=1", f"seed={faults.LINGERS}", out=tmp_path)
    controller.stdout.close()
    controller.wait(120)
    assert json.loads((tmp_path / "summary.json").read_text())["cases"][0]["status"] == "ok"
    assert (tmp_path / "report.html").exists()
