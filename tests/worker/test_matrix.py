"""Every engine in every environment that has it, against a plain single-process loop there."""

import functools
import re

import pytest

from shardbench.schema.engines import ENGINES
from shardbench.schema.environments import ENVIRONMENTS
from support import parity
from support.harness import ROOT

MODELS = ("gpt2-tiny", "t5-tiny")
QUICK = "each engine once, in cai-latest"
OLD = ("1.13", "cai")
NO_FP16_ON_CPU = (*OLD, "2.1")
ACCUMULATED = {"data": "rows.csv", "batch_size": 1, "grad_accumulation": 2}
OFFLOADS = {"fsdp": "all", "fsdp2": "all", "gemini": "all", "cai-zero1": "optimizer", "cai-zero2": "optimizer"}
OFFLOADS |= {"cai-hybrid": "optimizer"}
OWN_OPTIONS = {
    "fsdp": [{"fsdp.sharding_strategy": strategy} for strategy in ("SHARD_GRAD_OP", "NO_SHARD")],
    "fsdp2": [
        {"fsdp2.reshard_after_forward": False},
        {"fsdp2.no_sync": True, **ACCUMULATED},
        {"fsdp2.shard_group_size": 2, "world_size": 4, "batch_size": 1},
    ],
    "gemini": [{"gemini.placement_policy": "auto"}, {"offload": "optimizer"}],
    "cai-zero2": [{"cai-zero2.overlap_communication": False}],
    "ddp": [{"ddp.gradient_as_bucket_view": False, "ddp.bucket_cap_mb": 1}],
    "deepspeed": [
        *(
            {"deepspeed.stage": stage, "precision": kind, **ACCUMULATED}
            for stage in (0, 1, 2)
            for kind in ("fp32", "bf16")
        ),
        *({"deepspeed.stage": stage, "offload": "optimizer"} for stage in (1, 2, 3)),
        {"offload": "all"},
        {"deepspeed.stage": 2, "deepspeed.contiguous_gradients": False, "deepspeed.reduce_bucket_size": 50_000},
    ],
}
COMPILED = {"compile": True, "model_config.n_layer": 1}
REFUSED = {
    "1.13": {
        "use_orig_params": {"fsdp.use_orig_params": True},
        "hybrid sharding": {"fsdp.sharding_strategy": "HYBRID_SHARD"},
        "expandable_segments": {"alloc_conf": "expandable_segments:True"},
        "torch.compile": {"engine": "ddp", "compile": True},
        "fp16 on CPU": {"precision": "fp16"},
    },
    "cai": {"enable_gradient_accumulation": {"engine": "gemini", "grad_accumulation": 2}},
}


def engine_cases(env, engine):
    exact = "bf16" if engine == "gemini" else "fp32"
    precisions = {exact, "bf16"} | (set() if env in NO_FP16_ON_CPU or engine == "deepspeed" else {"fp16"})
    # Only cai-cu128's torch is not cai-latest's, and nightly tries every option on a newer one.
    if env == "cai-cu128" or engine == "cai-hybrid":  # whose own options are in test_splits.py
        thorough = engine == ("gemini" if env == "cai-cu128" else "cai-hybrid")
        own = [{"offload": OFFLOADS[engine]}, {"precision": "fp16"}, ACCUMULATED] if thorough else []
        return [
            {"engine": engine, "model": MODELS[0], "precision": "bf16"} | v for v in [{}, {"model": MODELS[1]}, *own]
        ]
    variants = [{"model": model, "precision": precision} for model in MODELS for precision in sorted(precisions)]
    for method in ("torch", "transformers"):
        variants += [{"model": "t5-tiny", "activation_checkpointing": True, "checkpoint_impl": method}]
    # 7 divides no pass's tokens, and the text leaves slices that are all padding.
    variants += [{"model": model, "loss_chunk_size": 7, "data": "rows.csv"} for model in MODELS]
    variants += [
        {"loss_chunk_size": 7, "precision": sorted(precisions - {"fp32"})[-1], "activation_checkpointing": True}
    ]
    variants += [{"max_grad_norm": 0.5}, *OWN_OPTIONS.get(engine, [])]
    variants += [ACCUMULATED] * ((env, engine) != ("cai", "gemini"))
    variants += [{"offload": OFFLOADS[engine]}] if engine in OFFLOADS else []
    if env == "nightly":
        variants += [COMPILED | ({"deepspeed.stage": 2} if engine == "deepspeed" else {})]
    return [{"engine": engine, "model": MODELS[0], "precision": exact} | variant for variant in variants]


