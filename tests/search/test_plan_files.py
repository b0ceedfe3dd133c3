"""Training with the files that a plan writes gives the plan's own losses and memory."""

import ast
import functools
import json
from dataclasses import replace

import pytest

from shardbench.config import resolve
from shardbench.config.cards import virtual_card
from shardbench.config.sweep import load_sweep
from shardbench.envs.variables import link_package, worker_variables
from shardbench.launch.specs import spec_for
from shardbench.schema.facts import Machine
from shardbench.search.recipes.files import write_recipes
from shardbench.store.folder import RunFolder
from support import parity
from support.harness import run_cli, run_script

CHECKPOINTED, CHUNKED = {"activation_checkpointing": True}, {"loss_chunk_size": 24}
PASSES, CLIPPED = {"grad_accumulation": 2}, {"max_grad_norm": 0.5}
LORA = {"adapter": "lora", "lora.target_modules": "all-linear"}
PACKED = {"packing": True, "data": "rows.csv"}
TENSOR, SEQUENCE = {"tensor_parallel": 2}, {"sequence_parallel": 2}
GPT2 = {"model": "gpt2-tiny"}
STAGES, EXPERTS = {"pipeline_parallel": 2}, {"model": "mixtral-tiny", "expert_parallel": 2}

# A name starts with its engine.
CASES = {
    "cai-latest": {
        "fsdp": CHECKPOINTED | PASSES | CLIPPED,
        "fsdp every other block": CHECKPOINTED | CHUNKED | {"checkpoint_every": 2},
        "fsdp selective": CHECKPOINTED | {"checkpoint_policy": "selective_op", "master_weights": "bf16"},
        "fsdp offloaded": {"offload": "all"},
        "fsdp lora": LORA,
        "fsdp packed": GPT2 | PACKED | CHECKPOINTED,
        "ddp": PASSES | CHUNKED,
        "torch-zero": CLIPPED,
        "gemini": GPT2 | CHECKPOINTED | PASSES | CHUNKED,
        "gemini offloaded": {"offload": "optimizer"} | CLIPPED,
        "gemini tensor": GPT2 | TENSOR | CHECKPOINTED,
        "cai-zero1": PASSES | CLIPPED,
        "cai-zero2": {"offload": "optimizer"} | CHECKPOINTED,
        "cai-zero2 lora": LORA,
        "cai-hybrid tensor": GPT2 | TENSOR | CHECKPOINTED | PASSES,
        "cai-hybrid sequence": SEQUENCE | CHECKPOINTED,
        "cai-hybrid pipeline": GPT2 | STAGES | CHECKPOINTED | PASSES,
        "cai-hybrid pipeline zero-bubble": STAGES | {"pipeline_schedule": "zero-bubble"},
        "cai-hybrid experts": EXPERTS,
        "cai-zero1 fp8": {"precision": "fp8"},
    },
    "nightly": {
        "fsdp2": CHECKPOINTED | PASSES | CHUNKED,
        "fsdp2 offloaded": {"offload": "all"},
        "fsdp2 tensor": GPT2 | TENSOR | CHECKPOINTED,
        "fsdp2 sequence": SEQUENCE | CHECKPOINTED,
        "fsdp2 pipeline": GPT2 | STAGES | CHECKPOINTED | PASSES,
        "fsdp2 pipeline interleaved": STAGES | CHUNKED | {"pipeline_schedule": "interleaved"},
        "fsdp2 experts": EXPERTS,
        "fsdp2 fp8": {"precision": "fp8"},
        "deepspeed 0": {"deepspeed.stage": 0},
        "deepspeed 2": {"deepspeed.stage": 2, "offload": "optimizer"} | PASSES | CLIPPED,
        # The usual bucket would be as large as the model, and hide a whole copy of it at set-up.
        "deepspeed 3": CHECKPOINTED | PASSES | CHUNKED | {"deepspeed.reduce_bucket_size": 10**6},
        "deepspeed 3 offloaded": GPT2 | {"offload": "all"},
        "deepspeed 3 lora": LORA,
        "deepspeed sequence": GPT2 | SEQUENCE | CHECKPOINTED,
    },
}


def cases_of(env, predicted):
    """fp8 needs a GPU. A pipeline needs all of its stages, and own_form.py predicts only one rank."""
    return {name: case for name, case in CASES[env].items() if ("pipeline" if predicted else "fp8") not in name}


def named(predicted):
    return [(env, name) for env in CASES for name in cases_of(env, predicted)]


# An engine's own Adam kernel needs a GPU.
ON_CPU = parity.BASE | {"optimizer_kernel": "torch", "steps": 4}
# Wide enough that the weights outweigh the activations, so a whole copy of them shows.
PREDICTED = ON_CPU | {"optimizer_kernel": "auto", "device": "virtual:h100-80gb", "world_size": 8, "seq_len": 256}
PREDICTED |= {"warmup_steps": 2, "steps": 1}
WIDE = {
    "gpt2-tiny": {"model_config.n_embd": 1024, "model_config.n_layer": 8},
    "llama-tiny": {"model_config.hidden_size": 1024, "model_config.intermediate_size": 8192},
    "mixtral-tiny": {"model_config.hidden_size": 1024, "model_config.intermediate_size": 4096},
}


