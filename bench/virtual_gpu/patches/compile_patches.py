"""torch.compile runs down to Triton's source, so its memory is the generated code's. That source is only read."""

import contextlib
import functools
import os
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from virtual_gpu.capture.operators import operands_of, rounded, tf32_products
from virtual_gpu.capture.triton_kernel import TritonKernel
from virtual_gpu.hooks.imports import when_imported
from virtual_gpu.hooks.registry import patch
from virtual_gpu.hooks.watcher import Bystander, OperatorWatcher, tensors_in

if TYPE_CHECKING:
    from virtual_gpu.capture.dispatch import VirtualOperators

_gpus: list["VirtualOperators"] = []  # the last is the one that this process runs on
_AUTOTUNING = ("max_autotune", "max_autotune_gemm")


def adapt_compilers(gpu: "VirtualOperators") -> None:
    """A patch waits until the program compiles, so that results name it only if it was used."""
    _gpus.append(gpu)
    _use_own_caches()
    when_imported("torch._dynamo.eval_frame", _wait_for_a_compile)
    when_imported("triton", _wait_for_a_kernel)


def _use_own_caches() -> None:
    if cache := os.environ.get("VGPU_KERNEL_CACHE"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/inductor/{torch.__version__}"
        os.environ["TRITON_CACHE_DIR"] = f"{cache}/triton"


def _before_first_call(owner: Any, name: str, change: Callable[[], None]) -> None:
    original = getattr(owner, name)

    def first(*args: Any, **kwargs: Any) -> Any:
        if getattr(owner, name) is first:
            setattr(owner, name, original)
        change()
        return original(*args, **kwargs)

    setattr(owner, name, first)


def _wait_for_a_compile() -> None:
    def adapt() -> None:
        virtual_dynamo()
        when_imported("torch._inductor.compile_fx", virtual_inductor)
        when_imported("torch._inductor.constant_folding", virtual_constant_folding)
        when_imported("torch._inductor.fx_passes.pad_mm", virtual_padding_choice)
        when_imported("triton", virtual_triton)

    _before_first_call(sys.modules["torch._dynamo.eval_frame"].OptimizeContext, "__init__", adapt)


def _wait_for_a_kernel() -> None:
    _before_first_call(sys.modules["triton.runtime.jit"].KernelInterface, "__getitem__", virtual_triton)


@patch
def virtual_dynamo() -> None:
    """Dynamo would trace the dispatch mode itself, and guard on there being none. torch 2.1 and later."""
    from torch._dynamo import guards

    dispatch, frames = OperatorWatcher.watch, torch._C._dynamo.eval_frame

    def untraced(*args: Any, **kwargs: Any) -> Any:
        """Hide the function from Dynamo. `torch._dynamo.disable` would add a fifth to every operator's time."""
        tracer = frames.set_eval_frame(None)
        try:
            return dispatch(*args, **kwargs)
        finally:
            frames.set_eval_frame(tracer)

    torch._dynamo.eval_frame.skip_code(untraced.__code__)
    OperatorWatcher.__torch_dispatch__ = type(_gpus[-1]).__torch_dispatch__ = untraced
    build = guards.CheckFunctionManager.__init__

    @functools.wraps(build)
    def under_a_mode(*args: Any, **kwargs: Any) -> None:
        with Bystander():
            build(*args, **kwargs)

    guards.CheckFunctionManager.__init__ = under_a_mode


@patch
def virtual_inductor() -> None:
    """Inductor's Triton kernels could not run, so none is compiled or autotuned. torch 2.1 and later.

    Products stay with cuBLAS under max-autotune, and no remote cache is used.
    """
    from torch._inductor import codecache, config

    def read_only(_: Any, name: str, source: str, *args: Any, **kwargs: Any) -> TritonKernel:
        return TritonKernel(_gpus[-1], name, source, generated="user_autotune" not in source)

    def untuned(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        for option in _AUTOTUNING:
            if wrapper.config.get(option, getattr(config, option)):
                _gpus[-1].guessed.add("max-autotune (compiled as in the default mode)")
                wrapper.config[option] = False
        return compile_graph(wrapper, *args, **kwargs)

    _use_own_caches()  # the program may have named its own since
    sys.modules.get("torch._inductor.async_compile", codecache).AsyncCompile.triton = read_only
    compile_graph, torch._TorchCompileInductorWrapper.__call__ = torch._TorchCompileInductorWrapper.__call__, untuned
    config.compile_threads = 1  # or it would start a pool of processes with nothing to do
    wanted = {"fx_graph_cache": True, "fx_graph_remote_cache": False, "autotune_remote_cache": False}
    for option, value in wanted.items():
        if hasattr(config, option):
            setattr(config, option, value)


@patch
def virtual_constant_folding() -> None:
    """Inductor computes constants on the device with every mode off, and would fold garbage in. torch 2.1 and later."""
    folder = sys.modules["torch._inductor.constant_folding"].ConstantFolder
    run = folder.run

    def with_values(*args: Any, **kwargs: Any) -> Any:
        with _gpus[-1].again():
            return run(*args, **kwargs)

    folder.run = with_values


@patch
def virtual_padding_choice() -> None:
    """Inductor times a product with and without padding, so here the cost model chooses. torch 2.1 and later."""

    def pays(*args: Any, **_: Any) -> bool:
        def hints(sizes: tuple[Any, ...]) -> tuple[int, ...]:
            return tuple(size if isinstance(size, int) else size.node.hint or 1 for size in sizes)

        a, b = rounded(operands_of(tensors_in(args)[:2]), tf32_products)
        return _gpus[-1].model.padding_pays(
            *(t._replace(shape=hints(t.shape), strides=hints(t.strides)) for t in (a, b))
        )

    # It looks an earlier choice up by a key, before it would time anything.
    vars(sys.modules["torch._inductor.fx_passes.pad_mm"]).update(
        should_pad_bench_key=pays, get_cached_should_pad=lambda key: key, is_mm_compute_bound=lambda *_, **__: True
    )


@patch
def virtual_triton() -> None:
    """A `triton.jit` kernel is read and not compiled, and `triton.autotune` times nothing. Triton 2.1 and later."""
    kernel_of = functools.cache(lambda name, source: TritonKernel(_gpus[-1], name, source, generated=False))

    def launch(function: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if not warmup:
            kernel_of(function.__name__, function.src).launch(
                dict(zip(function.arg_names, args, strict=False)) | kwargs
            )
        # Programs size their grids by what a compiled kernel says of itself.
        return types.SimpleNamespace(n_regs=32, n_spills=0, metadata=types.SimpleNamespace(shared=1), _init_handles=int)

    _use_own_caches()
    sys.modules["triton.runtime.jit"].JITFunction.run = launch
    sys.modules["triton.runtime.autotuner"].Autotuner._bench = lambda *_, **__: [0.0, 0.0, 0.0]
    with contextlib.suppress(KeyError):  # before 3.0
        sys.modules["triton.backends"].backends["nvidia"].driver.__init__.__globals__["CudaUtils"] = _DriverUtilities


class _DriverUtilities:
    """Triton's own are a C extension, which it would first compile."""

    def get_device_properties(self, device: int) -> dict[str, int]:
        card, shared = _gpus[-1].model.card, torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": getattr(shared, "shared_memory_per_block_optin", 48 * 1024),
            "max_num_regs": 65536,
            "multiprocessor_count": card.multiprocessors,
            "warpSize": 32,
            "mem_bus_width": 8,  # one byte, twice a cycle, at a rate in kHz that gives the card's bandwidth
            "mem_clock_rate": int(card.memory_gb_s * 1e6 / 2),
        }
