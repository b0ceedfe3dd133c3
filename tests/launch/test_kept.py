"""A prediction is kept for later runs, and never answers another question than its own."""

import json
import os
from dataclasses import replace

import pytest

from shardbench.launch import kept
from shardbench.launch.launcher import Job
from shardbench.schema.facts import Stack
from shardbench.schema.paths import cache_dir
from shardbench.schema.settings import Settings
from shardbench.schema.spec import Spec
from support.harness import run_cli

SETTINGS = Settings.from_flat({"model": "gpt2", "device": "virtual:a100-80gb", "env": "cai-latest"})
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

        job = kept.kept_job(self.python, "train", spec, trial, start)
        meanwhile()
        job.end()
        assert json.loads((trial / "rank0.jsonl").read_text()) == record
        return job.start_method == "kept"


@pytest.fixture
def launches(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDBENCH_CACHE", str(tmp_path / "cache"))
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


def test_another_price_is_the_same_prediction(launches):
    launches.was_kept()
    assert launches.was_kept(replace(SPEC, settings=replace(SETTINGS, train_tokens=10**9, price_per_gpu_hour=2.0)))


def test_any_change_that_could_matter_is_predicted_anew(launches, tmp_path, monkeypatch):
    launches.was_kept()
    assert not launches.was_kept(replace(SPEC, settings=replace(SETTINGS, batch_size=5)))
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
    kept._software.cache_clear()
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
    assert [kept.kept_stack(launches.python, "gemini", answers.__next__) for _ in range(3)] == [failed, *[healthy] * 2]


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
    monkeypatch.setattr(kept, "_MOST_BYTES", len(json.dumps(FINISHED)) + 1)
    kept.forget_the_oldest()
    assert [launches.was_kept(spec) for spec in specs] == [True, False, False]


@pytest.mark.parametrize("change", [{"device": "cpu"}, {"env": "/my/python"}, {"command": "python train.py"}])
def test_what_may_change_unseen_is_never_kept(change, monkeypatch):
    assert not kept.is_kept(SETTINGS)
    monkeypatch.delenv("SHARDBENCH_KEEP_PREDICTIONS")
    assert kept.is_kept(SETTINGS)
    assert not kept.is_kept(replace(SETTINGS, **change))


def test_a_second_run_has_the_firsts_figures_and_files_and_says_so(real_python, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    for name in ("envs", "shim"):
        (cache_dir() / name).mkdir(exist_ok=True)
        (cache / name).symlink_to(cache_dir() / name)
    variables = {"SHARDBENCH_CACHE": str(cache), "SHARDBENCH_KEEP_PREDICTIONS": "1"}
    case = "model=gpt2 model_config.n_layer=2 engine=fsdp device=virtual:t4 precision=fp16 batch_size=2,32"
    first, second = (run_cli(*case.split(), "wandb.mode=disabled", out=tmp_path / to, env=variables) for to in "ab")
    assert [each["status"] for each in first.summary["cases"]] == ["ok", "oom"]
    for before, now in zip(first.summary["cases"], second.summary["cases"], strict=True):
        assert [each.pop("launches")[0]["launch"] for each in (before, now)] == ["fork", "kept"]
        assert before == now
    files = [sorted(path.relative_to(run.folder) for path in run.folder.rglob("rank0.*")) for run in (first, second)]
    assert files[0] == files[1]
    assert [run.stderr.count("(predicted in an earlier run)") for run in (first, second)] == [0, 2]
