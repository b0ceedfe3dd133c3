"""Users' scripts that really train, on CPU ranks and on the virtual GPU."""

import json
import re
import shlex
import subprocess

import pytest
import yaml

from shardbench.schema.presets import PRESETS
from support.harness import TESTS, marked, read_wandb, run_cli, snapshot, survivors

USERS = TESTS / "worker" / "scripts" / "users"
SMALL, VIRTUAL = USERS / "small.py", "virtual:h100-80gb"
TWO_RANKS = "torchrun --standalone --nproc_per_node 2"


def line(comment):
    (number,) = (n for n, text in enumerate(SMALL.read_text().splitlines(), 1) if text.endswith(f"# {comment}"))
    return f"small.py:{number}"


@pytest.fixture(scope="module")
def run_cases(real_python, tmp_path_factory):
    def run(cases, *arguments, folder=None, python=real_python):
        folder = folder or tmp_path_factory.mktemp("commands")
        config = {"env": str(python), "repeats": 1, "wandb.mode": "disabled", "whole_job": False, "cases": cases}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        done = run_cli("config.yaml", *arguments, out=folder / "run", cwd=folder, env={"MARK": str(folder)})
        assert survivors(folder) == []
        return done

    return run


def small(habits, launcher="python", **settings):
    return {"command": f"{launcher} {shlex.quote(str(SMALL))} {habits}", **settings}


def output_of(run, case):
    return (run.folder / "trials" / case["id"] / "1" / "launch.log").read_text()


def codes(case):
    return {finding["code"] for finding in case["findings"]}


@pytest.fixture(scope="module")
def both(run_cases, tmp_path_factory):
    """One script on two CPU ranks, and as rank 0 of 4,096 where it also saves over a checkpoint."""
    folder = tmp_path_factory.mktemp("both")
    for name in ("checkpoint.pt", "older.pt"):
        (folder / name).write_text("weeks of work")
    cluster = "torchrun --nnodes 512 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29400"
    on_cpu = small("leaks accumulates", TWO_RANKS, device="cpu", warmup_steps=2, steps=3)
    return run_cases([on_cpu, small("saves leaks", cluster, device=VIRTUAL)], "wandb.mode=offline", folder=folder)


def test_a_scripts_steps_are_counted_and_its_work_is_seen(both):
    case = both.case(device="cpu")
    seen = case["effective"]
    assert (case["status"], case["source"], case["optimizer_steps"]) == ("ok", "measured", 5)
    assert (seen["engine"], seen["world_size"], seen["passes_per_step"]) == ("ddp", 2, 3)
    assert seen["parameters"] == seen["trainable_parameters"] == 100 * 64 + 65 * 2048 + 2049 * 100
    assert (seen["compute_dtype"], seen["optimizer_class"], seen["optimizer_state_bytes"]) == ("fp32", "Adam", 8)
    assert case["tokens_per_step"] == 2 * 3 * 8 * 32
    assert case["losses"][-1] < case["losses"][0]
    assert "step 3 loss" in output_of(both, case) and "step 4" not in output_of(both, case)


def test_only_rank_zero_of_thousands_runs_and_its_timer_reads_the_prediction(both):
    case = both.case(device=VIRTUAL)
    assert (case["status"], case["source"], case["effective"]["world_size"]) == ("ok", "predicted", 4096)
    assert case["tokens_per_step"] == 4096 * 8 * 32
    (took,) = re.findall(r"step 2 .* took (\S+)", output_of(both, case))
    assert float(took) == pytest.approx(case["step_time_s"], rel=0.02)
    trace = json.loads((both.folder / "trials" / case["id"] / "1" / "rank0.trace.json").read_text())
    assert {"forward", "backward", "optimizer"} <= {event["name"] for event in trace["traceEvents"]}


def test_a_virtual_run_leaves_the_users_checkpoints_alone(both):
    folder = both.folder.parent
    assert snapshot(folder, "*.pt") == dict.fromkeys(["checkpoint.pt", "older.pt"], b"weeks of work")
    held = both.case(device=VIRTUAL)["effective"]["held_back_files"]
    assert held == [str(folder / "checkpoint.pt"), str(folder / "older.pt")]


