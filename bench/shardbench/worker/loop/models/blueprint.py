"""A model with no weights yet, which an engine fills in as it shards. It knows nothing of any engine."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

from shardbench.schema.declare import chosen
from shardbench.schema.errors import BadInput, Unsupported
from shardbench.schema.model_facts import ModelFacts
from shardbench.schema.model_outline import EXPERTS_KEYS, FEED_FORWARD_KEYS
from shardbench.schema.spec import Spec
from shardbench.worker import features
from shardbench.worker.dtypes import DTYPES
from shardbench.worker.loop.lower_bounds import check_masks_fit
from shardbench.worker.loop.models import adapters, selective
from shardbench.worker.loop.models.configure import has_experts, make_config, positions, untie_head
from shardbench.worker.loop.models.stored import Part, StoredForm
from shardbench.worker.loop.models.weights import NoWeights, PretrainedWeights, RandomWeights, weights_for
from shardbench.worker.loop.packing import packing_obstacle
from shardbench.worker.loop.tasks import task_for
from shardbench.worker.patches import transformers_gpt2
from shardbench.worker.patches.torch_meta import meta_parameters
from shardbench.worker.patches.transformers_recurrent_gemma import recurrent_gemma_fresh_state


@dataclass
class Slot:
    """One parameter, and every place that holds it."""

    shape: torch.Size
    requires_grad: bool
    names: list[str] = field(default_factory=list)
    holders: list[tuple[nn.Module, str]] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)  # what a checkpoint stores it as
    is_adapter: bool = False
    quantized: bool = False
    transposed: bool = False  # a 4-bit layer has taken the place of GPT-2's Conv1D

    def fill(self, value: torch.Tensor) -> None:
        parameter = value if self.quantized else nn.Parameter(value, self.requires_grad)
        for module, attribute in self.holders:
            setattr(module, attribute, parameter)


@dataclass(frozen=True)
class Block:
    """A transformer layer's place in its stack."""

    name: str
    stack: nn.ModuleList
    index: int

    def wrap(self, wrapper: Callable[[nn.Module], Any]) -> None:
        self.stack[self.index] = wrapper(self.stack[self.index])


