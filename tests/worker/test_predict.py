"""Every engine's CUDA path, on the virtual GPU."""

import functools
import json
import pickletools
import shutil

import pytest

from shardbench.analysis import series
from shardbench.report.dashboard import workspace
from shardbench.schema.environments import ENVIRONMENTS
from shardbench.store.folder import RunFolder
from support.harness import marked, run_cli

BASE = {
    "device": "virtual:a100-80gb",
    "seq_len": 256,
    "activation_checkpointing": True,
    "attention": "eager",
    "warmup_steps": 1,
    "steps": 2,
    "wandb.mode": "disabled",
}
GPT2 = {"model": "gpt2", "model_config.n_layer": 2}
T5 = {"model": "t5-small", "model_config.num_layers": 1}
OFFLOADS = {"fsdp": "all", "fsdp2": "all", "gemini": "all", "cai-zero2": "optimizer", "deepspeed": "all"}
SPECIAL = {
    "fp32 clipped on one rank": {"precision": "fp32", "max_grad_norm": 1, "world_size": 1},
    "padded text, accumulated": T5 | {"data": "rows.csv", "grad_accumulation": 2},
    "too large": {"batch_size": 768},
    "far too large": {"batch_size": 10**6},
    "over its limit": {"memory_limit": "2.5GB"},
    "split limit": {"alloc_conf": "max_split_size_mb:32", "memory_snapshot": True},
}
NEWER = {
    "expandable": {"alloc_conf": "expandable_segments:True"},
    "many nodes": {"world_size": 512},
}
NEWEST = {
    "replicas": {"world_size": 64, "fsdp.sharding_strategy": "HYBRID_SHARD"},
    "hopper": {"device": "virtual:h100-80gb", "attention": "sdpa"},
    "flash": {"attention": "sdpa"},
}
OWN_HEAD = "cai-hybrid"  # which refuses a chunked loss
REPEATS = 20
TOO_LARGE = ("too large", "far too large", "over its limit")


def repeated(env):
    """Gemini where there is one, since it has the most to vary."""
    return "gemini" if "gemini" in ENVIRONMENTS[env].engines else "fsdp"


@functools.cache
def cases_of(env):
    cases = {}
    for engine in ENVIRONMENTS[env].engines:
        cases[engine] = {"engine": engine}
        cases[f"{engine} t5 fp16"] = {"engine": engine, "precision": "fp16"} | T5
        if engine != OWN_HEAD:
            cases[f"{engine} chunked"] = {"engine": engine, "loss_chunk_size": 128}
        if engine in OFFLOADS:
            cases[f"{engine} offloaded"] = {"engine": engine, "offload": OFFLOADS[engine]}
    if "deepspeed" in cases:  # ranks compare their lists of modules, and a long one is no longer a small tensor
        deep = {"engine": "deepspeed", "model_config.n_layer": 16, "warmup_steps": 2, "steps": 1}
        cases["deepspeed deep, optimizer offloaded"] = deep | {"offload": "optimizer"}
        cases["deepspeed stage 0 in fp32"] = {"engine": "deepspeed", "deepspeed.stage": 0, "precision": "fp32"}
    if env == "nightly":
        cases["compiled"] = {"engine": "fsdp2", "model": "llama-tiny", "compile": True, "attention": "sdpa"}
        cases["ada"] = {"engine": "fsdp2", "device": "virtual:rtx-4090", "batch_size": 4, "seq_len": 1024}
    cases |= SPECIAL | (NEWER if env not in ("1.13", "cai") else {})
    return cases | (NEWEST if env in ("cai-latest", "nightly") else {})


@pytest.fixture(scope="module")
def predicted(python_of, tmp_path_factory):
    @functools.cache
    def predict(env):
        named = (
            cases_of(env)
            | {"fp16 offloaded": {"precision": "fp16", "offload": "all"}}
            | {"again": {"engine": repeated(env)}}
        )
        folder = tmp_path_factory.mktemp(env)
        (folder / "rows.csv").write_text("input,target\na short one,b\nc,a longer one")
        # A timeout of its own keeps each case apart from one that resolves to the same settings.
        cases = [
            ({} if "model" in case else GPT2) | case | {"timeout_s": 300 + n} for n, case in enumerate(named.values())
        ]
        (folder / "config.yaml").write_text(json.dumps(BASE | {"env": env, "cases": cases}))
        run = run_cli(folder / "config.yaml", out=folder / "run")
        stored = RunFolder(run.folder)
        results = zip(named, run.summary["cases"], stored.cases, strict=True)
        return {name: case | {"trial": stored.trial(own, 0)} for name, case, own in results} | {"run": run}

    return predict


