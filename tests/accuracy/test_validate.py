"""The virtual GPU against real A100s."""

import json

import pytest

from support.harness import run_cli

pytestmark = pytest.mark.all


def test_the_reference_rows_of_torch_113_and_colossalai_hold(python_of, tmp_path):
    run = run_cli(
        "validate", *(f"--series={name}" for name in ("gpt2-fsdp-1.13", "t5-fsdp-1.13", "gpt2-gemini")), out=tmp_path
    )
    assert run.code == 0, run.stdout + run.stderr
    assert [case["status"] for case in run.summary["cases"]] == ["ok"] * 7
    allocated, reserved, time = json.loads((tmp_path / "validation.json").read_text())["errors"].values()
    assert allocated["worst"] < 0.001
    assert reserved["median"] < 0.05 and reserved["worst"] < 0.12
    assert time["median"] < 0.15
    skipping = run.case(model="t5-3b", batch_size=8)
    assert (skipping["optimizer_steps"], [finding["code"] for finding in skipping["findings"]]) == (0, ["quirks"])


def test_the_study_can_be_predicted_for_more_steps(python_of, tmp_path):
    run = run_cli("validate", "--series=gpt2-fsdp-1.13", "--steps=7", out=tmp_path)
    assert [case["optimizer_steps"] for case in run.summary["cases"]] == [7, 7]
    refused = run_cli("validate", tmp_path, "--steps=7", out=tmp_path / "other")
    assert (refused.code, "--steps is for the study's runs" in refused.stderr) == (2, True)


def test_compare_calls_the_studys_race_unfair_and_names_the_cache(python_of, tmp_path):
    for name in ("gpt2-fsdp-1.13", "gpt2-gemini"):
        run_cli(f"cfg/study-2023/{name}.yaml", "model_config.n_layer=2", "wandb.mode=disabled", out=tmp_path / name)
    compared = run_cli("compare", tmp_path / "gpt2-fsdp-1.13", tmp_path / "gpt2-gemini")
    assert compared.code == 0
    assert "not fair" in compared.stdout and "use_cache" in compared.stdout


def test_the_bare_default_run_leads_with_predictions_and_launches_each_case_once(python_of, tmp_path):
    run = run_cli(out=tmp_path, env={"WANDB_MODE": "disabled"})
    found = [(case["settings"]["model"], case["source"], case["status"]) for case in run.summary["cases"][::2]]
    expected = [("gpt2-tiny", "measured"), ("t5-tiny", "measured"), ("gpt2-xl", "predicted"), ("t5-3b", "predicted")]
    assert (run.code, found) == (0, [(*pair, "ok") for pair in expected])
    lines = run.stdout.splitlines()
    assert [line.split(":")[0] for line in lines[:2]] == ["gpt2-xl", "t5-3b"] and "(predicted, likely" in lines[0]
    assert "gave gpt2-tiny and t5-tiny the same losses" in lines[2] and len(lines) <= 25
    assert [len(case["launches"]) for case in run.summary["cases"]] == [1] * 8
