"""Caches each prediction under all that it depends on.

An entry is named for the work that was recorded and for the costs that it was timed with. The same work with other
costs, such as another network, is simulated from the entry's log.
"""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from shardbench.launch.launcher import Job, later
from shardbench.launch.resimulate import simulate_again
from shardbench.schema import commands
from shardbench.schema.declare import AUTO
from shardbench.schema.environments import ENVIRONMENTS
from shardbench.schema.facts import Stack
from shardbench.schema.json_files import RecordReader, read_json, to_json, write_json
from shardbench.schema.paths import PACKAGE, cache_dir
from shardbench.schema.records import KEPT, SIMULATED
from shardbench.schema.settings import Settings
from shardbench.schema.spec import Spec, TrialFiles
from shardbench.schema.variable_names import READ_BY_LIBRARIES
from virtual_gpu.costs.cards import RATES

_MOST_BYTES = 2**30
_PACKAGES = [PACKAGE, PACKAGE.with_name("virtual_gpu")]
_NUMBER = re.compile(r"\b\d[\d_.]*(e-?\d+)?")
_COST_MODEL = PACKAGE.with_name("virtual_gpu") / "costs"


def is_cached(settings: Settings) -> bool:
    """Whether it outlasts the run. A user's script, or a package in a user's own environment, may change unseen."""
    wanted = os.environ.get("SHARDBENCH_KEEP_PREDICTIONS") != "0"
    return wanted and settings.virtual and not settings.command and settings.env in ENVIRONMENTS


def _folder() -> Path:
    return cache_dir() / "predictions"


def _digest(*values: object) -> str:
    return hashlib.sha256(to_json(values).encode()).hexdigest()[:32]


@functools.cache
def _source(with_cost_constants: bool) -> str:
    """A digest of our own code. The cost model's code also decides what is logged, but its numbers do not."""

    def text(path: Path) -> str:
        whole = path.read_text("utf-8")
        return whole if with_cost_constants or not path.is_relative_to(_COST_MODEL) else _NUMBER.sub("", whole)

    files = (path for package in _PACKAGES for path in sorted(package.rglob("*.*")))
    return _digest([text(path) for path in files if path.suffix in (".py", ".c", ".h", ".cpp")])


@functools.cache
def _latest_edit(site: Path) -> int:
    """When a Python file of an environment was last modified, since people do patch a library in place."""
    latest = 0
    for _, folders, names, folder in os.fwalk(site):
        folders[:] = set(folders) - {"__pycache__", "include", "tests"}
        sources = (os.stat(name, dir_fd=folder, follow_symlinks=False) for name in names if name.endswith(".py"))
        latest = max([latest, *(source.st_mtime_ns for source in sources)])
    return latest


def _software(python: Path | None) -> list[object]:
    sites = python.parent.parent.glob("lib/python*/site-packages") if python else []
    packages = [(sorted(map(str, site.glob("*.dist-info"))), _latest_edit(site)) for site in sites]
    variables = sorted(pair for pair in os.environ.items() if READ_BY_LIBRARIES.match(pair[0]))
    return [_source(with_cost_constants=False), packages, variables]


def _keys(python: Path | None, job: str, spec: Spec) -> tuple[str, str]:
    """Digests of the work and of the costs. Files count by their contents or dates, and not by their names."""
    folders = map(Path, filter(None, (spec.model_dir, spec.tokenizer_dir)))
    files = (path for folder in folders for path in sorted(folder.iterdir()) if path.is_file())
    dates = [(path.name, path.stat().st_mtime_ns, path.stat().st_size) for path in files]
    rows = spec.data_file and hashlib.sha256(Path(spec.data_file).read_bytes()).hexdigest()
    settings, card = spec.settings, (spec.card or {}) | spec.settings.card_changes
    costs = {name: card.pop(name, None) for name in RATES}
    # torch.compile pads a matmul where the cost model says that it pays, so there the costs shape the work.
    padding = [spec.card, _source(with_cost_constants=True)] if settings.compile else None
    words = commands.words(settings.flat())  # which may hold a link's rate
    settings = replace(settings, train_tokens=AUTO, price_per_gpu_hour=AUTO, link_gb_s=AUTO, network_gb_s=AUTO)
    work = _digest(
        _software(python), job, replace(spec, settings=settings, data_file=rows, card=card), dates, words, padding
    )
    return work, _digest(costs, _source(with_cost_constants=True)) if job == "train" else ""


