"""What torch needs for its kernels to be followed."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from virtual_gpu.hooks.imports import when_imported
from virtual_gpu.hooks.registry import patch
from virtual_gpu.hooks.watcher import Bystander, OperatorWatcher, is_tracing


def adapt_device() -> None:
    virtual_cpu_profiler()
    when_imported("torch.cuda._graph_annotations", virtual_no_graph_annotations)
    if hasattr(torch, "uint64") and _unsigned_overflows():
        virtual_unsigned_item()
    when_imported("torch._higher_order_ops.utils", virtual_higher_order_operators)


def kernel_architecture(gpu_architecture: int) -> int | None:
    """The build of torch's kernels that the driver would load on this GPU, or None if there is none.

    Machine code runs on later GPUs of its own generation, and PTX on all later ones. Call it only once CUDA starts:
    after torch has listed its builds, no forked child can use CUDA.
    """
    flags = [flag.partition("_") for flag in (torch._C._cuda_getArchFlags() or "").split()]
    builds = [(kind, int(number.rstrip("af"))) for kind, _, number in flags]
    machine_code = [built for kind, built in builds if kind == "sm" and built // 10 == gpu_architecture // 10]
    ptx = [built for kind, built in builds if kind == "compute"]
    return max((built for built in machine_code + ptx if built <= gpu_architecture), default=None)


def _unsigned_overflows() -> bool:
    try:
        with Bystander():
            torch.tensor(-1, device="cpu").view(torch.uint64).item()
    except RuntimeError:
        return True
    return False


@patch
def virtual_unsigned_item() -> None:
    """A dispatch mode cannot return a number from 2**63 up, such as a seed, so it is read signed. torch 2.3 to 2.6."""
    item = torch.Tensor.item

    def unsigned(tensor: torch.Tensor) -> Any:
        return item(tensor.view(torch.int64)) % 2**64 if tensor.dtype == torch.uint64 else item(tensor)

    torch.Tensor.item = unsigned


@patch
def virtual_cpu_profiler() -> None:
    """CUPTI crashes without a driver, so torch's profiler records the host alone. All versions."""
    profiler: Any = torch.autograd.profiler

    def on_the_host(start: Callable[..., Any]) -> Callable[..., Any]:
        only_cpu = {profiler.ProfilerActivity.CPU}
        return lambda config, activities, *args, **kwargs: start(config, only_cpu, *args, **kwargs)

    for name in ("_prepare_profiler", "_enable_profiler"):
        setattr(profiler, name, on_the_host(getattr(profiler, name)))


@patch
def virtual_no_graph_annotations() -> None:
    """Naming a graph's kernels for a profiler needs cuda-python, whose own runtime we cannot replace. torch 2.16."""
    vars(sys.modules["torch.cuda._graph_annotations"])["_tools_id_available"] = False  # as on an older driver


def _call_under(mode: OperatorWatcher, function: Any, *args: Any, **kwargs: Any) -> Any:
    with mode.again():
        return function(*args, **kwargs)


def _look_inside(operator: Any, mode: OperatorWatcher, *args: Any, **kwargs: Any) -> Any:
    if is_tracing():
        return operator(*args, **kwargs)
    kernel = operator.py_kernels[torch._ops.resolve_key(operator, torch._C.DispatchKey.CUDA)]
    if "_get_current_dispatch_mode" not in kernel.__code__.co_names:
        return _call_under(mode, kernel, *args, **kwargs)
    # Control flow insists that no mode is on, and does all its work in the functions that it is given.
    return operator(*(functools.partial(_call_under, mode, arg) if callable(arg) else arg for arg in args), **kwargs)


@patch
def virtual_higher_order_operators() -> None:
    """`cond`, flex attention and their like refuse a dispatch mode that has no rule for them. torch 2.2 and later."""
    dispatch = torch._ops.HigherOrderOperator.dispatch

    def with_a_rule(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        mode = torch.utils._python_dispatch._get_current_dispatch_mode()
        if isinstance(mode, OperatorWatcher):
            rules = vars(operator).get("python_key_table", vars(operator).get("python_key_mode_table"))
            rules.setdefault(type(mode), functools.partial(_look_inside, operator))
        return dispatch(operator, *args, **kwargs)

    torch._ops.HigherOrderOperator.dispatch = with_a_rule
