"""Watching a script changes nothing in it, and its step is one whole cycle of its optimizers."""

import re
import shlex

import pytest
import yaml

from support.harness import TESTS, run_cli

FAULTS, USERS = (TESTS / "worker" / "scripts" / name for name in ("faults", "users"))
VIRTUAL, GIB, MIB = "virtual:h100-80gb", 2**30, 2**20
SMALL, LARGE = 65 * 64, 65 * 4096  # the parameters of the models in cycles.py


def run_scripts(python, folder, device, scripts):
    """`scripts` has each one's further settings, by its file and arguments. Its case is returned with its output."""
    cases = []
    for words, settings in scripts.items():
        name, *arguments = words.split()
        path = next(each / name for each in (FAULTS, USERS) if (each / name).exists())
        cases.append({"command": shlex.join(["python", str(path), *arguments]), **settings})
    config = {
        "env": str(python),
        "device": device,
        "repeats": 1,
        "wandb.mode": "disabled",
        "whole_job": False,
        "cases": cases,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    run = run_cli("config.yaml", out=folder / "run", cwd=folder)
    found = dict(zip(scripts, run.summary["cases"], strict=True))
    for case in found.values():
        case["log"] = (run.folder / "trials" / case["id"] / "1" / "launch.log").read_text()
        assert case["status"] == "ok", f"{case['reason']}\n{case['log']}"
    return found


def codes(case):
    return {finding["code"] for finding in case["findings"]}


@pytest.fixture(scope="module")
def predicted(real_python, tmp_path_factory):
    scripts = {"deleted_model.py": {}, "dcgan.py": {}, "wgan.py": {}}
    return run_scripts(real_python, tmp_path_factory.mktemp("watched"), VIRTUAL, scripts)


def test_a_deleted_model_is_freed(predicted):
    case = predicted["deleted_model.py"]
    assert "after del: 0.0" in case["log"] and case["effective"]["other_parameters"] == 0
    assert case["peak_allocated_bytes"] / GIB == pytest.approx(6.07, abs=0.01)


def test_a_gans_step_is_its_whole_iteration(predicted):
    case = predicted["dcgan.py"]
    printed_ms = float(re.findall(r"iteration: (\S+)", case["log"])[-1])
    assert 1000 * case["step_time_s"] == pytest.approx(printed_ms, rel=0.01)


def test_an_optimizer_that_steps_rarely_is_waited_for(predicted):
    case = predicted["wgan.py"]
    assert case["peak_allocated_bytes"] / GIB == pytest.approx(10.19, abs=0.01)
    assert case["effective"]["parameters"] == 8 * 8193 * 8192 + 8193


@pytest.mark.all
def test_cycles_of_any_shape(real_python, tmp_path):
    expected = {  # the first model's turns in a step, and the parameters that train
        "AABB": (2, SMALL + LARGE),
        "BAAAAA": (5, SMALL + LARGE),
        "A+": (1, SMALL + LARGE),
        "AB!:AB": (1, SMALL + LARGE),
        "A": (1, SMALL),
    }
    scripts = {f"cycles.py {order}": {} for order in expected} | {"cycles.py AAB": {"warmup_steps": 0, "steps": 1}}
    *cases, first_step = run_scripts(real_python, tmp_path, VIRTUAL, scripts).values()
    cases = dict(zip(expected, cases, strict=True))
    seen = {
        order: (case["effective"]["passes_per_step"], case["effective"]["parameters"]) for order, case in cases.items()
    }
    assert seen == expected
    assert [order for order, case in cases.items() if "optimizer_never_stepped" in codes(case)] == ["A"]
    assert first_step["samples_per_s"] * first_step["step_time_s"] == pytest.approx(2 * 8)


@pytest.mark.all
def test_a_compiled_model_keeps_its_one_graph(python_of, tmp_path):
    for case in run_scripts(python_of("examples"), tmp_path, VIRTUAL, {"compiled_loss.py": {}}).values():
        assert re.findall(r"graphs (\d+)", case["log"]) == ["1"] * 3
        assert case["peak_allocated_bytes"] / GIB == pytest.approx(2.61, abs=0.01)
        printed_ms = float(re.findall(r"(\S+) ms", case["log"])[-1])
        assert printed_ms == pytest.approx(7.0, rel=0.02)  # as it prints without the observer
        assert 0 < 1000 * case["step_time_s"] - printed_ms < 0.5  # its timer leaves out its own printing


@pytest.mark.all
@pytest.mark.parametrize("env", ["cai-latest", "examples"])
def test_a_compiled_model_runs_compiled_on_cpu(python_of, tmp_path, env):
    scripts = {"fullgraph_cpu.py": {}, "on_cpu.py compiled": {"warmup_steps": 1, "steps": 1}}
    whole, fused = run_scripts(python_of(env), tmp_path, "cpu", scripts).values()
    assert whole["optimizer_steps"] == 13 and whole["effective"]["compiled"]
    # Uncompiled, each of the hook's operators would keep a further 4 MiB for the backward pass.
    assert 3 * 4 * MIB < fused["peak_allocated_bytes"] < 5 * 4 * MIB


def test_tensors_that_pile_up_on_cpu_get_their_line(real_python, tmp_path):
    scripts = {"on_cpu.py growing": {"warmup_steps": 6, "steps": 1}, "on_cpu.py": {"warmup_steps": 1, "steps": 4}}
    lines = (USERS / "on_cpu.py").read_text().splitlines()
    (line,) = (number for number, text in enumerate(lines, 1) if text.endswith("# makes the output"))
    for case in run_scripts(real_python, tmp_path, "cpu", scripts).values():
        largest = case["peak_holders"][0]
        assert (largest["part"], largest["where"].rpartition("/")[2]) == ("activations", f"on_cpu.py:{line}")
        assert largest["bytes"] >= 6 * 4 * MIB  # the traced step's output, and those of the five before it
