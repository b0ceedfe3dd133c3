"""Patches that let a script save and load checkpoints of any size on the virtual GPU, and count what that takes."""

import contextlib
import ctypes
import functools
import hashlib
import io
import itertools
import json
import os
import pickle
import struct
import sys
import uuid
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from virtual_gpu.capture import values
from virtual_gpu.capture.origins import Origin, origin_of
from virtual_gpu.gpu import VirtualGpu
from virtual_gpu.hooks.imports import when_imported
from virtual_gpu.hooks.registry import patch

_LEAST_LEFT_OUT = 2**20  # bytes. Anything smaller is written, whatever it holds
_MOST_IN_A_BUFFER = 2**26
_IS_ELSEWHERE = b"a checkpoint of the virtual GPU is in "
_MOST_GATHERED = 2**15  # bytes of pickled objects, from all ranks
_gpus: list[VirtualGpu] = []


def adapt_checkpoints(gpu: VirtualGpu) -> None:
    _gpus.append(gpu)
    virtual_large_objects()
    if hasattr(torch.UntypedStorage, "from_file") and hasattr(torch.serialization, "_is_zipfile"):
        virtual_mapped_checkpoints()
    if hasattr(torch._C.PyTorchFileWriter, "write_record_metadata"):
        virtual_sparse_checkpoints()
    when_imported("torch.distributed.checkpoint.default_planner", virtual_partial_checkpoints)
    when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", virtual_whole_optimizer_state)
    when_imported("torch.distributed.optim.zero_redundancy_optimizer", virtual_consolidated_state)
    when_imported("safetensors.torch", virtual_sparse_safetensors)


class _InAFile:
    """Unpickles as the object that it was made from."""

    def __init__(self, pickled: bytes) -> None:
        self._path = Path(os.environ["SHARDBENCH_SITE"], hashlib.sha256(pickled).hexdigest()[:32])
        Path(partial := _scratch_file()).write_bytes(pickled)
        Path(partial).replace(self._path)

    def __reduce__(self) -> Any:
        return _read_object, (str(self._path),)


def _read_object(path: str) -> Any:
    return pickle.loads(Path(path).read_bytes())


