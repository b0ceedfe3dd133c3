"""A run folder as Weights & Biases runs: one per trial, and one that holds the comparison table.

A W&B run's id follows from the run folder, and a resumed run says how many rows it has. So the same trial can be sent
live, synced from its offline files and published again, and is still there once. W&B never takes a deleted
run's id again, so each run has a fixed series of ids, and uses the first that was not deleted.
"""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from typing import Any

from shardbench.report.content.answer import headline
from shardbench.report.content.tables import Cells
from shardbench.schema.declare import chosen
from shardbench.schema.errors import BadInput
from shardbench.schema.json_files import to_json
from shardbench.schema.records import Metrics
from shardbench.schema.results import Figures, Result, Summary, TrialResult, part_of
from shardbench.schema.settings import Settings, WandbSettings
from shardbench.store.folder import RunFolder, Trial

COMPARISON = "comparison"
_MOST_DELETIONS = 20
_QUICK_TRY_S = 5


def asked_mode(settings: WandbSettings) -> str:
    """The W&B mode: `offline` or `disabled` if the settings or `WANDB_MODE` say so, and otherwise `auto`."""
    variable = os.environ.get("WANDB_MODE", "").lower().replace("dryrun", "offline")
    return str(chosen(settings.mode, variable if variable in ("offline", "disabled") else "auto"))


def logged_in(silently: bool = True) -> bool:
    import wandb

    if wandb.run is not None:  # the caller's own, beside which `login` always answers False
        return not (wandb.run.offline or wandb.run.disabled)
    if silently:
        wandb.setup(wandb.Settings(silent=True))
    return bool(wandb.login(prompt=False, verify=False))  # with no key, `init` would wait at a prompt for ever


def _flat(values: Mapping[str, object], prefix: str = "") -> Cells:
    """Replace the dots in keys, since W&B reads a dot as nesting and can group only by flat keys."""
    return {prefix + key.replace(".", "_"): value for key, value in values.items()}


class WandbRuns:
    def __init__(self, folder: RunFolder, settings: WandbSettings, online: bool, alone: bool = False) -> None:
        """With `alone`, this process has no other W&B run open, so W&B's helper process may be restarted."""
        self._folder, self._settings, self.online, self._alone = folder, settings, online, alone
        self._open: dict[str, Any] = {}
        self.place = ("", "")  # entity and project
        self.url: str | None = None
        self.deleted: set[str] = set()  # the runs that have had to take a later id

    def _id(self, name: str, deletions: int = 0) -> str:
        suffix = f"-{deletions + 1}" if deletions else ""
        return hashlib.sha256(f"{self._folder.run.id}/{name}".encode()).hexdigest()[:20] + suffix

    def _init(self, name: str, job_type: str, config: Cells, deletions: int, timeout_s: float) -> Any:
        import wandb

        return wandb.init(
            id=self._id(name, deletions),
            name=name.partition("#")[0],
            group=self._folder.run.name,
            job_type=job_type,
            project=chosen(self._settings.project, os.environ.get("WANDB_PROJECT", "shardbench")),
            entity=chosen(self._settings.entity, None),
            config=config,
            tags=[str(config["source"])] if "source" in config else None,
            dir=self._folder.path,
            mode="online" if self.online else "offline",
            resume="allow" if self.online else None,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True,
                console="off",
                # These would describe the controller, or the machine that publishes, and not the ranks.
                x_disable_stats=True,
                x_disable_meta=True,
                x_save_requirements=False,
                disable_git=True,
                disable_code=True,
                symlink=False,
                init_timeout=timeout_s,
                finish_timeout=self._settings.timeout_s,
                finish_timeout_raises=True,
            ),
        )

    def _first_not_deleted(self, name: str, job_type: str, config: Cells) -> Any:
        """Open the first id that was not deleted. A deletion shows only at a timeout, so later tries start short."""
        import wandb

        full_s = self._settings.timeout_s
        for deletions in range(_MOST_DELETIONS):
            quick = self._alone and self.deleted and full_s > _QUICK_TRY_S
            for timeout_s in [_QUICK_TRY_S, full_s] if quick else [full_s]:
                try:
                    return self._init(name, job_type, config, deletions, timeout_s)
                except wandb.Error as error:
                    if "previously created and deleted" in str(error):
                        self.deleted.add(name)
                        break
                    if timeout_s == full_s:
                        raise
                    wandb.teardown()  # the helper would refuse the id as still in use
        raise BadInput(f"{name} has been deleted in W&B {_MOST_DELETIONS} times. Publish it to another --project.")

    def _run(self, name: str, job_type: str, config: Cells) -> Any:
        if name not in self._open:
            run = self._open[name] = self._first_not_deleted(name, job_type, config)
            run.define_metric("step", hidden=True)
            run.define_metric("*", step_metric="step")
            self.url = run.project_url if self.online else None
        return self._open[name]

    def _trial_run(self, trial: Trial) -> Any:
        config = _flat(trial.case.settings.flat()) | {"case": trial.case.id, "repeat": trial.repeat + 1}
        return self._run(trial_name(trial), "trial", config | {"source": trial.case.settings.source})

    def has_offline_copy(self, name: str) -> bool:
        return any((self._folder.path / "wandb").glob(f"offline-run-*-{self._id(name)}"))

    def log_rows(self, trial: Trial, rows: list[Metrics]) -> None:
        run = self._trial_run(trial)
        already_there = run.step
        for row in rows:
            if row["step"] >= already_there:
                run.log({key: value for key, value in row.items() if value is not None}, step=row["step"], commit=True)

    def finish_trial(self, trial: Trial, result: TrialResult) -> None:
        run = self._trial_run(trial)
        ran = _flat(result.versions, "versions_") | _flat(result.hardware, "hardware_")
        run.config.update(ran | _flat(result.effective, "effective_"), allow_val_change=True)
        figures = _figures(result, trial.case.settings)
        for phase in result.phases or []:
            figures |= {f"phases/{phase['name']}_{key}": value for key, value in phase.items() if key != "name"}
        figures |= _of_ranks_and_stages(result)
        figures |= _flat({f"{cause}_s": s for cause, s in (result.step_time_split_s or {}).items()}, "step_split/")
        figures |= _flat(vars(result.coverage), "coverage/") if result.coverage else {}
        run.summary.update({key: value for key, value in figures.items() if value is not None})
        self._open.pop(trial_name(trial)).finish(exit_code=int(result.status != "ok"))

    def log_comparison(self, summary: Summary) -> None:
        import wandb

        run = self._run(COMPARISON, "comparison", {"command": summary.run.command})
        columns, table = _comparison_table(summary)
        digest = hashlib.sha256(to_json(table).encode()).hexdigest()
        if run.summary.get("table_digest") != digest:
            row = {"comparison": wandb.Table(columns=columns, data=table), "table_digest": digest}
            if self._folder.report_file.exists():
                page = self._folder.report_file.read_text(encoding="utf-8")
                row["report"] = wandb.Html(page, inject=False, data_is_not_path=True)
            run.log(row | {"verdict": " ".join(headline(summary))})
        self.place = (run.entity, run.project)
        self._open.pop(COMPARISON).finish()

    def close(self, stop_helper: bool = True) -> None:
        """Mark any trial that was cut short as failed, and stop W&B's helper process."""
        import wandb

        with contextlib.ExitStack() as closing:  # which goes on after one that times out
            if stop_helper:
                closing.callback(wandb.teardown)
            while self._open:
                closing.callback(self._open.popitem()[1].finish, exit_code=1)