@functools.cache
def cases_of(env):
    if env == QUICK:
        return {
            name: case for name, case in cases_of("cai-latest").items() if name.endswith("gpt2-tiny precision=bf16")
        }
    cases = [case for engine in ENVIRONMENTS[env].engines for case in engine_cases(env, engine)]
    return {" ".join(f"{key}={value}" for key, value in case.items()): case for case in cases}


@pytest.fixture(scope="module")
def trained(python_of, tmp_path_factory):
    @functools.cache
    def train(env):
        refused = {name: {"model": MODELS[0]} | case for name, case in REFUSED.get(env, {}).items()}
        python = python_of("cai-latest" if env == QUICK else env)
        return parity.train(cases_of(env) | refused, python, tmp_path_factory.mktemp("matrix"))

    return train


def marked(env, *values):
    return pytest.param(env, *values, marks=[] if env == QUICK else [pytest.mark.all])


def plain(results, engine, model=MODELS[0]):
    return results[f"engine={engine} model={model} precision=bf16"]


@pytest.mark.parametrize(
    ("env", "name"), [marked(env, name) for env in (QUICK, *ENVIRONMENTS) for name in cases_of(env)]
)
def test_losses_and_gradient_norms_match_one_process(trained, env, name):
    trained(env)[name].check()


@pytest.mark.parametrize(
    ("env", "engine"), [marked(e, engine) for e in ENVIRONMENTS for engine in ENVIRONMENTS[e].engines]
)
def test_each_rank_holds_its_share_of_the_optimizer_state(trained, env, engine):
    effective = plain(trained(env), engine).case["effective"]
    shares = [held / effective["parameters"] for held in effective["optimizer_state_elements"]]
    assert shares == pytest.approx([1, 1] if engine == "ddp" else [0.5, 0.5], abs=0.1)


@pytest.mark.all
@pytest.mark.parametrize("model", MODELS)
def test_bf16_losses_agree_across_all_environments_and_engines(trained, model):
    curves = [plain(trained(name), e, model).case["losses"] for name, env in ENVIRONMENTS.items() for e in env.engines]
    started = [
        plain(trained(name), e, model).case["effective"] for name, env in ENVIRONMENTS.items() for e in env.engines
    ]
    assert len({(each["weights"], each["batches"]) for each in started}) == 1
    assert max(max(step) - min(step) for step in zip(*curves, strict=True)) < 2e-2


@pytest.mark.parametrize(("env", "feature"), [marked(env, feature) for env in REFUSED for feature in REFUSED[env]])
def test_what_an_old_stack_lacks_is_refused_before_launch(trained, env, feature):
    case = trained(env)[feature].case
    assert (case["status"], case["launches"]) == ("unsupported", [])
    assert f"(torch 1.13.1+cu117) has no {feature}" in case["reason"]


@pytest.mark.parametrize("env", [marked(env) for env in ENVIRONMENTS])
def test_use_orig_params_is_on_where_torch_has_it(trained, env):
    case = plain(trained(env), "fsdp").case
    assert case["settings"]["fsdp.use_orig_params"] == case["effective"]["use_orig_params"] == (env not in OLD)


@pytest.mark.all
def test_compile_time_is_reported_apart(trained):
    compiled = [result.case for result in trained("nightly").values() if result.case["settings"]["compile"]]
    assert len(compiled) == 5
    assert all(case["compile_time_s"] > 0 for case in compiled)
    assert plain(trained("nightly"), "fsdp").case["compile_time_s"] is None


def test_the_table_of_what_runs_where_is_what_these_tests_train():
    table = re.search(r"^\| Engine \|.*?\n\n", (ROOT / "docs" / "engines.md").read_text(), re.MULTILINE | re.DOTALL)[0]
    header, _, *rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.strip().splitlines()]
    documented = {(row[0], env) for row in rows for env, cell in zip(header, row, strict=True) if cell == "yes"}
    documented = {(engine, column) for engine, column in documented if column != "compile"}
    assert documented == {(case["engine"], env) for env in ENVIRONMENTS for case in cases_of(env).values()}
    assert [row[0] for row in rows] == list(ENGINES)