@pytest.mark.parametrize(
    ("env", "name"), [marked(e, name) for e in ENVIRONMENTS for name in cases_of(e) if name not in TOO_LARGE]
)
def test_it_trains_and_makes_up_no_loss(predicted, env, name):
    case = predicted(env)[name]
    assert (case["status"], case["reason"]) == ("ok", None)
    assert (case["source"], case["losses"], case["optimizer_steps"]) == ("predicted", [None] * 3, 3)
    assert 0 < case["peak_allocated_bytes"] <= case["peak_reserved_bytes"]
    split = case["memory_split_bytes"]
    assert sum(split.values()) == case["peak_reserved_bytes"] + split["outside_allocator"]
    assert min(split.values()) >= 0 and split["activations"] > 0
    assert sum(case["step_time_split_s"].values()) == pytest.approx(case["step_time_s"])
    step = case["trial"].ranks[0].step[-1]
    assert step["time/compute_s"] < step["time/kernels_s"] < step["time/step_s"]
    assert not [patch for patch in case["effective"]["patches"] if patch.startswith("cpu_")]
    if (env, name) == ("nightly", "fsdp2"):
        assert "virtual_distinct_shardings" in case["effective"]["patches"]
    assert json.loads(case["trial"].files.outcome.read_text())["exit"] == 0


@pytest.mark.parametrize(
    ("env", "engine"),
    [marked(e, engine) for e in ENVIRONMENTS for engine in ENVIRONMENTS[e].engines if engine in OFFLOADS],
)
def test_offload_moves_adams_state_to_the_host_and_costs_time(predicted, env, engine):
    resident, offloaded = predicted(env)[engine], predicted(env)[f"{engine} offloaded"]
    moments = 8 * offloaded["effective"]["optimizer_state_elements"][0]

    def at_rest(case):
        return series.rows(case["trial"])[-1]["memory/allocated_bytes"]

    assert at_rest(resident) - at_rest(offloaded) > moments
    assert offloaded["peak_host_tensor_bytes"] > moments
    assert offloaded["step_time_split_s"]["offload"] > 10 * resident["step_time_split_s"]["offload"]


@pytest.mark.all
def test_a_checkpointed_block_is_compiled_whole(predicted):
    assert predicted("nightly")["compiled"]["effective"]["graph_breaks"] == 0


@pytest.mark.parametrize("env", [marked(env) for env in ENVIRONMENTS])
def test_the_same_case_gives_the_same_figures_every_time(predicted, env):
    repeats = [case for name, case in predicted(env).items() if name == repeated(env) or name.startswith("again")]
    assert len(repeats) == 2
    assert series.rows(repeats[0]["trial"]) == series.rows(repeats[1]["trial"])


@pytest.mark.all
def test_gemini_gives_the_same_figures_twenty_times(real_python, tmp_path):
    config = BASE | GPT2 | {"engine": "gemini", "timeout_s": [300 + n for n in range(REPEATS)]}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    run = run_cli(tmp_path / "config.yaml", out=tmp_path / "run")
    first, *others = map(series.rows, RunFolder(run.folder).finished_trials())
    assert others == [first] * (REPEATS - 1)


@pytest.mark.parametrize("env", [marked(env) for env in ENVIRONMENTS])
def test_a_case_that_does_not_fit_is_oom_with_sizes_place_and_snapshot(predicted, env):
    case = predicted(env)["too large"]
    assert (case["status"], case["phase"], case["step"]) == ("oom", "forward", 0)
    assert "Tried to allocate" in case["reason"] and "79.15 GiB" in case["reason"]
    for with_snapshot in (case, predicted(env)["split limit"]):
        words = {word for _, word, _ in pickletools.genops(with_snapshot["trial"].files.snapshot(0).read_bytes())}
        assert {"total_size", "blocks", "active_allocated"} <= words