@patch
def virtual_large_objects() -> None:
    """A checkpoint's plans are too large for a tensor to have values, so they travel in files. All versions."""
    c10d = torch.distributed.distributed_c10d
    to_tensor = c10d._object_to_tensor

    def to_a_small_tensor(thing: Any, *args: Any, **kwargs: Any) -> Any:
        pickled = pickle.dumps(thing)
        is_large = len(pickled) > max(256, _MOST_GATHERED // torch.distributed.get_world_size())
        return to_tensor(_InAFile(pickled) if is_large else thing, *args, **kwargs)

    c10d._object_to_tensor = to_a_small_tensor


@patch
def virtual_partial_checkpoints() -> None:
    """A distributed checkpoint would lack the other ranks' shards, and leave ours to them. torch 2.0 and later."""
    planner = sys.modules["torch.distributed.checkpoint.default_planner"]
    validate = planner._validate_global_plan
    planner._validate_global_plan = lambda plans, metadata: validate([], type(metadata)({}))
    planner.dedup_save_plans = lambda plans, *_, **__: [plans[0], *(replace(plan, items=[]) for plan in plans[1:])]


@patch
def virtual_whole_optimizer_state() -> None:
    """FSDP would miss the state of parameters that only ranks which do not run hold. torch 2.1 and later."""
    fsdp: Any = sys.modules["torch.distributed.fsdp.fully_sharded_data_parallel"]
    if gather := getattr(fsdp, "_optim_state_dict", None):

        def with_every_parameter(*args: Any, **kwargs: Any) -> Any:
            if (optimizer := kwargs.get("optim")) and (saved := kwargs.get("optim_state_dict")):
                pairs = zip(optimizer.param_groups, saved["param_groups"], strict=False)
                keyed = (pair for own, keys in pairs for pair in zip(keys["params"], own["params"], strict=False))
                elsewhere: dict[Any, Any] = {
                    key: {} for key, parameter in keyed if parameter.requires_grad and not parameter.numel()
                }
                kwargs["optim_state_dict"] = saved | {"state": elsewhere | saved["state"]}
            return gather(*args, **kwargs)

        fsdp._optim_state_dict = with_every_parameter


@patch
def virtual_consolidated_state() -> None:
    """ZeroRedundancyOptimizer would unpickle each rank's state, from ranks that do not run. All versions.

    So the receiver makes that state on its host, like its own. The largest share passes through every GPU.
    """

    def consolidate(zero: Any, to: int = 0) -> None:
        zero._sync_param_groups(zero.param_groups, zero.optim.param_groups)
        torch.distributed.barrier(zero.process_group)
        own: dict[str, Any] = next(iter(zero.optim.state.values()), {})
        shares = [[group["params"] for group in groups] for groups in zero._partition_parameters()]

        def state_of(groups: list[list[torch.Tensor]]) -> dict[str, Any]:
            numbers, parameters = itertools.count(), itertools.chain(*groups)
            state = {number: _like(own, parameter) for number, parameter in enumerate(parameters) if own}
            return {"state": state, "param_groups": [{"params": [next(numbers) for _ in each]} for each in groups]}

        moments = sum(torch.is_tensor(value) and value.dim() > 0 for value in own.values())
        largest = max(sum(each.nbytes for each in itertools.chain(*groups)) for groups in shares)
        torch.empty(2 * moments * largest, dtype=torch.uint8, device=zero._default_device)  # pickled, and loaded
        zero._all_state_dicts = list(map(state_of, shares)) if zero.rank == to else []

    library = sys.modules["torch.distributed.optim.zero_redundancy_optimizer"]
    library.ZeroRedundancyOptimizer.consolidate_state_dict = consolidate


def _like(state: dict[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
    """One parameter's optimizer state, on the host, in the shape of another parameter."""
    return {
        name: torch.empty(parameter.shape, dtype=value.dtype, device="cpu")
        if torch.is_tensor(value) and value.dim()
        else value
        for name, value in state.items()
    }


@patch
def virtual_mapped_checkpoints() -> None:
    """`torch.load` would read all of a checkpoint into the host's memory, so it maps the file. torch 2.1 and later.

    What it would have read still counts as the host's.
    """
    load: Callable[..., Any] = torch.load
    if "mmap" not in getattr(load, "__wrapped__", load).__code__.co_varnames:
        return

    @functools.wraps(load)
    def load_mapped(f: Any, *args: Any, **kwargs: Any) -> Any:
        is_read, f = not kwargs.get("mmap"), _whole_checkpoint(f)
        if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            f, kwargs = os.fspath(f), kwargs | {"mmap": True}
        loaded = load(f, *args, **kwargs)
        leaves = tree_flatten(loaded.state_dict() if isinstance(loaded, torch.nn.Module) else loaded)[0]
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.device.type == "cpu"]
        _gpus[-1].count_on_the_host(tensors if is_read else [])
        return loaded

    torch.load = load_mapped


class _SparseWriter:
    """Leaves a hole in a checkpoint for each large storage whose values were never computed."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        is_large = isinstance(data, torch.UntypedStorage) and size >= _LEAST_LEFT_OUT
        if is_large and origin_of([torch.empty(0, dtype=torch.uint8, device="cpu").set_(data)]) >= Origin.UNWRITTEN:
            self._writer.write_record_metadata(name, size)
        else:
            self._writer.write_record(name, data, size)


def _scratch_file() -> str:
    return f"{os.environ['SHARDBENCH_SITE']}/{uuid.uuid4().hex}"


def _move_into(buffer: io.BytesIO, file: Path) -> None:
    """A buffer can have no holes, so for a large checkpoint it gets only the file's name. Lightning saves this way."""
    if (size := file.stat().st_size) < _MOST_IN_A_BUFFER:
        buffer.write(file.read_bytes())
        file.unlink()
    else:
        buffer.write(_IS_ELSEWHERE + os.fsencode(file) + b"\n")
        torch.empty(size, dtype=torch.uint8, device="cpu")  # which counts the buffer as the host's


def _whole_checkpoint(source: Any) -> Any:
    """The file that `_move_into` has named in a checkpoint's place, or else `source` itself."""
    with Path(source).open("rb") if isinstance(source, str | os.PathLike) else contextlib.nullcontext(source) as file:
        start = file.tell()
        if file.read(len(_IS_ELSEWHERE)) == _IS_ELSEWHERE:
            return os.fsdecode(file.readline().rstrip())
        file.seek(start)
    return source


@patch
def virtual_sparse_checkpoints() -> None:
    """`torch.save` would take minutes to write a large model's zeros. torch 2.5 and later."""
    open_writer = torch.serialization._open_zipfile_writer

    @contextlib.contextmanager
    def open_sparsely(target: Any) -> Iterator[Any]:
        if type(target).__name__ == "NoCloseWriter":  # a distributed checkpoint's, which hides that its file can seek
            target = target.raw
        can_seek = isinstance(target, str | os.PathLike) or getattr(target, "seekable", bool)()
        file = _scratch_file() if isinstance(target, io.BytesIO) else target
        with open_writer(file) as writer:
            yield _SparseWriter(writer) if can_seek else writer
        if file is not target:
            _move_into(target, Path(file))

    torch.serialization._open_zipfile_writer = open_sparsely


@patch
def virtual_sparse_safetensors() -> None:
    """safetensors would likewise write every zero, and before 0.7 copy them all in memory first. All versions."""
    library: Any = sys.modules["safetensors.torch"]
    save_file, type_names = library.save_file, {dtype: name for name, dtype in library._TYPES.items()}

    @functools.wraps(save_file)
    def save_sparsely(tensors: dict[str, Any], filename: Any, metadata: dict[str, str] | None = None) -> None:
        is_usual = all(torch.is_tensor(t) and t.dtype in type_names and t.is_contiguous() for t in tensors.values())
        if not is_usual or sum(t.numel() * t.element_size() for t in tensors.values()) < _LEAST_LEFT_OUT:
            save_file(tensors, filename, metadata)
            return
        on_host = {
            name: tensors[name].cpu() for name in sorted(tensors, key=lambda name: -tensors[name].element_size())
        }
        header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
        end = 0
        for name, tensor in on_host.items():
            start, end = end, end + tensor.numel() * tensor.element_size()
            header[name] = {"dtype": type_names[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with Path(filename).open("wb") as file:
            data_start = file.write(struct.pack("<Q", len(text)) + text)
            for name, tensor in on_host.items():
                start, stop = header[name]["data_offsets"]
                if stop > start and not values.is_unknown([tensor]):
                    file.seek(data_start + start)
                    file.write(ctypes.string_at(tensor.data_ptr(), stop - start))
            file.truncate(data_start + end)

    library.save_file = save_sparsely
