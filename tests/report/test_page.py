"""report.html in a real browser with no network, and the exports."""

import csv
import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.harness import run_cli

HOSTILE = "=1+1<script>window.ran=1<"  # a folder under it, "script>", closes the tag


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


def opened(browser, path):
    page, complaints = browser.new_context(offline=True).new_page(), []
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or complaints.append(request.url))
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-drawn]", timeout=120_000)
    assert complaints == []
    charts = page.locator(".chart").all()
    assert all(chart.locator("svg .role-mark > path").count() for chart in charts)
    return page, [title.inner_text() for title in page.locator("figure h3").all()]


@pytest.fixture(scope="module")
def hostile(fake_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    data = folder / HOSTILE / "script>.txt"
    data.parent.mkdir()
    data.write_text("some text")
    (data.parent / "config.json").write_text("{}")
    settings = [f"env={fake_python}", f"model={data.parent}", f"data={data}", "batch_size=4,8", "repeats=2", "steps=3"]
    run = run_cli(*settings, "wandb.mode=disabled", out=folder / "run")
    assert run_cli("report", run.folder, "--export", "all").code == 0
    return run


def test_every_chart_of_the_default_run_draws(browser, default_run):
    page, titles = opened(browser, default_run.folder / "report.html")
    processor = default_run.summary["cases"][0]["hardware"]["device_name"]
    assert page.inner_text("#ran-on") == f"Measured on 2 CPU ranks ({' '.join(processor.split())})."
    charts = [
        "Throughput",
        "Where the memory goes",
        "Time by phase",
        "Memory over steps",
        "Loss",
    ]
    assert titles == charts * 2 + ["Memory through one step"] * 4
    for holders in page.locator(".holders").all():
        assert {"forward", "backward", "optimizer"} <= set(holders.locator("svg text").all_text_contents())
        assert "transformers/" in holders.locator("table").inner_text()
    sentences = page.locator(".verdict p").all_inner_texts()
    assert len(sentences) == 3 and "say nothing of GPU speed" in sentences[-1]


def test_a_table_sorts_by_value_and_a_chart_zooms_and_shows_its_values(browser, hostile):
    page, _ = opened(browser, hostile.folder / "report.html")
    table = page.locator("table").first
    speeds = sorted(round(case["tokens_per_s"]) for case in hostile.summary["cases"])
    for expected in (speeds, speeds[::-1]):
        table.locator("th", has_text="tokens/s").click()
        assert [int(text.replace(",", "")) for text in table.locator("td:nth-child(2)").all_inner_texts()] == expected
    chart = page.locator(".chart").first
    chart.locator(".mark-rect.role-mark > path").first.hover(position={"x": 5, "y": 2}, force=True)
    assert f"{speeds[-1]:,}" in page.inner_text("#vg-tooltip-element")
    labels = chart.locator(".role-axis-label text")
    before = labels.all_text_contents()
    page.keyboard.down("Control")
    page.mouse.wheel(0, -600)
    expect(labels).not_to_have_text(before)


def test_nothing_is_wider_than_a_phone(browser, fake_run):
    page, _ = opened(browser, fake_run.folder / "report.html")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_failed_cases_are_shown_with_their_reasons(browser, fake_run):
    page, _ = opened(browser, fake_run.folder / "report.html")
    assert all(case["reason"] in page.inner_text("body") for case in fake_run.summary["cases"] if case["reason"])
    out_of_memory = page.locator(".holders").first.inner_text()
    assert "The allocation that failed: 256.0 KiB of activations in h.*.<b>mlp at model.py:7." in out_of_memory
    assert "would save about" in out_of_memory


def test_a_users_names_stay_text_in_the_page(browser, hostile):
    page, titles = opened(browser, hostile.folder / "report.html")
    assert "Sweep of batch_size" in titles
    assert page.evaluate("window.ran") is None
    assert f"{HOSTILE}/script>.txt" in page.inner_text("pre")
    assert "--out" not in page.inner_text("pre")


def test_a_users_names_stay_text_in_the_exports(hostile):
    with (hostile.folder / "export" / "cases.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["case"] == f"'{HOSTILE} fsdp batch_size=4"
    assert [float(row["tokens_per_s"]) for row in rows] == [case["tokens_per_s"] for case in hostile.summary["cases"]]
    assert "<script" not in (hostile.folder / "export" / "cases.md").read_text().replace("\\<", "")
    assert not any("<script" in path.read_text() for path in hostile.folder.glob("export/*.svg"))


def test_charts_and_series_are_exported(hostile):
    export = hostile.folder / "export"
    assert len(list(export.glob("*.svg"))) == len(list(export.glob("*.png"))) == 7 + 4  # and each case's step
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in export.glob("*.png"))
    with (export / "holders.csv").open(encoding="utf-8-sig") as file:
        sizes = [int(row["bytes"]) for row in csv.DictReader(file)]
    assert sum(sizes) == sum(case["peak_allocated_bytes"] for case in hostile.summary["cases"])
    events = list(export.glob("tensorboard/measured/*/*/events.out.tfevents.*"))
    assert len(events) == 8 and b"throughput/tokens_per_s" in events[0].read_bytes()


def test_several_runs_make_one_report(fake_run, hostile, tmp_path):
    assert run_cli("report", fake_run.folder, hostile.folder, out=tmp_path).code == 0
    assert all(run.summary["run"]["name"] in (tmp_path / "report.html").read_text() for run in (fake_run, hostile))


def slowed(run, folder, factor):
    shutil.copytree(run.folder, folder)
    for path in folder.glob("trials/*fsdp*/*/rank*.jsonl"):
        records = [json.loads(line) for line in path.read_text().splitlines()]
        scaled = [{k: v * factor if k.startswith("time/") else v for k, v in record.items()} for record in records]
        path.write_text("".join(json.dumps(record) + "\n" for record in scaled))
    return folder


@pytest.mark.parametrize(
    ("factor", "options", "code", "words"),
    [
        (1.25, ["--threshold", "5%"], 1, "20.0% slower"),
        (1.25, [], 0, "-20.0%"),
        (1.03, ["--threshold", "5"], 0, "No regression beyond 5%"),
        (1.0, ["--threshold", "0.05"], 2, "such as 5%"),
    ],
)
def test_compare_fails_on_a_regression_beyond_its_threshold(fake_run, tmp_path, factor, options, code, words):
    done = run_cli("compare", fake_run.folder, slowed(fake_run, tmp_path / "today", factor), *options)
    assert done.code == code
    assert words in done.stdout + done.stderr


def test_compare_fails_when_no_case_trained_in_both_runs(fake, fake_run, tmp_path):
    untrained = run_cli(*fake, "engine=gemini", "precision=fp32", out=tmp_path / "untrained").folder
    trained = run_cli(*fake, "engine=gemini", "repeats=1", out=tmp_path / "trained").folder
    for after, words in [(untrained, "Neither run trained"), (trained, "A trained none")]:
        done = run_cli("compare", untrained, after, "--threshold", "5%")
        assert done.code == 1 and words in done.stdout and "No regression" not in done.stdout
    assert run_cli("compare", untrained, untrained).code == 0
    partly = run_cli("compare", fake_run.folder, fake_run.folder, "--threshold", "5%")
    assert partly.code == 0 and "That leaves out 4 cases that did not train in A" in partly.stdout
