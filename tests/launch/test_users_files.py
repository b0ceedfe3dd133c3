"""A command changes no file unless it is told to, and leaves nothing behind however it ends."""

import signal
import subprocess
import sys
import zipfile

import pytest

from support.harness import TESTS, run_cli, snapshot, start_cli, survivors, wait_for
from virtual_gpu.isolation.scratch import SHARED_MEMORY, scratch_folder

FAULTS = TESTS / "worker" / "scripts" / "faults"
ONCE = ["repeats=1", "wandb.mode=disabled"]
SAVES_FOR_EVER = """import time
with open("ckpt.pt", "wb", buffering=0) as file:
    for piece in b"whole":
        file.write(bytes([piece]))
        time.sleep(0.7)
time.sleep(1)
open("second shard", "w").write("whole")
time.sleep(600)
"""


@pytest.mark.parametrize("words", [["slow_save.py"], pytest.param(["saves.py", "--background"], marks=pytest.mark.all)])
def test_a_measured_command_leaves_a_checkpoint_alone(real_python, tmp_path, words):
    (tmp_path / "ckpt.pt").write_text("weeks of work")
    done = run_cli(*ONCE, f"env={real_python}", "--", "python", FAULTS / words[0], *words[1:], cwd=tmp_path)
    assert (done.code, "write_files=true" in done.stdout) == (0, True), done.stderr
    assert (tmp_path / "ckpt.pt").read_text() == "weeks of work"


def test_with_write_files_a_save_on_a_thread_is_finished(real_python, tmp_path):
    done = run_cli(
        *ONCE, f"env={real_python}", "write_files=true", "--", "python", FAULTS / "slow_save.py", cwd=tmp_path
    )
    with zipfile.ZipFile(tmp_path / "ckpt.pt") as saved:
        assert (done.code, saved.testzip()) == (0, None)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_with_write_files_a_save_outlasts_the_controller(tmp_path, number):
    words = ["--", sys.executable, "-c", SAVES_FOR_EVER]
    controller = start_cli(*ONCE, "write_files=true", *words, cwd=tmp_path, env={"MARK": str(tmp_path)})
    wait_for((tmp_path / "ckpt.pt").exists)
    controller.send_signal(number)
    controller.communicate(timeout=120)
    assert (survivors(tmp_path), (tmp_path / "ckpt.pt").read_text()) == ([], "whole")
    assert (tmp_path / "second shard").read_text() == "whole"


def test_a_killed_run_leaves_no_scratch(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    script = "import time; open('cache.bin', 'w').write('1' * 2**20); time.sleep(600)"
    variables = {"MARK": str(tmp_path), "TMPDIR": str(temporary)}
    controller = start_cli(*ONCE, "--", sys.executable, "-c", script, cwd=tmp_path, env=variables)
    wait_for(lambda: list(temporary.glob(f"*/*/layers/files{tmp_path}/cache.bin")))
    controller.kill()
    controller.communicate(timeout=60)
    assert survivors(tmp_path) == []
    run_cli(*ONCE, "--", "true", cwd=tmp_path, env=variables)
    assert list(temporary.iterdir()) == []


def test_scratch_that_is_in_use_is_not_removed():
    with scratch_folder() as first, scratch_folder():
        assert first.is_dir()
    assert not first.parent.exists()


def test_with_no_compiler_a_command_is_refused_rather_than_left_to_write(tmp_path):
    variables = {"CC": "no-such-compiler", "SHARDBENCH_CACHE": str(tmp_path / "cache")}
    done = run_cli(*ONCE, "--", "touch", "made", cwd=tmp_path, env=variables)
    assert (done.code, "write_files=true" in done.stderr, (tmp_path / "made").exists()) == (1, True, False)


@pytest.mark.all
def test_no_way_of_writing_changes_a_file(real_python, tmp_path):
    work = tmp_path / "work"
    with scratch_folder(SHARED_MEMORY) as in_memory:
        subprocess.run(["bash", FAULTS / "writes_setup.sh", work, in_memory], check=True)
        before, caches = (snapshot(work), snapshot(in_memory)), {"HF_HUB_CACHE": "models", "TORCH_HOME": "torch"}
        words = ["--out", tmp_path / "run", "device=virtual:h100-80gb", "--", "python", FAULTS / "writes.py"]
        done = run_cli(*ONCE, f"env={real_python}", *words, cwd=work, env={k: str(work / v) for k, v in caches.items()})
        assert (done.code, snapshot(work), snapshot(in_memory)) == (0, *before), done.stdout
    assert "Traceback" not in next(tmp_path.glob("run/trials/*/1/launch.log")).read_text()


@pytest.mark.all
def test_a_new_run_maps_a_data_set_anew(python_of, tmp_path):
    (tmp_path / "rows.txt").write_text("row\n" * 8)
    for length in ("64", "4096"):
        (tmp_path / "length.txt").write_text(length)
        words = ["--out", length, "device=virtual:h100-80gb", "--", "python", FAULTS / "stale_datasets.py"]
        variables = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
        assert run_cli(*ONCE, f"env={python_of('examples')}", *words, cwd=tmp_path, env=variables).code == 0
        assert f"row length {length}" in next(tmp_path.glob(f"{length}/trials/*/1/launch.log")).read_text()
