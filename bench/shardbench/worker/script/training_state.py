"""A script's models and optimizers: how many parameters they have, who shards them, and what state is kept."""

import gc
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal, cast, get_args
from weakref import WeakKeyDictionary

import torch
from torch import nn

from shardbench.schema.records import Effective, Savable
from shardbench.worker import readback
from shardbench.worker.dtypes import dtype_name
from shardbench.worker.memory.weights import state_of, weights_of
from shardbench.worker.script.optimizer_cycle import parameters_of
from virtual_gpu.hooks.storages import local

# A model is called from outside any other module. An "other model", such as a teacher, is so called without gradients.
# An optimizer holds the state, and a wrapper steps one.
Role = Literal["model", "other model", "optimizer", "wrapper"]
_HYPERPARAMETERS = ("lr", "betas", "eps", "weight_decay", "momentum")
_COLOSSALAI_PLUGINS = {"GeminiPlugin": "gemini", "LowLevelZeroPlugin": "cai-zero", "HybridParallelPlugin": "cai-zero"}
_LEARNING = ("optimizer_class", "master_dtype", "parameters", "trainable_parameters")
_WITH_OWN_KERNELS = re.compile("(Hybrid|Fused|CPU|DeepSpeedCPU)?AdamW?")


def _kinds(thing: Any) -> set[str]:
    """The names of an object's classes. Names are compared so that no library is imported behind the script's back."""
    return {kind.__name__ for kind in type(thing).__mro__}


def has_weights(module: nn.Module) -> bool:
    """Whether a module is a model, as opposed to a loss or a transform."""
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


def _class_names(optimizers: list[torch.optim.Optimizer]) -> str:
    def name_of(optimizer: torch.optim.Optimizer) -> str:
        name = type(optimizer).__name__
        if getattr(vars(optimizer).get("args"), "optim_bits", None) == 8:  # as Trainer sets up bitsandbytes' AdamW
            return f"{name.removesuffix('8bit')}8bit"
        return "Adam" if _WITH_OWN_KERNELS.fullmatch(name) else name

    return "+".join(dict.fromkeys(map(name_of, optimizers)))


def _commonest_dtype(weights: list[torch.Tensor]) -> str | None:
    elements: Counter[torch.dtype] = Counter()
    for weight in weights:
        elements[weight.dtype] += local(weight).numel()
    return dtype_name(elements.most_common(1)[0][0]) if elements else None


def _read_back(engine: str, read: Callable[[Any], dict[str, Any]], source: Any) -> dict[str, Any]:
    """Read an engine's settings. If this version lacks a private name, they stay unknown and the job goes on."""
    try:
        return {"engine": engine, **read(source)}
    except (AttributeError, IndexError) as error:
        print(f"shardbench cannot read the settings of this version of {engine}: {error}", file=sys.stderr)
        return {"engine": engine}