class Blueprint:
    def __init__(self, spec: Spec, device: torch.device | None = None) -> None:
        """Build the model on the meta device. `device` is where weights will be quantized."""
        self._settings = settings = spec.settings
        self._device = device or torch.device("cpu")
        try:
            config, self.findings = make_config(spec)
            check_masks_fit(config)
            self.task = task_for(settings, config)
            config._attn_implementation = chosen(settings.attention, "eager")
            with meta_parameters():
                self.module = self.task.model_classes[type(config)](config).train()
        except LookupError as error:
            raise Unsupported(f"{settings.model}: {error}") from error
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise BadInput(f"{settings.model} cannot be built with these settings: {error}") from error
        untie_head(self.module, config)
        self.config = self.module.config
        if self.config.model_type == "recurrent_gemma":
            recurrent_gemma_fresh_state()
        if settings.packing and self.config.model_type == "gpt2":
            transformers_gpt2.allow_square_masks()
        self._made: dict[str, object] = {}
        self.slots = _find_slots(self.module)
        self.blocks = _find_blocks(self.module)
        self._weights = weights_for(spec, self.module)
        self._stored = StoredForm(self.module)
        self._find_parts()
        self._adapter_weights = self._weights if spec.card else RandomWeights(settings.seed, self.config)
        if settings.quantization != "none":
            self._quantize()
        if settings.adapter != "none":
            self._adapt()

    def _quantize(self) -> None:
        dtype, layers = DTYPES[self._settings.working_type], (block.stack[block.index] for block in self.blocks)
        replaced = {old: new for layer in layers for old, new in adapters.make_4_bit(layer, dtype).items()}
        for slot in self.slots:
            layer, attribute = slot.holders[0]
            if layer in replaced:
                slot.quantized, slot.transposed = attribute == "weight", not isinstance(layer, nn.Linear)
                slot.holders = [(replaced.get(module, module), name) for module, name in slot.holders]
        self.module.is_loaded_in_4bit = True  # which tells peft

    def _adapt(self) -> None:
        """Add the adapters. The model's own parameters keep their names, and so the values that they have without."""
        with meta_parameters():
            adapters.add_lora(self.module, self._settings.lora)
        own = {holder: slot for slot in self.slots for holder in slot.holders}
        by_name = {name: slot for slot in self.slots for name in slot.names}
        for slot in _find_slots(self.module):
            if slot.holders[0] in own:
                own[slot.holders[0]].requires_grad = slot.requires_grad
                continue
            original = by_name.get(slot.names[0].replace(".modules_to_save.default", ""))
            slot.parts = original.parts if original else [Part([self._stored_name(slot, by_name)], slot.shape)]
            slot.is_adapter = original is None
            self.slots.append(slot)

    @staticmethod
    def _stored_name(adapter: Slot, by_name: dict[str, Slot]) -> str:
        """Name an adapter after its layer's name in a checkpoint, which every version of transformers shares."""
        layer, _, rest = adapter.names[0].partition(".lora_")
        base = by_name.get(f"{layer}.weight")
        return f"{base.parts[0].names[0].removesuffix('.weight')}.lora_{rest}" if base else adapter.names[0]

    def _find_parts(self) -> None:
        own = [Part(slot.names, slot.shape) for slot in self.slots]
        for slot, itself, parts in zip(self.slots, own, self._stored.parts(own), strict=True):
            slot.parts = parts
            if isinstance(self._weights, PretrainedWeights):
                if not self._weights.has(parts[0].names) and self._weights.has(slot.names):  # saved as it is held
                    slot.parts = [itself]
                for part in slot.parts:
                    self._weights.find(part.names, part.shape)

    def facts(self) -> ModelFacts:
        methods = {"torch": bool(self.blocks), "transformers": self.module.supports_gradient_checkpointing}
        if self._settings.use_cache and features.mutates_cache(self.module):
            methods["torch"] = False
        widths = (getattr(self.config, key, None) for key in FEED_FORWARD_KEYS)
        return ModelFacts(
            parameters=sum(slot.shape.numel() for slot in self.slots),
            width=self.config.hidden_size,
            max_positions=positions(self.config, "encoder"),
            max_target_positions=positions(self.config, "decoder") if self.config.is_encoder_decoder else None,
            attention=features.attention_kernels(type(self.module)),
            checkpoint_impl=[method for method, available in methods.items() if available],
            has_experts=has_experts(self.config),
            frozen_parameters=sum(slot.shape.numel() for slot in self.slots if not slot.requires_grad),
            skips_idle_experts=features.skips_idle_experts(self.module),
            is_encoder_decoder=self.config.is_encoder_decoder,
            family=self.config.model_type,
            heads=(heads := getattr(self.config, "num_attention_heads", 0)),
            key_value_heads=getattr(self.config, "num_key_value_heads", None) or heads,
            blocks=len(self.blocks),
            experts=next((count for key in EXPERTS_KEYS if (count := getattr(self.config, key, None))), 0),
            vocabulary=self.task.classes,
            sliding_window=getattr(self.config, "sliding_window", None),
            packing_obstacle=packing_obstacle(self.module),
            attention_chunk=getattr(self.config, "attention_chunk_size", None),
            feed_forward=next((size for size in widths if isinstance(size, int)), None),
        )

    def frozen_bytes(self) -> int:
        """The bytes of one whole copy of the frozen parameters."""
        element = 4 if self._settings.precision == "fp32" else 2
        frozen = (slot for slot in self.slots if not slot.requires_grad)
        return round(sum(slot.shape.numel() * (0.5 if slot.quantized else element) for slot in frozen))

    def add_checkpointing(self, method: str) -> None:
        if self._settings.quirks.recompute_all:
            features.recompute_to_the_end()
        if method == "transformers":
            self.module.gradient_checkpointing_enable()
            if self._settings.adapter != "none":  # a reentrant checkpoint of frozen inputs would give no gradients
                self.module.enable_input_require_grads()
            return
        options: dict[str, Any] = {"checkpoint_impl": CheckpointImpl.NO_REENTRANT}
        if self._settings.checkpoint_policy == "selective_op":
            selective.check_available()
            options["context_fn"] = selective.contexts
        for block in self.blocks[:: self._settings.checkpoint_every]:
            block.wrap(lambda layer: checkpoint_wrapper(layer, **options))

    def value(self, slot: Slot) -> torch.Tensor:
        if not slot.parts[0].fused:
            return self._value_of(slot.parts[0], slot.is_adapter)
        if isinstance(self._weights, NoWeights):  # whose index of places alone could fill this machine's memory
            return self._weights.get(slot.names, slot.shape)
        places = self._stored.places(slot.names[0], slot.shape)
        value = torch.empty(slot.shape.numel())
        for part in slot.parts:
            value[places[part.names[0]]] = self._value_of(part)
        return value.view(slot.shape)

    def _value_of(self, part: Part, is_adapter: bool = False) -> torch.Tensor:
        value = (self._adapter_weights if is_adapter else self._weights).get(part.names, part.shape)
        stride = max(1, value.numel() // 64)
        sample = [] if isinstance(self._weights, NoWeights) else value.flatten()[::stride].tolist()
        self._made[part.names[0]] = (tuple(part.shape), sample)
        return value

    def weights_digest(self) -> str:
        """A hash of the names, the shapes and a sample of the values that were given to the engine."""
        for slot in self.slots:  # of other ranks' stages and experts too
            for part in (part for part in slot.parts if part.names[0] not in self._made):
                self._value_of(part, slot.is_adapter)
        return hashlib.sha256(repr(sorted(self._made.items())).encode()).hexdigest()[:12]

    def materialise(self, slots: list[Slot], device: torch.device | None = None, dtype: Any = None) -> None:
        """Give `slots` their values, by default as master weights on the host. Frozen ones take the compute dtype."""
        for slot in slots:
            as_master = slot.requires_grad or (self._settings.quirks.fp32_norms and len(slot.shape) == 1)
            kept_as = (dtype or DTYPES[self._settings.master_weights]) if as_master else None
            value = self.value(slot).to(kept_as or DTYPES[self._settings.working_type])  # where the virtual GPU sees it
            if slot.quantized:
                slot.fill(adapters.packed(slot.holders[0][0], value.t() if slot.transposed else value, self._device))
            else:
                slot.fill(value.to(device) if device else value)

    def whole(self, device: torch.device, dtype: torch.dtype | None = None) -> nn.Module:
        """The model for an engine that does not shard its parameters. The host still holds only one at a time."""
        self.materialise(self.slots, device, dtype)
        return self.module.to(device)

    def keep_only(self, modules: list[nn.Module]) -> None:
        """Remove every parameter outside `modules`, as other pipeline stages hold those."""
        kept = {inner for module in modules for inner in module.modules()}
        for slot in self.slots:
            for module, attribute in (holder for holder in slot.holders if holder[0] not in kept):
                setattr(module, attribute, None)
            slot.holders = [holder for holder in slot.holders if holder[0] in kept]

    def shard_by_unit(self, shard: Callable[[nn.Module], Any], *placement: Any) -> nn.Module:
        self.fill_and_shard_blocks(shard, *placement)
        return shard(self.module)

    def fill_and_shard_blocks(self, shard: Callable[[nn.Module], Any], *placement: Any) -> None:
        """Each block is given weights and sharded before the next one has any, and then the rest of the model is.

        A block that shares a parameter with anything outside itself goes with the rest: tied weights stay together.
        """
        rest = [slot for slot in self.slots if slot.holders]
        for block in self.blocks:
            prefix = f"{block.name}."
            own = [slot for slot in rest if any(name.startswith(prefix) for name in slot.names)]
            if own and all(name.startswith(prefix) for slot in own for name in slot.names):
                self.materialise(own, *placement)
                block.wrap(shard)
                for slot in own:
                    slot.holders = []  # or a layer that `shard` has replaced would keep its whole weight alive
                rest = [slot for slot in rest if not slot.names[0].startswith(prefix)]
        self.materialise(rest, *placement)


def _find_slots(model: nn.Module) -> list[Slot]:
    slots: dict[int, Slot] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in module.named_parameters(recurse=False):
            slot = slots.setdefault(id(parameter), Slot(parameter.shape, parameter.requires_grad))
            slot.names.append(f"{prefix}.{attribute}".lstrip("."))
            slot.holders.append((module, attribute))
    return list(slots.values())


def _find_blocks(model: nn.Module) -> list[Block]:
    """The members of the outermost module lists, which is where every transformers model keeps its layers."""
    blocks: list[Block] = []
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not any(name.startswith(f"{block.name}.") for block in blocks):
            blocks += [Block(f"{name}.{index}", module, index) for index in range(len(module))]
    return blocks