def trial_name(trial: Trial) -> str:
    """A trial's W&B name. It includes the attempt, or W&B would append a retry's steps to the first attempt's."""
    return f"{trial.case.id}/{trial.repeat + 1}#{trial.attempt}"


def _comparison_table(summary: Summary) -> tuple[list[Any], list[list[Any]]]:
    """The columns and rows of the comparison table. Swept values are text, as a column holds one type."""
    swept = list(dict.fromkeys(key for case in summary.cases for key in case.variant))
    rows = {
        case.id: {"case": case.id, "model": case.settings.model, "engine": case.engine}
        | _flat({key: str(case.settings.flat().get(key, "")) for key in swept}, "swept_")
        | _figures(case, case.settings)
        | {"device": case.hardware.get("device_name")}
        | {"faster_than": "", "unfair_against": "", "findings": " ".join(f["code"] for f in case.findings)}
        for case in summary.cases
    }
    for pair in summary.comparisons:
        for own, other in ((pair.a, pair.b), (pair.b, pair.a)):
            if pair.faster == own or not pair.fair:
                column = "faster_than" if pair.fair else "unfair_against"
                rows[own][column] = f"{rows[own][column]} {other}".strip()
    return list(next(iter(rows.values()), {})), [list(row.values()) for row in rows.values()]


def _of_ranks_and_stages(result: Result) -> Cells:
    """The peaks of each set of ranks that behave alike, under its first rank, and those of each pipeline stage."""
    cells: Cells = {}
    for alike in result.ranks or []:
        peaks = {"peak_allocated_bytes": alike.peak_allocated_bytes, "peak_reserved_bytes": alike.peak_reserved_bytes}
        cells |= _flat(peaks | {"count": len(alike.ranks)}, f"ranks/{alike.ranks[0]}_")
        for stage, rank in enumerate(result.effective.get("stage_ranks", [])):
            cells |= _flat(peaks, f"stages/{stage}_") if rank in alike.ranks else {}
    return cells


def _figures(result: Result, settings: Settings) -> Cells:
    ending: Cells = {"source": settings.source, "status": result.status, "reason": result.reason}
    training = {"optimizer_steps": result.optimizer_steps, "final_loss": result.losses[-1] if result.losses else None}
    return ending | part_of(result, Figures) | training
