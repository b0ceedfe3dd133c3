"""Reads an allocation's Python stack: whose line made it, and whether an engine did."""

import functools
import os
import re
import sys
import sysconfig
from pathlib import Path
from types import FrameType
from typing import Literal

import torch

import virtual_gpu
from shardbench.schema.commands import GENERATED_FILE

Frame = tuple[str, int, str]  # file, line, function
Stack = tuple[Frame, ...]  # innermost first

_OURS, _VIRTUAL, _TORCH = f"{Path(__file__).parents[2]}/", f"{virtual_gpu.__path__[0]}/", f"{torch.__path__[0]}/"
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_MACHINERY = re.compile(rf"/(colossalai|deepspeed|triton)/|{GENERATED_FILE}|^<(?!stdin)")
_WATCHING = re.compile(r"/worker/(record/|memory/|script/|patches/(\w+_hooks|module_calls|virtual_))")
_SHARDING = re.compile(r"/torch/distributed/(_composable/)?fsdp/|/(deepspeed/runtime|colossalai)/zero/(?!linear)")
_REPLICATING = re.compile(r"/torch/nn/parallel/|/torch/distributed/distributed_c10d")
_CASTS_OF_ACTIVATIONS = ("_cast_forward_inputs", "_cast_fp_tensor")  # FSDP's and FSDP2's
_COMPUTING = re.compile(rf"/torch/(nn/functional|nn/modules/(?!module\.py)|optim/)|{GENERATED_FILE}")


@functools.cache
def author(file: str) -> Literal["user", "library", "loop", "machinery"]:
    """Who wrote a file. A model's code is a user's or a library's, and torch and the engines are machinery."""
    if file.startswith(_OURS):
        return "machinery" if _WATCHING.search(file) else "loop"
    if file.startswith((_VIRTUAL, _TORCH)) or (_MACHINERY.search(file) and not _in_working_folder(file)):
        return "machinery"
    if _INSTALLED.match(file):
        return "library"
    return "machinery" if file.startswith(sysconfig.get_path("stdlib")) else "user"


def _in_working_folder(file: str) -> bool:
    """Whether a file is in the user's project, even if its folder is named after an engine, as examples' often are."""
    return not re.search(GENERATED_FILE, file) and not _INSTALLED.match(file) and file.startswith(f"{Path.cwd()}/")


def current_stack() -> Stack:
    """The caller's stack. No frame's locals are read, since that would keep their tensors alive."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(frames)


@functools.cache
def short_path(file: str) -> str:
    if file.startswith(_OURS):
        return f"shardbench/{file.removeprefix(_OURS)}"
    if installed := _INSTALLED.match(file):
        return file[installed.end() :]
    relative = os.path.relpath(file)
    return "/".join(Path(file).parts[-2:]) if relative.startswith("..") else relative


def where(stack: Stack) -> str | None:
    """The innermost line of the user's or the model's, or failing that of our own loop."""
    for authors in (("user", "library"), ("loop",)):
        for file, line, _ in stack:
            if author(file) in authors:
                return f"{short_path(file)}:{line}"
    return None


def engine_frames(stack: Stack) -> list[Frame]:
    """The frames of an engine that allocated for itself, and not by calling the model or the optimizer."""
    found = []
    for frame in stack:
        if frame[2] in _CASTS_OF_ACTIVATIONS:
            return []
        if author(frame[0]) != "machinery" or _COMPUTING.search(frame[0]):
            break
        if _SHARDING.search(frame[0]) or _REPLICATING.search(frame[0]):
            found.append(frame)
    return found


def is_sharding(stack: Stack) -> bool:
    return any(_SHARDING.search(file) for file, _, _ in stack)


def calls(stack: Stack, *functions: str) -> bool:
    return any(function in functions for _, _, function in stack)
