import copy
import shutil
from dataclasses import field, replace

import numpy as np
import pytest
from scipy import stats

from shardbench.analysis.comparisons import compare, comparisons
from shardbench.analysis.fairness import mismatched_losses, observed_work
from shardbench.analysis.regressions import Limits, match
from shardbench.analysis.statistics import is_open, mean_interval, paired_interval, ratio_interval, verdict_of
from shardbench.app.results import load_summary
from shardbench.app.run import in_rounds
from shardbench.report.content.answer import headline
from shardbench.report.content.verdict import comparison
from shardbench.schema.json_files import plain
from shardbench.schema.records import StoredCase
from shardbench.schema.results import Difference, Result
from shardbench.schema.settings import Settings, effect_of
from support import fake_worker
from virtual_gpu.costs.cards import peak_tflops


def test_speed_is_the_slowest_ranks_and_memory_the_worst(fake_run):
    case = fake_run.case(engine="fsdp", seed=0)
    assert [launch["step_time_s"] for launch in case["launches"]] == pytest.approx([0.101, 0.102, 0.103])
    assert case["tokens_per_s"] * case["step_time_s"] == pytest.approx(120)
    assert case["positions_per_s"] * case["step_time_s"] == pytest.approx(200)
    assert case["model_tflops_per_rank"] * case["step_time_s"] == pytest.approx(4e-3)
    assert (case["peak_allocated_bytes"], case["peak_reserved_bytes"], case["utilisation_frac"]) == (2**21, None, None)


def test_losses_are_per_token_over_all_ranks_from_the_first_warm_up_step(fake_run):
    assert fake_run.case(engine="fsdp", seed=0)["losses"] == pytest.approx([10.1, 9.1, 8.1, 7.1, 6.1])


def test_a_diverged_case_has_no_speed(fake_run):
    case = fake_run.case(seed=fake_worker.NAN)
    assert (case["status"], case["step"], case["losses"][2], case["tokens_per_s"]) == ("diverged", 2, None, None)


def test_a_clear_gap_has_a_winner(fake_run):
    (pair,) = fake_run.summary["comparisons"]
    assert (pair["fair"], pair["faster"], pair["speed_ratio"]) == (True, pair["a"], pytest.approx(2))
    assert "fsdp ran at 2.00x the speed of gemini" in fake_run.stdout


@pytest.fixture(scope="module")
def rivals(fake_run):
    return fake_run.typed.cases[:2]


@pytest.mark.parametrize(
    ("change", "key"),
    [
        (lambda case: case.effective.update(use_cache=True), "use_cache"),
        (lambda case: case.findings.append({"code": "card_shared"}), "card_shared"),
        (lambda case: case.losses.__setitem__(3, 7.3), "loss"),
        (lambda case: vars(case).update(optimizer_steps=1), "skipped_steps"),
        (lambda case: case.effective.update(weights="other"), "weights"),
        (lambda case: case.effective.update(offload="optimizer"), "offload"),
        (lambda case: case.hardware.update(device_name="Other"), "hardware"),
    ],
)
def test_different_work_has_no_winner(rivals, change, key):
    cases = copy.deepcopy(rivals)
    change(cases[1])
    (pair,) = comparisons(cases)
    assert (pair.fair, pair.faster, [d.key for d in pair.differences]) == (False, None, [key])


def varied(case, name, settings, effective=None, **fields):
    own = Settings.from_flat(case.settings.flat() | settings)
    variant = case.variant | {key: str(value) for key, value in settings.items()}
    changes = {"id": name, "settings": own, "effective": case.effective | (effective or {}), "variant": variant}
    return replace(case, **changes | fields)


def test_an_option_that_resolved_differently_is_disclosed(rivals):
    new = rivals[0]
    other = {"env": "1.13", "fsdp.use_orig_params": not new.settings.options.use_orig_params}
    (pair,) = comparisons([new, varied(new, "old", other, variant=new.variant)])
    assert (pair.fair, [d.key for d in pair.differences]) == (True, ["fsdp.use_orig_params"])


