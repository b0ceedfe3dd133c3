"""Compiles a C or C++ library once, into a cache."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from virtual_gpu import CannotPredict

_FLAGS = ["-fPIC", "-shared", "-pthread", "-Wall", "-Wextra", "-Wno-unused-parameter"]


class Language(NamedTuple):
    name: str
    suffix: str
    variable: str  # that names another compiler
    compiler: str
    flags: tuple[str, ...]


C = Language("C", ".c", "CC", "cc", ("-std=gnu11", "-O2", "-Werror", "-D_GNU_SOURCE", "-ldl"))


def compiled(
    names: Sequence[str], files: Mapping[str, str], cache: Path, includes: Sequence[Path] = (), language: Language = C
) -> Path:
    """The folder that holds the library under each of its `names`. `files` are its sources and headers, by name."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise CannotPredict("the virtual GPU works on Linux x86_64 only")
    built = cache / hashlib.sha256(repr((names, files, _FLAGS, language)).encode()).hexdigest()[:12]
    if built.exists():
        return built

    compiler = shutil.which(os.environ.get(language.variable, language.compiler))
    if compiler is None:
        cure = f"install gcc or clang, or name one in {language.variable}"
        raise CannotPredict(f"the virtual GPU needs a {language.name} compiler: {cure}")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as name:
        scratch = Path(name)
        (scratch / "lib").mkdir()
        for file, text in files.items():
            (scratch / file).parent.mkdir(exist_ok=True)
            (scratch / file).write_text(text, encoding="utf-8")
        command = [compiler, *_FLAGS, *(f"-isystem{folder}" for folder in (*includes, scratch))]
        command += [*(str(scratch / file) for file in files if file.endswith(language.suffix)), *language.flags]
        command += [f"-Wl,-soname,{names[0]}", "-o", str(scratch / "lib" / names[0])]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            error = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())
            raise CannotPredict(f"the virtual GPU did not compile with {compiler}: {error}")
        for alias in names[1:]:
            (scratch / "lib" / alias).symlink_to(names[0])
        try:
            (scratch / "lib").rename(built)
        except OSError:
            if not built.exists():  # otherwise another run has just built the same
                raise
    return built


def sources_in(folder: Path) -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.[ch]"))}
