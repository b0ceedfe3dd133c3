"""Makes worker environments in the user's cache, each in a folder named after its pins."""

import contextlib
import hashlib
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from rich.console import Console
from uv import find_uv_bin

from shardbench.envs import conda
from shardbench.envs.pythons import find_python
from shardbench.envs.steps import run_step
from shardbench.schema.environments import CONDA_PREFIX, ENVIRONMENTS, Environment
from shardbench.schema.errors import SetupFailed
from shardbench.schema.paths import bundled, cache_dir


def platform_obstacle() -> str | None:
    """Why the pinned environments cannot be installed here."""
    if sys.platform == "linux" and platform.machine() == "x86_64":
        return None
    here = f"{platform.system()} {platform.machine()}"
    return f"the pinned environments are for Linux x86_64, not {here}: name a Python of your own with env=PATH"


def _pinned_release(environment: Environment) -> str:
    """The release of torch that stands in for the nightly, where runs must be repeatable."""
    return os.environ.get("SHARDBENCH_NIGHTLY_TORCH", "") if environment.name == "nightly" else ""


def folder_of(environment: Environment) -> Path:
    files = [bundled(name).read_bytes() for name in (environment.requirements, environment.torch_script) if name]
    pins = b"".join(files) + (environment.python + _pinned_release(environment)).encode()
    return cache_dir() / "envs" / f"{environment.name}-{hashlib.sha256(pins).hexdigest()[:12]}"


def is_ready(environment: Environment) -> bool:
    folder = folder_of(environment)
    return (folder / "ready").exists() and (folder / "bin" / "python").exists()


def contents(environment: Environment) -> str:
    """The versions that an environment really has installed."""
    sites = [str(site) for site in folder_of(environment).glob("lib/python*/site-packages")]
    versions = {package.name.lower(): package.version for package in metadata.distributions(path=sites)}
    shown = [name for name in ("torch", "transformers", "colossalai", "deepspeed") if name in versions]
    return ", ".join([f"Python {environment.python}", *(f"{name} {versions[name]}" for name in shown)])


def python_for(env: str, console: Console) -> Path:
    """The Python of a case's `env`. One of ours is made if need be; a user's own is never changed."""
    if env.startswith(CONDA_PREFIX):
        return conda.python_of(env.removeprefix(CONDA_PREFIX))
    if env not in ENVIRONMENTS:
        return Path(env)
    if not is_ready(ENVIRONMENTS[env]):
        create(ENVIRONMENTS[env], console)
    return folder_of(ENVIRONMENTS[env]) / "bin" / "python"


@contextlib.contextmanager
def changing(environment: Environment, console: Console) -> Iterator[Path]:
    """Lock an environment against other set-ups, and yield its folder."""
    from filelock import FileLock, Timeout  # slow to import, and a preview needs this module

    if obstacle := platform_obstacle():
        raise SetupFailed(obstacle)
    folder = folder_of(environment)
    lock = FileLock(f"{folder}.lock")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            console.print(f"Waiting for another set-up of {environment.name}.")
            lock.acquire()
        yield folder
    except OSError as error:
        hint = "SHARDBENCH_CACHE chooses another folder"
        raise SetupFailed(f"{environment.name} cannot be set up: {error}. {hint}.") from error
    finally:
        lock.release()


def create(environment: Environment, console: Console, tool: str = "uv", stable: bool = False) -> None:
    """Make an environment unless it is ready. `tool` provides the Python, and uv installs the packages."""
    with changing(environment, console) as folder:
        if is_ready(environment):
            return
        console.print(
            f"Setting up the {environment.name} environment in {folder}\n"
            f"It downloads up to {environment.download_gb:g} GB, once, and takes about twice that on disk."
        )
        shutil.rmtree(folder, ignore_errors=True)  # what an interrupted set-up left; uv has kept its downloads
        _make_python(environment, folder, tool, console)
        requirements = ["--no-deps", "-r", str(bundled(environment.requirements))]  # a lock lists all that it needs
        install = [find_uv_bin(), "pip", "install", "--compile-bytecode", "-p", str(folder), *requirements]
        run_step(f"Installing {environment.requirements}", install, console)
        _install_torch(environment, folder, stable, console)
        (folder / "ready").touch()
        console.print(f"{environment.name} is ready.")


def update(environment: Environment, console: Console, stable: bool = False) -> None:
    """Install the torch that the environment's script chooses today."""
    if not is_ready(environment):
        create(environment, console, stable=stable)
        return
    with changing(environment, console) as folder:
        _install_torch(environment, folder, stable, console)


def _make_python(environment: Environment, folder: Path, tool: str, console: Console) -> None:
    version = environment.python
    what = f"Getting Python {version}"
    if tool != "uv":
        run_step(what, conda.create_command(tool, folder, [f"python={version}"]), console)
        return
    found = find_python(version)
    try:  # given a bare version, uv downloads it
        run_step(what, [find_uv_bin(), "venv", "--no-project", "--python", found or version, str(folder)], console)
    except SetupFailed as error:
        if found:
            raise
        if fallback := conda.any_tool():
            _make_python(environment, folder, fallback, console)
            return
        raise SetupFailed(
            f"{environment.name} needs Python {version}. There is none on PATH or in pyenv, and uv could not download "
            f"one. Install it (`pyenv install {version}`, or your system's python{version}), or install micromamba."
        ) from error


def _install_torch(environment: Environment, folder: Path, stable: bool, console: Console) -> None:
    if environment.torch_script:
        release = _pinned_release(environment)
        arguments = ["--stable", release] if release or stable else []
        path = os.pathsep.join([str(folder / "bin"), os.environ.get("PATH", os.defpath)])
        variables = os.environ | {"PATH": path, "UV": find_uv_bin()}
        run_step("Installing torch", ["bash", str(bundled(environment.torch_script)), *arguments], console, variables)
