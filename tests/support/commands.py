"""Predicts users' scripts from tests/worker/scripts."""

import json
import re
import shlex

import yaml

from support.harness import TESTS, run_cli, survivors

FAULTS, USERS = (TESTS / "worker" / "scripts" / name for name in ("faults", "users"))


def predict(python, folder, commands):
    """`commands` has each one's further settings. The time limit is long, so that a busy machine changes no result."""

    def with_its_path(word):
        return next((str(each / word) for each in (FAULTS, USERS) if (each / word).is_file()), word)

    cases = [{"command": shlex.join(map(with_its_path, words.split())), **more} for words, more in commands.items()]
    config = {"env": str(python), "device": "virtual:a100-40gb", "wandb.mode": "disabled", "whole_job_timeout_s": 3600}
    (folder / "config.yaml").write_text(yaml.safe_dump(config | {"cases": cases}))
    run = run_cli("config.yaml", out=folder / "run", cwd=folder, env={"MARK": str(folder), "COLUMNS": "400"})
    assert survivors(folder) == [] and "Report: " in run.stdout, run.stderr
    return run


def findings(case):
    return {finding["code"]: finding["message"] for finding in case["findings"]}


def chart_rows(run):
    specs = json.loads(re.search(r'id="specs">(.*?)</script>', (run.folder / "report.html").read_text(), re.S)[1])
    return [row for spec in specs for row in spec.get("data", {}).get("values", [])]
