"""Adapters, experts, optimizers and types: each engine that has one must train as DDP does."""

import json

import pytest
import yaml

from support.harness import run_cli, run_script

pytestmark = pytest.mark.all

ENGINES = ["ddp", "fsdp", "gemini", "cai-zero2", "fsdp2", "deepspeed"]
LORA = {"model": "llama-tiny", "adapter": "lora", "lora.target_modules": "all-linear", "lr": 0.01}
IDLE = {"model_config.num_local_experts": 16, "model_config.num_experts_per_tok": 1, "batch_size": 1, "seq_len": 4}
# A group's settings, and the engines that refuse it. SGD, unlike Adam, would show a gradient of the wrong scale.
GROUPS = {
    "lora": (LORA | {"activation_checkpointing": True, "checkpoint_every": 2}, []),
    "qlora": (LORA | {"quantization": "nf4"}, ["gemini"]),
    "experts": ({"model": "mixtral-tiny"}, []),
    "idle experts": ({"model": "mixtral-tiny", **IDLE}, []),
    "sgd": ({"optimizer": "sgd", "lr": 0.1, "reduce_dtype": "bf16"}, ["gemini"]),
    "8 bits": ({"optimizer": "adamw-8bit", "reduce_dtype": "fp32"}, ["gemini", "fsdp2"]),
    "adafactor": ({"optimizer": "adafactor", "lr": 0.01}, ENGINES[1:]),
    "bf16": ({"master_weights": "bf16"}, []),
}
BASE = {"model": "llama-tiny", "lr": 1e-3, "steps": 3, "warmup_steps": 1, "repeats": 1, "wandb.mode": "disabled"}


def run_cases(folder, cases, **shared):
    (folder / "config.yaml").write_text(yaml.safe_dump(BASE | shared | {"cases": cases}))
    return run_cli(folder / "config.yaml", out=folder / "run")


@pytest.fixture(scope="module")
def groups(python_of, tmp_path_factory):
    python_of("nightly")
    run = run_cases(tmp_path_factory.mktemp("methods"), [own | {"engine": ENGINES} for own, _ in GROUPS.values()])
    cases = iter(run.summary["cases"])
    return run, {name: {engine: next(cases) for engine in ENGINES} for name in GROUPS}


@pytest.mark.parametrize("name", GROUPS)
def test_every_engine_that_has_it_gives_the_same_losses(groups, name):
    run, cases, refusing = groups[0], groups[1][name], GROUPS[name][1]
    statuses, reasons = ([case[key] for case in cases.values()] for key in ("status", "reason"))
    assert statuses == ["unsupported" if engine in refusing else "ok" for engine in ENGINES], reasons
    expected, trained = cases["ddp"], [case for case in cases.values() if case["status"] == "ok"]
    for case in trained:
        assert case["losses"] == pytest.approx(expected["losses"], abs=1e-2), case["label"]
        assert (case["optimizer_steps"], case["effective"]["weights"]) == (4, expected["effective"]["weights"])
    assert name == "idle experts" or expected["losses"][-1] < expected["losses"][0] - 0.1
    ids = {case["id"] for case in trained}
    pairs = [pair for pair in run.summary["comparisons"] if {pair["a"], pair["b"]} <= ids]
    assert bool(pairs) == (len(trained) > 1)
    assert [each for pair in pairs for each in pair["differences"] if each["kind"] == "unfair"] == []


def test_each_knob_is_read_back_from_the_engine(groups):
    def seen(name, key):
        return {case["effective"][key] for case in groups[1][name].values() if case["status"] == "ok"}

    assert (seen("lora", "trainable_parameters"), seen("lora", "checkpointed_blocks")) == ({74752}, {2})
    assert (seen("lora", "quantization"), seen("qlora", "quantization")) == ({"none"}, {"nf4"})
    assert (seen("sgd", "reduce_dtype"), seen("8 bits", "reduce_dtype")) == ({"bf16"}, {"fp32"})
    assert (seen("sgd", "master_dtype"), seen("bf16", "master_dtype")) == ({"fp32"}, {"bf16"})
    classes = [seen(name, "optimizer_class") for name in ("sgd", "8 bits", "adafactor", "bf16")]
    assert classes == [{"SGD"}, {"AdamW8bit"}, {"Adafactor"}, {"Adam"}]


