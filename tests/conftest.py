import json
import os
import shlex
import sys

import pytest
from filelock import FileLock
from rich.console import Console

from shardbench.envs import install
from shardbench.schema.environments import ENVIRONMENTS, Environment
from support.harness import TESTS, Run, run_cli

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "CUDA_VISIBLE_DEVICES": ""}
os.environ.setdefault(
    "SHARDBENCH_NIGHTLY_TORCH", "2.16.0"
)  # a release, so that a test's result does not change overnight
os.environ["SHARDBENCH_KEEP_PREDICTIONS"] = "0"  # so that a test runs what it checks
for _name in [name for name in os.environ if name.startswith("SLURM_") or name.endswith("_ALLOC_CONF")]:
    del os.environ[_name]


OF_THE_TESTS = {
    "examples": Environment("examples", "3.11", "examples/requirements.txt", None, (), 3.6),
    "trackers": Environment("trackers", "3.11", "locks/trackers.txt", None, (), 0.3),
}


def pytest_addoption(parser):
    parser.addoption(
        "--all", action="store_true", help="also run the slow tests, and those that need every environment"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("all")])
        items[:] = [item for item in items if not item.get_closest_marker("all")]


def pytest_collection_finish(session):
    """Set up before the first test, while the download's progress can still be seen."""
    needed = any("python_of" in item.fixturenames for item in session.items)
    if needed and not session.config.option.collectonly and not install.platform_obstacle():
        for env in ENVIRONMENTS if session.config.getoption("--all") else ["cai-latest"]:
            install.python_for(env, Console(stderr=True))


@pytest.fixture(scope="session")
def python_of():
    if obstacle := install.platform_obstacle():
        pytest.skip(obstacle)

    def python(env):
        if env not in OF_THE_TESTS:
            return install.python_for(env, Console())
        install.create(OF_THE_TESTS[env], Console())
        return install.folder_of(OF_THE_TESTS[env]) / "bin" / "python"

    return python


@pytest.fixture(scope="session")
def real_python(python_of):
    return python_of("cai-latest")


@pytest.fixture(scope="session")
def fake_python(tmp_path_factory):
    """A Python whose workers make up their records. See support/fake_worker.py."""
    python = tmp_path_factory.mktemp("fake") / "python"
    script = shlex.join([sys.executable, str(TESTS / "support" / "fake_worker.py")])
    python.write_text(f'#!/bin/sh\nshift 2\nexec {script} "$@"\n')
    python.chmod(0o755)
    return python


@pytest.fixture
def fake(fake_python):
    return [f"env={fake_python}", "model=gpt2-tiny", "wandb.mode=disabled"]


@pytest.fixture(scope="session")
def default_run(real_python, tmp_path_factory):
    """The default run, with the real engines and W&B, launched once for all who look at it, in either process."""
    base = tmp_path_factory.getbasetemp()
    kept = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "default.json"
    with FileLock(f"{kept}.lock"):
        if not kept.exists():
            run = run_cli("repeats=1", out=kept.with_suffix(""))
            kept.write_text(json.dumps([run.code, run.stdout, run.stderr]))
    return Run(*json.loads(kept.read_text()), kept.with_suffix(""))


@pytest.fixture(scope="session")
def fake_run(fake_python, tmp_path_factory):
    """Two engines, three launches each, and a case of each kind of failure."""
    folder = tmp_path_factory.mktemp("fake-run")
    config = folder / "config.yaml"
    config.write_text(
        f"env: {fake_python}\nmodel: gpt2-tiny\nsteps: 4\nwarmup_steps: 1\nwandb.mode: disabled\ncases:\n"
        "- {engine: [fsdp, gemini]}\n"
        "- {engine: gemini, precision: fp32}\n"
        "- {seed: [1, 3, 4]}\n"
    )
    return run_cli(config, out=folder / "run")
