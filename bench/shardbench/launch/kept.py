"""Predictions that are kept from one run to the next, each under all that it depends on."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from shardbench.launch.launcher import Job
from shardbench.schema.declare import AUTO
from shardbench.schema.environments import ENVIRONMENTS
from shardbench.schema.facts import Stack
from shardbench.schema.json_files import RecordReader, read_json, to_json, write_json
from shardbench.schema.paths import PACKAGE, cache_dir
from shardbench.schema.records import KEPT
from shardbench.schema.settings import Settings
from shardbench.schema.spec import Spec, TrialFiles

_MOST_BYTES = 2**30
_READ_BY_LIBRARIES = re.compile(
    r"(VGPU|(PY)?TORCH\w*|NCCL|CUDA(?!_VISIBLE)|CUBLAS(LT)?|CUDNN|TRITON|FSDP|DS|BNB|TRANSFORMERS|ACCELERATE|PEFT)_"
    r"|DISABLE_ADDMM|PYTHONOPTIMIZE"
)
_WRITTEN_BY = {"train": "rank0.*", "describe": "outcome.json"}


def is_kept(settings: Settings) -> bool:
    """A user's script, or a package in a user's own environment, may have changed unseen."""
    wanted = os.environ.get("SHARDBENCH_KEEP_PREDICTIONS") != "0"
    return wanted and settings.virtual and not settings.command and settings.env in ENVIRONMENTS


@functools.cache
def _software(python: Path) -> str:
    """Our own source, and the name and version of each package."""
    ours = (path for name in ("shardbench", "virtual_gpu") for path in sorted(PACKAGE.with_name(name).rglob("*.*")))
    source = b"".join(path.read_bytes() for path in ours if path.suffix in (".py", ".c", ".h", ".cpp"))
    packages = sorted(map(str, python.parent.parent.glob("lib/python*/site-packages/*.dist-info")))
    return hashlib.sha256(source + repr(packages).encode()).hexdigest()


def _entry(python: Path, *question: object) -> Path:
    variables = sorted(pair for pair in os.environ.items() if _READ_BY_LIBRARIES.match(pair[0]))
    digest = hashlib.sha256(to_json([_software(python), variables, *question]).encode())
    return cache_dir() / "predictions" / digest.hexdigest()[:32]


def _contents(spec: Spec) -> list[object]:
    """What it tells the worker, with its files' contents or dates in place of their names."""
    folders = map(Path, filter(None, (spec.model_dir, spec.tokenizer_dir)))
    files = (path for folder in folders for path in sorted(folder.iterdir()) if path.is_file())
    dates = [(path.name, path.stat().st_mtime_ns, path.stat().st_size) for path in files]
    rows = spec.data_file and hashlib.sha256(Path(spec.data_file).read_bytes()).hexdigest()
    settings = replace(spec.settings, train_tokens=AUTO, price_per_gpu_hour=AUTO)  # which only the report uses
    return [replace(spec, settings=settings, data_file=rows), dates]


def _keep(entry: Path, write: Callable[[Path], object]) -> None:
    """It appears whole or not at all. A cache that cannot be written costs only time."""
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as partial:
            (whole := Path(partial, "entry")).mkdir()
            write(whole)
            whole.rename(entry)


def forget_the_oldest() -> None:
    entries, held = [], 0
    for entry in (cache_dir() / "predictions").glob("*"):
        with contextlib.suppress(OSError):  # another run may be removing it
            entries.append((entry.stat().st_mtime, sum(path.stat().st_size for path in entry.iterdir()), entry))
    for _, size, entry in sorted(entries, reverse=True):
        held += size
        if held > _MOST_BYTES:
            shutil.rmtree(entry, ignore_errors=True)


def kept_stack(python: Path, question: object, ask: Callable[[], Stack]) -> Stack:
    entry = _entry(python, "stack", question)
    with contextlib.suppress(OSError, ValueError):
        return Stack(**read_json(entry / "stack.json"))
    stack = ask()
    if not stack.missing_engines:  # an import may have failed for want of memory
        _keep(entry, lambda folder: write_json(folder / "stack.json", stack))
    return stack


def _is_an_answer(name: str, files: TrialFiles) -> bool:
    """Any other ending may be this machine's doing."""
    if name == "describe":
        return files.outcome.exists() and "facts" in read_json(files.outcome)
    records = RecordReader(files.records(0)).read()
    return any(record["event"] == "finished" or record.get("out_of_memory") == "device" for record in records)


def _restore(name: str, entry: Path, files: TrialFiles) -> bool:
    if not entry.is_dir():
        return False
    with contextlib.suppress(OSError):
        os.utime(entry)
    with contextlib.suppress(OSError, ValueError):
        for path in entry.iterdir():
            shutil.copyfile(path, files.folder / path.name)
        if _is_an_answer(name, files):
            return True
    for path in files.folder.glob(_WRITTEN_BY[name]):
        path.unlink()
    shutil.rmtree(entry, ignore_errors=True)  # it is damaged
    return False


def kept_job(python: Path, name: str, spec: Spec, folder: Path, start: Callable[[], Job]) -> Job:
    """One that has ended already if its files were kept. Otherwise it is started, and they are kept as it ends."""
    entry, files = _entry(python, name, *_contents(spec)), TrialFiles(folder)
    if _restore(name, entry, files):
        return Job(lambda seconds: 0, lambda: None, lambda: None, KEPT)
    job = start()

    @functools.cache
    def end() -> None:
        exited = job.wait(0) is not None
        job.end()
        if exited and _is_an_answer(name, files):
            _keep(entry, lambda whole: [shutil.copy(path, whole) for path in folder.glob(_WRITTEN_BY[name])])

    return replace(job, end=end)
