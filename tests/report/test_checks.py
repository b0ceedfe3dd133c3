"""What guards a pull request: `compare` with limits and formats, and `--headroom`."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from shardbench.analysis.headroom import free_frac
from shardbench.analysis.regressions import Limits, match
from shardbench.app.results import load_summary
from shardbench.report.check_formats import FORMATS, Check
from shardbench.report.content.two_runs import side_by_side
from shardbench.schema.results import is_ok
from support.harness import run_cli


@pytest.fixture(scope="module")
def case(fake_run):
    return next(filter(is_ok, load_summary(fake_run.folder).cases))


def at_speeds(case, *speeds):
    launches = [replace(case.launches[0], repeat=n, tokens_per_s=speed) for n, speed in enumerate(speeds, 1)]
    return replace(case, launches=launches)


def test_speed_and_memory_have_their_own_limits(case):
    before = at_speeds(case, 100, 101, 99)
    after = replace(at_speeds(case, 90, 91, 89), peak_allocated_bytes=round(1.04 * case.peak_allocated_bytes))
    (each,) = match([before], [after])
    found = [each.regression(Limits(*limits)) for limits in ((0.05, 0.05), (0.2, 0.02), (0.05, 0.02), (0.2, None))]
    assert found == ["10.0% slower", "4.0% more memory", "10.0% slower and 4.0% more memory", None]


def test_a_slowdown_inside_the_noise_passes_and_says_so(case):
    check = Check(match([at_speeds(case, 100, 130, 80)], [at_speeds(case, 90, 120, 70)]), 1, Limits(0.05))
    assert check.passed and "inside the noise" in check.conclusions[-1]


def test_one_launch_is_slower_only_if_every_step_is(case):
    before = replace(at_speeds(case, 100), step_time_range_s=(0.9, 1.1))
    afters = [replace(at_speeds(case, 80), step_time_range_s=(least, 1.4)) for least in (1.0, 1.2)]
    assert [match([before], [after])[0].regression(Limits(0.05)) for after in afters] == [None, "20.0% slower"]


def test_a_regression_is_never_also_too_close_to_call(case):
    after = replace(at_speeds(case, 90, 120, 70), peak_allocated_bytes=2 * case.peak_allocated_bytes)
    matches = match([at_speeds(case, 100, 130, 80)], [after])
    assert "too close to call" in side_by_side(matches, 1, Limits())[1][0]
    check = Check(matches, 1, Limits(0.05, 0.05))
    assert side_by_side(matches, 1, check.limits)[1] == [] and check.conclusions[0].startswith("Regression in")


def test_changed_work_fails_unless_it_is_accepted(case):
    (each,) = match([case], [replace(case, settings=replace(case.settings, loss_chunk_size=8))])
    assert "loss_chunk_size" in each.regression(Limits(0.05))
    assert each.regression(Limits(0.05, accepts_changed_work=True)) is None


def test_every_format_says_what_failed_and_keeps_a_label_as_text(case):
    before = replace(case, label="a <b> | c")
    check = Check(
        match([before], [replace(before, peak_allocated_bytes=2 * case.peak_allocated_bytes)]), 1, Limits(0, 0)
    )
    as_json, markdown, junit = (FORMATS[name](check) for name in ("json", "markdown", "junit"))
    (listed,) = json.loads(as_json)["cases"]
    assert (json.loads(as_json)["passed"], listed["regression"], listed["memory_ratio"]) == (
        False,
        "100.0% more memory",
        2,
    )
    assert markdown.startswith("### shardbench: failed") and r"| a \<b\> \| c |" in markdown
    suite = ElementTree.fromstring(junit)
    assert (suite.get("failures"), suite[0].get("name"), suite[0][0].get("message")) == (
        "1",
        before.label,
        listed["regression"],
    )


def test_the_command_line_prints_nothing_but_the_format(fake_run):
    done = run_cli("compare", fake_run.folder, fake_run.folder, "--max-memory-growth", "2%", "--format", "json")
    assert (done.code, json.loads(done.stdout)["passed"]) == (0, True)


def test_headroom_counts_the_cache_and_what_lies_outside_the_allocator(case):
    settings = replace(case.settings, device="virtual:a100-40gb", outside_allocator_mib=10)
    on_a_gpu = replace(case, settings=settings, memory_split_bytes=None, peak_reserved_bytes=70 * 2**20)
    on_a_gpu = replace(on_a_gpu, hardware={"device_memory_bytes": 100 * 2**20})
    limited = replace(on_a_gpu, settings=replace(settings, memory_limit=80 * 2**20))
    assert [free_frac(on_a_gpu), free_frac(limited), free_frac(case)] == [pytest.approx(0.2), 0, None]
