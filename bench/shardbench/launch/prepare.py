"""The jobs between set-up and the first trial: asking workers about models, and compiling kernels."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

from rich.console import Console

from shardbench.launch.launcher import Launcher
from shardbench.schema.engines import ENGINES
from shardbench.schema.errors import BadInput, Unsupported
from shardbench.schema.json_files import read_json
from shardbench.schema.model_facts import ModelFacts
from shardbench.schema.settings import Case, Settings
from shardbench.schema.spec import TrialFiles
from virtual_gpu import CannotPredict
from virtual_gpu.isolation.scratch import scratch_folder

_JOB_LIMIT_S = 1800
_DESCRIBED_BY = "env model model_config pretrained seq_len use_cache data tokenizer device adapter lora quantization"


class _Question:
    """A job that has been started, in a folder that lasts as long as `closing`."""

    def __init__(self, name: str, settings: Settings, launcher: Launcher, closing: contextlib.ExitStack) -> None:
        self._files = TrialFiles(closing.enter_context(scratch_folder()))
        self._job = launcher.start(name, settings, self._files.folder)
        closing.callback(self._job.end)
        self._unbuilt = f"{settings.model} cannot be built in {settings.env}"

    @functools.cached_property
    def answer(self) -> dict[str, Any]:
        """Waits for it."""
        self._job.wait(_JOB_LIMIT_S)
        self._job.end()
        files = self._files
        log = files.launch_log.read_text(errors="replace") if files.launch_log.exists() else ""
        last_line = (log.strip().splitlines() or ["it did not finish"])[-1]
        answer = read_json(files.outcome) if files.outcome.exists() else None
        if answer and "bad_input" in answer:
            raise BadInput(answer["bad_input"])
        return answer or {"unsupported": f"{self._unbuilt}: {last_line}"}


def describe_cases(cases: list[Case], launcher: Launcher, at_once: int = 1) -> list[Case]:
    """Ask each environment what its libraries can do, and what it makes of each model."""
    questions: dict[str, _Question] = {}

    def subject(case: Case) -> str:
        return repr([getattr(case.settings, key) for key in _DESCRIBED_BY.split()])

    def asked(case: Case) -> Case:
        try:
            stack = launcher.stack(case.settings)
        except (Unsupported, CannotPredict) as error:
            return replace(case, refusal=str(error))
        if subject(case) not in questions:
            if len(questions) >= at_once:
                _ = list(questions.values())[-at_once].answer
            questions[subject(case)] = _Question(
                "describe", replace(case.settings, attention="eager"), launcher, closing
            )
        return replace(case, stack=stack)

    def answered(case: Case) -> Case:
        answer = questions[subject(case)].answer
        facts = ModelFacts(**answer["facts"]) if "facts" in answer else None
        return replace(case, facts=facts, refusal=answer.get("unsupported"))

    with contextlib.ExitStack() as closing:
        cases = [case if case.refusal or case.settings.command else asked(case) for case in cases]
        return [case if case.refusal or case.settings.command else answered(case) for case in cases]


def compile_kernels(cases: list[Case], launcher: Launcher, console: Console) -> None:
    ours = (case.settings for case in cases if not case.refusal and not case.settings.command)
    fewest_nodes_first = sorted(ours, key=lambda case: case.nodes)
    wanted = {
        (settings.env, ENGINES[settings.engine].package, settings.offload != "none"): settings
        for settings in fewest_nodes_first
        if (settings.device, settings.optimizer_kernel, settings.optimizer) == ("cuda", "auto", "adamw")
    }
    for (_, package, _), example in wanted.items():
        if package != "torch":
            console.print(f"Preparing {package}'s Adam kernels. The first time, that takes minutes.", style="dim")
            with contextlib.ExitStack() as closing:
                _ = _Question("compile", example, launcher, closing).answer
