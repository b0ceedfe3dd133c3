"""A prediction is kept for later runs, and never answers another question than its own."""

import json
import os
from dataclasses import asdict, replace

import pytest

from shardbench.launch import cache
from shardbench.launch.launcher import Job
from shardbench.launch.resimulate import simulate_again
from shardbench.schema.facts import Stack
from shardbench.schema.paths import cache_dir
from shardbench.schema.settings import Settings
from shardbench.schema.spec import Spec, TrialFiles
from support.harness import run_cli
from support.logs import Rank
from virtual_gpu.costs.cards import CARDS
from virtual_gpu.simulate.work_log import Action

SETTINGS = Settings.from_flat({"model": "gpt2", "device": "virtual:a100-80gb", "env": "cai-latest", "world_size": 2})
SPEC = Spec(SETTINGS, card={"memory_mib": 81920})
FINISHED = {"event": "finished"}


class Launches:
    """Jobs that write one record, in an environment of one package."""

    def __init__(self, folder):
        self.folder, self.count, self.python = folder, 0, folder / "env" / "bin" / "python"
        self.package = folder / "env" / "lib" / "python3.11" / "site-packages" / "torch-2.5.1.dist-info"
        self.package.mkdir(parents=True)

    def was_kept(self, spec=SPEC, record=FINISHED, status=0, meanwhile=lambda: None):
        self.count += 1
        (trial := self.folder / str(self.count)).mkdir()

        def start():
            with (trial / "rank0.jsonl").open("a") as file:
                print(json.dumps(record), file=file)
            return Job(lambda seconds: status, lambda: None, lambda: None, "fork")

        job = cache.PredictionCache(self.folder / "scratch").job(self.python, "train", spec, trial, start)
        meanwhile()
        job.end()
        assert json.loads((trial / "rank0.jsonl").read_text()) == record
        return job.start_method == "kept"


