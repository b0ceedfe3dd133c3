"""A script's models and optimizers: how many parameters they have, who shards them, and what state is kept."""

import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardbench.worker import readback
from shardbench.worker.dtypes import dtype_name
from shardbench.worker.monitors.weights import weights_of
from virtual_gpu.storages import local

_HYPERPARAMETERS = ("lr", "betas", "eps", "weight_decay", "momentum")
_WITH_OWN_KERNELS = re.compile("(Hybrid|Fused|CPU|DeepSpeedCPU)?AdamW?")


def _kinds(thing: Any) -> set[str]:
    """By name, since a library that the script has not imported must not be."""
    return {kind.__name__ for kind in type(thing).__mro__}


def has_weights(module: nn.Module) -> bool:
    """A loss or a transform is a module too."""
    return any(each._parameters for each in module.modules())


def _sizes(modules: list[nn.Module]) -> Iterator[tuple[int, bool]]:
    """Each parameter's elements before any sharding, and whether it trains."""
    counted: set[int] = set()
    for unit in (module for module in modules if "FullyShardedDataParallel" in _kinds(module)):
        for flat in unit.params:  # type: ignore[union-attr]
            originals = getattr(flat, "_params", None) or [flat] * len(flat._numels)
            if id(flat) not in counted:
                yield from ((size, own.requires_grad) for size, own in zip(flat._numels, originals, strict=True))
            counted |= {id(flat), *map(id, originals)}
    for parameter in (own for module in modules for own in module._parameters.values() if own is not None):
        if id(parameter) not in counted:
            counted.add(id(parameter))
            packed = getattr(getattr(parameter, "quant_state", None), "shape", None)  # bitsandbytes' 4 bits
            yield (
                packed.numel() if packed else getattr(parameter, "ds_numel", parameter.numel()),
                parameter.requires_grad,
            )


def _read_back(engine: str, read: Callable[[Any], dict[str, Any]], source: Any) -> dict[str, Any]:
    """It reads private names, of any version. What a version lacks stays unknown, and must not end the user's job."""
    try:
        return {"engine": engine, **read(source)}
    except (AttributeError, IndexError) as error:
        print(f"shardbench cannot read the settings of this version of {engine}: {error}", file=sys.stderr)
        return {"engine": engine}


