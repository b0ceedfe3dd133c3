"""`calibrate` and `selfcheck`, with the virtual GPU in the real one's place."""

import json
import os
import shutil
import subprocess
from dataclasses import asdict

import pytest

from shardbench.config.cards import cards_with
from support.harness import ROOT, run_cli
from virtual_gpu.costs.cards import CARDS

ODD = {"tensor_efficiency": 0.6, "attention_frac": 0.7, "link_frac": 0.5, "memory_gb_s": 1200, "fp32_tflops": 12}
ODD |= {"host_link_gb_s": 10, "operator_us": 15}
ODD["sustained_frac"] = 1  # the virtual GPU is never cool, so it shows no burst. test_calibration.py has one


@pytest.mark.all
def test_calibrate_finds_the_rates_of_a_card_that_it_was_not_told(real_python, tmp_path):
    path = tmp_path / "cards.yaml"
    path.symlink_to(tmp_path / "dotfile.yaml")
    path.write_text(mine := f"# mine\nodd: {json.dumps({'like': 'a100-80gb'} | ODD)}\n")
    arguments = "calibrate", "device=virtual:odd", "env=cai-latest", "--like=a100-80gb", "--name=found"
    run = run_cli(*arguments, env={"SHARDBENCH_CARDS": str(path)})
    assert run.code == 0, run.stderr
    assert "in a real GPU's place" in run.stdout and path.read_text().startswith(mine) and path.is_symlink()
    found = asdict(cards_with(path)["found"])
    assert {key: found[key] for key in ODD} == pytest.approx(ODD, rel=0.03)
    assert found["network_gb_s"] == CARDS["a100-80gb"].network_gb_s
    assert "there is a GPU model 'found' already" in run_cli(*arguments, env={"SHARDBENCH_CARDS": str(path)}).stderr


@pytest.mark.parametrize("command", ["calibrate", "selfcheck"])
def test_with_no_gpu_they_say_how_to_try_them(command, tmp_path):
    run = run_cli(command, out=tmp_path / "out")
    assert run.code == 2 and "virtual:" in run.stderr and not (tmp_path / "out").exists()


def test_calibrate_does_not_ask_that_the_file_it_will_write_exists(tmp_path):
    run = run_cli("calibrate", "device=virtual:t44", env={"SHARDBENCH_CARDS": str(tmp_path / "new.yaml")})
    assert run.code == 2 and "virtual:t4" in run.stderr and "cannot be read" not in run.stderr


@pytest.mark.all
def test_selfcheck_runs_in_a_python_that_has_torch_alone_and_says_that_nothing_was_measured(real_python, tmp_path):
    options = "--device=virtual:h100-80gb", "--only=host-bound", "--only=out-of-memory", f"--out={tmp_path / 'out'}"
    variables = os.environ | {"SHARDBENCH_PYTHON": str(real_python), "SHARDBENCH_CACHE": str(tmp_path / "cache")}
    done = subprocess.run([ROOT / "run_benchmark.sh", "selfcheck", *options], env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert not (tmp_path / "cache" / "envs").exists()
    page = (tmp_path / "out" / "selfcheck.md").read_text()
    assert "**Nothing ran on a GPU.**" in page and "| measured" not in page
    small, large = json.loads((tmp_path / "out" / "selfcheck.json").read_text())["cases"]
    assert small["real"]["peak_allocated_bytes"] == small["predicted"]["peak_allocated_bytes"] > 0
    assert (large["real"]["status"], large["predicted"]["status"]) == ("oom", "oom")

    # As if a real GPU with no compiler had made the folder, and one case had crashed there.
    begun, crashed = tmp_path / "out" / "gpu.json", tmp_path / "out" / "out-of-memory" / "real" / "rank0.jsonl"
    begun.write_text(json.dumps(json.loads(begun.read_text()) | {"stand_in": False}))
    crashed.write_text(started := crashed.read_text().splitlines(keepends=True)[0])
    shutil.rmtree(tmp_path / "out" / "host-bound" / "predicted")
    assert run_cli("selfcheck", *options[1:]).code == 1
    again, _ = json.loads((tmp_path / "out" / "selfcheck.json").read_text())["cases"]
    figures = ["step_time_s", "peak_allocated_bytes", "peak_reserved_bytes"]
    assert [again["predicted"][name] for name in figures] == [small["predicted"][name] for name in figures]
    assert again["scored"]["errors"] == small["scored"]["errors"] and crashed.read_text() == started


@pytest.mark.all
def test_selfcheck_runs_a_script_and_writes_rows_that_validate_predicts_alike(python_of, tmp_path):
    cases = "--only=llama", "--only=evaluate-and-save", "--only=fp8"
    run = run_cli("selfcheck", "--device=virtual:h100-80gb", f"--python={python_of('nightly')}", *cases, out=tmp_path)
    assert run.code == 0 and "allocated, evaluate" in run.stdout and "allocated, save" in run.stdout, run.stdout
    checked = {
        case["name"]: case["predicted"] for case in json.loads((tmp_path / "selfcheck.json").read_text())["cases"]
    }
    assert checked["fp8"]["step_time_s"] != checked["evaluate-and-save"]["step_time_s"]
    assert run_cli("validate", tmp_path / "runs.csv", out=tmp_path / "scored").code == 0
    rows = json.loads((tmp_path / "scored" / "scoreboard.json").read_text())["rows"]
    assert [row["measured_status"] for row in rows] == [None] * 3  # nothing was measured
    for row in rows:
        assert row["peak_allocated_bytes"] == pytest.approx(checked[row["id"]]["peak_allocated_bytes"], rel=0.01)


@pytest.mark.all
def test_calibrate_starts_in_a_python_that_has_torch_alone(real_python, tmp_path):
    variables = os.environ | {"SHARDBENCH_PYTHON": str(real_python), "SHARDBENCH_CACHE": str(tmp_path / "cache")}
    command = [ROOT / "run_benchmark.sh", "calibrate", "device=virtual:gh200", f"--out={tmp_path / 'cards.yaml'}"]
    done = subprocess.run(command, env=variables, capture_output=True)
    assert done.returncode == 0 and not (tmp_path / "cache" / "envs").exists(), done.stderr
    found, real = cards_with(tmp_path / "cards.yaml")["mine"], CARDS["gh200"]  # of which a node has one
    assert found.memory_mib - found.outside_mib == pytest.approx(real.memory_mib - real.outside_mib, abs=5)


@pytest.mark.all
def test_selfchecks_t5_runs_on_a_transformers_that_has_only_eager_attention_for_it(real_python, tmp_path):
    run = run_cli("selfcheck", "--device=virtual:h100-80gb", f"--python={real_python}", "--only=t5", out=tmp_path)
    (case,) = json.loads((tmp_path / "selfcheck.json").read_text())["cases"]
    assert (run.code, case["real"]["status"], case["predicted"]["status"]) == (0, "ok", "ok")