def test_the_split_has_each_optimizers_state(groups):
    for name, each in {"experts": 8, "bf16": 4, "8 bits": 2, "adafactor": 0, "sgd": 0}.items():
        case = groups[1][name]["ddp"]
        state = case["memory_split_bytes"]["optimizer_state"] / case["effective"]["parameters"]
        assert state == pytest.approx(each, abs=0.1), name


@pytest.mark.parametrize("name", ["lora", "qlora"])
def test_what_each_engine_keeps_of_the_frozen_weights_is_recorded(groups, name):
    for engine, case in groups[1][name].items():
        if case["status"] == "ok":
            share = case["effective"]["frozen_bytes"] / case["effective"]["frozen_whole_bytes"]
            assert share == pytest.approx(0.5 if engine in ("fsdp", "fsdp2", "deepspeed") else 1, abs=0.01)
            warned = any(finding["code"] == "frozen_not_sharded" for finding in case["findings"])
            assert warned == (engine in ("gemini", "cai-zero2"))


def test_an_adapter_starts_as_the_model_itself_and_then_trains(real_python, tmp_path):
    adapted = LORA | {"lora.modules_to_save": "lm_head", "loss_chunk_size": 100, "engine": ["fsdp", "gemini"]}
    plain, fsdp, gemini = run_cases(tmp_path, [{"lr": 0.01}, adapted]).summary["cases"]
    assert fsdp["losses"][0] == pytest.approx(plain["losses"][0], abs=1e-3), fsdp["reason"]
    assert gemini["losses"] == pytest.approx(fsdp["losses"], abs=1e-2) and fsdp["losses"][-1] < fsdp["losses"][0] - 0.1
    assert fsdp["effective"]["trainable_parameters"] == 74752 + 128 * 1021


@pytest.mark.parametrize("env", ["cai-latest", "nightly"])
def test_a_chunked_loss_follows_what_a_model_does_to_its_logits(python_of, env):
    for family, gaps in run_script(python_of(env), "after_the_head.py").items():
        assert gaps == pytest.approx([0, 0], abs=1e-5), family


def test_experts_and_qlora_are_predicted(python_of, tmp_path):
    experts = {"model": "mixtral-tiny", "engine": ["fsdp", "gemini", "fsdp2", "deepspeed"], "seq_len": 1024}
    others = [LORA | {"quantization": "nf4"}, {"optimizer": ["adamw-8bit", "sgd"]}, LORA | {"engine": "gemini"}]
    python_of("nightly")
    run = run_cases(tmp_path, [experts, *others], device="virtual:h100-80gb", steps=1)
    cases = run.summary["cases"]
    assert [case["reason"] for case in cases] == [None] * 8
    even = [any(finding["code"] == "even_routing" for finding in case["findings"]) for case in cases]
    assert even == [True] * 4 + [False] * 4
    assert {launch["launch"] for case in cases for launch in case["launches"]} == {"fork"}
    for case in cases[0], cases[2]:  # FSDP2's own default has changed with torch
        events = json.loads((run.folder / "trials" / case["id"] / "1" / "rank0.trace.json").read_text())["traceEvents"]
        reduced = sum(event["args"]["bytes"] for event in events if event["name"] == "reduce_scatter")
        assert case["effective"]["reduce_dtype"] == "bf16"
        assert reduced == pytest.approx(2 * case["effective"]["parameters"], rel=0.01)
    # The experts are separate layers in one environment and fused in the other, and do the same arithmetic.
    assert cases[0]["step_time_split_s"]["compute"] == pytest.approx(cases[2]["step_time_split_s"]["compute"], rel=0.5)
