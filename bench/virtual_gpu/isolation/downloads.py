"""Lets real downloads, and nothing else, write to the download caches, so that a model is fetched only once."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from virtual_gpu.hooks.registry import patch


@contextlib.contextmanager
def _downloading() -> Iterator[None]:
    count = getattr(ctypes.CDLL(None), "vgpu_count_download", lambda change: None)  # overlay/paths.c, where loaded
    count(1)
    try:
        yield
    finally:
        count(-1)


def _mark(module_name: str, *names: str) -> None:
    module = sys.modules[module_name]
    for name in names:
        setattr(module, name, _downloading()(getattr(module, name)))


@patch
def cache_hub_files() -> None:
    """Every download by huggingface_hub goes through this function. All versions."""
    _mark("huggingface_hub.file_download", "hf_hub_download")


@patch
def cache_hub_snapshots() -> None:
    """`snapshot_download` also notes which commit a branch is at, which an offline run needs. All versions."""
    _mark("huggingface_hub._snapshot_download", "snapshot_download")


@patch
def cache_torch_hub_files() -> None:
    """torchvision and timm fetch their weights through these functions. All versions."""
    hub: Any = sys.modules["torch.hub"]
    own = hub.download_url_to_file

    @functools.wraps(own)
    def download_url_to_file(url: str, dst: str, *args: Any, **options: Any) -> None:
        folder = Path(dst).expanduser().parent
        exists = folder.is_dir()
        with _downloading():
            if exists:  # perhaps only in the overlay
                folder.mkdir(parents=True, exist_ok=True)
            own(url, dst, *args, **options)

    hub.download_url_to_file = download_url_to_file
    _mark("torch.hub", "_get_cache_or_reload")
