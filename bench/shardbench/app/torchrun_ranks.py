"""A rank that the user's own torchrun started, with no controller beside it.

Rank 0 resolves the case, and forks a reporter to do the controller's part: it gathers the other ranks' files through
torchrun's store, logs to W&B and writes the summary. Being a process of its own, the reporter takes no time from rank
0's steps, and outlives it when torchrun ends the ranks after a failure.
"""

import contextlib
import datetime
import faulthandler
import json
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from shardbench.app.results import RunResults
from shardbench.config import resolve
from shardbench.config.sweep import Sweep
from shardbench.envs.machine import survey
from shardbench.launch.outcome import conclude
from shardbench.launch.specs import spec_for
from shardbench.report.console import make_console
from shardbench.report.progress import SweepProgress
from shardbench.report.wandb_live import LiveWandb
from shardbench.schema.errors import Unsupported
from shardbench.schema.settings import Settings
from shardbench.schema.spec import TrialFiles
from shardbench.store.folder import RunFolder, Trial
from shardbench.store.mirror import Mirror, apply_changes
from shardbench.store.resume import locked_folder
from shardbench.worker import features
from shardbench.worker.loop.describe import model_facts
from shardbench.worker.loop.engines import import_engines
from shardbench.worker.loop.rank import run_rank
from virtual_gpu.isolation.scratch import scratch_folder

_PREFIX = f"shardbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
_FAILURE_REPORTS_S = 1.0  # how long the other ranks' reports of a failure are waited for


def run(sweep: Sweep, out: Path | None) -> int:
    """Run this rank, and return its exit status."""
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if survey().gpus else "cpu")
    with scratch_folder() as scratch:
        return _lead(sweep, out, scratch) if os.environ["RANK"] == "0" else _follow(scratch)


def _join() -> Any:
    return next(dist.rendezvous("env://", timeout=datetime.timedelta(hours=1)))[0]  # rank 0 may be downloading


def _mailbox() -> Any:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.PrefixStore(_PREFIX, dist.TCPStore(address, port, is_master=False, timeout=datetime.timedelta(hours=1)))


def _resolve(sweep: Sweep, out: Path | None, scratch: Path) -> RunFolder:
    machine = replace(survey(), nodes=sweep.cases[0].layout.nodes)
    (case,) = resolve.for_machine(sweep.cases, machine)
    if not case.refusal:
        try:
            facts = model_facts(spec_for(replace(case.settings, attention="eager"), scratch))
            case = replace(case, facts=facts, stack=features.stack(import_engines([case.settings.engine])))
        except Unsupported as error:
            case = replace(case, refusal=str(error))
    with locked_folder(out, None, machine, sweep.wandb, sys.argv) as folder:
        folder.set_cases(resolve.for_workers([case], machine), [{}])
    return folder


def _lead(sweep: Sweep, out: Path | None, scratch: Path) -> int:
    folder = _resolve(sweep, out, scratch)
    (case,) = folder.cases
    trial = folder.trial(case, 0)
    watched, lifeline = os.pipe()
    sys.stdout.flush()
    reporter = os.fork()  # before CUDA and the store have started
    if reporter == 0:
        try:
            os.close(lifeline)
            os.setsid()
            os._exit(_report_run(folder, trial, watched))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    store = _join()
    _mailbox().set("settings", json.dumps(None if case.refusal else case.settings.flat()))
    if not case.refusal:
        trial.files.folder.mkdir(parents=True)
        spec_for(case.settings, scratch).write(trial.files.spec)
        run_rank(trial.files.folder, {"store": store})
    return os.waitstatus_to_exitcode(os.waitpid(reporter, 0)[1])


def _follow(scratch: Path) -> int:
    store, mailbox, rank = _join(), _mailbox(), os.environ["RANK"]
    flat = json.loads(mailbox.get("settings"))
    if flat is None:
        return 0
    files, mirror, sent = TrialFiles(scratch / "trial"), Mirror(scratch / "trial"), 0

    def send() -> None:
        nonlocal sent
        while changes := {key: added for key, added in mirror.changes().items() if key != files.spec.name}:
            mailbox.set(f"{rank}/{sent}", json.dumps(changes))
            sent = mailbox.add(f"{rank}/count", 1)

    files.folder.mkdir()
    spec_for(Settings.from_flat(flat), scratch).write(files.spec)
    faulthandler.dump_traceback_later(flat["timeout_s"])
    finished = run_rank(files.folder, {"store": store}, after_record=send)
    if not finished:
        time.sleep(3 * _FAILURE_REPORTS_S)  # once this rank exits, torchrun takes the store down
    return int(not finished)


def _gather(trial: Trial, watched: int) -> Iterator[None]:
    """Copy the other ranks' files, yielding after each poll, until the trial is over or rank 0 is gone."""
    settings, mailbox = trial.case.settings, _mailbox()
    received = dict.fromkeys(range(1, settings.world_size), 0)
    deadline = time.monotonic() + settings.timeout_s
    while not trial.all_finished and time.monotonic() < deadline:
        if select.select([watched], [], [], 0.25)[0]:
            break
        with contextlib.suppress(RuntimeError):  # the store has gone, and rank 0 will follow
            for rank in received if trial.files.folder.exists() else []:
                for piece in range(received[rank], mailbox.add(f"{rank}/count", 0)):
                    apply_changes(trial.files.folder, json.loads(mailbox.get(f"{rank}/{piece}")))
                    received[rank] += 1
        trial.refresh()
        if trial.failures:
            deadline = min(deadline, time.monotonic() + _FAILURE_REPORTS_S)
        yield


def _report_run(folder: RunFolder, trial: Trial, watched: int) -> int:
    leader, log, results = os.getppid(), make_console(stderr=True), RunResults(folder)
    results.save()
    wandb = LiveWandb(folder, log)
    timed_out = False
    if not trial.case.refusal:
        started = time.monotonic()
        with contextlib.closing(SweepProgress([(trial.case, 0)], log)) as progress:
            progress.begin(trial)
            for _ in _gather(trial, watched):
                progress.advance(trial)
                wandb.follow(trial)
        seconds = time.monotonic() - started
        timed_out = seconds >= trial.case.settings.timeout_s
        if timed_out:
            os.kill(leader, signal.SIGUSR1)
        trial.files.folder.mkdir(parents=True, exist_ok=True)
        conclude(trial, None if timed_out else -signal.SIGTERM, "torchrun", seconds)
        wandb.follow(trial)
        wandb.end_trial(trial, results.add(trial))
    summary = results.report(wandb, make_console(), log)
    if timed_out and os.getppid() == leader:
        os.kill(leader, signal.SIGKILL)  # torchrun then ends the others
    return int(summary.has_failures)