@pytest.mark.parametrize("env", [marked(env) for env in ENVIRONMENTS])
def test_a_batch_that_surely_does_not_fit_is_oom_before_it_is_built(predicted, env):
    case = predicted(env)["far too large"]
    assert (case["status"], case["out_of_memory"], case["phase"]) == ("oom", "device", "setup")
    assert "the logits of a batch of 1,000,000" in case["reason"] and "79.2 GiB" in case["reason"]


@pytest.mark.parametrize("env", [marked(env) for env in ENVIRONMENTS])
def test_the_cuda_and_nvml_probes_read_the_shim(predicted, env):
    case = predicted(env)["fsdp"]
    warm_up, timed, *_ = series.rows(case["trial"])
    phases = [warm_up[f"memory/{phase}_peak_allocated_bytes"] for phase in ("forward", "backward", "optimizer")]
    assert max(phases) == warm_up["memory/peak_allocated_bytes"]
    assert timed["gpu/memory_used_bytes"] == timed["memory/reserved_bytes"] + 2060.75 * 2**20
    assert (timed["gpu/power_w"], timed["gpu/other_processes"]) == (None, 0)
    seconds = [timed[f"time/{phase}_s"] for phase in ("data", "forward", "backward", "optimizer")]
    assert min(seconds) > 0 and sum(seconds) == pytest.approx(timed["time/step_s"], rel=0.01)
    old = env in ("1.13", "cai")
    assert case["missing_counters"] == ["requested_bytes"] * old
    assert (timed["allocator/requested_bytes_all_current"] is None, timed["memory/rounding_overhead_frac"] is None) == (
        old,
        old,
    )


@pytest.mark.parametrize("env", [marked(env) for env in ENVIRONMENTS])
def test_fsdp_offloads_fp16_only_where_its_scaler_can(predicted, env):
    case = predicted(env)["fp16 offloaded"]
    assert case["status"] == ("unsupported" if env in ("1.13", "cai") else "ok"), case["reason"]


def test_every_panel_of_the_dashboard_shows_a_metric_that_is_logged(predicted, default_run):
    measured = next(RunFolder(default_run.folder).finished_trials())
    logged = {name for trial in (predicted("cai-latest")["fsdp"]["trial"], measured) for name in series.rows(trial)[1]}
    built = workspace("someone", "shardbench", "a-run")
    assert built._to_model().spec
    first, *over_time, _ = built.sections  # the bars of the first and last show summaries, and not series
    assert first.name == "Engines side by side" and len(over_time) == 5
    assert {str(name) for each in over_time for panel in each.panels for name in (panel.x, *panel.y)} <= logged


def test_alloc_conf_reaches_the_allocator(predicted):
    rows = {
        name: series.rows(predicted("cai-latest")[name]["trial"])[1] for name in ("fsdp", "expandable", "split limit")
    }
    assert rows["split limit"]["allocator/max_split_size"] == 32 * 2**20 != rows["fsdp"]["allocator/max_split_size"]
    assert rows["expandable"]["memory/reserved_bytes"] < rows["fsdp"]["memory/reserved_bytes"]


def test_more_nodes_hold_less_and_wait_for_the_network(predicted):
    two, many = (predicted("cai-latest")[name] for name in ("fsdp", "many nodes"))
    assert many["effective"]["optimizer_state_elements"][0] < two["effective"]["optimizer_state_elements"][0] / 200
    assert many["step_time_split_s"]["communication"] > 2 * two["step_time_split_s"]["communication"]
    assert many["tokens_per_s"] * many["step_time_s"] == pytest.approx(512 * 4 * 256)


@pytest.mark.parametrize("env", [marked("cai-latest"), marked("cai")])
def test_ranks_fork_though_colossalai_is_imported_beside_a_gpu(predicted, env):
    case = predicted(env)["gemini"]
    assert (case["launches"][0]["launch"], case["effective"]["optimizer_kernel"]) == ("fork", "HybridAdam")


def test_the_terminal_says_predicted(predicted):
    output = predicted("cai-latest")["run"].stdout
    assert "(predicted" in output.splitlines()[0] and "None of this ran on a GPU." in output
    assert "Measured" not in output


