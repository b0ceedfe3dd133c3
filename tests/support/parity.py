"""Trains a list of cases in one launch of shardbench, and the same work in a plain single-process loop."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from shardbench.analysis import series
from shardbench.launch.specs import spec_for
from shardbench.schema.spec import Spec
from shardbench.store.folder import RunFolder
from support.harness import run_cli, run_script

BOUNDS = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 1e-2}

# With its usual epsilon Adam takes the same step whatever the gradient's scale, which would hide a wrong reduction.
BASE = {
    "lr": 3e-3,
    "adam_eps": 1e-2,
    "initial_loss_scale": 256,
    "precision": "bf16",
    "device": "cpu",
    "world_size": 2,
    "batch_size": 2,
    "seq_len": 16,
    "warmup_steps": 1,
    "steps": 7,
    "repeats": 1,
    "timeout_s": 300,
    "wandb.mode": "disabled",
}
_WORK = (
    "lr",
    "model",
    "precision",
    "data",
    "packing",
    "max_grad_norm",
    "target_len",
    "world_size",
    "batch_size",
    "grad_accumulation",
    *("tensor_parallel", "sequence_parallel", "adapter", "model_config.num_key_value_heads", "model_config.n_inner"),
    *("pipeline_parallel", "model_config.tie_word_embeddings"),
)


@dataclass
class Trained:
    case: dict
    rows: list
    reference: dict

    @property
    def loss_gap(self):
        assert self.case["status"] == "ok", self.case["reason"]
        return max(abs(a - b) for a, b in zip(self.case["losses"], self.reference["losses"], strict=True))

    def check(self):
        assert self.loss_gap < self.bound
        norms = [row["train/grad_norm"] for row in self.rows[:-1]]
        assert norms == pytest.approx(self.reference["grad_norms"], rel=max(1e-3, 2 * self.bound))
        assert self.case["optimizer_steps"] == 8

    @property
    def bound(self):
        return BOUNDS[self.case["settings"]["precision"]]


def train(named_cases, python, folder):
    rows = [f"{'ab' * (1 + n % 7)},{'xyz' * (1 + n * n % 5)}" for n in range(20)]  # so that ranks' token counts differ
    (folder / "rows.csv").write_text("\n".join(["input,target", *rows]))
    config = folder / "config.yaml"
    # A timeout of its own keeps each case apart from one that resolves to the same settings.
    cases = [case | {"timeout_s": 300 + index} for index, case in enumerate(named_cases.values())]
    config.write_text(json.dumps(BASE | {"env": str(python), "cases": cases}))
    run = run_cli(config, out=folder / "run")
    summaries, stored = run.summary["cases"], RunFolder(run.folder)
    trials = [stored.trial(case, 0) for case in stored.cases]

    def work(case):
        return repr([case["settings"].get(key) for key in (*_WORK, "model_config.n_layer")])

    specs = {work(c): str(t.files.spec) for c, t in zip(summaries, trials, strict=True) if c["status"] == "ok"}
    for path in map(Path, specs.values()):  # the rows that the run read went with its scratch folder
        spec_for(Spec.read(path).settings, folder).write(path)
    references = run_script(python, "reference.py", *specs.values())
    return {
        name: Trained(case, series.rows(trial), references.get(specs.get(work(case))))
        for name, case, trial in zip(named_cases, summaries, trials, strict=True)
    }
