"""Patches that the engines need on the virtual GPU. None is used on a real one."""

import dataclasses
import functools
import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardbench.schema.engines import ENGINES
from shardbench.schema.json_files import read_json, write_json
from shardbench.schema.settings import Settings
from shardbench.worker import adam_kernels
from virtual_gpu import CannotPredict
from virtual_gpu.gpu import VirtualGpu
from virtual_gpu.hooks.imports import when_imported
from virtual_gpu.hooks.registry import patch
from virtual_gpu.hooks.watcher import tensors_in

_SHARDING_RULES = "torch.distributed.tensor._sharding_prop"
_COLOSSALAI_NORMS = "colossalai.shardformer.layer.normalization"
_gpus: list[VirtualGpu] = []  # the one that this process runs on


def adapt_engine(settings: Settings, gpu: VirtualGpu) -> None:
    _gpus.append(gpu)
    if settings.engine == "gemini":
        virtual_chunk_order()
        virtual_remembered_chunk_search()
    if settings.precision == "fp8":
        torch.compile(lambda: None)  # which adapts the compiler. ColossalAI wrapped its fp8 kernels at its import
    if settings.engine == "fsdp2":
        _wait_for_dtensor()
    if ENGINES[settings.engine].package != "torch" and settings.optimizer_kernel == "auto":
        virtual_adam_kernels()


def adapt_engines_when_imported(gpu: VirtualGpu) -> None:
    """Patch each engine as it is imported, since a user's script may use any of them."""
    _gpus.append(gpu)
    when_imported("colossalai.zero.gemini", virtual_chunk_order)
    when_imported("colossalai.zero.gemini", virtual_remembered_chunk_search)
    when_imported(_COLOSSALAI_NORMS, _wait_for_a_fused_norm)
    _wait_for_dtensor()
    virtual_adam_kernels()


def _wait_for_a_fused_norm() -> None:
    norms: Any = sys.modules[_COLOSSALAI_NORMS]

    def at_its_first_use(**arguments: Any) -> Any:
        virtual_fused_rms_norm()
        return norms.FusedRMSNormWithHook(**arguments)

    if getattr(norms, "FusedRMSNormWithHook", True) is None:
        norms.FusedRMSNormWithHook = at_its_first_use


@patch
def virtual_fused_rms_norm() -> None:
    """ColossalAI's fused RMSNorm is apex's, which only builds beside a GPU. ColossalAI 0.5.

    torch's fused LayerNorm stands in for it, since that keeps the same tensors and goes over them as often.
    """
    norms: Any = sys.modules[_COLOSSALAI_NORMS]

    class StandIn(torch.nn.LayerNorm):
        def forward(self, input: torch.Tensor) -> Any:
            return norms.hook_parameter_in_backward(super().forward(input), self.weight)

    _gpus[-1].guessed.add("apex's RMSNorm (the real job needs apex, which this Python lacks)")
    norms.FusedRMSNormWithHook = functools.partial(StandIn, bias=False)


def _wait_for_dtensor() -> None:
    def adapt() -> None:
        if hasattr(sys.modules[_SHARDING_RULES], "_propagate_use_strided_shard_flag"):
            virtual_linear_sharding_rules()
            virtual_distinct_shardings()

    when_imported(_SHARDING_RULES, adapt)


@patch
def virtual_linear_sharding_rules() -> None:
    """DTensor searches all of an optimizer's tensors for a strided shard, once for each tensor. torch 2.16.

    That takes seconds in the first step. One look that finds none settles it for the rest.
    """
    rules: Any = sys.modules[_SHARDING_RULES]
    propagate, has_none = rules._propagate_use_strided_shard_flag, [None]

    def unless_there_is_none(strategy: Any, schema: Any) -> None:
        if schema is has_none[0]:
            return
        if any(isinstance(each, rules._StridedShard) for spec in schema.args_spec for each in spec.placements):
            propagate(strategy, schema)
        else:
            has_none[0] = schema

    rules._propagate_use_strided_shard_flag = unless_there_is_none


