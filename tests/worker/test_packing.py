"""A packed sample trains as its rows would one by one."""

import json

import pytest

from support import parity
from support.configs import CONFIGS
from support.harness import marked, run_cli, run_script

SMALL = CONFIGS["gpt_neox"] | {"head_dim": 16, "pad_token_id": 0}
WINDOWED = SMALL | {"sliding_window": 4}
APART = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 300},
    "llama": SMALL,
    "llama4_text": SMALL | {"intermediate_size_mlp": 64, "num_local_experts": 2},
    "opt": CONFIGS["opt"],
    "mistral": WINDOWED,
    "gemma2": WINDOWED,  # only every other layer has the window
    "qwen2": WINDOWED,  # which only transformers 4 applies unasked
    "gpt_neox": WINDOWED,  # a family that has no window
}
REFUSED = {"mamba": CONFIGS["mamba"], "bloom": {"hidden_size": 64, "n_layer": 1, "n_head": 4, "vocab_size": 300}}
REFUSED["bert-generation"] = SMALL
BY_VERSION = {"moshi": WINDOWED | {"ffn_dim": 64}}  # whose window transformers 5 ignores
PACKED = {"model": "llama-tiny", "data": "rows.csv", "packing": True, "precision": "fp32", "seq_len": 32}
GPT2, BF16 = PACKED | {"model": "gpt2-tiny", "activation_checkpointing": True}, {"precision": "bf16"}
CASES = {
    "cai-latest": {
        "fsdp": GPT2 | {"engine": "fsdp", "grad_accumulation": 2},
        "fsdp bf16": PACKED | BF16 | {"engine": "fsdp", "loss_chunk_size": 24},
        "ddp": PACKED | BF16 | {"engine": "ddp"},
        "gemini": GPT2 | BF16 | {"engine": "gemini"},
        "gemini tensor": PACKED | BF16 | {"engine": "gemini", "tensor_parallel": 2},
        "cai-zero2": PACKED | BF16 | {"engine": "cai-zero2"},
        "cai-hybrid llama": PACKED | {"engine": "cai-hybrid", "tensor_parallel": 2},
        "cai-hybrid gpt2": GPT2 | {"engine": "cai-hybrid", "tensor_parallel": 2},
    },
    "nightly": {
        "fsdp2 tensor": PACKED | {"engine": "fsdp2", "tensor_parallel": 2},
        "deepspeed": GPT2 | {"engine": "deepspeed"},
    },
    "cai": {"gemini": GPT2 | BF16 | {"engine": "gemini"}, "fsdp": GPT2 | {"engine": "fsdp"}},
}


@pytest.mark.parametrize("env", [marked("cai-latest"), marked("nightly")])
def test_a_model_keeps_the_rows_apart_or_says_why_it_cannot(python_of, tmp_path, env):
    for family, values in (APART | REFUSED | BY_VERSION).items():
        (tmp_path / family).mkdir()
        (tmp_path / family / "config.json").write_text(json.dumps({"model_type": family} | values))
    found = run_script(python_of(env), "packed_rows.py", tmp_path)
    apart = APART | (BY_VERSION if env == "nightly" else {})
    for name in (f"{family} {kernel}" for family in apart for kernel in ("eager", "sdpa")):
        assert found[name]["rows"] > 4
        assert found[name]["packed"] == pytest.approx(found[name]["alone"], rel=1e-5), name
    assert "recurrent" in found["mamba eager"] and "positions" in found["bloom eager"]
    assert ("looks ahead" if env == "nightly" else "takes no mask") in found["bert-generation eager"]
    assert env == "nightly" or "no causal mask" in found["moshi eager"]


@pytest.mark.all
@pytest.mark.parametrize("env", CASES)
def test_every_engine_trains_on_packed_rows_as_one_process_does_on_each_row(python_of, tmp_path, env):
    for trained in parity.train(CASES[env], python_of(env), tmp_path).values():
        trained.check()


@pytest.mark.all
def test_a_prediction_counts_the_mask_and_an_old_transformers_is_refused(python_of, tmp_path):
    job = (
        "model=llama-tiny",
        "device=virtual:a100-80gb",
        "seq_len=4096",
        "batch_size=1",
        "steps=1",
        "wandb.mode=disabled",
    )
    run = run_cli(*job, "engine=fsdp", "attention=sdpa", "packing=false,true", "env=cai-latest,1.13", out=tmp_path)
    plain, packed = (case["peak_allocated_bytes"] for case in run.cases(env="cai-latest"))
    assert packed - plain >= 2 * 4096**2
    assert "cannot keep packed rows apart" in run.case(env="1.13", packing=True)["reason"]
