"""Patches to experiment trackers."""

import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NoReturn

from virtual_gpu import CannotPredict
from virtual_gpu.hooks.imports import when_imported
from virtual_gpu.hooks.registry import patch
from virtual_gpu.isolation.notes import TO_ALLOW, tell


@patch
def disable_wandb() -> None:
    """An argument outranks WANDB_MODE, and the public API and sweeps ignore that variable. All versions."""
    wandb: Any = sys.modules["wandb"]
    own_init, own_setup = _forced(wandb.init, "W&B", mode="disabled"), wandb.setup

    @functools.wraps(own_init)
    def init(*args: Any, **options: Any) -> Any:
        os.environ["WANDB_MODE"] = "disabled"
        return own_init(*args, **options)

    @functools.wraps(own_setup)
    def setup(*args: Any, **options: Any) -> Any:
        os.environ["WANDB_MODE"] = "disabled"
        return own_setup()

    def login(*args: Any, **options: Any) -> bool:
        tell("W&B")
        return True

    def refuse(*args: Any, **options: Any) -> NoReturn:
        tell("W&B")
        raise CannotPredict(f"W&B is blocked, so its API, sweeps and sync cannot be used: {TO_ALLOW}")

    for name, function in {"init": init, "setup": setup, "login": login, "sweep": refuse, "agent": refuse}.items():
        setattr(wandb, name, function)
        setattr(wandb.sdk, name, function)
    wandb.sdk.wandb_init.init, wandb.sdk.wandb_login.login = init, login
    # All else that reaches the server goes through the service process, or in older versions through these clients.
    wandb.sdk.wandb_setup._WandbSetup.ensure_service = refuse
    wandb.Api.__init__ = refuse
    if internal := sys.modules.get("wandb.sdk.internal.internal_api"):
        internal.Api.execute = refuse


@patch
def keep_mlflow_local() -> None:
    """`set_tracking_uri` outranks the variable, so the registry that makes each store is patched. MLflow 2 and 3."""
    tracking: Any = sys.modules["mlflow.tracking._tracking_service.utils"]
    stores = type(tracking._tracking_store_registry)
    own = stores.get_store

    def get_store(registry: Any, store_uri: str | None = None, artifact_uri: str | None = None) -> Any:
        tell("MLflow")
        local = f"file://{tempfile.gettempdir()}/mlruns"
        return own(registry, local, local)

    stores.get_store = get_store
    when_imported("mlflow.tracking._model_registry.utils", _keep_mlflow_models_local)


def _keep_mlflow_models_local() -> None:
    models: Any = sys.modules["mlflow.tracking._model_registry.utils"]
    own = models._get_store
    models._get_store = lambda *args, **options: own(*[f"file://{tempfile.gettempdir()}/mlruns"] * 2)


@patch
def disable_comet() -> None:
    """comet_ml 3 has no variable that reaches `Experiment(...)`. `start` and `ExistingExperiment` make one too."""
    experiment = sys.modules["comet_ml"].Experiment
    experiment.__init__ = _forced(experiment.__init__, "Comet", disabled=True)


@patch
def keep_clearml_offline() -> None:
    """`set_offline(False)` outranks the variable, and an offline task still asks for updates. clearml 2."""
    task = sys.modules["clearml"].Task
    task.set_offline = staticmethod(lambda offline_mode=False: None)
    task.__init__ = _forced(task.__init__, "ClearML")
    importlib.import_module("clearml.utilities.check_updates").CheckPackageUpdates._package_version_checked = True


def _forced(function: Callable[..., Any], service: str, **forced: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        tell(service)
        return function(*args, **options | forced)

    return call