def test_a_cpu_run_from_before_ranks_were_tuned_is_told_apart(rivals):
    old = varied(rivals[0], "old", {"device": "cpu"})
    new = replace(old, hardware=old.hardware | {"cpu_tuning": "SCHED_BATCH"})
    (found,) = match([old], [new])
    assert found.pair.differences == [Difference("cpu_tuning", "SCHED_BATCH", "none", "disclosed")]


def test_engines_in_different_precisions_are_paired_and_not_fair(rivals):
    (pair,) = comparisons([rivals[0], varied(rivals[1], "b", {"precision": "fp16"}, {"compute_dtype": "fp16"})])
    assert (pair.fair, pair.faster, [d.key for d in pair.differences]) == (False, None, ["compute_dtype"])


def test_heads_that_leave_the_weights_alone_are_not_the_same_work(rivals):
    cases = [varied(case, case.id, {"model_config.n_head": n}) for case, n in zip(rivals, (48, 4), strict=True)]
    (pair,) = comparisons(cases)
    assert (pair.faster, pair.differences) == (None, [Difference("model_config.n_head", 48, 4, "unfair")])


@pytest.mark.parametrize(
    ("seen", "fields", "expected"),
    [
        ({}, {"losses": [1.0] * 5}, []),
        ({"passes_per_step": 2}, {}, [("grad_accumulation", "unfair")]),
        ({"compiled": True}, {}, [("compile", "unfair")]),
        ({"checkpointing": "4 layers"}, {}, [("checkpointing", "unfair")]),
        ({"optimizer_kernel": "other"}, {}, [("optimizer_kernel", "disclosed")]),
        ({}, {"tokens_per_step": 124}, [("tokens_per_step", "disclosed")]),
        ({}, {"tokens_per_step": 130}, [("tokens_per_step", "unfair")]),
    ],
)
def test_a_command_is_judged_by_what_was_seen_of_it(rivals, seen, fields, expected):
    ours = varied(rivals[0], "ours", {}, {"checkpointing": "none", "optimizer_kernel": "torch"})
    script = varied(ours, "script", {"command": "python train.py", "lr": 1}, seen, **fields)
    assert [(each.key, each.kind) for each in compare(ours, script, ["command"]).differences] == expected


CASE_KEYS = [key for key in Settings.from_flat({}).flat() if not key.startswith("fsdp.")]


def test_only_these_settings_leave_the_work_alone():
    assert {key for key in CASE_KEYS if not effect_of(key).changes_work} == {
        *("command", "training_arguments"),  # whose work is observed
        *("engine", "env", "steps", "warmup_steps", "repeats", "max_repeats", "timeout_s", "stall_timeout_s"),
        *("whole_job", "whole_job_timeout_s", "skip_steps", "host_memory"),
        *("launch", "profile", "write_files", "train_tokens", "price_per_gpu_hour"),
        *("memory_snapshot", "memory_snapshot_step", "memory_split"),
    }


@pytest.mark.parametrize("key", [key for key in CASE_KEYS if effect_of(key).changes_work])
def test_no_setting_that_changes_the_work_escapes(rivals, key):
    """With nothing read back, the setting itself is all that can be judged."""
    a, b = (replace(case, effective={}, hardware={}) for case in rivals)
    assert compare(a, b, ["engine"]).fair
    if key == "initial_loss_scale":  # what it changes is always recorded
        b = replace(b, optimizer_steps=1)
    if key == "target_len":
        b = replace(b, positions_per_s=2 * b.positions_per_s)
    other = {"precision": "fp16", "global_batch_size": 8}.get(key, "other")
    assert not compare(a, varied(b, "b", {key: other}), ["engine"]).fair


def test_what_a_setting_shows_in_is_something_that_is_compared(rivals):
    compared = {*observed_work(rivals[0]), "loss", "weights_unchanged"}
    keys = Settings.from_flat({"adapter": "lora", "precision": "fp8"}).flat()
    assert {name for key in keys for name in effect_of(key).shows_in} <= compared | keys.keys()