@patch
def virtual_distinct_shardings() -> None:
    """DTensor works out anew, for each parameter of a fused optimizer, that nothing need move. torch 2.16.

    So it is asked about one parameter of each shape and placement, and about all only if one of those must move.
    """
    rules: Any = sys.modules[_SHARDING_RULES].ShardingPropagator
    propagate = rules.propagate_op_sharding_non_cached

    def of_the_distinct(propagator: Any, schema: Any) -> Any:
        if not schema.op.name().startswith("aten::_fused_adam") or schema.op._schema.returns:  # each needs a spec
            return propagate(propagator, schema)
        lists = [each for each in schema.args_schema if each]  # weights, gradients, moments and steps
        places = {specs: place for place, specs in enumerate(zip(*lists, strict=True))}.values()
        fewer = tuple(each and type(each)(each[place] for place in places) for each in schema.args_schema)
        answer = propagate(propagator, dataclasses.replace(schema, args_schema=fewer))
        return propagate(propagator, schema) if answer.needs_redistribute else answer

    rules.propagate_op_sharding_non_cached = of_the_distinct


@patch
def virtual_chunk_order() -> None:
    """Gemini keeps chunks in sets hashed by address, so the order of its allocations varies by launch. All versions."""
    sys.modules["colossalai.zero.gemini.chunk"].Chunk.__hash__ = lambda chunk: chunk.count_id


@patch
def virtual_remembered_chunk_search() -> None:
    """Gemini's search for a chunk size takes seconds, and gives every probe of a search the same answer. All versions.

    So its answer is kept in the run's scratch folder, under all that it depends on.
    """
    user = sys.modules["colossalai.zero.gemini.chunk.utils"]
    search = user.search_chunk_configuration

    def remembered(model: torch.nn.Module, **options: Any) -> Any:
        numbers = sorted((name, value) for name, value in options.items() if isinstance(value, int | float))
        sizes = [parameter.numel() for parameter in model.parameters()]
        question = repr((sys.executable, dist.get_world_size(), numbers, sizes))
        path = Path(os.environ["SHARDBENCH_SCRATCH"], f"chunks-{hashlib.sha256(question.encode()).hexdigest()}.json")
        if not path.exists():
            by_degree, *totals = search(model, **options)
            write_json(path, [list(by_degree.items()), *totals])
        pairs, *totals = read_json(path)
        return dict(pairs), *totals

    user.search_chunk_configuration = remembered


class _Kernels:
    """Any compiled extension. Adam's kernels work in place, so leaving them out changes no counter but time."""

    def __getattr__(self, name: str) -> "_Kernels":
        return self

    def __int__(self) -> int:
        """DeepSpeed asks for its kernel's vector width, only to round a size down to it."""
        return 1

    def __call__(self, *arguments: Any, **_: Any) -> "_Kernels":
        """Charge the traffic of an Adam kernel, which reads the gradient and updates the fp32 weights and moments."""
        tensors = tensors_in(arguments)
        traffic = sum(t.numel() * t.element_size() * (2 if t.dtype == torch.float32 else 1) for t in tensors)
        _gpus[-1].charge_traffic(traffic, on_device=bool(tensors) and tensors[-1].is_cuda)
        return self


def _compiles(loader: Any) -> bool:
    """Whether a kernel loader builds an extension. ColossalAI's for attention only import a function."""
    extensions = getattr(loader, "REGISTRY", None)
    return extensions is None or any(extension().support_jit for extension in extensions)


@patch
def virtual_adam_kernels() -> None:
    """ColossalAI and DeepSpeed would compile their Adam kernels, which could not run anyway. All versions."""
    adam_kernels.load_kernels = lambda name, load: None
    loaders = {
        "colossalai.kernel.kernel_loader": "KernelLoader",
        "colossalai.kernel.op_builder.builder": "Builder",
        "deepspeed.ops.op_builder.builder": "OpBuilder",
    }

    def replace_load(module: str) -> None:
        loader_class = getattr(sys.modules[module], loaders[module])
        real_load = loader_class.load

        def load(loader: Any, *args: Any, **kwargs: Any) -> Any:
            if not _compiles(loader):
                return real_load(loader, *args, **kwargs)
            if not re.search("Adam|Optim", name := type(loader).__name__):
                raise CannotPredict(f"the virtual GPU cannot follow the kernels that {name} compiles")
            return _Kernels()

        loader_class.load = load

    for module in loaders:
        when_imported(module, functools.partial(replace_load, module))
