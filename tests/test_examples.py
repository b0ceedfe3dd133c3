"""The commands of docs/commands.md, as they are written there, on the real libraries."""

import difflib
import json
import os
import re
import shlex
import shutil

import pytest

from support.harness import ROOT, TESTS, run_cli, survivors

pytestmark = pytest.mark.all
ROWS = re.findall(r"^\| [^|]+ \| `(.*examples[./].*)` \| `(\w+)` \|", (ROOT / "docs" / "commands.md").read_text(), re.M)
SCRIPTS = {path.stem for path in (ROOT / "examples").glob("*.py")} - {"common"}
FIRST_COMMANDS = {next((command for command, _ in ROWS if script in command), None) for script in SCRIPTS}
PROBE = {"SHARDBENCH_USERS_PYTHONPATH": str(TESTS / "worker" / "scripts" / "users" / "probe")}
TRAINER = "examples/trainer.py"
FSDP = "accelerate", "launch", "--config_file", "examples/accelerate/fsdp.yaml"


@pytest.fixture
def run(python_of, tmp_path):
    """With the environment first on PATH, as when it is activated, and in a folder that has only the examples."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def run_in(env, *arguments, **variables):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        variables |= {"PATH": f"{python_of(env).parent}{os.pathsep}{os.environ['PATH']}", "MARK": str(tmp_path)}
        command, settings = (arguments[:1], arguments[1:]) if arguments[0] == "fit" else ((), arguments)
        done = run_cli(*command, "--out", "run", "wandb.mode=disabled", *settings, cwd=tmp_path, env=variables)
        done.folder = tmp_path / "run"
        assert (survivors(tmp_path), {path.name for path in tmp_path.iterdir()}) == ([], {"examples", "run"})
        return done

    return run_in


def probed(done):
    (log,) = done.folder.glob("trials/*/1/launch.log")
    return json.loads(re.search("^probe: (.*)", log.read_text(), re.M)[1])


def test_every_example_has_a_command():
    assert [name for name in SCRIPTS if not any(name in command for command, _ in ROWS)] == []


@pytest.mark.parametrize(("command", "engine"), ROWS)
def test_a_documented_command_is_predicted_on_eight_ranks_as_it_runs_unobserved(run, command, engine):
    env = "cai-latest" if re.search("gemini|plain_fsdp", command) else "examples"
    arguments = "device=virtual:h100-80gb", "whole_job=false", "--", *shlex.split(command)
    done = run(env, *arguments, **PROBE)
    case, observed = done.case(), probed(done)
    assert case["status"] == "ok", f"{case['reason']}\n{case['output']}"
    seen = case["effective"]
    assert (seen["engine"], seen["world_size"], seen["offload"], seen["stale_parameters"]) == (engine, 8, "none", 0)
    assert sum(holder["bytes"] for holder in case["peak_holders"]) == case["peak_allocated_bytes"]
    assert {finding["code"] for finding in case["findings"]} <= {"kernels_approximated", "steps_differ"}
    if command in FIRST_COMMANDS:
        alone = run(env, "memory_split=false", *arguments, **PROBE, UNOBSERVED="1")
        assert "no optimizer step" in alone.case()["reason"]  # so nothing was watching
        unobserved = probed(alone)
        kernels = observed.pop("kernels")
        assert kernels and list(difflib.unified_diff(kernels, unobserved.pop("kernels"), n=0))[:8] == []
        # NCCL's watchdog and Python's collector free scalars at moments of their own. Any tensor over 1 MiB is exact.
        assert observed == unobserved | {"peak": pytest.approx(unobserved["peak"], abs=2**16)}
        assert bool(observed["graphs"]) == seen["compiled"]


# Measured on A100s by foundation-model-stack/fms-acceleration at 876e2ed, scripts/benchmarks/refs/a100_80gb.csv.
@pytest.mark.parametrize(("gpus", "batch", "real_mib"), [(1, 4, 69079), (2, 2, 34548)])
def test_trainer_has_the_peak_of_a_published_run(run, gpus, batch, real_mib):
    launcher = [*FSDP, "--num_processes", "2", "--mixed_precision", "no"] if gpus > 1 else ["python"]
    flags = "--model mistral-7b --weights bfloat16 --seq-len 4096 --gradient_checkpointing --optim adamw_torch".split()
    command = *launcher, TRAINER, *flags, f"--per_device_train_batch_size={batch}"
    case = run("examples", "device=virtual:a100-80gb", "whole_job=false", "--", *command).case()
    assert case["peak_allocated_bytes"] / 2**20 == pytest.approx(real_mib, rel=0.02)


def test_fit_finds_a_trainers_largest_batch(run):
    command = "python", TRAINER, "--model=llama-tiny", "--seq-len=8192", "--per_device_train_batch_size={batch_size}"
    found = run(
        "examples",
        "fit",
        "device=virtual:h100-80gb",
        "memory_limit=3GiB",
        "--confirm-steps=8",
        "whole_job=false",
        "--",
        *command,
    )
    (search,) = found.summary["searches"]
    statuses = {probe["value"]: probe["status"] for probe in search["probes"]}
    assert (search["status"], statuses[search["best"]], statuses[search["best"] + 1]) == ("ok", "ok", "oom")
    assert found.case(batch_size=search["best"])["effective"]["input_shape"] == [search["best"], 8192]


def test_a_70b_model_that_is_built_on_the_host_takes_none_of_it(run):
    launcher = *FSDP, "--num_machines=16", "--num_processes=128", "--main_process_ip=127.0.0.1", "--main_process_port=1"
    flags = "--bf16 --model llama3-70b --gradient_checkpointing --dataloader_num_workers 2".split()
    done = run(
        "examples",
        "device=virtual:h100-80gb",
        "warmup_steps=2",
        "steps=1",
        "whole_job=false",
        "--",
        *launcher,
        TRAINER,
        *flags,
    )
    assert done.case()["peak_host_tensor_bytes"] >= 4 * 70e9
    (records,) = done.folder.glob("trials/*/1/rank0.jsonl")
    assert json.loads(records.read_text().splitlines()[-1])["process_peak_bytes"] < 0.01 * 4 * 70e9
