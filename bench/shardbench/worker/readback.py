"""Reads an engine's real settings from its own objects. No engine is imported, so this serves users' scripts too."""

from typing import Any

from shardbench.worker.dtypes import dtype_name


def _trains(parameter: Any) -> bool:
    return bool(parameter.requires_grad)


def fsdp(modules: list[Any]) -> dict[str, Any]:
    units = [module for module in modules if hasattr(module, "_fsdp_wrapped_module")]
    root, flats = units[0], [flat for unit in units for flat in unit.params]
    return {
        "reduce_dtype": dtype_name(root.mixed_precision.reduce_dtype or max(flats, key=_trains).dtype),
        "offload": "all" if root.cpu_offload.offload_params else "none",
        "sharding_strategy": root.sharding_strategy.name,  # NO_SHARD on one rank, whatever was asked
        "use_orig_params": vars(root).get("_use_orig_params", False),
        "units": len(flats),
        "unit_elements": [flat._unpadded_unsharded_size.numel() for flat in flats],
    }


def _groups_of(state: Any) -> list[Any]:
    return getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]


def fsdp2(modules: list[Any]) -> dict[str, Any]:
    owners = (module for module in modules if hasattr(type(module), "_get_fsdp_state"))
    states = list(dict.fromkeys(module._get_fsdp_state() for module in owners))
    groups = [group for state in states for group in _groups_of(state) if group]
    policy, first = states[0]._mp_policy, groups[0].fsdp_params[0]
    by_default = getattr(first, "sharded_grad_dtype", policy.param_dtype)  # the first is from torch 2.15
    return {
        "reduce_dtype": dtype_name(policy.reduce_dtype or by_default or first.sharded_param.dtype),
        "offload": "all" if first.offload_to_cpu else "none",
        "units": len(groups),
        "unit_elements": [sum(part.sharded_param.numel() for part in group.fsdp_params) for group in groups],
    }


def deepspeed(engine: Any) -> dict[str, Any]:
    def is_on(offload: Any) -> bool:
        """Check the device too, because accelerate writes an offload section whose device is "none"."""
        return offload is not None and offload.device != "none"

    parameters, optimizer = is_on(engine.zero_offload_param()), is_on(engine.zero_offload_optimizer())
    return {
        "reduce_dtype": dtype_name(engine.communication_data_type),
        "offload": "all" if parameters else "optimizer" if optimizer else "none",
        "stage": int(engine.zero_optimization_stage()),
    }


def cai_zero(optimizer: Any) -> dict[str, Any]:
    return {
        "reduce_dtype": dtype_name(optimizer._communication_dtype or optimizer._dtype),
        "offload": "optimizer" if optimizer._cpu_offload else "none",
        "stage": 2 if optimizer._partition_grads else 1,
    }


def gemini_chunks(model: Any) -> list[Any]:
    """The chunks of working weights. Each has a `paired_chunk` of master weights, unless there are no masters."""
    return list(model.chunk_manager.get_chunks(model.fp16_params))


def gemini_tier_bytes(working: list[Any]) -> dict[str, Any]:
    chunks = working + [chunk.paired_chunk for chunk in working if chunk.paired_chunk]
    tiers = {"device_chunk_bytes": "cuda", "host_chunk_bytes": "cpu"}
    return {name: sum(chunk.memory_usage[tier] for chunk in chunks) for name, tier in tiers.items()}


def gemini(model: Any) -> dict[str, Any]:
    chunks = gemini_chunks(model)
    elements = sum(chunk.chunk_size for chunk in chunks)
    padding = elements - sum(chunk.utilized_size for chunk in chunks)

    def on_host(group: list[Any]) -> float:
        return float(sum(chunk.chunk_size for chunk in group if chunk.device_type == "cpu") / elements)

    parameters, masters = on_host(chunks), on_host([chunk.paired_chunk or chunk for chunk in chunks])
    # A chunk whose optimizer is offloaded ends each step on the host too, so the policy must say if it is evicted.
    evicts = parameters > 0 and getattr(model.gemini_manager._placement_policy, "offload_param_frac", 1) > 0
    return {
        "reduce_dtype": dtype_name(model.mixed_precision),
        "offload": "all" if evicts else "optimizer" if masters else "none",
        "placement_policy": model.gemini_manager.policy_name,
        "optimizer_on_host_frac": masters,
        "chunks": len(chunks),
        "unsharded_chunks": sum(chunk.keep_gathered for chunk in chunks),
        "chunk_elements": max(chunk.chunk_size for chunk in chunks),
        "chunk_padding_elements": padding,
        "chunk_padding_frac": padding / elements,
        **gemini_tier_bytes(chunks),
    }
