from dataclasses import replace
from io import StringIO
from pathlib import Path

from rich.console import Console

from shardbench.report.terminal import print_summary
from support.harness import run_cli


def test_the_table_has_a_row_for_each_case_and_a_column_for_each_swept_key(fake_run):
    header, _, *rows = fake_run.stdout.split("\n\n")[1].splitlines()
    assert " ".join(header.split()) == "model engine precision seed tokens/s step time peak memory final loss status"
    assert " ".join(rows[0].split()) == "gpt2-tiny fsdp bf16 0 1,177 102.0 ms 2.0 MiB 6.1000 ok"
    assert " ".join(rows[2].split()) == "gpt2-tiny gemini fp32 0 - - - - unsupported"
    assert "unsupported: Gemini has no fp32 mode" in fake_run.stdout


def test_a_narrow_terminal_still_names_each_case(fake_run):
    output = StringIO()
    print_summary(fake_run.typed, fake_run.folder, Console(file=output, width=80))
    table = output.getvalue().split("\n\n")[1].partition("Measured")[0]
    assert max(map(len, table.splitlines())) <= 80
    assert (table.count("gemini"), table.count("seed=4"), table.count("1,177")) == (2, 1, 1)


def test_progress_says_how_long_is_left(fake_run):
    assert " left)" in fake_run.stderr.splitlines()[0]


def test_a_users_names_stay_text(fake_python, tmp_path):
    model = tmp_path / "[red]a:smile:[" / "bold]b"
    model.mkdir(parents=True)
    (model / "config.json").write_text("{}")
    settings = [
        f"env={fake_python}",
        f"model={model},{model.parent}",
        "engine=fsdp",
        "repeats=1",
        "wandb.mode=disabled",
    ]
    (model.parent / "config.json").write_text("{}")
    run = run_cli(*settings, out=tmp_path / "run")
    assert "[red]a:smile:[ " in run.stdout and "[red]a:smile:[ " in run.stderr


def printed(summary, verbose=False):
    output = StringIO()
    print_summary(summary, Path("run"), Console(file=output, width=1000), verbose)
    return output.getvalue()


def test_the_answer_comes_first(fake_run):
    winner, failures, blank = fake_run.stdout.splitlines()[:3]
    assert "fsdp ran at 2.00x the speed of gemini" in winner and blank == ""
    assert failures.startswith("Of 6 cases, ") and "1 ran out of memory" in failures


def test_a_predicted_oom_is_the_answer(fake_run):
    case = next(case for case in fake_run.typed.cases if case.status == "oom")
    case = replace(case, label="train.py", source="predicted", phase="evaluate", step=500, rank=0)
    output = printed(replace(fake_run.typed, cases=[case], comparisons=[]))
    assert output.startswith("train.py would run out of memory in evaluation, at step 500 (predicted).\n")
    assert "No case" not in output


def test_only_a_few_findings_are_printed_without_verbose(fake_run):
    codes = ["kernels_approximated", "memory_leak", "not_sharded", "throttled", "card_shared"]
    case = replace(fake_run.typed.cases[0], findings=[{"code": c, "message": f"<{c}>", "advice": ""} for c in codes])
    summary = replace(fake_run.typed, cases=[case], comparisons=[])
    assert [code for code in codes if f"<{code}>" in printed(summary)] == codes[1:4]
    assert "The report has 1 more finding" in printed(summary)
    assert all(f"<{code}>" in printed(summary, verbose=True) for code in codes)


def test_a_table_shows_torch_only_where_its_rows_differ_in_it(fake_run):
    a, b = fake_run.typed.cases[:2]
    b = replace(b, versions=b.versions | {"torch": "1.13.1+cu117"})
    header, _, _, second = (
        printed(replace(fake_run.typed, cases=[a, b], comparisons=[])).split("\n\n")[1].splitlines()[:4]
    )
    assert header.split()[-2] == "torch" and second.split()[-2] == "1.13.1"