@pytest.mark.parametrize("device", ["cpu", VIRTUAL])
def test_the_line_that_keeps_every_loss_is_named(both, device):
    case = both.case(device=device)
    (message,) = (finding["message"] for finding in case["findings"] if finding["code"] == "memory_leak")
    assert f"{line('leaks')} keeps" in message and "`history`" in message and message in both.stdout
    assert sum(holder["bytes"] for holder in case["peak_holders"]) == case["peak_allocated_bytes"]


def test_a_command_reaches_wandb_and_is_not_run_twice(both):
    assert len(read_wandb(both.folder)) >= 2
    before = snapshot(both.folder / "trials")
    again = run_cli("config.yaml", "wandb.mode=offline", out=both.folder, cwd=both.folder.parent)
    assert (again.code, snapshot(both.folder / "trials")) == (0, before)


@pytest.mark.all
def test_observing_changes_no_loss(run_cases, real_python):
    seeded = f"import runpy, torch; torch.manual_seed(0); runpy.run_path({str(SMALL)!r})"
    alone = subprocess.run([real_python, "-c", seeded, "short"], capture_output=True, text=True, check=True).stdout
    case = run_cases([{"command": shlex.join(["python", "-c", seeded, "short"]), "warmup_steps": 1}]).case()
    assert case["losses"] == pytest.approx([float(loss) for loss in re.findall(r"loss (\S+)", alone)], abs=1e-6)
    assert (case["status"], codes(case) & {"ended_early", "memory_leak"}) == ("ok", {"ended_early"})


@pytest.fixture(scope="module")
def troubled(run_cases):
    cases = {
        "hoards": small("hoards", device=VIRTUAL),
        "selects": small("selects", device=VIRTUAL),
        "spawns": small("spawns", device=VIRTUAL),
        "stale": small("fsdp2", TWO_RANKS, device=VIRTUAL),
        "crashes": small("crashes", TWO_RANKS, device="cpu"),
        "hangs": small("hangs", TWO_RANKS, device="cpu", stall_timeout_s=5),
        "never_steps": small("never_steps short", device="cpu"),
    }
    run = run_cases(list(cases.values()))
    return run, dict(zip(cases, run.summary["cases"], strict=True))


@pytest.mark.all
def test_a_script_that_runs_out_is_told_which_line_holds_the_most(troubled):
    run, cases = troubled
    largest = cases["hoards"]["peak_holders"][0]
    assert cases["hoards"]["status"] == "oom"
    assert largest["where"].endswith(line("holds the most")) and largest["bytes"] > 70 * 2**30
    assert re.search(f"The allocation that failed: 800.0 MiB .*{line('holds the most')}", run.stdout)


@pytest.mark.all
def test_what_cannot_be_followed_is_unsupported_with_its_line(troubled):
    case = troubled[1]["selects"]
    assert case["status"] == "unsupported" and "nonzero" in case["reason"]
    assert line("cannot be followed") in case["reason"]


@pytest.mark.all
def test_spawned_ranks_and_an_optimizer_made_too_early(troubled):
    spawned, stale = troubled[1]["spawns"], troubled[1]["stale"]
    assert (spawned["status"], spawned["effective"]["world_size"], codes(spawned)) == ("ok", 4, set())
    assert {"stale_parameters", "not_sharded"} <= codes(stale)


@pytest.mark.all
def test_a_rank_that_crashes_hangs_or_never_steps_is_named(troubled):
    run, cases = troubled
    crashed, hung, idle = cases["crashes"], cases["hangs"], cases["never_steps"]
    assert (run.code, crashed["status"], crashed["rank"], crashed["step"]) == (1, "crashed", 1, 1)
    assert "bad batch" in crashed["reason"] and line("crashes") in crashed["reason"]
    assert hung["status"] == "timeout" and line("hangs") in hung["reason"] and "step 0 loss" in hung["output"]
    assert idle["status"] == "crashed" and "no optimizer step" in idle["reason"] and "step 2 loss" in idle["output"]


