"""`plan -- COMMAND`: its search against made-up probes, and whole plans and remedies for real scripts."""

import itertools
import shlex
from dataclasses import replace

import pytest

from shardbench.schema.results import TrialResult
from shardbench.schema.settings import Settings
from shardbench.search.command_choices import CommandChoice, with_and_without_checkpointing, with_flags
from shardbench.search.command_planner import CommandPlanner
from shardbench.search.probes import Probed
from support.commands import FAULTS, USERS, predict
from support.harness import run_cli

TRAINER = {"per_device_eval_batch_size": 8, "gradient_checkpointing": False, "from_the_command_line": True}
BATCHES = [1, 2, 4, 8, 16, 32]


def test_flags_take_the_place_of_those_that_the_command_had():
    command = "python t.py --per-device-train-batch-size 8 --gradient_checkpointing --optim=sgd --lr 1"
    flags = {"per_device_train_batch_size": "2", "gradient_checkpointing": "false"}
    wanted = "python t.py --optim=sgd --lr 1 --per_device_train_batch_size 2 --gradient_checkpointing false"
    assert with_flags(command, flags) == wanted


def figures(batch, checkpointed, fixed_s):
    """Bytes and tokens a second. A pass has a fixed cost, so a larger batch can outweigh its checkpointing."""
    return 40 + batch * (3 if checkpointed else 20), batch / (fixed_s + batch * (1.3 if checkpointed else 1))


def plan_with(room, fixed_s, late=lambda words, batch: None):
    def probe(settings):
        words = shlex.split(settings.command)
        size, speed = figures(settings.batch_size, "true" in words, fixed_s)
        phase = "train" if size > room else settings.whole_job and late(words, settings.batch_size)
        result = TrialResult(
            status="oom" if phase else "ok", phase=phase, repeat=1, launch="", wall_s=0, process_peak_bytes=0
        )
        result = replace(result, tokens_per_s=speed, step_time_s=32 / speed, peak_allocated_bytes=size)
        return Probed(settings, result, result.status, 3, "")

    given = CommandChoice(Settings(command="python t.py", engine="script", model="script"), {}, BATCHES, 32, TRAINER)
    choices = list(with_and_without_checkpointing(given))
    return CommandPlanner(choices, lambda probes: [probe(each.settings) for each in probes], room, 2).search()


@pytest.mark.parametrize(("room", "fixed_s"), itertools.product([42, 50, 70, 130, 400, 1000], [0.1, 5]))
def test_the_search_finds_what_trying_everything_does(room, fixed_s):
    every = [figures(*choice, fixed_s) for choice in itertools.product(BATCHES, (False, True))]
    fastest, answer = max((speed for size, speed in every if size <= room), default=None), plan_with(room, fixed_s)
    assert (answer and answer.whole_job.result.tokens_per_s) == fastest


def test_a_batch_that_fails_later_in_the_job_is_not_chosen():
    answer = plan_with(1000, 0.1, late=lambda words, batch: batch > 4 and "train")
    assert shlex.join(answer.choice.words(answer.batch)).endswith("batch_size 4 --gradient_accumulation_steps 8")


def test_an_evaluation_that_does_not_fit_gets_a_smaller_batch():
    answer = plan_with(
        1000, 0.1, late=lambda words, _: words[-2:] != ["--per_device_eval_batch_size", "2"] and "evaluate"
    )
    assert (answer.batch, answer.choice.arguments) == (32, {"per_device_eval_batch_size": "2"})


@pytest.mark.parametrize(
    ("now", "said"),
    [
        ({"parameters": 50, "trainable_parameters": 50}, None),  # a pipeline's first stage
        ({"trainable_parameters": 1}, "a few of the parameters are trained, and not most"),
        ({"optimizer_class": "AdamW8bit"}, "the optimizer is AdamW8bit, and not Adam"),
    ],
)
def test_what_changes_learning(now, said):
    given = {"parameters": 100, "trainable_parameters": 100, "optimizer_class": "Adam"}
    probe = TrialResult(status="ok", repeat=1, launch="", wall_s=0, process_peak_bytes=0, effective=given | now)
    choice = CommandChoice(Settings(command="python t.py"), {}, [1], None, as_given=given, finished={1: probe})
    assert choice.changes_learning == said


def planned(python, folder, *words):
    run = run_cli("plan", f"env={python}", "wandb.mode=disabled", "--out", folder / "run", *words, cwd=folder)
    run.folder = folder / "run"  # --out must come before the command
    assert run.code == 0, run.stdout + run.stderr
    return run.summary["plan"], run.summary["cases"], " ".join(run.stdout.split())


