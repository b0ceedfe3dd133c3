"""Real ranks that fail in every way, in one sweep. See worker/scripts/faulty_worker.py."""

import ipaddress
import json
import os
import signal
from types import SimpleNamespace

import psutil
import pytest

from support.harness import Run, planted_python, run_cli, start_cli, survivors, wait_for

ENDLESS = 10**6
EXPECTED = {
    1: ("crashed", None, "backward", "SIGKILL"),
    2: ("crashed", None, "optimizer", "SIGSEGV"),
    3: ("crashed", None, "forward", "ValueError: planted"),
    4: ("oom", "device", "backward", "CUDA out of memory"),
    5: ("oom", "host", "forward", "the host is out of memory"),
    6: ("timeout", None, "optimizer", "rank 0 is in the collective barrier; rank 1 is in <lambda> (faulty_worker.py)"),
    7: ("timeout", None, "optimizer", "timeout_s=8"),
    8: ("crashed", None, "forward", "ValueError: planted"),
}


def is_training(folder, pattern):
    return any('"step"' in path.read_text() for path in folder.glob(f"trials/{pattern}/1/rank1.jsonl"))


@pytest.fixture(scope="module")
def sweep(real_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    cases = [{"seed": seed, "timeout_s": 8 if seed == 7 else 300} for seed in EXPECTED]
    cases[5]["stall_timeout_s"] = 5
    cases += [{"seed": 9, "steps": 2, "profile": True}, {"seed": 10, "steps": ENDLESS}]
    python = planted_python(folder / "python", real_python, "faulty_worker.py")
    config = {"model": "gpt2-tiny", "env": str(python), "repeats": 1, "wandb.mode": "disabled", "cases": cases}
    (folder / "config.yaml").write_text(json.dumps(config))
    out = folder / "run"
    controller = start_cli(folder / "config.yaml", out=out, env={"MARK": str(out)})
    try:
        wait_for(lambda: is_training(out, "*seed-10*"), 300)
        family = [psutil.Process(controller.pid), *psutil.Process(controller.pid).children(recursive=True)]
        listening = [c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"]
        (records,) = out.glob("trials/*seed-10*/1/rank1.jsonl")
        rank = psutil.Process(json.loads(records.read_text().partition("\n")[0])["pid"])
        policies = [os.sched_getscheduler(thread.id) for thread in rank.threads()]
        controller.send_signal(signal.SIGINT)
        stdout, stderr = controller.communicate(timeout=120)
    finally:
        controller.kill()
    run = Run(controller.returncode, stdout, stderr, out)
    return SimpleNamespace(run=run, family=family, listening=listening, policies=policies)


@pytest.mark.parametrize("seed", EXPECTED)
def test_a_fault_gets_its_status_rank_phase_and_step(sweep, seed):
    case, (*expected, words) = sweep.run.case(seed=seed), EXPECTED[seed]
    assert [case[key] for key in ("status", "out_of_memory", "phase", "rank", "step")] == [*expected, 1, 2]
    assert words in case["reason"]


@pytest.mark.parametrize("seed", [6, 7])
def test_a_hang_leaves_every_ranks_stack(sweep, seed):
    logs = sorted((sweep.run.folder / "trials" / sweep.run.case(seed=seed)["id"] / "1").glob("rank*.log"))
    assert ["training.py" in log.read_text() for log in logs] == [True, True]


def test_the_sweep_goes_on_and_its_trace_opens(sweep):
    case = sweep.run.case(seed=9)
    assert (case["status"], len(case["losses"]), case["optimizer_steps"]) == ("ok", 5, 5)
    trace = json.loads((sweep.run.folder / "trials" / case["id"] / "1" / "rank0.trace.json").read_text())
    assert "aten::addmm" in {event.get("name") for event in trace["traceEvents"]}


def test_no_fault_leaves_a_process_and_neither_does_ctrl_c(sweep):
    assert len(sweep.family) == 5  # the controller, the warm process, and the last trial's agent and ranks
    assert (sweep.run.code, survivors(sweep.run.folder)) == (130, [])
    assert "1 case unfinished" in sweep.run.stdout and "To resume" in sweep.run.stdout


def test_ranks_on_one_machine_listen_on_loopback_only(sweep):
    assert sweep.listening
    assert all(ipaddress.ip_address(address).is_loopback for address in sweep.listening)


def test_no_thread_of_a_cpu_rank_preempts_another(sweep):
    assert len(sweep.policies) > 1 and set(sweep.policies) == {os.SCHED_BATCH}


@pytest.mark.all
def test_ranks_that_only_wait_are_ended_long_before_the_time_limit(real_python, tmp_path):
    python = planted_python(tmp_path / "python", real_python, "faulty_worker.py")
    run = run_cli(
        f"env={python}", "model=gpt2-tiny", "engine=fsdp", "seed=6", "wandb.mode=disabled", out=tmp_path / "a"
    )
    assert run.case()["reason"].startswith("it stalled after 2 of 13 steps")


@pytest.mark.all
def test_two_runs_at_once_do_not_collide_and_killing_one_ends_only_its_ranks(real_python, tmp_path):
    job = ["model=gpt2-tiny", "engine=fsdp", "repeats=1", "wandb.mode=disabled"]
    endless = start_cli(*job, f"steps={ENDLESS}", cwd=tmp_path, env={"MARK": str(tmp_path)})
    try:
        other = run_cli(*job, "steps=2", cwd=tmp_path)
        wait_for(lambda: sum(is_training(run, "*") for run in tmp_path.glob("runs/*")) == 2)
    finally:
        endless.kill()
        endless.communicate()
    assert (other.code, survivors(tmp_path)) == (0, [])


@pytest.mark.all
def test_a_models_own_code_is_never_run_and_its_pickle_never_loaded(real_python, tmp_path):
    model, proof = tmp_path / "model", tmp_path / "it ran"
    model.mkdir()
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model", "AutoTokenizer": ["own.Tokenizer", None]}
    (model / "own.py").write_text(f"open({str(proof)!r}, 'w')")
    (model / "pytorch_model.bin").write_bytes(f"cbuiltins\nopen\n(V{proof}\nVw\ntR.".encode())
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": own}))
    (model / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Tokenizer", "auto_map": own}))
    (tmp_path / "rows.txt").write_text("some text")
    job = ["engine=fsdp", "wandb.mode=disabled"]

    unknown = run_cli(*job, f"model={model}", out=tmp_path / "a").case()
    assert (unknown["status"], "no model type 'own'" in unknown["reason"]) == ("unsupported", True)
    assert "never loaded" in run_cli(*job, f"model={model}", "pretrained=true", cwd=tmp_path).stderr
    assert "no usable tokenizer" in run_cli(*job, f"tokenizer={model}", "data=rows.txt", cwd=tmp_path).stderr
    assert not proof.exists()
