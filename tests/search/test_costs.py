"""A plan over several clusters, and what it exports."""

import re
import shlex

import pytest
import yaml

from shardbench.report import units
from support.harness import ROOT, run_cli

JOB = "model=llama-tiny model_config.hidden_size=2048 model_config.intermediate_size=8192 seq_len=1024".split()
JOB += "model_config.num_attention_heads=16 global_batch_size=32 offload=none loss_chunk_size=0".split()
JOB += ["activation_checkpointing=false", "wandb.mode=disabled", "--confirm-steps=8"]
PRICES = {"virtual:a100-80gb": 1, "virtual:h100-80gb": 9}
CLUSTERS = [
    f"device={','.join(PRICES)}",
    "world_size=2,4,5",
    "batch_size=3,4,8,16",
    "train_tokens=2B",
    "engine=fsdp",
    "memory_limit=8GiB",
]
CLUSTERS += [f"price_per_gpu_hour.{device.removeprefix('virtual:')}={price}" for device, price in PRICES.items()]


@pytest.mark.all
def test_a_plan_names_the_cheapest_and_the_fastest_at_one_global_batch(real_python, tmp_path):
    run = run_cli("plan", *JOB, *CLUSTERS, "fsdp.sharding_strategy=FULL_SHARD", out=tmp_path)
    plan, best = run.summary["plan"], {choice["case"]: choice for choice in run.summary["plan"]["best"]}
    assert sorted((each["device"], each["world_size"]) for each in best.values()) == [
        (d, n) for d in PRICES for n in (2, 4)
    ]
    for each, case in zip(best.values(), run.summary["cases"], strict=True):
        assert each["batch_size"] * each["grad_accumulation"] * each["world_size"] == 32
        assert each["train_time_s"] == pytest.approx(2e9 / (32 * 1024) * each["step_time_s"])
        assert each["train_cost"] == pytest.approx(
            each["train_time_s"] / 3600 * each["world_size"] * PRICES[each["device"]]
        )
        assert case["train_cost"] == pytest.approx(each["train_cost"], rel=0.01)
    cheapest, fastest = best[plan["cheapest"]], best[plan["fastest"]]
    assert (cheapest["device"], fastest["device"], fastest["world_size"]) == (*PRICES, 4)
    assert "The cheapest is" in run.stdout and "on 5 x virtual:a100-80gb: global_batch_size=32 is no" in run.stdout
    assert yaml.safe_load((tmp_path / "fastest" / "accelerate.yaml").read_text())["num_processes"] == 4
    assert "Time against cost" in (tmp_path / "report.html").read_text()
    assert run_cli(tmp_path / "plan.yaml", "--dry-run").stdout.startswith("1 case")


@pytest.mark.all
@pytest.mark.parametrize(
    ("engine", "set_up"),
    [
        ("fsdp", "fsdp.sharding_strategy=FULL_SHARD offload=none"),
        ("fsdp2", "fsdp2.reshard_after_forward=true offload=none"),
        ("fsdp2", "fsdp2.reshard_after_forward=true offload=all"),
        ("deepspeed", "deepspeed.stage=2 offload=none"),
        ("deepspeed", "deepspeed.stage=3 offload=optimizer"),
        ("ddp", "offload=none"),
        ("ddp", "offload=none batch_size=8"),
    ],
)
def test_trainer_under_the_exported_config_peaks_as_the_plan_says(python_of, tmp_path, engine, set_up):
    job = [word for word in JOB if not word.startswith(("activation", "offload"))]
    job += ["activation_checkpointing=true", "env=nightly"]
    choices = f"engine={engine}", *set_up.split(), *["batch_size=4"] * ("batch_size" not in set_up), "world_size=4"
    planned = run_cli("plan", *job, *choices, "device=virtual:h100-80gb", out=tmp_path / "plan").summary["plan"]
    (model := tmp_path / "model").mkdir()
    shape = '"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 2'
    (model / "config.json").write_text(
        f'{{"model_type": "llama", "num_hidden_layers": 4, "vocab_size": 1021, {shape}}}'
    )
    config = tmp_path / "plan" / "accelerate.yaml"
    flags = shlex.split(re.search("Trainer script: (.*)", config.read_text())[1])
    script = ROOT / "examples" / "trainer.py", "--model", model, "--seq-len=1024", *flags
    settings = "device=virtual:h100-80gb", f"env={python_of('examples')}", "wandb.mode=disabled", "--out", "run"
    settings += ("whole_job=false",)
    run = run_cli(*settings, "--", "accelerate", "launch", "--config_file", config, *script, cwd=tmp_path)
    run.folder = tmp_path / "run"
    case = run.case()
    assert (case["effective"].get("engine"), case["tokens_per_step"]) == (engine, 32 * 1024), case["output"]
    peak, planned_peak = case["peak_allocated_bytes"], planned["accelerate"]["peak_allocated_bytes"]
    if set_up.endswith("batch_size=8"):  # DDP in one pass
        second_copy = 4 * case["effective"]["parameters"]
        assert f"up to {units.size(second_copy)} more" in planned["accelerate_differences"][0]
        assert 1.05 * planned_peak < peak <= planned_peak + second_copy
    else:
        assert peak == pytest.approx(planned_peak, rel=0.05)


@pytest.mark.all
def test_passes_that_are_left_out_of_a_prediction_cost_as_those_that_run(real_python, tmp_path):
    job = [word for word in JOB[:5] if "global" not in word]
    run = run_cli(*job, "engine=fsdp", "device=virtual:a100-80gb", "grad_accumulation=2,3,11", "steps=1", out=tmp_path)
    two, three, eleven = (case["step_time_s"] for case in run.summary["cases"])
    assert eleven == pytest.approx(three + 8 * (three - two), rel=0.01)


@pytest.mark.parametrize("command", [["fit"], ["tune", "--key=loss_chunk_size"], ["plan", "--headroom=5%"]])
def test_a_search_can_be_previewed_or_written_as_a_job(tmp_path, command):
    settings = "model=llama3-8b", "engine=fsdp", "world_size=8"
    preview = run_cli(*command, *settings, "device=virtual:h100-80gb", "--dry-run", cwd=tmp_path)
    assert "llama3-8b fsdp" in preview.stdout and "Nothing was launched" in preview.stdout
    run_cli(*command, *settings, "--max=4", "--sbatch", "job.sbatch", cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["job.sbatch"]
    words = shlex.split((tmp_path / "job.sbatch").read_text().partition("exec ")[2])
    assert words[1] == command[0] and {*command, *settings, "--max=4"} <= set(words)


@pytest.mark.parametrize(
    ("given", "message"),
    [("price_per_gpu_hour=1,2", "several prices"), ("price_per_gpu_hour.h200=2", "virtual:l40s has no price")],
)
def test_prices_that_cannot_be_ranked_are_refused(given, message):
    assert message in run_cli("plan", "device=virtual:h200,virtual:l40s", "train_tokens=1B", given).stderr
