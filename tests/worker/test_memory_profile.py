"""What holds the memory: in scripts that drive the profiler, and in our own loop."""

import functools
import json
import os
import subprocess

import pytest

from shardbench.report.content.memory import memory_of
from shardbench.store.folder import RunFolder
from support.harness import ROOT, TESTS, marked, run_cli

SCRIPT = TESTS / "worker" / "scripts" / "profiled.py"
ALL = pytest.mark.all
SETUPS = [marked("cai-latest", "cpu"), pytest.param("cai-latest", "cuda", marks=ALL), marked("nightly", "cuda")]
ON_CUDA = SETUPS[1:]


def line(comment):
    (number,) = [n for n, text in enumerate(SCRIPT.read_text().splitlines(), 1) if text.endswith(f"  # {comment}")]
    return f"profiled.py:{number}"


def total(holders, **wanted):
    return sum(holder["bytes"] for holder in holders if wanted.items() <= holder.items())


@pytest.fixture(scope="module")
def profiled(python_of):
    @functools.cache
    def run(env, device):
        command = [python_of(env), *(["-m", "virtual_gpu"] if device == "cuda" else []), SCRIPT, device]
        variables = os.environ | {"PYTHONPATH": str(ROOT / "bench")}
        variables.pop("CUDA_VISIBLE_DEVICES")
        done = subprocess.run(command, env=variables, cwd=SCRIPT.parent, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.mark.parametrize(("env", "device"), SETUPS)
def test_a_scripts_peak_is_given_to_its_modules_and_lines(profiled, env, device):
    result = profiled(env, device)["numbers"]
    holders, weights = result["holders"], 4 * (4 * (2 * 64 * 512 + 512 + 64) + 65 * 2048)
    assert total(holders) == result["memory/peak_allocated_bytes"]
    assert total(holders, part="activations", module="layers.*.up", where=line("up")) == 4 * 256 * 512 * 4
    assert total(holders, part="optimizer_state", module="head") == 2 * 4 * 65 * 2048
    assert total(holders, part="parameters") == pytest.approx(weights, abs=4 * 256)  # the allocator rounds four biases
    # With few rows, a cuBLAS workspace that newer torches free at once would decide when the peak is.
    rows, at_the_loss = (2**15, profiled(env, device)["large"]) if device == "cuda" else (256, result)
    assert total(at_the_loss["holders"], where=line("loss")) >= 2 * rows * 2048 * 4  # one is the backward pass's
    step = result["step_memory"]
    assert max(map(sum, zip(*step["parts"].values(), strict=True))) == total(holders)
    assert [phase for phase, _ in step["phase_ends"]] == ["forward", "backward", "optimizer"]
    assert step["parts"]["gradients"][-1] == pytest.approx(weights, abs=4 * 256)


@pytest.mark.parametrize(("env", "device"), SETUPS)
def test_a_leak_is_told_by_the_line_that_keeps_it(profiled, env, device):
    results, scalar = profiled(env, device), 512 if device == "cuda" else 4
    expected = {
        "list": ("list", "loss", scalar),
        "sum": ("sum", "loss", 0),
        "history": ("history", "loss", scalar),
        "outputs": ("outputs", "logits", 256 * 2048 * 4),
        "recomputed": ("list", "loss", scalar),
    }
    for name, (keeps, makes, size) in expected.items():
        (leak,) = results[name]["leaks"]
        assert (leak["kept_at"], leak["made_at"], leak["bytes_per_step"]) == (line(keeps), line(makes), size)
        assert leak["nodes_per_step"] > 20 and leak["at_least"] == (name == "recomputed")
    assert results["numbers"]["leaks"] == []
    retained, freed = (results[name]["step_memory"]["parts"]["activations"][0] for name in ("retained", "list"))
    growth = retained - freed  # as the seventh step begins
    assert results["retained"]["leaks"][0]["bytes_per_step"] == pytest.approx(growth / 6, rel=0.01)


@pytest.mark.parametrize(("env", "device"), ON_CUDA)
def test_a_script_that_runs_out_is_told_what_held_its_memory(profiled, env, device):
    results = profiled(env, device)
    failure = results["oom"]
    assert failure["allocation"]["bytes"] == 2**15 * 2048 * 4
    assert failure["allocation"]["where"] in (line("loss"), line("head"))
    assert failure["holders"][0]["where"] == line("loss")
    whole, recomputed = (results[name]["memory/peak_allocated_bytes"] for name in ("large", "large, recomputed"))
    assert failure["savable"]["checkpointing_bytes"] == pytest.approx(whole - recomputed, rel=0.05)
    assert results["leaks until oom"]["leaks"][0]["kept_at"] == line("list")
    spike = results["spike"]["setup_holders"][0]
    assert (spike["bytes"], spike["where"]) == (2**28, line("spike"))


def test_our_loops_holders_add_up_to_each_part_of_its_split(default_run):
    for case in default_run.summary["cases"]:
        holders, parts = case["peak_holders"], list(case["memory_split_bytes"].items())[:5]
        assert total(holders) == case["peak_allocated_bytes"]
        assert all(total(holders, part=part) == size for part, size in parts)
        assert holders == sorted(holders, key=lambda holder: -holder["bytes"])
        assert any((holder["where"] or "").startswith("transformers/") for holder in holders)
        assert not any("_wrapped_module" in (holder["module"] or "") for holder in holders)
        assert "memory_leak" not in [finding["code"] for finding in case["findings"]]
    assert "step_memory" not in json.dumps(default_run.summary)


def test_a_steps_chart_has_geminis_shards_as_parameters_throughout(default_run):
    folder = RunFolder(default_run.folder)
    gemini = [case for case in folder.cases if case.settings.engine == "gemini"]
    assert gemini
    for case in gemini:
        (inspected,) = folder.trial(case, 0).ranks[0].inspected
        assert min(inspected["step_memory"]["parts"]["parameters"]) == inspected["at_peak"]["parameter_bytes"]


@ALL
def test_what_a_change_would_save_is_what_it_does_save(real_python, tmp_path):
    job = {"model": "gpt2", "engine": "fsdp", "device": "virtual:a100-40gb", "world_size": 4, "batch_size": 8}
    job |= {"seq_len": 512, "activation_checkpointing": False, "steps": 1, "warmup_steps": 1, "wandb.mode": "disabled"}
    changes = {"activation_checkpointing": True, "loss_chunk_size": 512, "batch_size": 4, "world_size": 8}
    others = [{}, {"memory_limit": "7500MiB"}, {"batch_size": 512}]
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"cases": others + [dict([each]) for each in changes.items()]}))
    whole, failed, refused, *changed = run_cli(tmp_path / "job.yaml", out=tmp_path / "run").typed.cases
    assert (failed.status, failed.failed_allocation["bytes"]) == ("oom", pytest.approx(8 * 512 * 50257 * 4, rel=1e-3))
    assert failed.peak_holders[1]["module"] == "transformer.h.*.mlp.act"
    estimates = {remedy.change: remedy.saves_bytes for remedy in failed.remedies}
    for (key, value), case in zip(changes.items(), changed, strict=True):
        saved = whole.peak_allocated_bytes - case.peak_allocated_bytes
        assert estimates[f"{key}={str(value).lower()}"] == pytest.approx(saved, rel=0.15)
        assert total(case.peak_holders) == case.peak_allocated_bytes
    assert "(the logits, at the least)" in memory_of(refused).largest[0]


