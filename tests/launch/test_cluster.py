"""Two nodes on loopback: a fake srun starts each with its own temporary folder, and the rest is real."""

import json
import os
import re
import shlex
import socket
import subprocess

import pytest

from shardbench.config.sweep import load_sweep
from shardbench.launch import slurm
from shardbench.schema.errors import BadInput
from support.harness import ROOT, run_cli

CASE = {
    "threads": 1,
    "model": "gpt2-tiny",
    "seq_len": 16,
    "steps": 3,
    "warmup_steps": 1,
    "repeats": 1,
    "wandb.mode": "disabled",
}


def slurm_in(folder, **scripts):
    folder.mkdir(exist_ok=True)
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def allocation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    own_folder = f"TMPDIR=$(mktemp -d -p {shlex.quote(str(folder))})"
    srun = f'echo "a prolog"; while [ "$1" != sh ]; do shift; done; {own_folder} exec "$@"'
    variables = slurm_in(folder, srun=srun, scontrol="echo 127.0.0.1 localhost")
    return variables | {"SLURM_JOB_NODELIST": "node[1-2]", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def two_nodes(real_python, allocation, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-nodes")
    (folder / "config.yaml").write_text(
        "world_size: 2\ncases:\n"
        "- {engine: [fsdp, gemini], nodes: [1, 2]}\n"
        "- {nodes: 2, profile: true, world_size: 4, batch_size: 2, fsdp.sharding_strategy: HYBRID_SHARD}\n"
        "- {nodes: 2, seed: 1, steps: 1000000, timeout_s: 6}\n"
        "- {nodes: 4, world_size: 4}\n" + "".join(f"{key}: {value}\n" for key, value in CASE.items())
    )
    return run_cli(folder / "config.yaml", out=folder / "run", env=allocation)


@pytest.mark.parametrize("engine", ["fsdp", "gemini"])
@pytest.mark.all
def test_two_nodes_give_the_one_node_losses(two_nodes, engine):
    one, two = (two_nodes.case(engine=engine, nodes=nodes, world_size=2, seed=0) for nodes in (1, 2))
    assert (one["status"], two["status"]) == ("ok", "ok")
    assert one["losses"] == two["losses"]


@pytest.mark.all
def test_the_other_nodes_files_are_gathered(two_nodes):
    case = two_nodes.case(profile=True)
    assert (case["status"], case["settings"]["fsdp.shard_group_size"]) == ("ok", 2)
    trial = two_nodes.folder / "trials" / case["id"] / "1"
    assert (trial / "rank3.trace.json").read_text().rstrip().endswith("}")
    assert (trial / "node1.exits.json").exists()


@pytest.mark.all
def test_a_timeout_ends_every_node_with_its_stack(two_nodes):
    case = two_nodes.case(seed=1)
    assert case["status"] == "timeout"
    assert "training.py" in (two_nodes.folder / "trials" / case["id"] / "1" / "rank1.log").read_text()


@pytest.mark.all
def test_more_nodes_than_the_allocation_has_are_refused(two_nodes):
    assert "this run has 2" in two_nodes.case(nodes=4)["reason"]


@pytest.mark.all
def test_the_rendezvous_can_be_given(real_python, allocation, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"localhost:{server.getsockname()[1]}"
    variables = allocation | {"SHARDBENCH_RENDEZVOUS": address}
    settings = [f"{key}={value}" for key, value in CASE.items()]
    run = run_cli("engine=fsdp", "world_size=2", "nodes=2", *settings, out=tmp_path / "run", env=variables)
    (spec,) = run.folder.glob("trials/*/1/spec.json")
    assert run.case(nodes=2)["status"] == "ok"
    assert json.loads(spec.read_text())["rendezvous"] == address


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", (None, 0)), (":29500", (None, 29500)), ("{node}-ib", ("a-ib", 0)), ("10.0.0.1:1", ("10.0.0.1", 1))],
)
def test_the_rendezvous_takes_an_address_a_port_or_both(monkeypatch, text, expected):
    monkeypatch.setenv("SHARDBENCH_RENDEZVOUS", text)
    assert slurm.asked_rendezvous("a") == expected


@pytest.mark.parametrize("text", ["a:b", "a:70000", "tcp://a:1"])
def test_a_malformed_rendezvous_is_refused(monkeypatch, text):
    monkeypatch.setenv("SHARDBENCH_RENDEZVOUS", text)
    with pytest.raises(BadInput, match="ADDRESS:PORT"):
        slurm.asked_rendezvous("a")


def test_a_rendezvous_that_the_first_node_cannot_hold_is_refused_at_once(allocation, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        variables = allocation | {"SHARDBENCH_RENDEZVOUS": f"127.0.0.1:{taken.getsockname()[1]}"}
        run = run_cli(env=variables, out=tmp_path / "run")
    assert (run.code, "on 127.0.0.1: the rendezvous cannot listen" in run.stderr) == (2, True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [([], ["0"]), (["slurm.memory=200G"], ["200G"]), (["slurm.cpus_per_node=8"], [])],
)
def test_a_job_on_whole_nodes_asks_for_all_their_memory(tmp_path, settings, expected):
    text = slurm.sbatch_text(load_sweep(None, ["device=cpu", *settings]), [], tmp_path)
    assert re.findall(r"#SBATCH --mem=(.*)", text) == expected


def test_a_node_that_does_not_start_is_named(tmp_path):
    variables = slurm_in(tmp_path / "bin", srun="exit 1", scontrol="echo a b") | {"SLURM_JOB_NODELIST": "a,b"}
    run = run_cli("cfg/benchmark.yaml", env=variables, out=tmp_path / "run")
    assert (run.code, run.stderr) == (1, "Error: shardbench on a has stopped, for the reason above if it gave one.\n")


def test_a_nodes_step_takes_the_whole_node_and_not_one_tasks_share(tmp_path):
    srun = f'(echo "$@"; env) >> {tmp_path}/asked'
    job = {"SLURM_JOB_NODELIST": "a", "SLURM_GPUS": "16", "SLURM_GPUS_PER_TASK": "1", "SLURM_CPUS_PER_TASK": "8"}
    run_cli(env=slurm_in(tmp_path / "bin", srun=srun, scontrol="echo a") | job, out=tmp_path / "run")
    flags, *variables = (tmp_path / "asked").read_text().splitlines()
    assert flags.startswith("--nodes=1 --ntasks=1 --nodelist=a --whole --overlap")
    assert [line for line in variables if line.startswith("SLURM_")] == ["SLURM_JOB_NODELIST=a"]


# As Slurm 22.05 prints them for `--gpus=16`, `--exclusive`, `--gpus-per-task=1` and a job with no GPU.
@pytest.mark.parametrize(
    ("details", "flags"),
    [
        ("Nodes=a CPU_IDs=0 Mem=0 GRES=gpu:8(IDX:0-7)", ["--gres=gpu:8"]),
        ("Nodes=a CPU_IDs=0-15 Mem=0 GRES=gpu:a100_80gb:4(IDX:0-3),shard:0", ["--gres=gpu:4"]),
        ("Nodes=a CPU_IDs=0 Mem=0 GRES=", []),
        ("Nodes=a CPU_IDs=0 Mem=0 GRES=gpu(IDX:0-3,6)", ["--gres=gpu:5"]),  # other releases print no count
    ],
)
def test_a_nodes_step_asks_for_every_gpu_that_the_job_holds_there(tmp_path, details, flags):
    scontrol = f'[ "$2" = job ] && printf "   JOB_GRES=gpu:16\\n     {details}\\n" || echo a'
    variables = slurm_in(tmp_path / "bin", srun=f'echo "$@" > {tmp_path}/asked', scontrol=scontrol)
    run_cli(env=variables | {"SLURM_JOB_NODELIST": "a", "SLURM_JOB_ID": "7"}, out=tmp_path / "run")
    asked = (tmp_path / "asked").read_text().split()
    assert "--cpu-bind=none" in asked and [flag for flag in asked if "gres" in flag] == flags


@pytest.mark.parametrize(("tasks", "seen"), [("2", "2 unset"), ("16", "2 16")])
def test_a_command_sees_the_whole_job_and_is_not_taken_for_one_of_sruns_tasks(fake_python, tmp_path, tasks, seen):
    srun = 'while [ "$1" != sh ]; do shift; done; SLURM_NNODES=1 SLURM_NTASKS=1 exec "$@"'
    job = {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_NNODES": "2", "SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS": tasks}
    command = "command=sh -c 'echo $SLURM_NNODES ${SLURM_NTASKS-unset}'"
    variables = slurm_in(tmp_path / "bin", srun=srun, scontrol="echo a b") | job
    run = run_cli("device=cpu", "wandb.mode=disabled", command, env=variables, out=tmp_path / "run")
    assert run.summary["cases"][0]["output"] == seen


def test_a_commands_srun_is_told_to_end_its_tasks(tmp_path):
    """Slurm's tasks are not srun's children. It kills them on SIGTERM, and after SIGKILL they run on."""
    srun = f"trap 'touch {tmp_path}/cancelled; exit' TERM; while sleep 0.1; do :; done"
    settings = "device=cpu", "wandb.mode=disabled", "write_files=true", "timeout_s=2", "command=srun python train.py"
    run = run_cli(*settings, env=slurm_in(tmp_path / "bin", srun=srun), out=tmp_path / "run")
    assert run.summary["cases"][0]["status"] == "timeout" and (tmp_path / "cancelled").exists()


def test_the_sbatch_file_asks_for_the_sweep_and_repeats_its_arguments(tmp_path):
    data = tmp_path / "it's $HOME; é.txt"
    data.write_text("a")
    arguments = ["world_size=8,16", "slurm.gpus_per_node=8", f"data={data.name}", "slurm.partition=big"]
    variables = slurm_in(tmp_path / "bin", sbatch='echo "42;cluster"')
    run = run_cli(*arguments, "--sbatch", "job.sbatch", "--submit", cwd=tmp_path, env=variables, out="my run")
    assert (run.code, run.stdout) == (0, "Submitted job.sbatch as job 42.\n")
    text = (tmp_path / "job.sbatch").read_text()
    assert {"#SBATCH --nodes=2", "#SBATCH --gres=gpu:8", "#SBATCH --partition=big"} <= set(text.splitlines())
    shown = subprocess.run(["bash", "-c", text.replace("\nexec ", "\nprintf '%s\\n' ")], capture_output=True, text=True)
    assert shown.stdout.splitlines() == [str(ROOT / "run_benchmark.sh"), "run", *arguments, "--out", "my run"]


@pytest.mark.parametrize(("setting", "words"), [("world_size=32", "how many GPUs"), ("device=cpu", "left as it is")])
def test_an_sbatch_file_is_not_guessed_at_or_overwritten(tmp_path, setting, words):
    (tmp_path / "job.sbatch").write_text("mine")
    run = run_cli(setting, "--sbatch", "job.sbatch", cwd=tmp_path)
    assert (run.code, (tmp_path / "job.sbatch").read_text()) == (2, "mine")
    assert words in run.stderr
