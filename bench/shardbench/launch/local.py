"""Runs jobs on this machine."""

import contextlib
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from shardbench.config.data_files import check_data
from shardbench.envs import hub
from shardbench.envs.install import python_for
from shardbench.envs.machine import survey
from shardbench.envs.variables import link_package
from shardbench.launch import cache, inputs
from shardbench.launch.command import check_program, check_protection, start_command
from shardbench.launch.launcher import Job
from shardbench.launch.specs import spec_for
from shardbench.launch.warm import WarmWorker
from shardbench.schema.declare import AUTO
from shardbench.schema.facts import Machine, Stack
from shardbench.schema.settings import Settings
from shardbench.schema.spec import TrialFiles
from virtual_gpu import CannotPredict
from virtual_gpu.isolation.scratch import scratch_folder

_MOST_KEPT_WARM = 4  # each holds about 0.7 GB


def _worker_key(settings: Settings) -> tuple[str, str, str]:
    return settings.env, settings.device, settings.alloc_conf if settings.device != "cpu" else "default"


class LocalLauncher:
    """Keeps a warm process for each environment, device and `alloc_conf` in use."""

    runs_several = True

    def __init__(self, console: Console) -> None:
        self._console = console
        self._cases: list[Settings] = []
        self._pythons: dict[str, Path] = {}
        self._warm: dict[tuple[str, str, str], WarmWorker] = {}
        self._closing = contextlib.ExitStack()
        self._scratch = self._closing.enter_context(scratch_folder())
        self._cache = cache.PredictionCache(self._scratch / "predictions")
        link_package(self._scratch)

    def survey(self) -> Machine:
        return survey()

    def set_up(self, cases: list[Settings]) -> None:
        theirs, cases = [case for case in cases if case.command], [case for case in cases if not case.command]
        # Data and models come first, so that a mistake in either shows before gigabytes are installed.
        for line in check_data(cases):
            self._console.print(line, style="dim")
        for case in cases:
            hub.fetch(case)
        self._cases += cases
        needed = dict.fromkeys(case.env for case in (*cases, *theirs) if case.env != AUTO)
        self._pythons |= {env: python_for(env, self._console) for env in needed}
        for case in theirs:
            check_program(case, self._pythons.get(case.env))
            check_protection(case)
        for case in list({_worker_key(case): case for case in cases}.values())[:_MOST_KEPT_WARM]:
            with contextlib.suppress(CannotPredict):  # which the case is told when it needs its worker
                self._worker(case)  # so that they import side by side

    def stack(self, settings: Settings) -> Stack:
        worker = self._worker(settings)  # which says at once if the virtual GPU cannot be built
        if not cache.is_cached(settings):
            return worker.stack
        question = _worker_key(settings), self._needs(settings)
        return cache.cached_stack(self._pythons[settings.env], question, lambda: worker.stack)

    def start(self, job: str, settings: Settings, folder: Path, node: int = 0, rendezvous: str | None = None) -> Job:
        spec = replace(spec_for(settings, self._scratch), node=node, rendezvous=rendezvous)
        spec.write(TrialFiles(folder).spec)
        python = self._pythons.get(settings.env)

        def start() -> Job:
            if settings.command:
                return start_command(settings, folder, python, self._scratch)
            if job == "train" and python:
                inputs.of_our_loop(settings, python).write(TrialFiles(folder).inputs)
            name = "predict" if job == "train" and settings.virtual else job
            return self._worker(settings).start(name, folder, may_fork=job != "train" or settings.launch == "auto")

        return self._cache.job(python, job, spec, folder, start) if settings.virtual else start()

    def _needs(self, settings: Settings) -> list[str]:
        cases = [case for case in self._cases if (case.env, case.device) == (settings.env, settings.device)]
        return sorted({need for case in cases for need in (case.engine, case.adapter)} - {"none"})

    def _worker(self, settings: Settings) -> WarmWorker:
        key = _worker_key(settings)
        worker = self._warm.pop(key, None)
        if worker is None or not worker.alive:
            idle = [key for key, each in self._warm.items() if not each.forked]
            if idle and len(self._warm) >= _MOST_KEPT_WARM:
                self._warm.pop(idle[0]).close()
            worker = WarmWorker(self._pythons[settings.env], settings, self._needs(settings), self._scratch)
        self._warm[key] = worker
        return worker

    def close(self) -> None:
        while self._warm:
            self._warm.popitem()[1].close()
        self._closing.close()
        if any(map(cache.is_cached, self._cases)):
            cache.forget_the_oldest()