class TrainingState:
    """Holds only weak references, so whatever the script drops is freed as it would be without us."""

    def __init__(self) -> None:
        self._last_used = {role: WeakKeyDictionary[Any, int]() for role in get_args(Role)}  # the step, by object
        self._step = 0
        self._never_given_gradients: dict[int, int] = {}  # elements, by the parameter's id
        self._left_out = False

    def note(self, role: Role, thing: Any) -> None:
        self._last_used[role][thing] = self._step

    def end_step(self) -> None:
        self._step += 1

    def _alive(self, *roles: Role) -> list[Any]:
        return [thing for role in roles for thing in self._last_used[role]]

    def _in_use(self, role: Role) -> list[Any]:
        """The objects of the latest step that used any. A dropped one may still await the garbage collector."""
        latest = max(self._last_used[role].values(), default=0)
        return [thing for thing, step in self._last_used[role].items() if step == latest]

    @property
    def models(self) -> list[nn.Module]:
        return self._in_use("model")

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return self._in_use("optimizer")

    @property
    def replicates(self) -> bool:
        return self._find("DistributedDataParallel") is not None

    def _modules(self) -> list[nn.Module]:
        """Every module of the models. The roots are added because Gemini leaves its wrapper out of `modules()`."""
        return list({id(module): module for model in self.models for module in (model, *model.modules())}.values())

    def _own_parameters(self) -> list[torch.Tensor]:
        return list({id(own): own for model in self.models for own in model.parameters()}.values())

    def _optimized(self) -> list[torch.Tensor]:
        return [own for optimizer in self.optimizers for own in parameters_of(optimizer)]

    def _find(self, kind: str) -> Any:
        return next((thing for thing in (*self._modules(), *self._in_use("wrapper")) if kind in _kinds(thing)), None)

    def for_the_profiler(self) -> tuple[list[nn.Module], list[torch.Tensor], list[torch.Tensor]]:
        models, optimizers = self._alive("model", "other model"), self._alive("optimizer")
        return models, weights_of(models, optimizers), state_of(optimizers)

    def see_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        """Find stale parameters before a step. Sharding a model leaves an earlier optimizer with the old ones."""
        with torch._C.DisableTorchFunction():
            own, held = self._own_parameters(), parameters_of(optimizer)
            of_models = set(map(id, own))
            stale = {id(p): p.numel() for p in held if id(p) not in of_models and p.requires_grad and p.grad is None}
            self._never_given_gradients = stale
            optimized = set(map(id, (*held, *self._optimized())))
            self._left_out = any(p.grad is not None and id(p) not in optimized for p in own if p.is_leaf)

    def read(self) -> dict[str, Any]:
        with torch._C.DisableTorchFunction():
            modules, engine = self._modules(), self._engine()
            sizes = list(_sizes(modules))
            others = [each for model in self._alive("other model") for each in model.modules()]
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

    def at_failure(self) -> Savable:
        """What decides the remedies for an OOM. That may come while ColossalAI is still building its wrappers."""
        with torch._C.DisableTorchFunction():
            trained = set(map(id, (*self._own_parameters(), *self._optimized())))
            others = {id(own): local(own) for model in self._alive("other model") for own in model.parameters()}
            frozen = (own for key, own in others.items() if key not in trained and own.is_cuda and self.models)
            engine = self._engine()
            found = Savable(frozen_model_bytes=sum(own.numel() * own.element_size() for own in frozen))
        found |= {"engine": engine["engine"], "offloads": engine.get("offload", "none") != "none"}
        for plugin in (thing for thing in gc.get_objects() if type(thing).__name__ in _COLOSSALAI_PLUGINS):
            own = vars(plugin)
            options = own | own.get("gemini_config", {}) | own.get("zero_optim_kwargs", {})
            offloads = options.get("cpu_offload") or options.get("offload_optim_frac") == 1
            is_automatic = options.get("placement_policy") == "auto"
            found |= {"engine": _COLOSSALAI_PLUGINS[type(plugin).__name__], "offloads": bool(offloads or is_automatic)}
        return found

    def learning(self) -> Effective:
        """What decides what the model learns. Before the first update, that is found among all of Python's objects."""
        seen: dict[str, Any] = self.read() if self.models else {"engine": "none"}
        if not self.optimizers:
            everything = gc.get_objects()
            built = [thing for thing in everything if issubclass(type(thing), torch.optim.Optimizer)]
            built = [each for each in built if "optimizer" not in vars(each)]  # as a wrapper has
            seen["optimizer_class"] = _class_names(built)
            modules = self._modules() or [thing for thing in everything if issubclass(type(thing), nn.Module)]
            with torch._C.DisableTorchFunction():
                sizes = list(_sizes(modules))
                weights = [own for each in built for own in parameters_of(each)]
                of_modules = (own for module in modules for own in module._parameters.values() if own is not None)
                if seen["engine"] in ("none", "ddp", "fsdp", "fsdp2"):  # any other has master copies in another dtype
                    seen["master_dtype"] = _commonest_dtype(weights or [own for own in of_modules if own.requires_grad])
            seen["parameters"] = sum(size for size, _ in sizes)
            seen["trainable_parameters"] = sum(size for size, trains in sizes if trains)
        return cast(Effective, {key: seen[key] for key in _LEARNING if seen.get(key)})

    def _optimizer(self) -> dict[str, Any]:
        if not self.optimizers:
            return {"optimizer_state_elements": 0}
        first, state = self.optimizers[0], state_of(self.optimizers)
        group, name = first.param_groups[0] if first.param_groups else first.defaults, type(first).__name__
        values = {key: group.get(f"initial_{key}", group[key]) for key in _HYPERPARAMETERS if key in group}
        with_state = [(key, own) for optimizer in self.optimizers for key, own in optimizer.state.items() if own]
        elements = sum(
            max((local(t).numel() for t in own.values() if torch.is_tensor(t)), default=0) for _, own in with_state
        )
        weights = self._optimized() or [key for key, _ in with_state]  # ZeRO-3 empties its groups between steps
        if self._find("GeminiDDP") and state:  # whose optimizer's parameters are emptied between steps
            weights = state[:1]
        kernel = "fused" if group.get("fused") else "loop" if group.get("foreach") is False else "default"
        return {
            "optimizer": {key: float(value) if torch.is_tensor(value) else value for key, value in values.items()},
            "optimizer_class": _class_names(self.optimizers),
            "optimizer_kernel": f"torch-{kernel}" if type(first).__module__.startswith("torch.") else name,
            "optimizer_state_elements": elements,
            "optimizer_state_bytes": round(sum(local(t).numel() * t.element_size() for t in state) / (elements or 1)),
            "master_dtype": _commonest_dtype(weights),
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
        degrees = self._degrees()
        if not degrees and not self._find("FSDPModule"):  # then only `parallelize_module` has distributed them
            return max((int(mesh.size()) for mesh in self._meshes()), default=1)
        return math.prod(size for name, size in degrees.items() if re.match("tp|pp|mp|tensor|pipe|model", name))

    def knows_its_pipeline(self) -> bool:
        """Whether `ranks_sharing_a_batch` has counted the stages."""
        return self._find("HybridParallelModule") is not None or any(re.match("pp|pipe", n) for n in self._degrees())

    def _meshes(self) -> set[Any]:
        return {getattr(own, "device_mesh", None) for own in self._own_parameters()} - {None}

    def _degrees(self) -> dict[str, int]:
        """The sizes of the named dimensions of the parameters' meshes."""
        degrees: dict[str, int] = {}
        for mesh in self._meshes():
            root = mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else mesh
            for each in (mesh, root):
                degrees |= dict(zip(each.mesh_dim_names or (), each.shape, strict=False))
        return degrees
