"""A warm process: it imports the libraries once, then forks a child for each job.

The controller writes a request as a JSON line to its stdin, and reads two back: the child's pid, then its exit.
"""

import gc
import importlib
import json
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from shardbench.schema.common_settings import VIRTUAL
from shardbench.schema.engines import ENGINES
from shardbench.schema.spec import TrialFiles
from shardbench.worker import features, warm_imports
from shardbench.worker.agent import launch_ranks
from shardbench.worker.loop.describe import compile_kernels, describe
from shardbench.worker.loop.engines import import_engines
from shardbench.worker.loop.predict import predict
from shardbench.worker.processes import die_with_parent, redirect_output
from virtual_gpu import CannotPredict
from virtual_gpu.patches.torch_patches import adapt_torch

JOBS: dict[str, Callable[[Path], None]] = {"describe": describe, "compile": compile_kernels, "predict": predict}
JOBS["train"] = lambda folder: launch_ranks(folder, "fork")


def serve(replies_fd: int, device: str, needs: list[str]) -> None:
    """Import the libraries and then serve jobs. `needs` lists engines, and "lora" if a job will have adapters."""
    engines = [name for name in needs if name != "lora"]
    with os.fdopen(replies_fd, "w", buffering=1) as replies:

        def reply(**values: Any) -> None:
            replies.write(json.dumps(values) + "\n")

        try:
            if device.startswith(VIRTUAL):
                adapt_torch()
        except CannotPredict as error:
            reply(unsupported=str(error))
            return
        if any(ENGINES[name].package == "colossalai" for name in engines):
            warm_imports.before_colossalai()
        warm_imports.before_transformers()
        _import_models()
        if "lora" in needs and device != "cuda":  # on a real GPU, no answer is made up to save seconds
            warm_imports.adapter_libraries()
        missing = import_engines(engines)
        warm_imports.caches()
        gc.freeze()  # a rank's collector then neither walks the imports nor copies their pages
        gc.enable()
        reply(stack=_in_a_child(lambda: asdict(features.stack(missing))), fork_obstacle=_fork_obstacle(device))
        children, child_ended = set[int](), _readable_when_a_child_ends()
        while True:
            ready = select.select([sys.stdin.fileno(), child_ended], [], [])[0]
            if child_ended in ready:
                os.read(child_ended, 4096)
            if sys.stdin.fileno() in ready:
                if not (line := sys.stdin.readline()):
                    return
                request = json.loads(line)
                children.add(child := _fork(JOBS[request["job"]], Path(request["folder"]), replies_fd))
                reply(pid=child)
            for child, status in [os.waitpid(child, os.WNOHANG) for child in children]:
                if child:
                    children.remove(child)
                    reply(pid=child, exit=os.waitstatus_to_exitcode(status))


def _readable_when_a_child_ends() -> int:
    """A file descriptor that wakes `select` on SIGCHLD. Polling would take a core from CPU ranks, and be late."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writing)
    return reading


def _import_models() -> None:
    for family in ("gpt2", "t5", "llama"):
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    torch.optim.AdamW([torch.zeros(1)])  # the first optimizer imports torch's compiler, which takes seconds


def _fork_obstacle(device: str) -> str | None:
    if sys.platform != "linux":
        return "forking is safe on Linux only"
    if threading.active_count() > 1:
        return "an import started a thread"
    if device == "cpu":
        return None
    # An import may have started the CUDA driver, which no child can then use. Only a child can tell.
    return None if _in_a_child(lambda: torch.cuda.init() or True) else "an import started CUDA"


def _in_a_child(question: Callable[[], Any]) -> Any:
    """Call `question` in a forked child, or return None if it fails. Here, even a query of CUDA makes forks unsafe."""
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.write(writing, json.dumps(question()).encode())
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as answer:
        text = answer.read()
    os.waitpid(child, 0)
    return json.loads(text or "null")


def _fork(job: Callable[[Path], None], folder: Path, replies_fd: int) -> int:
    server = os.getpid()
    child = os.fork()
    if child:
        os.setpgid(child, child)  # so that the controller can end the job and its ranks together
        return child
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        die_with_parent(server)
        os.close(replies_fd)
        redirect_output(TrialFiles(folder).launch_log)
        job(folder)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