def trained_both_ways(python, env, shared, folder):
    """Each case's trial, and what training with its files gave, or why either failed."""
    by_name = cases_of(env, shared is PREDICTED)
    cases = [{"model": "llama-tiny", "engine": name.split()[0]} | case for name, case in by_name.items()]
    cases = [case | (WIDE[case["model"]] if shared is PREDICTED else {}) for case in cases]
    (folder / "rows.csv").write_text("\n".join(["text", *("abc" * (1 + n % 4) for n in range(40))]))
    (folder / "config.yaml").write_text(json.dumps(shared | {"env": env, "cases": cases}))
    run = run_cli(folder / "config.yaml", out=folder / "run")
    summaries, stored, found, failed = run.summary["cases"], RunFolder(run.folder), {}, {}
    for name, case, summary in zip(by_name, stored.cases, summaries, strict=True):
        if summary["status"] != "ok":
            failed[name] = case.settings, summary, None, folder / name, summary["reason"]
            continue
        write_recipes(folder / name, case.settings, summary["effective"], None)
        spec_for(case.settings, folder).write(folder / name / "spec.json")
        found[name] = case.settings, summary, stored.trial(case, 0).ranks[0], folder / name
    link_package(folder)
    variables = worker_variables(python, case.settings, folder, virtual_card(case.settings))
    own = run_script(python, "own_form.py", *(folder / name for name in found), variables=variables)
    return failed | {name: (*found[name], own[name]) for name in found}


@pytest.fixture(scope="module")
def trained(python_of, tmp_path_factory):
    @functools.cache
    def launch(env, predicted):
        return trained_both_ways(python_of(env), env, PREDICTED if predicted else ON_CPU, tmp_path_factory.mktemp(env))

    return launch


@pytest.mark.all
@pytest.mark.parametrize(("env", "name"), named(predicted=False))
def test_plan_setup_gives_the_plans_losses(trained, env, name):
    _, summary, _, _, losses = trained(env, False)[name]
    assert isinstance(losses, list), losses
    assert losses == pytest.approx(summary["losses"], abs=1e-4)


@pytest.mark.all
@pytest.mark.parametrize(("env", "name"), named(predicted=True))
def test_plan_setup_needs_the_plans_memory(trained, env, name):
    _, _, records, _, peaks = trained(env, True)[name]
    assert isinstance(peaks, dict), peaks
    peak = "memory/peak_allocated_bytes"
    assert peaks["step"] == pytest.approx(records.step[-1][peak], rel=0.05)
    assert peaks["set_up"] <= 1.05 * records.built[0][peak]


@pytest.mark.all
@pytest.mark.parametrize("predicted", [False, True])
@pytest.mark.parametrize("env", CASES)
def test_plan_yaml_gives_the_plans_settings(trained, env, predicted):
    for settings, _, _, folder, _ in trained(env, predicted).values():
        (again,) = load_sweep(folder / "plan.yaml", []).cases
        left = {key: getattr(settings, key) for key in ("threads", "repeats", "outside_allocator_mib", "tokenizer")}
        left["microbatches"] = settings.microbatches if again.microbatches == "auto" else again.microbatches
        assert replace(again, **left, options=again.options.for_case(again)) == settings


def written(folder, *given):
    """The files for a case that was never run."""
    values = dict(pair.split("=") for pair in ["model=llama3-8b", "device=virtual:a100-80gb", "world_size=8", *given])
    job = load_sweep(None, map("=".join, values.items())).cases
    (case,) = resolve.for_machine(job, Machine("any", 2, 0, []))
    effective = {"optimizer_kernel": "torch-fused", "parameters": 2**30}
    return write_recipes(folder, case.settings, effective, case.settings)


@pytest.mark.parametrize("stage", [2, 3])
def test_only_zero_3_partitions_the_model_before_deepspeed_moves_it(tmp_path, stage):
    source = written(tmp_path, "engine=deepspeed", f"deepspeed.stage={stage}")["plan_setup.py"]
    calls = (ast.unparse(node.func) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    expected = ["deepspeed.zero.Init"] * (stage == 3) + ["deepspeed.initialize"]
    assert [name for name in calls if name.startswith("deepspeed.")] == expected


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("engine=ddp", {"gradient_as_bucket_view", "4.00 GiB more"}),
        ("engine=ddp world_size=1", set()),
        ("engine=ddp ddp.gradient_as_bucket_view=false", set()),
        ("engine=ddp grad_accumulation=2", set()),
        ("engine=fsdp", set()),
        ("engine=fsdp offload=all", {"unfused", "OMP_NUM_THREADS"}),
        ("engine=deepspeed offload=optimizer", {"unfused", "DeepSpeedCPUAdam", "OMP_NUM_THREADS"}),
    ],
)
def test_accelerate_yaml_says_where_it_differs_from_the_plan(tmp_path, given, said):
    text = written(tmp_path, *given.split())["accelerate.yaml"]
    words = {"gradient_as_bucket_view", "4.00 GiB more", "unfused", "DeepSpeedCPUAdam", "OMP_NUM_THREADS"}
    assert {word for word in words if word in text} == said
