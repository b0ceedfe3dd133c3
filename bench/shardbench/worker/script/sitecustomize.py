"""Python runs this at start-up in every process of a user's command, since its folder is first on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _observe() -> None:
    sys.path.insert(0, os.environ["SHARDBENCH_SCRATCH"])  # only for now: the script's own imports must not change
    for package in ("virtual_gpu", "shardbench"):
        importlib.import_module(package)
    del sys.path[0]
    importlib.import_module("shardbench.worker.script.start").start()


def _run_the_hidden_one() -> None:
    others = [folder for folder in sys.path if folder != os.environ["SHARDBENCH_SITE"]]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "SHARDBENCH_TRIAL" in os.environ:
    if sys.version_info >= (3, 10):  # noqa: UP036 (it is the user's Python)
        _observe()
    else:
        print("shardbench cannot observe", sys.executable, "since it needs Python 3.10 or later.", file=sys.stderr)
    _run_the_hidden_one()
