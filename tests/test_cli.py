import json
import subprocess
import sys

import pytest

from support.harness import ROOT, run_cli


def test_the_default_run_ends_with_four_ok_rows(default_run):
    assert default_run.code == 0, default_run.stdout + default_run.stderr
    rows = [line.split() for line in default_run.stdout.splitlines() if line.rstrip().endswith(" ok")]
    assert [row[:2] for row in rows] == [[m, e] for m in ("gpt2-tiny", "t5-tiny") for e in ("fsdp", "gemini")]
    assert "Measured on 2 CPU ranks" in default_run.stdout
    assert "gemini ran with torch's AdamW" in (default_run.folder / "report.html").read_text().replace("&#39;", "'")
    of_the_machine = {"host_busy", "unsettled", "rank_lags"}  # which other tests share, and one launch cannot rule out
    assert {finding["code"] for case in default_run.summary["cases"] for finding in case["findings"]} <= of_the_machine


def test_the_default_run_is_fair_and_leaves_nothing_unresolved(default_run):
    summary = default_run.summary
    assert [(pair["fair"], pair["faster"]) for pair in summary["comparisons"]] == [(True, None)] * 2
    for case in summary["cases"]:
        left_to_the_worker = {
            *("global_batch_size", "price_per_gpu_hour", "train_tokens", "reduce_dtype"),
            "optimizer_kernel",
            "launch",
            "whole_job",
            "host_memory",
            "max_repeats",
            "stall_timeout_s",
            "encoding",
            "input_column",
            "target_column",
            "memory_limit",
            "memory_snapshot_step",
            *("outside_allocator_mib", "link_gb_s", "network_gb_s"),
        }
        assert {key for key, value in case["settings"].items() if value == "auto"} == left_to_the_worker
        assert (case["source"], case["peak_reserved_bytes"], len(case["losses"])) == ("measured", None, 13)
        assert case["versions"]["torch"].startswith("2.5.1")
    patches = default_run.case(model="t5-tiny", engine="gemini")["effective"]["patches"]
    assert {"cpu_gemini_tiers", "colossalai_shallow_stack"} <= {*patches}
    tuning = default_run.case(model="t5-tiny", engine="fsdp")["hardware"]["cpu_tuning"]
    assert tuning == "SCHED_BATCH"


def test_phases_add_up_to_the_step(default_run):
    lines = (default_run.folder / "trials" / "t5-tiny_gemini" / "1" / "rank1.jsonl").read_text().splitlines()
    steps = [record for record in map(json.loads, lines) if record["event"] == "step"]
    assert [step["timed"] for step in steps] == [False] * 3 + [True] * 10
    for step in steps:
        phases = [step[f"time/{phase}_s"] for phase in ("data", "forward", "backward", "optimizer")]
        assert min(phases) > 0
        assert sum(phases) <= step["time/step_s"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["study.yaml"], "study.yaml, line 2: there is no setting 'batch_sise'. Did you mean 'batch_size'?"),
        (["engine=gemeni"], "Did you mean 'gemini'?"),
        (["publsh", "."], "Did you mean 'publish'?"),
        (["data=rows.csv"], "rows.csv: no column is named 'instruction' or 'input'"),
        (["env", "create", "nightlie"], "Did you mean 'nightly'?"),
        (["--out", "."], "already in use"),
        (["publish", "."], "not a run folder"),
    ],
)
def test_bad_input_exits_2_before_any_set_up(tmp_path, arguments, words):
    (tmp_path / "study.yaml").write_text("model: gpt2\nbatch_sise: 8\n")
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    run = run_cli(*arguments, cwd=tmp_path, env={"SHARDBENCH_CACHE": str(tmp_path / "cache")})
    assert run.code == 2
    assert words in run.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rows.csv", "study.yaml"]


def imported_by(python, statement):
    code = f"import sys; sys.path.insert(0, {str(ROOT / 'bench')!r}); {statement}; print(*sys.modules)"
    names = subprocess.run([python, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    return {name.partition(".")[0] for name in names}


def test_checking_a_config_imports_nothing_slow():
    assert not imported_by(sys.executable, "import shardbench.cli, shardbench.config.sweep") & {
        "wandb",
        "scipy",
        "torch",
    }


def test_a_preview_imports_nothing_that_only_a_launch_needs():
    assert not imported_by(sys.executable, "import shardbench.app.dry_run") & {"wandb", "scipy", "filelock"}


def test_a_worker_needs_none_of_the_controllers_libraries(real_python):
    assert not imported_by(real_python, "import shardbench.worker.server") & {"pydantic", "typer", "wandb", "uv"}


def test_doctor_gives_each_environments_state_and_a_fix(real_python, tmp_path):
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs" / real_python.parents[1].name).symlink_to(real_python.parents[1])
    run = run_cli("doctor", env={"SHARDBENCH_CACHE": str(tmp_path)})
    assert run.code == 0, run.stderr
    for words in (
        "cai-latest: Python 3.11, torch 2.5.1",
        "HybridAdam can",
        "1.13: not made yet",
        "`env create 1.13`",
        "W&B:",
    ):
        assert words in run.stdout


def test_a_stack_inspection_in_a_rank_sees_none_of_our_launch():
    """ColossalAI makes one in every step, and pays for each frame."""
    program = """
import inspect
from shardbench.worker.patches.colossalai_stack import colossalai_shallow_stack
def logger(): print([(frame.function, frame.lineno) for frame in inspect.stack()])
def train_step(): logger()
def rank(): colossalai_shallow_stack(); train_step()
rank()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT / "bench", capture_output=True, text=True)
    assert done.stdout == "[('logger', 4), ('train_step', 5)]\n", done.stderr