@pytest.mark.all
def test_placeholders_hold_the_global_batch_and_the_cheapest_gpu_is_named(real_python, tmp_path):
    gpus = (
        "device=virtual:rtx-4090,virtual:a100-80gb",
        "price_per_gpu_hour.rtx-4090=0.1",
        "price_per_gpu_hour.a100-80gb=9",
    )
    command = "python", str(USERS / "sized.py"), "{batch_size}", "{grad_accumulation}"
    plan, cases, _ = planned(real_python, tmp_path, *gpus, "global_batch_size=8", "--", *command)
    small, large = plan["best"]
    assert (small["device"], small["command"][2:]) == ("virtual:rtx-4090", ["2", "4"])
    # Its matmuls fill the step at any batch, so the search may stop before the largest that fits.
    assert (large["device"], int(large["command"][2]) * int(large["command"][3])) == ("virtual:a100-80gb", 8)
    assert (plan["cheapest"], plan["fastest"]) == (cases[0]["id"], cases[1]["id"])
    assert [case["coverage"]["reached_end"] for case in cases] == [True, True]


@pytest.mark.all
def test_a_trainer_script_gets_a_command_that_fits_and_is_told_what_changes(python_of, tmp_path):
    command = ["python", str(FAULTS / "sft.py"), "--bf16", "--layers", "2", "--seq", "256", "--max_steps", "6"]
    command += ["--per_device_train_batch_size", "2"]
    plan, (case,), said = planned(
        python_of("examples"), tmp_path, "device=virtual:rtx-4090", "memory_limit=9GiB", "--", *command
    )
    (best,) = plan["best"]
    assert (case["status"], best["batch_size"] * best["grad_accumulation"]) == ("ok", 2)
    assert shlex.join(best["command"]) == case["settings"]["command"] and best["command"][-2:] == [
        "--optim",
        "adafactor",
    ]
    assert "unless you change what is learned" in said and "adafactor" in best["changes_learning"]


@pytest.mark.all
def test_a_second_model_is_the_first_remedy_and_training_arguments_can_be_replaced(python_of, tmp_path):
    replaced = {
        "training_arguments": "per_device_train_batch_size:1+gradient_checkpointing:true",
        "memory_limit": "12GiB",
    }
    dpo, sft = predict(
        python_of("examples"), tmp_path, {"python dpo_reference.py": {}, "python sft.py": replaced}
    ).cases()
    assert "precompute_ref_log_probs" in dpo["remedies"][0]["change"]
    assert dpo["remedies"][0]["saves_bytes"] == pytest.approx(15.9 * 2**30, rel=0.01)
    assert "(the second LlamaForCausalLM)" in [holder["module"] for holder in dpo["peak_holders"]]
    assert [each["change"].split()[0] for each in sft["remedies"]][:1] == ["A"]
    assert not [each for each in sft["remedies"] if each["change"].startswith(("Halving", "Checkpointing"))]
    assert [each["change"].split()[0] for each in sft["remedies"]][-2:] == ["LoRA,", "Keeping"]
    assert 2**30 < sft["lacking_bytes"] < 12 * 2**30


@pytest.mark.all
def test_offloading_is_the_first_remedy_for_gemini(real_python, tmp_path):
    command = "env RANK=0 LOCAL_RANK=0 WORLD_SIZE=8 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 python gemini_offload.py"
    (case,) = predict(real_python, tmp_path, {command: {"alloc_conf": "expandable_segments:True"}}).cases()
    changes = [remedy["change"] for remedy in case["remedies"]]
    assert "offload_optim_frac=1" in changes[0] and not [each for each in changes if "expandable" in each]


@pytest.mark.all
def test_an_oom_in_set_up_still_shows_what_would_have_been_learned(real_python, tmp_path):
    (tmp_path / "big.py").write_text("import torch; model = torch.nn.Linear(2**17, 2**17); model.cuda()")
    (case,) = predict(real_python, tmp_path, {"python big.py": {}}).cases()
    assert (case["status"], case["phase"], case["effective"]["master_dtype"]) == ("oom", "setup", "fp32")


TWO_WAYS = """
import sys, torch
model = torch.nn.Linear(8192, 8192, device="cuda", dtype=getattr(torch, sys.argv[1]))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(6):
    model(torch.randn(64, 8192, device="cuda", dtype=model.weight.dtype)).sum().backward()
    optimizer.step()
"""


@pytest.mark.all
@pytest.mark.parametrize(("limit", "chosen"), [("8GiB", "float32"), ("1900MiB", "bfloat16")])
def test_a_variable_that_changes_what_is_learned_wins_only_if_nothing_else_fits(real_python, tmp_path, limit, chosen):
    (tmp_path / "train.py").write_text(TWO_WAYS)
    settings = "device=virtual:rtx-4090", f"memory_limit={limit}", "vars.dtype=float32,bfloat16"
    plan, _, said = planned(real_python, tmp_path, *settings, "--", "python", "train.py", "{dtype}")
    assert plan["best"][0]["command"][-1] == chosen and "the weights are kept in bf16, and not in fp32" in said
    assert "samples/s" in said and "tokens/s" not in said
    assert len(list(tmp_path.glob("run/probes/*"))) == 3  # each value once, and the choice's whole job
    assert ("It was not chosen" in said) == (chosen == "float32")