def test_validate_predicts_a_users_own_gpu_run(predicted, tmp_path):
    """A prediction, relabelled as a measurement, must be predicted exactly."""
    case, real = predicted("cai-latest")["gemini"], tmp_path / "real"
    shutil.copytree(case["trial"].files.folder, real / "trials" / case["id"] / "1")
    run = json.loads((predicted("cai-latest")["run"].folder / "run.json").read_text())
    (stored,) = run["cases"] = [each for each in run["cases"] if each["id"] == case["id"]]
    stored["settings"] |= {"device": "cuda"}
    (real / "run.json").write_text(json.dumps(run))
    records = real / "trials" / case["id"] / "1" / "rank0.jsonl"
    records.write_text(records.read_text().replace('"loss_sum": null', '"loss_sum": 1'))
    shutil.copy(records, records.with_name("rank1.jsonl"))

    assert run_cli("validate", real, out=tmp_path / "check").code == 0
    errors = json.loads((tmp_path / "check" / "validation.json").read_text())["errors"]
    assert [error["worst"] for error in errors.values()] == pytest.approx([0, 0, 0])


@pytest.mark.parametrize("env", [marked(env) for env in ENVIRONMENTS])
def test_memory_limit_counts_what_lies_outside_the_allocator(predicted, env):
    assert predicted(env)["fsdp"]["peak_reserved_bytes"] < 2.5 * 2**30
    assert predicted(env)["over its limit"]["status"] == "oom"


@pytest.mark.all
@pytest.mark.parametrize("env", ["cai-latest", "cai"])
def test_geminis_auto_placement_evicts_to_stay_within_memory_limit(python_of, env, tmp_path):
    model = ["model=gpt2", "model_config.n_layer=24", "model_config.vocab_size=1000", "batch_size=1", "seq_len=128"]
    engine = ["engine=gemini", "gemini.placement_policy=auto", "gemini.steady_cuda_cap_ratio=0.6"]
    card = ["device=virtual:a100-80gb", "world_size=1", "outside_allocator_mib=0", "memory_limit=300MiB"]
    brief = ["gemini.min_chunk_size_m=4", "warmup_steps=1", "steps=2", "wandb.mode=disabled", f"env={env}"]
    case = run_cli(*model, *engine, *card, *brief, out=tmp_path / "run").case()
    assert (case["status"], case["reason"]) == ("ok", None)
    assert case["peak_reserved_bytes"] <= 300 * 2**20 < 2 * case["effective"]["parameters"]


@pytest.mark.parametrize(
    ("env", "engine"),
    [marked(e, engine) for e in ENVIRONMENTS for engine in ENVIRONMENTS[e].engines if engine != OWN_HEAD],
)
def test_a_chunked_loss_keeps_no_logits_for_the_backward_pass(predicted, env, engine):
    whole, chunked = (series.rows(predicted(env)[name]["trial"])[0] for name in (engine, f"{engine} chunked"))
    logits = 4 * 256 * 50257
    saved = whole["memory/forward_peak_allocated_bytes"] - chunked["memory/forward_peak_allocated_bytes"]
    assert saved > 4 * logits
    assert predicted(env)[f"{engine} chunked"]["effective"]["compute_dtype"] == "bf16"


@pytest.mark.parametrize(
    ("env", "model"),
    [
        ("cai-latest", "gpt2-tiny"),
        *(pytest.param("cai-latest", model, marks=pytest.mark.all) for model in ("t5-tiny", "llama-tiny")),
        *(marked(env, "gpt2-tiny") for env in ("cai-cu128", "nightly", "2.1")),
    ],
)
def test_ddp_trains_blocks_that_are_checkpointed_and_compiled(python_of, tmp_path, env, model):
    settings = "engine=ddp compile=true activation_checkpointing=true device=virtual:a100-80gb warmup_steps=1 steps=1"
    run = run_cli(*settings.split(), f"model={model}", f"env={python_of(env)}", "wandb.mode=disabled", out=tmp_path)
    case = run.case()
    assert (case["status"], case["reason"]) == ("ok", None)
    assert (case["optimizer_steps"], case["effective"]["graph_breaks"]) == (2, 0)
