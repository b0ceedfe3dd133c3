"""Commands that never train, which need no torch."""

import json
import os
import shlex
import signal
import sys

import pytest
import yaml

from shardbench.launch.command_output import last_lines
from support.harness import run_cli, start_cli, survivors, wait_for

STUBBORN = """import os, signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen("trap '' TERM; sleep 600 &", shell=True, start_new_session=True).wait()
print("waiting for data")
open("ready", "w").close()
time.sleep(600)
"""
ODD_WORDS = ["a b", "$(touch made)", "x,y", '"', "--out", "--", "é=1", "${HOME}", ""]
FAULTS_OF_A_SECOND_ALLOCATION = """import resource
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * (96 * 2**20)
faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print(faults, file=open("told", "w"))
"""
SETTINGS = ["device=cpu", "wandb.mode=disabled"]
WRITING = [*SETTINGS, "write_files=true"]


def python(source):
    return shlex.join([sys.executable, "-c", source])


def test_each_way_to_fail_has_its_status_and_output_and_leaves_nothing(tmp_path):
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    cases = [
        {"command": python("print('loading'); raise KeyError('lr')")},
        {"command": python("import os; print('loading'); os.abort()")},
        {"command": python("print('loading')")},
        {"command": shlex.join([sys.executable, "stubborn.py"]), "timeout_s": 3},
    ]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"cases": cases}))
    run = run_cli("config.yaml", *SETTINGS, out=tmp_path / "run", cwd=tmp_path, env={"MARK": str(tmp_path)})
    raised, killed, idle, hung = run.summary["cases"]
    assert [case["status"] for case in run.summary["cases"]] == ["crashed", "crashed", "crashed", "timeout"]
    assert "KeyError: 'lr'" in raised["reason"] and "SIGABRT" in killed["reason"]
    assert "no optimizer step" in idle["reason"] and "stubborn.py:6" in hung["reason"]
    assert all("loading" in case["output"] for case in (raised, killed, idle))
    assert (run.code, "waiting for data" in run.stdout, survivors(tmp_path)) == (1, True, [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_controller(tmp_path, number):
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    controller = start_cli(*WRITING, "--", sys.executable, "stubborn.py", cwd=tmp_path, env={"MARK": str(tmp_path)})
    wait_for((tmp_path / "ready").exists)
    controller.send_signal(number)
    controller.communicate(timeout=60)
    assert survivors(tmp_path) == []


def test_a_command_gets_its_words_folder_and_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['THEIRS'] = 'ran'")
    (tmp_path / "tell.py").write_text(
        "import json, os, sys; json.dump([sys.argv[1:], os.environ.get('THEIRS')], open(sys.argv[1], 'w'))"
    )
    words = [sys.executable, "tell.py", "told{batch_size}", "--tag={tag}", *ODD_WORDS]
    theirs = {"SHARDBENCH_USERS_PYTHONPATH": str(tmp_path)}
    run_cli(*WRITING, "batch_size=2,4", "vars.tag=a; b", "--", *words, cwd=tmp_path, env=theirs)
    for name in ("told2", "told4"):
        assert json.loads((tmp_path / name).read_text()) == [[name, "--tag=a; b", *ODD_WORDS], "ran"]
    assert not (tmp_path / "made").exists()


def test_a_command_on_cpu_is_scheduled_as_our_own_ranks_are(tmp_path):
    tell = "import os; print(os.sched_getscheduler(0), file=open('told', 'w'))"
    run_cli(*WRITING, "--", sys.executable, "-c", tell, cwd=tmp_path)
    assert int((tmp_path / "told").read_text()) == os.SCHED_BATCH


def test_a_commands_own_malloc_tuning_stands(tmp_path):
    (tmp_path / "faults.py").write_text(FAULTS_OF_A_SECOND_ALLOCATION)
    tuned = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_MAX_": "0"}
    run_cli(*WRITING, "--", sys.executable, "faults.py", cwd=tmp_path, env=tuned)
    assert int((tmp_path / "told").read_text()) < 40  # of 24,576 pages, or 48 huge ones


def test_a_run_is_not_resumed_once_its_commands_config_has_changed(tmp_path):
    arguments = [*SETTINGS, "--out", "run", "--", "sh", "-c", "echo {} > $1", "config.json", "written.json"]
    (tmp_path / "config.json").write_text("1")
    assert [run_cli(*arguments, cwd=tmp_path).code for _ in range(2)] == [1, 1]  # it never steps
    (tmp_path / "config.json").write_text("2")
    assert "the checksum of config.json" in run_cli(*arguments, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--"], "no command follows"),
        (["--", "no-such-launcher", "train.py"], "no-such-launcher is not on PATH"),
        (["--", "train.py"], "Write: -- python train.py"),
        (["batch_size=4", "--", "sh", "train.py"], "the command has no {batch_size}"),
        (["--", "sh", "train.py", "{batch_sise}"], "Did you mean {batch_size}?"),
        (["command=sh train.py | tee log"], "no shell reads command"),
        (["vars.lr=1"], "is for a command"),
        (["fit", "--", "sh", "train.py"], "its batch_size cannot be searched"),
        (["device=cpu", "fit", "--", "sh", "train.py"], "must come before the settings"),
        (["plan", "--", "sh", "train.py"], "CPU ranks have no GPU to fill"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(tmp_path, arguments, message):
    (tmp_path / "train.py").write_text("")
    run = run_cli(*arguments, cwd=tmp_path)
    assert (run.code, message in run.stderr) == (2, True), run.stderr


def test_shown_output_leaves_out_our_frames_and_what_a_terminal_would_obey():
    output = (
        "10%\r\x1b[31m20%\x1b[0m\n"
        '[rank0]:   File "train.py", line 3, in <module>\n[rank0]:     model(x)\n'
        '[rank0]:   File "/a/shardbench/worker/patches/step_hooks.py", line 9, in call\n[rank0]:     call()\n'
        "[rank0]: ValueError: no\n"
    )
    shown = [
        "20%",
        '[rank0]:   File "train.py", line 3, in <module>',
        "[rank0]:     model(x)",
        "[rank0]: ValueError: no",
    ]
    assert last_lines(output) == shown
