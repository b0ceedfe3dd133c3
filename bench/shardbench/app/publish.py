"""Sends a run folder to W&B. It replays the records, because W&B's own offline files do not move between machines."""

import contextlib
from dataclasses import replace

from rich.console import Console

from shardbench.analysis import series
from shardbench.analysis.trial_result import trial_result
from shardbench.app.results import RunResults
from shardbench.report import units, wandb_runs
from shardbench.report.dashboard import workspace
from shardbench.schema.errors import BadInput, SetupFailed
from shardbench.store.folder import RunFolder


def publish(
    folder: RunFolder, project: str | None, entity: str | None, offline: bool, console: Console, dashboard: bool = False
) -> None:
    stored = folder.wandb
    settings = replace(stored, mode="auto", project=project or stored.project, entity=entity or stored.entity)
    online = not offline and wandb_runs.asked_mode(settings) == "auto"
    if dashboard and not online:
        raise BadInput("a dashboard is saved on W&B's server, so --dashboard cannot be used offline.")
    if online and not wandb_runs.logged_in():
        raise BadInput("you are not logged in to W&B. Set WANDB_API_KEY, or run `wandb login`, and try again.")

    sent = 0
    try:
        with contextlib.closing(wandb_runs.WandbRuns(folder, settings, online, alone=True)) as runs:
            for trial in folder.finished_trials():
                if online or not runs.has_offline_copy(wandb_runs.trial_name(trial)):
                    runs.log_rows(trial, series.rows(trial))
                    runs.finish_trial(trial, trial_result(trial))
                    console.print(f"{trial.case.id}/{trial.repeat + 1}", style="dim")
                    sent += 1
            if online or not runs.has_offline_copy(wandb_runs.COMPARISON):
                summary = (results := RunResults(folder)).summary()
                results.mask_earlier_reports()
                if not folder.report_file.exists():
                    results.write_page(summary)
                runs.log_comparison(summary)
            if dashboard:
                console.print(f"Dashboard: {workspace(*runs.place, folder.run.name).save().url}")
    except BadInput:
        raise
    except Exception as error:  # wandb's errors have no one base class
        raise SetupFailed(
            f"W&B failed: {str(error).rstrip('.')}. Publishing again sends only what is missing."
        ) from error
    count = units.count(sent, "trial")
    if runs.deleted:
        console.print(f"Deleted in W&B, and now there under new ids: {units.count(len(runs.deleted), 'run')}.")
    if online:
        console.print(f"Group {folder.run.name} at {runs.url} holds {count}.")
    else:
        console.print(f"W&B is offline, so nothing was sent. {count} added to {folder.path / 'wandb'}.")
