"""Keeps a command from logging or uploading. It runs at the start of every Python process, so it imports little."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial

from virtual_gpu.hooks.imports import when_imported
from virtual_gpu.isolation import notes

# For a module that its library imports first, the variables that keep the library from its server.
_VARIABLES = {
    "wandb.env": {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"},
    "mlflow.environment_variables": {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"},
    "comet_ml.config": {"COMET_ERROR_TRACKING_ENABLE": "false"},
    "neptune.envs": {"NEPTUNE_MODE": "offline"},
    "clearml.backend_api.session.defs": {"CLEARML_OFFLINE_MODE": "1"},
}
# For each module, its patches. Each is a file of this package, and a function there.
_PATCHES = {
    "socket": "connections.refuse_other_protocols connections.drop_datagrams",
    "http.client": "network.skip_http_writes",
    "httpx": "network.skip_httpx_writes",
    "httpx2": "network.skip_httpx2_writes",
    "aiohttp": "network.skip_aiohttp_writes",
    "wandb": "trackers.disable_wandb",
    "mlflow.tracking._tracking_service.utils": "trackers.keep_mlflow_local",
    "comet_ml": "trackers.disable_comet",
    "clearml": "trackers.keep_clearml_offline",
    "huggingface_hub.hf_api": "hub.skip_hub_writes",
    "huggingface_hub.utils._auth": "hub.keep_hub_login",
    "huggingface_hub.repocard": "hub.find_no_card_in_a_skipped_repo",
    "huggingface_hub.file_download": "downloads.cache_hub_files",
    "huggingface_hub._snapshot_download": "downloads.cache_hub_snapshots",
    "torch.hub": "downloads.cache_torch_hub_files",
    "botocore.client": "buckets.skip_s3_writes",
    "google.cloud.storage._media._upload": "buckets.skip_gcs_checksums",
    "aiobotocore.client": "buckets.skip_async_s3_writes",
}


def service_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Variables that turn the trackers off, even in a Python where `hold_back_services` does not run."""
    return {name: value for each in _VARIABLES.values() for name, value in each.items() if variables.get(name) != value}


def hold_back_services(note: Callable[[str], None]) -> None:
    """`note` is given a service's name when this process first tries to use it."""
    notes.listeners.append(note)
    os.environ.update(service_variables(os.environ))  # a shell script may have changed them
    for module, variables in _VARIABLES.items():
        when_imported(module, partial(os.environ.update, variables))  # and so may the program
    for module, names in _PATCHES.items():
        for name in names.split():
            when_imported(module, partial(_apply, *name.split(".")))


def _apply(file: str, function: str) -> None:
    __import__(module := f"{__package__}.{file}")
    getattr(sys.modules[module], function)()