@pytest.fixture
def launches(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SHARDBENCH_KEEP_PREDICTIONS")
    return Launches(tmp_path)


@pytest.mark.parametrize(
    ("record", "status", "expected"),
    [
        (FINISHED, 0, True),
        ({"event": "failed", "status": "oom", "out_of_memory": "device"}, 1, True),
        ({"event": "failed", "status": "oom", "out_of_memory": "host"}, 1, False),
        ({"event": "failed", "status": "crashed"}, 1, False),
        ({"event": "step"}, -9, False),
        (FINISHED, None, False),
    ],
)
def test_only_an_answer_is_kept(launches, record, status, expected):
    assert [launches.was_kept(SPEC, record, status) for _ in range(2)] == [False, expected]


def test_two_runs_that_predict_the_same_at_once_leave_one_whole_entry(launches):
    assert not launches.was_kept(meanwhile=launches.was_kept)
    assert launches.was_kept()
    assert len(list((cache_dir() / "predictions").iterdir())) == 1


def test_a_package_that_was_edited_in_place_is_predicted_anew(launches):
    (source := launches.package.with_name("engine.py")).touch()
    assert [launches.was_kept(), launches.was_kept()] == [False, True]
    os.utime(source, (0, source.stat().st_mtime + 1))
    cache._latest_edit.cache_clear()  # as in the next run
    assert not launches.was_kept()


def test_another_price_is_the_same_prediction(launches):
    launches.was_kept()
    assert launches.was_kept(replace(SPEC, settings=replace(SETTINGS, train_tokens=10**9, price_per_gpu_hour=2.0)))


def test_any_change_that_could_matter_is_predicted_anew(launches, tmp_path, monkeypatch):
    launches.was_kept()
    assert not launches.was_kept(replace(SPEC, settings=replace(SETTINGS, batch_size=5)))
    assert not launches.was_kept(replace(SPEC, settings=replace(SETTINGS, alloc_conf="expandable_segments:True")))
    assert not launches.was_kept(replace(SPEC, card={"memory_mib": 40960}))

    (model := tmp_path / "model").mkdir()
    own, rows = replace(SPEC, model_dir=str(model), data_file=str(tmp_path / "rows")), tmp_path / "rows"
    (model / "config.json").write_text("{}")
    (model / "model.safetensors").symlink_to("not-yet-fetched")
    rows.write_text("[]")
    assert [launches.was_kept(own), launches.was_kept(own)] == [False, True]
    rows.write_text('[["a", null]]')
    assert not launches.was_kept(own)
    os.utime(model / "config.json", (0, 0))
    assert not launches.was_kept(own)

    with monkeypatch.context() as changed:
        changed.setenv("TORCH_NCCL_AVOID_RECORD_STREAMS", "1")
        assert not launches.was_kept()
    assert launches.was_kept()
    launches.package.rename(launches.package.with_name("torch-2.6.0.dist-info"))
    assert not launches.was_kept()


@pytest.mark.parametrize("damage", ["", '{"event": "fin', "not json\n"])
def test_a_damaged_entry_is_made_again(launches, damage):
    launches.was_kept()
    (records,) = cache_dir().glob("predictions/*/rank0.jsonl")
    records.write_text(damage)
    assert [launches.was_kept(), launches.was_kept()] == [False, True]


def test_an_engine_that_could_not_be_imported_is_tried_again(launches):
    failed, healthy = Stack("2.5", [], [80], {"gemini": "MemoryError"}), Stack("2.5", [], [80], {})
    answers = iter([failed, healthy])
    assert [cache.cached_stack(launches.python, "gemini", answers.__next__) for _ in range(3)] == [
        failed,
        *[healthy] * 2,
    ]


def test_a_cache_that_cannot_be_written_costs_no_result(launches):
    cache_dir().write_text("a file")
    assert [launches.was_kept(), launches.was_kept()] == [False, False]


def test_those_longest_unused_are_forgotten(launches, monkeypatch):
    specs = [replace(SPEC, settings=replace(SETTINGS, batch_size=size)) for size in (1, 2, 3)]
    for spec in specs:
        launches.was_kept(spec)
    for entry in cache_dir().glob("predictions/*"):
        os.utime(entry, (0, 0))
    assert launches.was_kept(specs[0])
    (cache_dir() / "predictions" / "stray").touch()
    monkeypatch.setattr(cache, "_MOST_BYTES", len(json.dumps(FINISHED)) + 1)
    cache.forget_the_oldest()
    assert [launches.was_kept(spec) for spec in specs] == [True, False, False]


@pytest.mark.parametrize("change", [{"device": "cpu"}, {"env": "/my/python"}, {"command": "python train.py"}])
def test_what_may_change_unseen_is_never_kept(change, monkeypatch):
    assert not cache.is_cached(SETTINGS)
    monkeypatch.delenv("SHARDBENCH_KEEP_PREDICTIONS")
    assert cache.is_cached(SETTINGS)
    assert not cache.is_cached(replace(SETTINGS, **change))


def test_a_second_run_has_the_firsts_figures_and_files_and_says_so(real_python, tmp_path):
    (own := tmp_path / "cache").mkdir()
    for name in ("envs", "shim"):
        (cache_dir() / name).mkdir(exist_ok=True)
        (own / name).symlink_to(cache_dir() / name)
    variables = {"SHARDBENCH_CACHE": str(own), "SHARDBENCH_KEEP_PREDICTIONS": "1"}
    case = "model=gpt2 model_config.n_layer=2 engine=fsdp device=virtual:t4 precision=fp16 batch_size=2,32"
    first, second = (run_cli(*case.split(), "wandb.mode=disabled", out=tmp_path / to, env=variables) for to in "ab")
    assert [each["status"] for each in first.summary["cases"]] == ["ok", "oom"]
    for before, now in zip(first.summary["cases"], second.summary["cases"], strict=True):
        assert [each.pop("launches")[0]["launch"] for each in (before, now)] == ["fork", "kept"]
        assert before == now
    files = [sorted(path.relative_to(run.folder) for path in run.folder.rglob("rank0.*")) for run in (first, second)]
    assert files[0] == files[1]
    assert [run.stderr.count("(predicted in an earlier run)") for run in (first, second)] == [0, 2]


def test_a_sweep_of_the_network_runs_torch_once_and_has_the_figures_of_separate_runs(real_python, tmp_path):
    case = "model=gpt2 model_config.n_layer=2 engine=fsdp device=virtual:a100-80gb world_size=16 grad_accumulation=5"
    swept = run_cli(*case.split(), "wandb.mode=disabled", "network_gb_s=200,50,2", out=tmp_path / "swept")
    alone = run_cli(*case.split(), "wandb.mode=disabled", "network_gb_s=2", out=tmp_path / "alone").case()
    assert [each["launches"][0]["launch"] for each in swept.summary["cases"]] == ["fork", "simulated", "simulated"]
    fast, slow = swept.case(network_gb_s=200), swept.case(network_gb_s=2)
    assert (
        slow["step_time_s"] == pytest.approx(alone["step_time_s"], rel=1e-3)
        and slow["step_time_s"] > 2 * fast["step_time_s"]
    )
    assert slow["peak_allocated_bytes"] == alone["peak_allocated_bytes"]
    traces = [(swept.folder / "trials" / each["id"] / "1" / "rank0.trace.json").read_text() for each in (fast, slow)]
    assert traces[0] != traces[1]


@pytest.mark.parametrize(("reserved_gib", "is_simulated"), [(10, True), (75, False)])
def test_near_the_limit_a_case_is_recorded_anew_if_the_allocator_would_have_had_other_answers(
    tmp_path, reserved_gib, is_simulated
):
    files = TrialFiles(tmp_path)
    Spec(SETTINGS, card=asdict(CARDS["a100-80gb"])).write(files.spec)
    Rank().kernel(1).record(event=0).add(Action.POLL_EVENT, work=0, amount=1).log.save(files.work_log(0))
    record = {"event": "inspected", "effective": {}, "memory/peak_reserved_bytes": reserved_gib * 2**30}
    files.records(0).write_text(f"{json.dumps(record)}\n")
    assert simulate_again(files) == is_simulated
    assert ("memory_from_other_costs" in files.records(0).read_text()) == is_simulated


def test_a_command_that_exited_with_an_error_is_not_simulated_as_one_that_finished(tmp_path):
    predictions, script = cache.PredictionCache(tmp_path / "scratch"), replace(SETTINGS, command="python train.py")
    (tmp_path / "rank0.jsonl").write_text(f"{json.dumps(FINISHED)}\n")
    for status in (1, None):
        job = Job(lambda seconds, status=status: status, lambda: None, lambda: None, "command")
        predictions.job(None, "train", replace(SPEC, settings=script), tmp_path, lambda job=job: job).end()
        assert (tmp_path / "scratch").exists() == (status is None)
