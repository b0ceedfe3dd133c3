"""Wraps the programs on PATH that can change something on another machine, so that they only download."""

import os
import re
import shlex
import shutil
import stat
import sys
from collections.abc import Callable
from pathlib import Path

from virtual_gpu.isolation import connections
from virtual_gpu.isolation.network import blocked_host
from virtual_gpu.isolation.notes import TO_ALLOW, tell_the_controller
from virtual_gpu.isolation.servers import is_allowed

_SKIPPED = 3
_WRAPPER = f"""{{judge}} "$@"
case $? in 0) {connections.CHECKED}=1 exec {{program}} "$@";; {_SKIPPED}) exit 0;; esac
exit 1"""
_JUDGE = "import sys; sys.path.append(sys.argv.pop(1)); from {module} import judge; sys.exit(judge(*sys.argv[1:]))"
_LAUNCHERS = ("srun", "sbatch", "pdsh", "mpirun", "mpiexec")
_ABOUT_ITSELF = {"--version", "--help", "-V"}
_REMOTE = re.compile(r"(?!-|file:)[^/=\s]*:")  # a URL, host:path or remote:path
_COPIES = {"cp", "copy", "copyto", "sync", "rsync"}
_READS = re.compile(
    r"(get|list|head|describe|download|show|print|inspect|ls)([-\w]*)|cat|du|stat|hash|size|exists|presign|pull"
    r"|ps|images|info|logs|version|help|auth|login|config|configure"
)
_READS_OVER_SSH = re.compile(
    r"(git-upload-\w+|git-lfs-\w+ \S+ download|rsync --server --sender|cat|ls)( [^;&|<>`$\n]*)?"
)
_CURL_FLAGS = "-[#46LNfgiksSv]*"  # which take no value, and so may come first in a word such as -sSd


def _operands(words: list[str], options_with_values: str) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if word[:1] != "-" and not re.fullmatch(options_with_values, before)]


def _copies_out(words: list[str]) -> bool:
    """A copy is a download if a local path follows its last remote one."""
    words = [word for before, word in zip(["", *words], words, strict=False) if not before.startswith("--endpoint")]
    places = [place for place, word in enumerate(words) if _REMOTE.match(word)]
    if not places:
        return False
    following = words[places[-1] + 1 :]
    while following[:1] in (["--recursive"], ["-r"]):
        del following[0]
    return not following or bool(re.match(r"-.", following[0])) or "--remove-source-files" in words


def _cloud_writes(words: list[str], copies: set[str] = _COPIES) -> bool:
    """These tools have too many verbs to list, so any call without one that is known to read is taken to write."""
    verb = next((word for word in words if word in copies or _READS.fullmatch(word)), None)
    return _copies_out(words) if verb in copies else verb is None


def _docker_writes(words: list[str]) -> bool:
    return not any(map(_READS.fullmatch, [word for word in words if word not in ("image", "container")][:1]))


def _git_writes(words: list[str]) -> bool:
    verbs = [word for word in _operands(words, "-[Cc]|--git-dir|--work-tree") if word not in ("lfs", "subtree")]
    return verbs[:1] in (["push"], ["send-email"])


def _ssh_writes(words: list[str]) -> bool:
    operands = _operands(words, "-[BbcDEeFIiJLlmOoPpQRSWw]")
    if not operands or "-G" in words or is_allowed(operands[0].rpartition("@")[2]):
        return False
    return not _READS_OVER_SSH.fullmatch(" ".join(words[words.index(operands[0]) + 1 :]))


def _request_writes(words: list[str], method_option: str, body_option: str) -> bool:
    named = re.search(rf"(?:^|\0)(?:{method_option})[\0=]?(\w+)", "\0".join(words))
    has_body = any(re.match(body_option, word) for word in words) and not {"-G", "--get"} & set(words)
    method = named[1] if named else "POST" if has_body else "GET"
    urls = [word for word in words if re.match(r"\w+://", word)]
    return any(blocked_host(method, url) for url in urls) if urls else method not in ("GET", "HEAD")


_WRITES: dict[str, Callable[[list[str]], bool]] = {
    **dict.fromkeys(_LAUNCHERS, lambda words: True),
    **dict.fromkeys(("aws", "s5cmd", "s3cmd", "gsutil", "gcloud", "azcopy", "rclone"), _cloud_writes),
    **dict.fromkeys(("scp", "rsync"), _copies_out),
    "az": lambda words: _cloud_writes(words, copies=set()),  # whose copies name their target by options
    "docker": _docker_writes,
    "git": _git_writes,
    "ssh": _ssh_writes,
    "curl": lambda words: _request_writes(
        words, f"{_CURL_FLAGS}X|--request", f"{_CURL_FLAGS}[dFT]|--(data|form|json|upload-file)"
    ),
    "wget": lambda words: _request_writes(words, "--method", "--post-"),
}


def _judge_of(module: str, *words: str) -> str:
    """A shell command that calls that module's `judge`."""
    return shlex.join([sys.executable, "-ISBc", _JUDGE.format(module=module), str(Path(__file__).parents[2]), *words])


def wrap_programs(path: str, folder: Path) -> str:
    """Put a wrapper in `folder` for each of those programs that is on `path`, and return the PATH that has them."""
    scripts = {"may-connect": f'exec {_judge_of(connections.__name__)} "$@"'}  # for overlay/connections.c
    for name in _WRITES:
        if program := shutil.which(name, path=path):
            quoted = shlex.quote(str(Path(program).absolute()))
            scripts[name] = _WRAPPER.format(judge=_judge_of(__name__, name), program=quoted)
    folder.mkdir()
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{path}"


def judge(name: str, *words: str) -> int:
    """The wrapper's instruction: 0 to run the program, _SKIPPED to seem to succeed, and 1 to fail."""
    if (len(words) == 1 and words[0] in _ABOUT_ITSELF) or not _WRITES[name](list(words)):
        return 0
    tell_the_controller(name)
    if name in _LAUNCHERS or name == "docker":  # a job cannot go on without the work that these start
        advice = "To predict, give the number of nodes to torchrun, accelerate, deepspeed or colossalai."
        reason = f"{name} is blocked, since the processes that it starts could change your files."
        print(reason, *[advice] * (name != "docker"), "To measure with it, add write_files=true.", file=sys.stderr)
        return 1
    print(f"{name} was skipped, since it may change something on another machine: {TO_ALLOW}.", file=sys.stderr)
    if {"-", "@-"} & set(words) and stat.S_ISFIFO(os.fstat(0).st_mode):
        while os.read(0, 2**20):  # or the program that writes to the pipe would die of SIGPIPE
            pass
    return _SKIPPED