def test_a_setting_that_declares_nothing_is_taken_to_change_the_work(monkeypatch):
    monkeypatch.setitem(Settings.__dataclass_fields__, "new", field(default=0))
    assert effect_of("new").changes_work


def test_what_was_swept_is_the_subject(rivals):
    small = varied(rivals[0], "a", {"batch_size": 4})
    large = varied(small, "b", {"batch_size": 8}, {"batches": "other"}, tokens_per_step=240, losses=[1.0] * 5)
    (pair,) = comparisons([small, large])
    assert (pair.subject, pair.fair, {d.kind for d in pair.differences}) == (["batch_size"], True, {"subject"})


def test_engines_on_different_stacks_still_have_a_winner(rivals):
    fsdp, gemini = rivals
    newer = varied(gemini, "b", {"env": "nightly"}, {"optimizer_kernel": "own"}, versions={"torch": "9"})
    (pair,) = comparisons([fsdp, newer])
    assert (pair.fair, pair.faster, pair.whole_stacks) == (True, fsdp.id, True)


def with_speeds(case, speeds):
    launches = [replace(case.launches[0], repeat=n, tokens_per_s=speed) for n, speed in enumerate(speeds, 1)]
    return replace(case, launches=launches)


def test_rounds_that_agree_name_a_winner_however_the_machine_drifts(rivals):
    a, b = with_speeds(rivals[0], [147, 222.6, 209.3]), with_speeds(rivals[1], [100, 140, 130])  # 1.47, 1.59, 1.61
    pair = compare(a, b, ["engine"])
    assert (pair.faster, pair.rounds, pair.speed_ratio) == (a.id, 3, pytest.approx(1.555, abs=1e-3))
    assert compare(a, b, ["engine"], two_runs=True).faster is None


DRIFTS = {
    "none": lambda random, count: np.zeros(count),
    "steady": lambda random, count: -0.03 * np.arange(count),
    "warming up": lambda random, count: -0.7 * np.exp(-np.arange(count) / 2),
    "wandering": lambda random, count: np.cumsum(random.normal(0, 0.08, count)),
    "sudden": lambda random, count: -0.7 * (np.arange(count) >= random.integers(count)),
}


def winners(drift, gap):
    """The share of simulated runs, at 3% noise, that end with each verdict."""
    random, settings, found = np.random.default_rng(0), Settings(), []
    cases = [StoredCase(name, settings, {}, None) for name in "ab"]
    order = [case.id for case, _ in in_rounds([(c, n) for c in cases for n in range(settings.most_repeats)])]
    is_a = np.array(order) == "a"
    for _ in range(1000):
        speeds = np.exp(DRIFTS[drift](random, len(order)) + random.normal(0, 0.03, len(order)))
        ratios = (gap * speeds[is_a] / speeds[~is_a]).tolist()
        for rounds in range(settings.repeats, settings.most_repeats + 1):
            if not is_open(interval := paired_interval(ratios[:rounds], settings.repeats, settings.most_repeats)):
                break
        found.append(verdict_of(interval))
    return {verdict: found.count(verdict) / len(found) for verdict in (-1, 0, 1)}


@pytest.mark.parametrize("drift", DRIFTS)
def test_equal_engines_get_a_winner_at_most_5_percent_of_the_time(drift):
    assert winners(drift, 1)[0] >= 0.95


def test_a_real_gap_is_found_under_drift():
    assert winners("steady", 1.15)[1] >= 0.9


def test_the_allowed_loss_gap_grows_with_the_loss_and_with_how_far_it_has_moved():
    def mismatch(first, last, gap):
        return mismatched_losses(
            Result(status="ok", losses=[first, last]), Result(status="ok", losses=[first, last + gap]), "bf16"
        )

    assert [bool(mismatch(*run)) for run in ((11, 11, 0.04), (11, 4, 0.1), (3, 3, 0.04), (11, 4, 0.15))] == [0, 0, 1, 1]


