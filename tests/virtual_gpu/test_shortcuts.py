"""The fast path and the steady state save time, and must change no figure."""

import json

import pytest

from shardbench.schema.environments import ENVIRONMENTS
from support.harness import marked, run_cli, run_script

pytestmark = pytest.mark.all

BASE = {
    "device": "virtual:a100-80gb",
    "model": "gpt2",
    "model_config.n_layer": 2,
    "seq_len": 256,
    "activation_checkpointing": True,
    "warmup_steps": 2,
    "steps": 6,
    "wandb.mode": "disabled",
}
OF_THE_PREDICTION = ("time/", "memory/peak_", "memory/reserved", "memory/alloc_retries", "host/", "step", "timed")
TOTALS = ("allocator/allocated_bytes_large_pool_allocated", "allocator/allocation_large_pool_freed")


def cases_of(env):
    engines = [name for name in ("fsdp", "fsdp2", "ddp", "gemini", "deepspeed") if name in ENVIRONMENTS[env].engines]
    return [*({"engine": engine} for engine in engines), {"engine": "fsdp", "offload": "all", "memory_split": False}]


def steps_of(run, case):
    lines = (run.folder / "trials" / case["id"] / "1" / "rank0.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["event"] == "step"]


def figures(step):
    return {name: value for name, value in step.items() if name.startswith(OF_THE_PREDICTION) or name in TOTALS}


def compared(tmp_path, settings):
    """Each case with its shortcuts, and its steps, once they have been held against a run that takes none."""
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps(settings))
    quick = run_cli(config, out=tmp_path / "quick")
    # No step is left out of a run that may be asked for a snapshot of one.
    whole = run_cli(config, "memory_snapshot=true", out=tmp_path / "whole", env={"VGPU_FAST_PATH": "0"})
    for ours, theirs in zip(quick.summary["cases"], whole.summary["cases"], strict=True):
        assert (ours["status"], theirs["status"]) == ("ok", "ok")
        for a, b in zip(steps_of(quick, ours), steps_of(whole, theirs), strict=True):
            assert figures(a) == pytest.approx(figures(b), rel=1e-6, abs=1e-7)
            assert all(a[name] == b[name] for name in (*TOTALS, "memory/peak_allocated_bytes"))
            assert "same_as_step" not in b
        assert ours["peak_reserved_bytes"] == theirs["peak_reserved_bytes"]
        assert ours["effective"] == theirs["effective"]
        assert (quick.folder / "trials" / ours["id"] / "1" / "rank0.trace.json").exists()
    return [(case, steps_of(quick, case)) for case in quick.summary["cases"]]


@pytest.mark.parametrize("env", [marked(env) for env in ("cai-latest", "nightly", "cai")])
def test_every_step_is_as_if_python_had_run_all_of_it(python_of, tmp_path, env):
    cases = compared(tmp_path, BASE | {"env": env, "cases": cases_of(env)})
    assert sum("same_as_step" in step for _, steps in cases for step in steps) >= 4


def test_steps_that_take_turns_are_copied_in_turn(real_python, tmp_path):
    llama = {"model": "llama3-8b", "engine": "gemini", "world_size": 4, "batch_size": 4}
    own = {key: value for key, value in BASE.items() if key not in ("model_config.n_layer", "seq_len")}
    ((case, steps),) = compared(tmp_path, own | llama)
    assert [step.get("same_as_step") for step in steps] == [None] * 4 + [2, 3, 2, 3]

    # Its 16-bit shards lie in chunks like those that it has gathered, and still count as parameters.
    split, share = case["memory_split_bytes"], case["effective"]["parameters"] / 4
    assert 6 * share <= split["parameters"] < 6.5 * share
    assert sum(holder["bytes"] for holder in case["peak_holders"]) == case["peak_allocated_bytes"]


def test_dtensor_is_asked_about_each_shape_once_unless_a_tensor_must_move(python_of):
    facts = run_script(python_of("nightly"), "distinct_shardings.py")
    assert facts == {"in place": {"asked": [2], "same": True}, "one must move": {"asked": [3, 6], "same": True}}