class TrainingState:
    def __init__(self) -> None:
        self.models: list[nn.Module] = []  # those called from outside any other
        self.other_models: list[nn.Module] = []  # those so called with no gradients, such as a teacher
        self.optimizers: list[torch.optim.Optimizer] = []  # those that hold the state
        self.wrappers: list[Any] = []  # those that step one
        self._never_given_gradients: dict[int, int] = {}  # elements, by the parameter's id
        self._left_out = False

    @staticmethod
    def keep(known: list[Any], thing: Any) -> None:
        if not any(thing is other for other in known):
            known.append(thing)

    def _modules(self) -> list[nn.Module]:
        """Gemini's wrapper leaves itself out of its modules."""
        return list({id(module): module for model in self.models for module in (model, *model.modules())}.values())

    def _own_parameters(self) -> list[torch.Tensor]:
        return list({id(own): own for model in self.models for own in model.parameters()}.values())

    def _optimized(self) -> list[torch.Tensor]:
        return [own for optimizer in self.optimizers for group in optimizer.param_groups for own in group["params"]]

    def _find(self, kind: str) -> Any:
        return next((thing for thing in (*self._modules(), *self.wrappers) if kind in _kinds(thing)), None)

    def for_the_profiler(self) -> tuple[list[nn.Module], list[torch.Tensor], list[torch.Tensor]]:
        models = [*self.models, *self.other_models]
        return models, weights_of(models, self.optimizers), self.optimizer_state()

    def optimizer_state(self) -> list[torch.Tensor]:
        states = (state for optimizer in self.optimizers for state in optimizer.state.values())
        values = (value for state in states if isinstance(state, dict) for value in state.values())
        return [value for value in values if isinstance(value, torch.Tensor) and value.dim()]

    def see_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        """Just before it steps. Wrapping or sharding a model leaves an earlier optimizer with its old parameters."""
        with torch._C.DisableTorchFunction():
            own, held = self._own_parameters(), [p for group in optimizer.param_groups for p in group["params"]]
            of_models = set(map(id, own))
            stale = {id(p): p.numel() for p in held if id(p) not in of_models and p.requires_grad and p.grad is None}
            self._never_given_gradients = stale
            optimized = set(map(id, (*held, *self._optimized())))
            self._left_out = any(p.grad is not None and id(p) not in optimized for p in own if p.is_leaf)

    def read(self) -> dict[str, Any]:
        with torch._C.DisableTorchFunction():
            modules, engine = self._modules(), self._engine()
            sizes = list(_sizes(modules))
            others = [each for model in self.other_models for each in model.modules()]
            untrained = sum(size for size, _ in _sizes([*modules, *others])) - sum(size for size, _ in sizes)
            if engine["engine"] in ("none", "ddp"):  # any other gives its optimizer copies
                known = {*map(id, self._own_parameters()), *self._never_given_gradients}
                loose = (own for own in self._optimized() if id(own) not in known and isinstance(own, nn.Parameter))
                sizes += [(own.numel(), own.requires_grad) for own in loose]
            return {
                "other_parameters": untrained,
                "parameters": sum(size for size, _ in sizes),
                "trainable_parameters": sum(size for size, trains in sizes if trains),
                "stale_parameters": len(self._never_given_gradients) if self._left_out else 0,
                **self._optimizer(),
                **engine,
            }

    def _optimizer(self) -> dict[str, Any]:
        if not self.optimizers:
            return {"optimizer_state_elements": 0}
        first, state = self.optimizers[0], self.optimizer_state()
        group, name = first.param_groups[0] if first.param_groups else first.defaults, type(first).__name__
        values = {key: group.get(f"initial_{key}", group[key]) for key in _HYPERPARAMETERS if key in group}
        names = dict.fromkeys(type(optimizer).__name__ for optimizer in self.optimizers)
        with_state = [(key, own) for optimizer in self.optimizers for key, own in optimizer.state.items() if own]
        elements = sum(
            max((local(t).numel() for t in own.values() if torch.is_tensor(t)), default=0) for _, own in with_state
        )
        dtypes: Counter[torch.dtype] = Counter()
        for weight in self._optimized() or [key for key, _ in with_state]:  # ZeRO-3 empties its groups between steps
            dtypes[weight.dtype] += local(weight).numel()
        if self._find("GeminiDDP") and state:  # whose optimizer's parameters are emptied between steps
            dtypes = Counter({state[0].dtype: 1})
        kernel = "fused" if group.get("fused") else "loop" if group.get("foreach") is False else "default"
        return {
            "optimizer": {key: float(value) if torch.is_tensor(value) else value for key, value in values.items()},
            "optimizer_class": "+".join("Adam" if _WITH_OWN_KERNELS.fullmatch(each) else each for each in names),
            "optimizer_kernel": f"torch-{kernel}" if type(first).__module__.startswith("torch.") else name,
            "optimizer_state_elements": elements,
            "optimizer_state_bytes": round(sum(local(t).numel() * t.element_size() for t in state) / (elements or 1)),
            "master_dtype": dtype_name(dtypes.most_common(1)[0][0]) if dtypes else None,
        }

    def _engine(self) -> dict[str, Any]:
        if root := self._find("GeminiDDP"):
            return _read_back("gemini", readback.gemini, root)
        if self._find("HybridParallelModule"):
            return {"engine": "cai-hybrid"}
        if optimizer := self._find("LowLevelZeroOptimizer"):
            zero = _read_back("cai-zero", readback.cai_zero, optimizer)
            return zero | {"engine": f"cai-zero{zero.get('stage', 1)}"}
        if engine := self._find("DeepSpeedEngine"):
            return _read_back("deepspeed", readback.deepspeed, engine)
        if self._find("FullyShardedDataParallel"):
            return _read_back("fsdp", readback.fsdp, self._modules())
        if self._find("FSDPModule"):
            return _read_back("fsdp2", readback.fsdp2, self._modules())
        if self._find("DistributedDataParallel"):
            return {"engine": "torch-zero" if self._find("ZeroRedundancyOptimizer") else "ddp", "offload": "none"}
        return {"engine": "none"}

    def ranks_sharing_a_batch(self, world_size: int) -> int:
        """The tensor- and pipeline-parallel degrees, where a mesh names them or ColossalAI keeps them."""
        if (hybrid := self._find("HybridParallelModule")) and hybrid.dp_group:
            return world_size // int(hybrid.dp_group.size())
        if (gemini := self._find("GeminiDDP")) and (group := getattr(gemini, "zero_group", None)):
            extra = getattr(gemini, "extra_dp_group", None)
            return world_size // (group.size() * (extra.size() if extra else 1))
        degrees: dict[str, int] = {}
        meshes: set[Any] = {getattr(own, "device_mesh", None) for own in self._own_parameters()}
        for mesh in meshes - {None}:
            root = mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else mesh
            for each in (mesh, root):
                degrees |= dict(zip(each.mesh_dim_names or (), each.shape, strict=False))
        if not degrees and not self._find("FSDPModule"):  # then only `parallelize_module` has distributed them
            return max((int(mesh.size()) for mesh in meshes - {None}), default=1)
        return math.prod(size for name, size in degrees.items() if re.match("tp|pp|mp|tensor|pipe|model", name))
