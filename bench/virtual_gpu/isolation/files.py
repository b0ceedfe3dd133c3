"""Makes the file system copy-on-write for a command and its children, through the library in overlay/."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from virtual_gpu import CannotPredict
from virtual_gpu.hooks.compiler import compiled, sources_in
from virtual_gpu.isolation.caches import find_caches
from virtual_gpu.isolation.programs import wrap_programs
from virtual_gpu.isolation.scratch import SHARED_MEMORY, SHORT_TMP, remove_tree, scratch_folder
from virtual_gpu.isolation.servers import OVERLAY_LIBRARY

EVERYWHERE = (Path("/"),)
"""As the writable folders, this redirects nothing. What the command reads is still logged."""

_SYSTEM = (Path("/dev"), Path("/proc"), Path("/sys"))
_OWN_CODE = Path(__file__).resolve().parents[2]
_LONGEST_TMPDIR = 56  # a unix socket's path has 108 bytes, and multiprocessing or torch adds up to 50


def overlay_library(cache: Path) -> Path:
    sources = sources_in(Path(__file__).with_name("overlay"))
    library = compiled([OVERLAY_LIBRARY], sources, cache).resolve() / OVERLAY_LIBRARY
    if re.search(r"[:;]", str(library)):
        raise CannotPredict(f"no library can be preloaded from {library.parent}: use a cache without : or ;")
    return library


class Overlay(contextlib.ExitStack):
    """A launch's view of the files. Every change outside `writable` goes to scratch, which is deleted on closing.

    Changes to the caches of data sets and compiled kernels go to `shared`, where the run's next launch finds them.
    """

    def __init__(
        self, variables: Mapping[str, str], cache: Path, writable: Sequence[Path], shared: Path | None = None
    ) -> None:
        super().__init__()
        library, self.caches = overlay_library(cache), find_caches(variables)
        self.folder = self.enter_context(scratch_folder()).resolve()
        self._layers, scratch, bytecode = self.folder / "layers", self.folder / "tmp", cache.resolve() / "bytecode"
        self._upper_layers = [self._layers / "files", self._layers / "deleted"]
        remove_tree(cache / "kept")  # where release 0.1 left copies of users' data sets and code
        bytecode.mkdir(mode=0o700, exist_ok=True)
        self.variables = _preloading(library, variables) | {"VGPU_OVERLAY": str(self._layers)}
        """What to add to the command's environment."""

        passed, downloads, special = [*writable], list[Path](), dict[Path, Path]()
        if writable != EVERYWHERE:
            passed += [scratch, *_SYSTEM]
            downloads = list(filter(_is_made, self.caches.downloads))
            special = self._special_layers(shared or self.folder / "shared")
            self.variables["TMPDIR"] = str(self._short_name(scratch))
            self.variables["PATH"] = wrap_programs(variables.get("PATH", os.defpath), self.folder / "programs")
        for folder in (*self._upper_layers, *special.values(), bytecode / "files", scratch, *writable):
            folder.mkdir(parents=True, exist_ok=True)
        # In the order that overlay/paths.c reads them. An empty name ends a list.
        names: list[Path | str] = [library, scratch, _OWN_CODE, bytecode / "files"]
        for folders in (passed, downloads, special.keys(), special.values()):
            names += [*(folder.resolve() for folder in folders), ""]
        (self._layers / "folders").write_bytes(b"".join(os.fsencode(name) + b"\0" for name in names))
        self.read_log = self._layers / "reads"
        self.read_log.touch()

    def _special_layers(self, shared: Path) -> dict[Path, Path]:
        layers = dict.fromkeys((*self.caches.datasets, *self.caches.others), shared / "files")
        layers = {folder: layer for folder, layer in layers.items() if not _is_within(folder, self.caches.downloads)}
        if os.access(SHARED_MEMORY, os.W_OK):  # what is put there must stay in memory, to be as fast
            self._upper_layers.append(self.enter_context(scratch_folder(SHARED_MEMORY)).resolve() / "files")
            layers[SHARED_MEMORY] = self._upper_layers[-1]
        return layers

    def _short_name(self, scratch: Path) -> Path:
        if len(os.fsencode(scratch)) <= _LONGEST_TMPDIR:
            return scratch
        (link := self.enter_context(scratch_folder(SHORT_TMP)) / "tmp").symlink_to(scratch)
        return link

    def held_back(self) -> list[str]:
        """The paths that the command left written or deleted, without caches and its ranks' shared memory."""
        paths = {Path(path) for layer in self._upper_layers for path in _changes(layer)}
        caches, shared_memory = [*self.caches.datasets, *self.caches.others], SHARED_MEMORY.resolve()
        return sorted(
            str(path)
            for path in paths
            if "__pycache__" not in path.parts and not _is_within(path, caches)
            if path.parent.name != "refs" or not _is_within(path, self.caches.downloads)  # the Hub's own bookkeeping
            if path.parent != shared_memory or os.path.lexists(path)
        )


def _is_within(path: Path, folders: Sequence[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _changes(layer: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(layer):
        path = folder.removeprefix(str(layer))
        yield from (f"{path}/{name}" for name in (*files, *(f for f in folders if Path(folder, f).is_symlink())))
        if path and not folders and not files and not os.path.lexists(path):
            yield path


def _is_made(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:  # a home that is read-only: the downloads then last for one launch
        return False
    return True


def _preloading(library: Path, variables: Mapping[str, str]) -> dict[str, str]:
    by_name = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    added = by_name if " " in str(library) else {"LD_PRELOAD": str(library)}  # which cannot hold a space
    return {name: ":".join(filter(None, [variables.get(name), item])) for name, item in added.items()}
