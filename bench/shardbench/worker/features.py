"""Every test of what the installed libraries can do. Each asks about the feature, never the version number."""

import contextlib
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardbench.schema.facts import ALLOCATOR_OPTIONS, Stack


def accepts(function: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(function).parameters


def accepted(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """The subset of `arguments` that this version of `function` accepts."""
    return {name: value for name, value in arguments.items() if accepts(function, name)}


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except (TypeError, RuntimeError, AttributeError, ImportError):
        return False
    return True


def stack(missing_engines: dict[str, str]) -> Stack:
    """The features of this environment, by which the controller refuses a case before launch."""
    from torch.distributed import fsdp
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    has = {
        "use_orig_params": accepts(fsdp.FullyShardedDataParallel.__init__, "use_orig_params"),
        "hybrid sharding": importlib.util.find_spec("torch.distributed.device_mesh") is not None,
        # The older scaler unscales offloaded gradients in Python, one element at a time, which takes hours.
        "fp16 with offload": "for tensor in grad:" not in inspect.getsource(ShardedGradScaler),
        "torch.compile": hasattr(torch, "compile"),
        "Adafactor": hasattr(torch.optim, "Adafactor"),
        "bitsandbytes": importlib.util.find_spec("bitsandbytes") is not None,
        "torchao": importlib.util.find_spec("torchao") is not None,
        "expert parallelism": _works(lambda: importlib.import_module("transformers.distributed.expert_parallel")),
        "fp16 on CPU": _works(lambda: torch.layer_norm(torch.ones(2, dtype=torch.float16), [2])),
    }
    if plugins := sys.modules.get("colossalai.booster.plugin"):
        options = "enable_gradient_accumulation max_prefetch enable_async_reduce master_weights tp_size use_fp8"
        for option in options.split():
            has[option] = accepts(plugins.GeminiPlugin.__init__, option)
    # The allocator parses its options only once CUDA starts, but their names are in its library.
    libraries = [path.read_bytes() for path in (Path(torch.__file__).parent / "lib").glob("libc10*.so")]
    has |= {option: any(option.encode() in library for library in libraries) for option in ALLOCATOR_OPTIONS}
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)() or ""
    architectures = [int(flag[3:].rstrip("af")) for flag in flags.split() if flag.startswith("sm_")]
    return Stack(str(torch.__version__), [name for name in has if has[name]], architectures, missing_engines)


def fused_adamw(device: torch.device) -> bool:
    """Whether torch has a fused AdamW kernel for tensors on `device`."""
    weight = torch.zeros(1, device=device, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    return _works(lambda: torch.optim.AdamW([weight], fused=True).step())


def adamw_defaults_to_foreach() -> bool:
    return hasattr(sys.modules["torch.optim.optimizer"], "_default_to_fused_or_foreach")


def native_cpu_matmul(dtype: torch.dtype) -> bool:
    """Whether this processor multiplies 16-bit matrices in hardware, and torch uses that."""
    query = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    try:
        return bool(getattr(torch.ops.mkldnn, query)())
    except (AttributeError, RuntimeError):
        return False


def gloo_shards() -> bool:
    """Whether gloo has the collectives that sharding needs. Every rank must ask, since it tries one."""
    whole = torch.zeros(dist.get_world_size(), dtype=torch.bfloat16)
    return _works(lambda: dist.reduce_scatter_tensor(whole[:1].clone(), whole))


def finds_gpus_without_cuda() -> bool:
    """Whether `torch.cuda.is_available` can ask NVML, and so leave the process able to fork."""
    return hasattr(torch.cuda, "_nvml_based_avail")


def cpu_has_streams() -> bool:
    """Whether torch has the shims that let FSDP treat the CPU as a device."""
    return hasattr(torch.cpu, "Stream")


def colossalai_has_accelerators() -> bool:
    return hasattr(sys.modules["colossalai"], "accelerator")


def colossalai_fused_optimizer() -> Any:
    """The loader that compiles HybridAdam's GPU kernel."""
    names = vars(sys.modules["colossalai.nn.optimizer.hybrid_adam"])
    return (names.get("FusedOptimizerLoader") or names["FusedOptimBuilder"])()


def gemini_chunk(optimizer: Any, parameter: torch.Tensor) -> Any:
    """The working or the master chunk of one of the optimizer's parameters. The two are laid out alike."""
    return (getattr(optimizer, "param_to_chunk16", None) or optimizer.param_to_chunk32)[parameter]


def grad_scaler(device: torch.device, **arguments: Any) -> Any:
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(device.type, **arguments)
    return torch.cuda.amp.GradScaler(**arguments)


def elastic_logs(folder: str) -> dict[str, Any]:
    """The arguments that tell this torch's elastic launcher where its own files go."""
    specs = getattr(sys.modules["torch.distributed.elastic.multiprocessing"], "DefaultLogsSpecs", None)
    return {"logs_specs": specs(log_dir=folder)} if specs else {"log_dir": folder}


def allocator_history_has_stacks() -> bool:
    return accepts(torch.cuda.memory._record_memory_history, "max_entries")


def record_allocator_history(on: bool) -> None:
    record: Any = torch.cuda.memory._record_memory_history
    if allocator_history_has_stacks():
        record("all" if on else None, max_entries=500_000)
    else:
        record(on)


def compile_seconds() -> float:
    """All the time that torch.compile has spent so far."""
    from torch._dynamo import utils

    if hasattr(utils, "calculate_time_spent"):
        return float(utils.calculate_time_spent().get("total_wall_time", 0))
    return float(sum(phases.get("entire_frame_compile", 0) for phases in utils.frame_phase_timing.values()))


def compile_through_checkpoints() -> None:
    """transformers 5 sets a context variable in its layers. Dynamo would leave a checkpointed one uncompiled for it."""
    from torch._dynamo import config

    if hasattr(config, "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def keep_graphs_whole_under_ddp() -> None:
    """Dynamo splits a graph at DDP's buckets, and in torch 2.5 fails on one that holds a checkpoint.

    A checkpointed block is one node, which no version could split. Buckets are still reduced between the blocks.
    """
    from torch._dynamo import config

    config.optimize_ddp = False


def recompute_to_the_end() -> None:
    """Recompute a whole checkpointed block. By default torch stops at the last tensor that the backward pass needs."""
    torch.utils.checkpoint._enable_checkpoint_early_stop = False


def graph_breaks() -> int:
    """The number of graph breaks so far."""
    from torch._dynamo.utils import counters

    return sum(counters["graph_break"].values())


def attention_kernels(model_class: type) -> list[str]:
    return ["sdpa", "eager"] if getattr(model_class, "_supports_sdpa", False) else ["eager"]


def mutates_cache(model: torch.nn.Module) -> bool:
    """Whether blocks append to a shared cache object, which a recomputed block would do twice.

    Models once said so one by one. Since the flag was dropped, all of them do.
    """
    return bool(getattr(model, "_supports_cache_class", hasattr(sys.modules["transformers"], "Cache")))


def skips_idle_experts(model: torch.nn.Module) -> bool:
    """Whether only the experts that got a token are called, as in transformers 4.52 to 4.57."""
    layers = (each for each in model.modules() if isinstance(getattr(each, "experts", None), torch.nn.ModuleList))
    return any("expert_hit" in inspect.getsource(kind) for kind in set(map(type, layers)))


def checkpoint_converter(model: Any) -> Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]] | None:
    """A function from the model's parameters to a checkpoint's tensors, or None where the two are the same."""
    if importlib.util.find_spec("transformers.conversion_mapping") is None:
        return None
    if not importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(
        model, add_legacy=False
    ):
        return None
    return functools.partial(importlib.import_module("transformers.core_model_loading").revert_weight_conversion, model)


def has_text_config(config_class: Any) -> bool:
    """Whether a family is multimodal, even where its file keeps the text model's sizes at the top, as Fuyu's does."""
    return "text_config" in getattr(config_class, "sub_configs", {}) or accepts(config_class.__init__, "text_config")


def gpt2_keeps_masks() -> bool:
    """Whether each of GPT-2's blocks has a buffer of a byte for every pair of positions."""
    from transformers.models.gpt2.modeling_gpt2 import GPT2Attention

    return "torch.tril" in inspect.getsource(GPT2Attention.__init__)


def gpt2_flattens_masks() -> bool:
    """Whether GPT-2 takes every mask for one of padding."""
    from transformers.models.gpt2.modeling_gpt2 import GPT2Model

    return "attention_mask.ndim < 4" not in inspect.getsource(GPT2Model)


def takes_positions(model: torch.nn.Module) -> bool:
    """Whether the model can be given positions that count from 0. RoBERTa's count from its padding token's id."""
    source = inspect.getsource(sys.modules[type(model).__module__])
    return accepts(model.forward, "position_ids") and "create_position_ids_from_input_ids" not in source


def takes_square_masks(model: torch.nn.Module) -> bool:
    """Whether the model makes its mask with one of the helpers that let a mask of every pair of positions through."""
    source = inspect.getsource(sys.modules[type(model).__module__])
    return "create_causal_mask" in source or "_prepare_4d_causal_attention_mask_with_cache_position" in source


def card_uuid(device: torch.device) -> str | None:
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
    return None if uuid is None else f"GPU-{uuid}"


def forbid_cudnn_attention() -> None:
    """Turn off cuDNN's attention. A torch without the switch has no such kernel."""
    if hasattr(torch.backends.cuda, "enable_cudnn_sdp"):
        torch.backends.cuda.enable_cudnn_sdp(False)


def wait_for_the_watchdog() -> None:
    """Wait until NCCL's watchdog has dropped finished collectives. torch 1.13 and `nccl2` cannot be asked."""
    with contextlib.suppress(AttributeError, RuntimeError):
        torch.distributed.distributed_c10d._get_default_group()._wait_for_pending_works()


def use_a_communicator_for_each_neighbour() -> None:
    """In a pipeline, as torchtitan does. On one communicator, a receive that waits holds up the sends after it."""
    config: Any = importlib.import_module("torch.distributed.config")
    if hasattr(config, "pipeline_per_edge_p2p"):
        config.pipeline_per_edge_p2p = True