@ALL
def test_a_cpu_case_over_its_limit_has_holders(real_python, tmp_path):
    job = ["model=gpt2-tiny", "engine=ddp", "world_size=1", "activation_checkpointing=false", "memory_limit=16MiB"]
    case = run_cli(*job, "steps=1", "repeats=1", "wandb.mode=disabled", out=tmp_path).case()
    assert case["status"] == "oom" and f"{total(case['peak_holders']) / 2**20:.1f} MiB" in case["reason"]
    assert "activation_checkpointing=true" in [remedy["change"] for remedy in case["remedies"]]


def test_a_predicted_peak_in_the_backward_pass_goes_to_its_own_module(real_python, tmp_path):
    """The embedding's gradient has a size that the allocator's history cannot place."""
    small = "model=gpt2 model_config.n_layer=3 seq_len=128 batch_size=2 world_size=4 device=virtual:a100-80gb"
    run = run_cli(*small.split(), "engine=fsdp", "wandb.mode=disabled", out=tmp_path / "run")
    assert run.case()["peak_holders"][0]["module"] == "transformer.wte"


def test_the_input_that_fsdp_casts_for_an_adapter_is_an_activation(real_python, tmp_path):
    small = "model=gpt2 model_config.n_layer=3 batch_size=8 activation_checkpointing=false device=virtual:a100-80gb"
    run = run_cli(*small.split(), "engine=fsdp", "adapter=lora", "wandb.mode=disabled", out=tmp_path / "run")
    assert {each["part"] for each in run.case()["peak_holders"] if "peft/" in (each["where"] or "")} == {"activations"}
