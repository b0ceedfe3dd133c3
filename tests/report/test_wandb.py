import json
import shutil
import threading
from dataclasses import replace
from io import StringIO
from unittest.mock import MagicMock

import pytest
import wandb
from rich.console import Console

from shardbench.analysis.trial_result import trial_result
from shardbench.app.publish import publish
from shardbench.report import dashboard, wandb_runs
from shardbench.report.wandb_live import LiveWandb
from shardbench.schema.errors import SetupFailed
from shardbench.schema.results import RankPeaks
from shardbench.schema.settings import WandbSettings
from shardbench.store.folder import RunFolder
from support.harness import read_wandb, run_cli


def of_type(records, kind):
    return [record[kind] for record in records if record["type"] == kind]


@pytest.fixture(scope="module")
def logged(default_run):
    return {of_type(records, "run")[0]["display_name"]: records for records in read_wandb(default_run.folder)}


def test_a_run_is_one_group_with_a_wandb_run_per_trial(default_run, logged):
    assert set(logged) == {"comparison", *(f"{case['id']}/1" for case in default_run.summary["cases"])}
    assert {of_type(records, "run")[0]["run_group"] for records in logged.values()} == {
        default_run.summary["run"]["name"]
    }
    assert "W&B: logged offline. To upload" in default_run.stderr


@pytest.mark.parametrize("case_id", ["gpt2-tiny_fsdp", "t5-tiny_gemini"])
def test_the_series_hold_the_run_folders_values(default_run, logged, case_id):
    (case,) = [case for case in default_run.summary["cases"] if case["id"] == case_id]
    files = sorted((default_run.folder / "trials" / case_id / "1").glob("rank*.jsonl"))
    ranks = [[r for r in map(json.loads, file.read_text().splitlines()) if r["event"] == "step"] for file in files]
    steps = list(zip(*ranks, strict=True))
    records = logged[f"{case_id}/1"]
    *history, inspection = [row["item"] for row in of_type(records, "history")]

    assert [row["step"] for row in history] == list(range(13))
    assert [row["train/loss"] for row in history] == pytest.approx(case["losses"])
    speeds = [sum(r["tokens"] for r in step) / max(r["time/step_s"] for r in step) for step in steps]
    assert [row["throughput/tokens_per_s"] for row in history] == pytest.approx(speeds)
    assert [row["host/rss_bytes"] for row in history] == [max(r["host/rss_bytes"] for r in step) for step in steps]
    assert [row["rank1/host_rss_bytes"] for row in history] == [r["host/rss_bytes"] for r in ranks[1]]
    assert inspection["memory/peak_allocated_bytes"] == case["peak_allocated_bytes"]

    summary = {key: value for update in of_type(records, "summary") for key, value in update["update"].items()}
    assert (summary["status"], summary["tokens_per_s"]) == ("ok", pytest.approx(case["tokens_per_s"]))
    config = of_type(records, "run")[0]["config"]["update"]
    assert (config["engine"], config["batch_size"]) == (case["settings"]["engine"], 4)
    assert not any("." in key for key in (*config, *history[0]))