@pytest.mark.all
@pytest.mark.parametrize("env", ["cai-latest", "nightly"])
def test_less_usual_loops_are_counted_rightly(run_cases, python_of, env):
    alone = "plain second_gpu calls_forward evaluates own_gradients takes_turns tf32 teacher takes_a_log".split()
    launchers = dict.fromkeys(alone if env == "cai-latest" else [], "python")
    launchers |= dict.fromkeys(["tensor_parallel", "saves_shards"], "torchrun --nproc_per_node 4")
    commands = [{"command": f"{how} {shlex.quote(str(USERS / 'habits.py'))} {name}"} for name, how in launchers.items()]
    run = run_cases(commands, f"device={VIRTUAL}", python=python_of(env))
    cases = dict(zip(launchers, run.summary["cases"], strict=True))
    trained = {name: case["tokens_per_step"] or case["reason"] for name, case in cases.items() if name != "takes_a_log"}
    assert trained == dict.fromkeys(trained, 1024) | {"saves_shards": 4 * 1024}
    if env == "cai-latest":
        plain = cases["plain"]
        assert cases["second_gpu"]["peak_allocated_bytes"] == plain["peak_allocated_bytes"]
        assert cases["takes_turns"]["step_time_s"] == pytest.approx(2 * plain["step_time_s"], rel=0.05)
        assert (plain["effective"]["compute_dtype"], cases["tf32"]["effective"]["compute_dtype"]) == ("fp32", "tf32")
        assert cases["teacher"]["effective"]["other_parameters"] == plain["effective"]["parameters"]
        assert "read as 0 on the virtual GPU" in cases["takes_a_log"]["reason"]


def like_our_loop(engine, model, batch_size, device, **changes):
    words = [str(USERS / "like_our_loop.py"), engine, json.dumps(PRESETS[model].config() | changes), str(batch_size)]
    return {"command": f"{TWO_RANKS} {shlex.join(words)}", "device": device}


@pytest.mark.all
@pytest.mark.parametrize(
    ("engine", "model", "device"),
    [("fsdp", "gpt2-tiny", "cpu"), ("fsdp", "gpt2", VIRTUAL), ("gemini", "gpt2", VIRTUAL)],
)
def test_a_script_that_does_what_our_loop_does_has_its_peak(run_cases, engine, model, device):
    ours = {"engine": engine, "model": model, "batch_size": 8, "device": device, "world_size": 2}
    ours |= {"gemini.min_chunk_size_m": 8, "gemini.search_range_m": 1} if engine == "gemini" else {}
    ours |= {"seq_len": PRESETS[model].seq_len, "activation_checkpointing": False, "attention": "sdpa"}
    loop, script = run_cases([ours, like_our_loop(engine, model, 8, device)], "steps=2").summary["cases"]
    assert script["peak_allocated_bytes"] == pytest.approx(loop["peak_allocated_bytes"], rel=0.001)
    assert script["effective"]["engine"] == engine and "not_sharded" not in codes(script)


@pytest.mark.all
def test_a_cache_on_one_side_makes_two_scripts_unfair(run_cases):
    fsdp, cached = (like_our_loop("fsdp", "gpt2", 4, VIRTUAL, use_cache=cache) for cache in (False, True))
    run = run_cases([fsdp, cached, like_our_loop("gemini", "gpt2", 4, VIRTUAL)])
    plain, with_cache, gemini = (case["id"] for case in run.summary["cases"])
    unfair = {
        frozenset([pair["a"], pair["b"]]): [each["key"] for each in pair["differences"] if each["kind"] == "unfair"]
        for pair in run.summary["comparisons"]
    }
    assert (unfair[frozenset([plain, gemini])], unfair[frozenset([with_cache, gemini])]) == ([], ["use_cache"])


@pytest.mark.parametrize("env", [marked(env) for env in ("nightly", "2.1", "1.13")])
def test_other_torches_are_observed_alike(run_cases, python_of, both, env):
    cases = [small("accumulates", TWO_RANKS, device=device, steps=2) for device in ("cpu", "virtual:a100-80gb")]
    expected = both.case(device="cpu")
    for case in run_cases(cases, python=python_of(env)).summary["cases"]:
        assert (case["status"], case["tokens_per_step"]) == ("ok", expected["tokens_per_step"]), case["reason"]
        assert case["effective"]["parameters"] == expected["effective"]["parameters"]
        assert sum(holder["bytes"] for holder in case["peak_holders"]) == case["peak_allocated_bytes"]
