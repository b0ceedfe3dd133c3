"""Logs to W&B while a run trains. A thread does the work, so that neither an error nor a stall can cost a result."""

import contextlib
import importlib
import queue
import shlex
import threading
import time
from collections.abc import Callable

from rich.console import Console

from shardbench.analysis import series
from shardbench.report import wandb_runs
from shardbench.report.units import short_path
from shardbench.schema.paths import own_name
from shardbench.schema.results import Summary, TrialResult
from shardbench.schema.settings import WandbSettings
from shardbench.store.folder import RunFolder, Trial

Upload = Callable[[wandb_runs.WandbRuns], object]
_IMPORT_S = 120
_BETWEEN_BURSTS_S = 5


def import_wandb(settings: WandbSettings) -> None:
    """Import wandb while a worker is starting anyway. Any error is reported later, when logging begins."""

    def quietly() -> None:
        with contextlib.suppress(Exception):
            importlib.import_module("wandb")

    if wandb_runs.asked_mode(settings) != "disabled":
        (thread := threading.Thread(target=quietly, daemon=True)).start()
        thread.join(_IMPORT_S)


class LiveWandb:
    def __init__(self, folder: RunFolder, console: Console, embedded: bool = False) -> None:
        """With `embedded`, the calling program may have W&B runs of its own, so W&B's global state is left alone."""
        self._folder, self._console, self._embedded = folder, console, embedded
        self._mode = wandb_runs.asked_mode(folder.wandb)
        self._active = self._mode != "disabled"
        self._runs: wandb_runs.WandbRuns | None = None
        self._tasks: queue.SimpleQueue[Upload] = queue.SimpleQueue()
        self._idle = threading.Event()
        self._rows_sent = 0
        self._next_burst = 0.0
        if self._active:
            threading.Thread(target=self._work, daemon=True).start()
            self._wait(_IMPORT_S)  # starting W&B takes a core for a moment

    def follow(self, trial: Trial) -> None:
        """Send new rows in bursts, so that most steps are undisturbed even where ranks fill every core.

        Nobody can watch an offline run, so its rows wait for the trial's end.
        """
        is_watched = self._runs and self._runs.online and not trial.settings.virtual  # whose times may yet change
        if self._active and (trial.outcome or (is_watched and time.monotonic() >= self._next_burst)):
            self._next_burst = time.monotonic() + _BETWEEN_BURSTS_S
            rows = series.rows(trial, self._rows_sent)
            self._rows_sent += len(rows)
            self._tasks.put(lambda runs: runs.log_rows(trial, rows))

    def end_trial(self, trial: Trial, result: TrialResult) -> None:
        self._rows_sent = 0
        self._tasks.put(lambda runs: runs.finish_trial(trial, result))
        self._wait()  # so that the upload does not overlap the next trial's timed steps

    def finish(self, summary: Summary) -> None:
        if summary.cases:
            self._tasks.put(lambda runs: runs.log_comparison(summary))
        self._tasks.put(lambda runs: runs.close(stop_helper=not self._embedded))
        self._wait()
        if self._active and self._runs and self._runs.online:
            self._console.print(f"W&B: group {self._folder.run.name} at {self._runs.url}")
        elif self._active:
            self._console.print(f"W&B: logged offline. {self._how_to_upload()}")

    def _how_to_upload(self) -> str:
        folder = shlex.quote(short_path(self._folder.path))
        return f"To upload, set WANDB_API_KEY and run: {own_name()} publish {folder}"

    def _wait(self, more_s: float = 0) -> None:
        # W&B's own limit comes first, and has the better message.
        patience_s = 2 * self._folder.wandb.timeout_s + more_s
        if self._active:
            self._idle.clear()
            self._tasks.put(lambda runs: self._idle.set())
            if self._active and not self._idle.wait(patience_s):
                self._give_up(f"no answer for {patience_s:g} s")

    def _work(self) -> None:
        try:
            online = self._mode == "auto" and wandb_runs.logged_in(silently=not self._embedded)
            self._runs = wandb_runs.WandbRuns(self._folder, self._folder.wandb, online)
            while self._active:
                self._tasks.get()(self._runs)
        except Exception as error:
            self._give_up(" ".join(str(error).split()) or type(error).__name__)
            self._idle.set()

    def _give_up(self, reason: str) -> None:
        if self._active:
            self._active = False
            message = f"W&B logging stopped ({reason}). The run folder still has everything. {self._how_to_upload()}"
            self._console.print(message, style="yellow")
