"""Starts a user's own command, with the observer on the path of each of its Python processes."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from shardbench.envs.command_variables import command_variables, users_variables
from shardbench.launch import inputs, keeper
from shardbench.launch.jobs import EndingNote
from shardbench.launch.launcher import Job
from shardbench.schema import commands, credentials
from shardbench.schema.errors import BadInput, SetupFailed
from shardbench.schema.json_files import write_text
from shardbench.schema.paths import cache_dir
from shardbench.schema.settings import Settings
from shardbench.schema.spec import STACKS_SIGNAL, TrialFiles
from virtual_gpu import CannotPredict
from virtual_gpu.isolation.files import EVERYWHERE, Overlay, overlay_library


def check_program(settings: Settings, python: Path | None) -> None:
    words = commands.words(settings.flat())
    program = commands.program_of(words)
    if any(word.startswith("PATH=") for word in words) or shutil.which(program, path=users_variables(python)["PATH"]):
        return
    if os.path.isfile(program):  # noqa: PTH113 (Path raises on too long a name)
        runner = "python" if program.endswith(".py") else "bash"
        raise BadInput(f"{program} cannot be run by its name alone. Write: -- {runner} {program}")
    where = f"in {settings.env}, nor on PATH" if python else "on PATH. Activate its environment, or name one with env="
    raise BadInput(f"the command's {program} is not {where}.")


def _gives_stacks(process: psutil.Process) -> bool:
    """The signal would kill a process that has no handler for it."""
    caught = Path(f"/proc/{process.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return bool(int(caught, 16) >> (STACKS_SIGNAL - 1) & 1)


def check_protection(settings: Settings) -> None:
    try:
        if not settings.changes_files:
            overlay_library(cache_dir() / "shim")
    except CannotPredict as error:
        otherwise = "" if settings.virtual else " Or give write_files=true, and the command will save and log for real."
        cause = str(error).replace("the virtual GPU", "the library that redirects its writes")
        raise SetupFailed(f"the command cannot be kept from changing your files: {cause}.{otherwise}") from error


def _overlay(settings: Settings, variables: dict[str, str], folder: Path, scratch: Path) -> Overlay | None:
    cache = cache_dir() / "shim"
    if not settings.changes_files:
        # Kernels that were compiled on a virtual GPU must not be used on a real one.
        return Overlay(variables, cache, [folder, scratch, cache], shared=scratch / f"{settings.source}-caches")
    with contextlib.suppress(CannotPredict):  # with no compiler, what the command reads is not logged
        return Overlay(variables, cache, EVERYWHERE)
    return None


def _start_keeper(request: keeper.Request, files: TrialFiles, scratch: Path) -> subprocess.Popen[str]:
    path = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join([str(scratch), *sys.path[1:]])}
    with files.launch_log.open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", keeper.__name__],
            env=os.environ | path | credentials.as_variables(),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            text=True,
            start_new_session=True,  # Ctrl-C is for the controller
        )
    print(json.dumps(request), file=process.stdin, flush=True)
    return process


def start_command(settings: Settings, folder: Path, python: Path | None, scratch: Path) -> Job:
    files, site = TrialFiles(folder), Path(tempfile.mkdtemp(dir=scratch))
    variables = command_variables(settings, python, folder, scratch, site)
    overlay = _overlay(settings, variables, folder, scratch)
    request = keeper.Request(
        # `env` takes any NAME=value before the program, as a shell would.
        words=["env", *credentials.unmasked(commands.words(settings.flat()))],
        variables=variables | (overlay.variables if overlay else {}),
        save_limit_s=settings.timeout_s if settings.changes_files else 0,
    )
    process, note = _start_keeper(request, files, scratch), EndingNote(folder, scratch)

    def wait(seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        return process.returncode

    def descendants() -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(process.pid).children(recursive=True) if process.returncode is None else []
        return []

    def dump_stacks() -> None:
        note.write(None)
        for each in descendants():
            with contextlib.suppress(psutil.Error, OSError):
                if _gives_stacks(each):
                    each.send_signal(STACKS_SIGNAL)
                    each.resume()
        time.sleep(0.5)

    @functools.cache
    def end() -> None:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError, ValueError), process.stdin:  # it is closed if Ctrl-C came meanwhile
            process.stdin.write(keeper.END)
        wait(60 + request["save_limit_s"])
        note.write(process.returncode)
        # A full disk is reported by whoever writes next.
        with overlay or contextlib.nullcontext(), contextlib.suppress(OSError):
            if paths := overlay and overlay.held_back():
                write_text(files.held_back_files, credentials.masked("".join(f"{path}\n" for path in paths)))
            inputs.of_a_command(settings, python, overlay, site, ours=[folder, scratch]).write(files.inputs)
        shutil.rmtree(site, ignore_errors=True)

    def cpu_seconds() -> float:
        with contextlib.suppress(psutil.Error):
            return sum(sum(each.cpu_times()[:4]) for each in descendants())
        return 0

    return Job(wait, dump_stacks, end, "command", cpu_seconds)