def _store(entry: Path, write: Callable[[Path], object]) -> None:
    """An entry appears whole or not at all. A cache that cannot be written costs only time."""
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as partial:
            (whole := Path(partial, "entry")).mkdir()
            write(whole)
            whole.rename(entry)


def forget_the_oldest() -> None:
    entries, held = [], 0
    for entry in _folder().glob("*"):
        with contextlib.suppress(OSError):  # another run may be removing it
            entries.append((entry.stat().st_mtime, sum(path.stat().st_size for path in entry.iterdir()), entry))
    for _, size, entry in sorted(entries, reverse=True):
        held += size
        if held > _MOST_BYTES:
            shutil.rmtree(entry, ignore_errors=True)


def cached_stack(python: Path, question: object, ask: Callable[[], Stack]) -> Stack:
    entry = _folder() / _digest(_software(python), question)
    with contextlib.suppress(OSError, ValueError):
        return Stack(**read_json(entry / "stack.json"))
    stack = ask()
    if not stack.missing_engines:  # an import may have failed for want of memory
        _store(entry, lambda folder: write_json(folder / "stack.json", stack))
    return stack


def _is_an_answer(job: str, files: TrialFiles, settings: Settings) -> bool:
    """Whether the job finished, or filled the GPU. Any other ending may be this machine's doing."""
    if job == "describe":
        return files.outcome.exists() and "facts" in read_json(files.outcome)
    ranks = [RecordReader(files.records(rank)).read() for rank in settings.recorded_ranks]
    has_finished = all(any(record["event"] == "finished" for record in records) for records in ranks)
    return has_finished or any(record.get("out_of_memory") == "device" for records in ranks for record in records)


def _results(job: str, files: TrialFiles) -> list[Path]:
    """The files that the job has written."""
    ours = [files.spec, files.attempt, *([] if job == "describe" else [files.outcome])]
    return [path for path in files.folder.glob("[!.]*") if path not in ours]


def _restore(job: str, entry: Path, files: TrialFiles, settings: Settings, simulates: bool) -> bool:
    if not entry.is_dir():
        return False
    with contextlib.suppress(OSError):
        os.utime(entry)
    try:
        for path in entry.iterdir():
            shutil.copyfile(path, files.folder / path.name)
        is_damaged = not _is_an_answer(job, files, settings)
        if not is_damaged and (not simulates or simulate_again(files)):
            return True
    except (OSError, ValueError, zipfile.BadZipFile):
        is_damaged = True
    for path in _results(job, files):
        path.unlink()
    if is_damaged:
        shutil.rmtree(entry, ignore_errors=True)
    return False


def _ended(how: str) -> Job:
    return Job(lambda seconds: 0, lambda: None, lambda: None, how)


class PredictionCache:
    def __init__(self, scratch: Path) -> None:
        """Predictions that may not outlast the run go to `scratch`, where they serve only a sweep of the costs."""
        self._scratch = scratch
        self._recording: dict[str, str] = {}  # for each work that is being recorded, its costs

    def job(self, python: Path | None, name: str, spec: Spec, folder: Path, start: Callable[[], Job]) -> Job:
        """A job that has ended already if the cache can answer. Otherwise it is started, and cached as it ends."""
        files, (work, costs) = TrialFiles(folder), _keys(python, name, spec)
        entry = (_folder() if is_cached(spec.settings) else self._scratch) / f"{work}-{costs}"

        def begin() -> Job:
            if is_cached(spec.settings) and _restore(name, entry, files, spec.settings, simulates=False):
                return _ended(KEPT)
            for other in sorted(set(entry.parent.glob(f"{work}-*")) - {entry})[:1]:
                if _restore(name, other, files, spec.settings, simulates=True):
                    return _ended(SIMULATED)
            job = start()
            self._recording[work] = costs

            @functools.cache
            def end() -> None:
                status = job.wait(0)
                # A command waits to be killed after its last step. If it has exited with an error, that is its answer.
                is_whole = not status if spec.settings.command else status is not None
                job.end()
                self._recording.pop(work, None)
                if is_whole and _is_an_answer(name, files, spec.settings):
                    _store(entry, lambda whole: [shutil.copy(path, whole) for path in _results(name, files)])

            return replace(job, end=end)

        is_being_recorded = self._recording.get(work, costs) != costs
        return later(begin, once=lambda: work not in self._recording) if is_being_recorded else begin()
