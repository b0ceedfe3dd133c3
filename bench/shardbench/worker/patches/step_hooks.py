"""Hooks that tell the observer of a script's model calls, backward passes and optimizer steps.

Each wrapper only tells a listener, and then does what it did before. A real run has only these and job_hooks.py's.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

import virtual_gpu
from shardbench.worker.patches.module_calls import observed_call
from virtual_gpu.hooks.imports import when_imported
from virtual_gpu.hooks.registry import patch

Around = contextlib.AbstractContextManager[Any]
_TRACED_THROUGH = "module_calls.py", "variables.py"  # their wrappers are called from compiled code
_OF_ANY_ACCELERATOR = "_accelerator_getDeviceStats", "_accelerator_resetPeakStats"


class Listener(Protocol):
    sees_every_module: bool
    """While it is false, a module's call goes straight through."""

    def call(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
    def backward(self, losses: Any) -> Around: ...
    def scaling(self, loss: Any, weight: float) -> Around: ...
    def built(self, optimizer: torch.optim.Optimizer) -> None: ...
    def stepping(self, owner: Any, stepper: Any) -> Around: ...
    def failed(self, error: BaseException) -> None: ...


_listeners: list[Listener] = []
_peak_sharers: list[tuple[Callable[[dict[str, Any]], dict[str, Any]], Callable[[], None]]] = []


def listen(listener: Listener) -> None:
    _listeners.append(listener)
    observed_torch()
    when_imported("torch._dynamo", observed_under_compile)
    when_imported("deepspeed.runtime.engine", observed_deepspeed)
    when_imported("colossalai.interface.optimizer", observed_colossalai)


def share_peaks(shown: Callable[[dict[str, Any]], dict[str, Any]], before_reset: Callable[[], None]) -> None:
    _peak_sharers.append((shown, before_reset))
    observed_peaks()


def wrap(owner: Any, name: str, around: Callable[..., Around]) -> None:
    """Run every call of `owner.name` inside the context that `around` returns for the call's arguments."""
    if not getattr(original := getattr(owner, name), "_observed", False):
        setattr(owner, name, wrapper := _wrapped(original, around))
        vars(wrapper)["_observed"] = True


def _wrapped(original: Callable[..., Any], around: Callable[..., Around]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with around(*args, **kwargs):
            return original(*args, **kwargs)

    return wrapper


def after(owner: type, name: str, then: Callable[[Any], None]) -> None:
    """Call `then` with the instance whenever the method `owner.name` has returned."""

    @contextlib.contextmanager
    def around(instance: Any, /, *_: Any, **__: Any) -> Any:
        yield
        then(instance)

    setattr(owner, name, _wrapped(getattr(owner, name), around))


def _stepping(owner: Any, /, *_: Any, **__: Any) -> Around:
    return _listeners[0].stepping(owner, owner)


def _scaling(owner: Any, loss: Any = None, /, *_: Any, **named: Any) -> Around:
    return _listeners[0].scaling(named.get("loss", named.get("outputs", loss)), 1)


@patch
def observed_torch() -> None:
    """Steps are found at the optimizer, and phases at the model and at autograd. All versions."""
    (listener,) = _listeners

    def watch_optimizer(optimizer: torch.optim.Optimizer) -> None:
        wrap(type(optimizer), "step", _stepping)
        listener.built(optimizer)

    def watch_scaler(scaler: Any) -> None:
        wrap(type(scaler), "step", lambda owner, optimizer, *_, **__: listener.stepping(owner, optimizer))
        wrap(type(scaler), "scale", _scaling)

    nn.Module.__call__ = observed_call(nn.Module.__call__, listener)
    wrap(torch.autograd, "backward", lambda tensors=None, *_, **__: listener.backward(tensors))
    after(torch.optim.Optimizer, "__init__", watch_optimizer)
    after(getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler, "__init__", watch_scaler)

    @contextlib.contextmanager
    def reporting() -> Any:
        try:
            yield
        except Exception as error:
            listener.failed(error)
            raise

    def run_spawned(fn: Callable[..., Any], *args: Any) -> Any:  # torch catches a spawned rank's error itself
        return run(reporting()(fn), *args)

    spawn = sys.modules["torch.multiprocessing.spawn"]
    run = spawn._wrap
    spawn._wrap = functools.wraps(run)(run_spawned)


@patch
def observed_peaks() -> None:
    """The recorder resets the allocator's peaks, and a script may too. Each must keep its own. All versions."""
    ((shown, before_reset),) = _peak_sharers

    def resetting(*_: Any) -> Around:
        before_reset()
        return contextlib.nullcontext()

    def reading(read: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
        return lambda *args: shown(read(*args))

    for read, reset in ("_cuda_memoryStats", "_cuda_resetPeakMemoryStats"), _OF_ANY_ACCELERATOR:
        if hasattr(torch._C, read):
            setattr(torch._C, read, reading(getattr(torch._C, read)))
            wrap(torch._C, reset, resetting)


@patch
def observed_under_compile() -> None:
    """torch.compile must not compile the observer, nor break a graph at a wrapper. torch 2.0 and later."""
    rules = sys.modules.get("torch._dynamo.trace_rules") or sys.modules["torch._dynamo.skipfiles"]
    worker = Path(__file__).parents[1]
    ours = (path for folder in ("patches", "record", "memory", "script") for path in (worker / folder).rglob("*.py"))
    rules.SKIP_DIRS += [f"{virtual_gpu.__path__[0]}/{folder}/" for folder in ("capture", "native", "ranks")]
    rules.SKIP_DIRS += [str(path) for path in ours if path.name not in _TRACED_THROUGH]
    rules._recompile_re()
    sys.modules["torch._dynamo.eval_frame"].skip_code(
        observed_call(print, None).__code__
    )  # inlined, but never a graph's root


@patch
def observed_deepspeed() -> None:
    """DeepSpeed's engine scales the loss, and steps its optimizer once for each group, or not at all. All versions."""
    engine = sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine

    def scaling(owner: Any, loss: Any, *_: Any, scale_wrt_gas: bool = True, **__: Any) -> Around:
        return _listeners[0].scaling(loss, 1 / owner.gradient_accumulation_steps() if scale_wrt_gas else 1)

    wrap(engine, "backward", scaling)
    wrap(engine, "_take_model_step", _stepping)


@patch
def observed_colossalai() -> None:
    """ColossalAI's wrappers scale the loss, and skip the optimizer's step after an overflow. All versions."""

    def watch(wrapper: Any) -> None:
        wrap(type(wrapper), "step", _stepping)
        wrap(type(wrapper), "backward", _scaling)

    after(sys.modules["colossalai.interface.optimizer"].OptimizerWrapper, "__init__", watch)