def test_settings_that_changed_nothing_leave_a_race_fair(rivals):
    assert compare(rivals[0], varied(rivals[1], "b", {"target_len": 32, "model_config.n_head": 4}), ["engine"]).fair


def test_more_reserved_memory_is_a_regression(rivals):
    (each,) = match(*([replace(rivals[0], peak_reserved_bytes=size)] for size in (100, 130)))
    assert each.regression(Limits(memory_growth=0.05)) == "30.0% more reserved memory"


def test_a_cases_interval_is_students_and_one_launch_claims_none():
    logs = np.log([10.0, 11.0, 13.0])
    expected = np.exp(stats.t.interval(0.95, 2, logs.mean(), stats.sem(logs)))
    assert (mean_interval([10.0, 11.0, 13.0]), mean_interval([10.0])) == (pytest.approx(tuple(expected)), None)


def test_a_swept_option_excuses_only_what_it_controls(rivals):
    for option, fair in (("fsdp.forward_prefetch", False), ("fsdp.cpu_offload", True)):
        (pair,) = comparisons([varied(rivals[0], "a", {option: True}, {"offload": "all"}), rivals[1]])
        assert pair.fair == fair


def test_launches_that_differ_void_the_race(fake_run, tmp_path):
    folder = shutil.copytree(fake_run.folder, tmp_path / "run")
    records = folder / "trials" / fake_run.summary["cases"][0]["id"] / "2" / "rank0.jsonl"
    records.write_text(records.read_text().replace('"Fake"', '"Another"'))
    summary = plain(load_summary(folder))
    assert "hardware" in summary["cases"][0]["findings"][-1]["message"]
    assert [(pair["fair"], pair["faster"]) for pair in summary["comparisons"]] == [(False, None)]


def test_the_headline_compares_engines_even_when_the_fastest_case_has_no_rival(fake_run):
    fsdp, gemini = (varied(case, case.id, {"batch_size": 4}) for case in fake_run.typed.cases[:2])
    cases = [fsdp, gemini, varied(gemini, "large", {"batch_size": 32}, tokens_per_s=10**6)]
    first, closing = headline(replace(fake_run.typed, cases=cases, comparisons=comparisons(cases), unfinished=["x"]))
    assert "fsdp ran at 2.00x the speed of gemini" in first
    assert "1 case did not finish" in closing


def test_an_engine_that_a_later_run_lacks_is_missing_and_not_matched_with_another(rivals):
    matches = match(rivals, [rivals[0], replace(rivals[0], id="spare")])
    assert [each.regression(Limits(0.05, 0.05)) for each in matches] == [None, "it is now missing"]


def test_the_interval_is_welchs():
    a, b = [10.0, 11.0, 13.0], [9.0, 9.1, 9.5, 9.2]
    expected = stats.ttest_ind(np.log(a), np.log(b), equal_var=False).confidence_interval()
    assert ratio_interval(a, b) == pytest.approx(tuple(np.exp(expected)))
    assert ratio_interval(a, [9.0]) is None


@pytest.mark.parametrize(
    ("card", "rate"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A10G", 70),
        ("Tesla P4", None),
    ],
)
def test_a_cards_peak_rate_is_known_or_null(card, rate):
    assert peak_tflops(card) == rate


@pytest.mark.parametrize(("compute_share", "lost"), [(0.5, "50%"), (0.1, "50%"), (0.6, "40%")])
def test_the_reason_for_a_gap_is_never_larger_than_the_gap(rivals, compute_share, lost):
    quick, slow = rivals  # the second takes twice as long
    quick = replace(quick, step_time_split_s={"compute": quick.step_time_s, "launch": 0})
    split = {"compute": compute_share * slow.step_time_s, "launch": (1 - compute_share) * slow.step_time_s}
    sentence = comparison(compare(*rivals, ["engine"]), quick, replace(slow, step_time_split_s=split))
    assert f"gemini loses {lost} of its step to waiting for the CPU" in sentence