def test_the_comparison_table_has_a_row_per_case(default_run):
    (path,) = default_run.folder.glob("wandb/*/files/media/table/*.json")
    table = json.loads(path.read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    expected = [(case["id"], case["peak_allocated_bytes"]) for case in default_run.summary["cases"]]
    assert [(row["case"], row["peak_allocated_bytes"]) for row in rows] == expected


def test_the_verdict_and_the_report_go_up_with_the_run(default_run, logged):
    (row,) = [row["item"] for row in of_type(logged["comparison"], "history")]
    assert "fsdp" in row["verdict"]
    (uploaded,) = default_run.folder.glob("wandb/*/files/media/html/*.html")
    assert uploaded.read_text() == (default_run.folder / "report.html").read_text()


def test_publishing_a_moved_folder_twice_makes_each_run_once(fake_run, tmp_path):
    moved = shutil.copytree(fake_run.folder, tmp_path / "moved")
    for _ in range(2):
        assert run_cli("publish", moved).code == 0
        assert len(list(moved.glob("wandb/offline-run-*"))) == 9 + 1


def test_publishing_online_sends_only_the_rows_that_the_server_lacks(publish_with):
    runs = {}

    def init(id, resume, **_):
        assert resume == "allow"
        return runs.setdefault(id, MagicMock(step=4, summary={}))

    publish_with(init)
    first = next(iter(runs.values()))
    assert [call.kwargs["step"] for call in first.log.call_args_list] == [4, 5]


@pytest.fixture
def publish_with(fake_run, monkeypatch):
    def publish_with(init):
        monkeypatch.setattr(wandb, "init", init)
        monkeypatch.setattr(wandb_runs, "asked_mode", lambda settings: "auto")
        monkeypatch.setattr(wandb_runs, "logged_in", lambda: True)
        publish(RunFolder(fake_run.folder), None, None, False, Console(file=(output := StringIO()), width=500))
        return output.getvalue()

    return publish_with


def test_an_upload_that_times_out_is_no_success(publish_with):
    def init(settings, **_):
        run = MagicMock(step=0, summary={})
        run.finish.side_effect = TimeoutError("Timed out finishing run.") if settings.finish_timeout_raises else None
        return run

    with pytest.raises(SetupFailed, match="W&B failed: Timed out finishing run"):
        publish_with(init)


def test_deleted_runs_are_published_again_and_only_once(publish_with):
    there, deleted, waited = set(), set(), []

    def init(id, settings, **_):
        if id in deleted:
            waited.append(settings.init_timeout)
            raise wandb.errors.CommError(f"HTTP 409: run {id} was previously created and deleted; try a new run id")
        if settings.init_timeout < 60:
            raise wandb.errors.CommError("Timed out")  # a slow server, which must not be taken for a deletion
        there.add(id)
        return MagicMock(step=0, summary={})

    publish_with(init)
    deleted.update(there.pop() for _ in range(3))
    for _ in range(2):
        assert "under new ids: 3 runs" in publish_with(init)
        assert len(there) == 9 + 1
    assert waited == [60, 5, 5] * 2


@pytest.mark.parametrize(
    ("init", "words"), [(MagicMock(side_effect=OSError("refused")), "refused"), (None, "no answer")]
)
def test_a_failing_or_stalling_wandb_is_given_up_on(fake_run, monkeypatch, init, words):
    released = threading.Event()
    monkeypatch.setattr(wandb, "init", init or (lambda **_: released.wait()))
    folder, output = RunFolder(fake_run.folder), StringIO()
    folder.wandb = WandbSettings(timeout_s=0.5)
    live = LiveWandb(folder, Console(file=output, width=500))
    for trial in folder.finished_trials():
        live.follow(trial)
        live.end_trial(trial, trial_result(trial))
    live.finish(fake_run.typed)
    released.set()
    (line,) = output.getvalue().splitlines()
    assert words in line and "publish" in line


@pytest.mark.parametrize(("online", "bursts"), [(True, 1), (False, 0)])
def test_only_a_run_that_can_be_watched_is_logged_while_it_trains(fake_run, monkeypatch, online, bursts):
    runs, folder = MagicMock(online=online), RunFolder(fake_run.folder)
    monkeypatch.setattr(wandb_runs, "WandbRuns", lambda *_: runs)
    folder.wandb = WandbSettings(mode="offline")
    live, trial = LiveWandb(folder, Console(file=StringIO())), next(iter(folder.finished_trials()))
    result, outcome, trial.outcome = trial_result(trial), trial.outcome, None
    live.follow(trial)
    trial.outcome = outcome
    live.follow(trial)
    live.end_trial(trial, result)
    assert runs.log_rows.call_count == bursts + 1
    assert [row["step"] for call in runs.log_rows.call_args_list for row in call.args[1]] == [
        *range(trial.steps_done + 1)
    ]


@pytest.mark.parametrize("offline", [False, True])
def test_a_callers_open_run_decides_whether_we_are_logged_in(monkeypatch, offline):
    monkeypatch.setattr(wandb, "run", MagicMock(offline=offline, disabled=False))
    assert wandb_runs.logged_in(silently=False) is not offline


def test_ranks_and_stages_reach_a_runs_summary(fake_run, monkeypatch):
    monkeypatch.setattr(wandb, "init", init := MagicMock())
    folder = RunFolder(fake_run.folder)
    trial, ranks = next(iter(folder.finished_trials())), [RankPeaks([0, 1], 30, 40), RankPeaks([2, 3], 10, 20)]
    result = replace(trial_result(trial), ranks=ranks, effective={"stage_ranks": [0, 2]})
    wandb_runs.WandbRuns(folder, WandbSettings(), online=False).finish_trial(trial, result)
    (summary,) = init.return_value.summary.update.call_args.args
    assert [summary[f"stages/{stage}_peak_allocated_bytes"] for stage in (0, 1)] == [30, 10]
    assert (summary["ranks/2_peak_reserved_bytes"], summary["ranks/2_count"]) == (20, 2)
    assert {"tokens_per_s", "peak_allocated_bytes"} <= dashboard.SIDE_BY_SIDE.keys() & summary.keys()
