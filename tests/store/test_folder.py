import json
import random
import re
import shutil
import signal
import sys

import pytest
from rich.console import Console

import shardbench
from shardbench.analysis.regressions import Limits
from shardbench.app.reports import compare_runs
from shardbench.cli import main
from shardbench.cli.results import report
from shardbench.envs import machine
from shardbench.schema.errors import BadInput
from shardbench.schema.json_files import RecordReader, to_json
from shardbench.store.folder import RunFolder
from support.harness import TESTS, Run, run_cli, snapshot
from support.mutations import mutated, with_a_value_changed

FORMAT_1 = TESTS / "store" / "format-1"


def contains(now, then):
    """Later releases may add fields, and reword findings. A ratio's interval is worked out by today's method."""
    if isinstance(then, dict):
        free = ("message", "advice", "speed_ratio_interval")
        return all(key in now and (key in free or contains(now[key], then[key])) for key in then)
    if isinstance(then, list):
        return len(now) == len(then) and all(map(contains, now, then))
    return now == (pytest.approx(then) if isinstance(then, float) else then)


@pytest.mark.parametrize("name", ["run", "fit"])
def test_a_folder_of_format_1_opens_whole(tmp_path, name):
    folder = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    opened = shardbench.load(folder)
    assert contains(json.loads(to_json(opened.summary)), json.loads((folder / "summary.json").read_text()))
    assert all(case["settings"]["max_repeats"] == case["settings"]["repeats"] for case in opened.summary["cases"])
    assert opened.summary["warnings"] == opened.summary["unfinished"] == [] and opened.steps()
    for command in (["report", folder, "--export=csv"], ["publish", folder], ["compare", folder, folder]):
        assert run_cli(*command).code == 0
    assert snapshot(FORMAT_1 / name).items() <= snapshot(folder).items()


@pytest.mark.parametrize(
    ("name", "lost", "launched"),
    [
        pytest.param("run", "trials/gpt2-tiny_gemini/2", "gpt2-tiny gemini", marks=pytest.mark.all),
        ("fit", "probes/gpt2-tiny-fsdp-batch_size-12_4486f7e3/1", "gpt2-tiny fsdp batch_size=12"),
    ],
)
def test_a_folder_of_format_1_resumes_with_only_what_it_lacks(
    real_python, tmp_path, monkeypatch, capsys, name, lost, launched
):
    folder = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    shutil.rmtree(folder / lost)
    kept, stored = snapshot(folder, "*/*/*/*"), json.loads((folder / "run.json").read_text())
    (tmp_path / "study.yaml").write_text(json.dumps({"cases": stored["request"]["cases"]}))
    monkeypatch.setattr(machine, "_usable_cores", lambda: 2)  # as where the folder was made
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [*stored["command"][:-1], str(folder)])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit) as ended:
        main()
    resumed = Run(ended.value.code, *capsys.readouterr(), folder)
    assert resumed.code == 0, resumed.stderr
    again = [line for line in resumed.stderr.splitlines() if re.search(": (ok|oom)", line) and "before" not in line]
    assert [line.partition(":")[0].removeprefix("[1/1] ") for line in again] == [launched]
    assert kept.items() <= snapshot(folder, "*/*/*/*").items()
    assert [case["id"] for case in resumed.summary["cases"]] == [case["id"] for case in stored["cases"]]


@pytest.mark.all
@pytest.mark.parametrize("name", ["run", "fit"])
def test_any_damage_gives_a_result_or_our_own_error(tmp_path, name):
    folder, draw, outcomes = shutil.copytree(FORMAT_1 / name, tmp_path / name), random.Random(name), set()
    files = sorted(path for path in folder.rglob("*.json*") if path.name not in ("summary.json", "spec.json"))
    for _ in range(150):
        path = draw.choice([*files, *folder.glob("run.json"), *folder.glob("searches.json")])
        whole = path.read_bytes()
        path.write_bytes(draw.choice([mutated, with_a_value_changed, with_a_value_changed])(whole, draw))
        for use in (
            lambda: report([folder]),
            lambda: compare_runs(folder, FORMAT_1 / name, Limits(), "text", Console()),
            lambda: shardbench.load(folder).rows(),
        ):
            try:
                use()
                outcomes.add("result")
            except BadInput:
                outcomes.add("error")
        path.write_bytes(whole)
    assert outcomes == {"result", "error"}


def test_a_moved_folder_gives_its_summary_again(fake_run, tmp_path):
    assert shardbench.load(shutil.copytree(fake_run.folder, tmp_path / "moved")).summary == fake_run.summary


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 2}')
    with pytest.raises(BadInput, match="format 2"):
        RunFolder(tmp_path)


def test_a_line_is_read_once_and_only_when_whole(tmp_path):
    path = tmp_path / "rank0.jsonl"
    reader = RecordReader(path)
    assert reader.read() == []
    path.write_text('{"a": 1}\n{"a"')
    assert reader.read() == [{"a": 1}]
    path.write_text('{"a": 1}\n{"a": 2}\n')
    assert reader.read() == [{"a": 2}]


def test_what_is_not_finite_is_written_as_null():
    assert to_json({"a": [float("nan"), float("inf"), 1.5]}) == '{"a": [null, null, 1.5]}'
