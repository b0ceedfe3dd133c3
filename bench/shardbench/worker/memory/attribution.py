"""Gives each block its part of the memory split, its module and its line."""

import functools
import gc
import linecache
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardbench.schema.records import HELD_PARTS, SMALLER, WORKSPACES, AtPeak, HeldPart, Holder, Savable, StepMemory
from shardbench.worker.memory import stacks
from shardbench.worker.memory.blocks import BEFORE, ROUNDING, Block, MemoryTrace, Moment
from shardbench.worker.memory.module_names import ModuleNames, Name
from virtual_gpu.hooks.storages import local

_MOST_HOLDERS = 20
_WORKSPACE, _HOPPER_WORKSPACE = 2 * 4096 * 1024 + 8 * 16 * 1024, 32 * 2**20  # torch's defaults for cuBLAS
_CROSS_ENTROPY = re.compile(r"cross_?entropy|log_softmax|nll_loss", re.IGNORECASE)
_LOSS = re.compile(rf"{_CROSS_ENTROPY.pattern}|logits|lm_head", re.IGNORECASE)
_GATHERS = re.compile(r"gather|unshard|fetch")
_MAKES_WEIGHTS = re.compile(r"_apply|reset_parameters|from_pretrained|materialise|.*flat_param.*|.*shard.*|.*chunk.*")


class Attribution:
    def __init__(
        self,
        traced: MemoryTrace,
        key: Callable[[torch.Tensor], int | None],
        models: list[nn.Module],
        parameters: list[torch.Tensor],
        optimizer_state: list[torch.Tensor],
    ) -> None:
        self._trace, self._names = traced, ModuleNames(models)
        self._parts: dict[Block | None, HeldPart] = {}
        self._owners: dict[Block | None, set[Name]] = {}
        self._gradient_sizes: dict[int, set[Name]] = {}
        self._state_to_come, self._has_adam = 0, False

        def block_of(tensor: Any) -> Block | None:
            found = key(getattr(tensor, "ds_tensor", tensor)) if isinstance(tensor, torch.Tensor) else None
            return traced.alive.get(found) if found else None

        with torch._C.DisableTorchFunction():
            named: dict[int, set[Name]] = {}
            for name, tensor in self._names.tensors():
                if named.setdefault(id(tensor), {name}) != {name}:
                    continue  # a tied weight goes by its first name
                self._owners.setdefault(block_of(tensor), set()).add(name)
                self._parts[block_of(tensor)] = "parameters" if isinstance(tensor, nn.Parameter) else "gathered"
                if tensor.requires_grad and tensor.is_leaf:
                    self._owners.setdefault(block_of(tensor.grad), set()).add(name)
                    self._parts[block_of(tensor.grad)] = "gradients"
                    self._gradient_sizes.setdefault(tensor.numel() * tensor.element_size(), set()).add(name)
            self._owners.pop(None, None)
            for optimizer in (thing for thing in gc.get_objects() if issubclass(type(thing), torch.optim.Optimizer)):
                self._state_to_come = max(self._state_to_come, _moments_to_come(optimizer))  # a wrapper repeats them
                self._has_adam |= (
                    type(optimizer).__name__.endswith(("Adam", "AdamW"))
                    and "bitsandbytes" not in type(optimizer).__module__
                )
                for weight, state in vars(optimizer).get("state", {}).items():
                    names = named.get(id(weight)) or self._owners.get(block_of(weight), set())
                    for block in filter(None, map(block_of, state.values() if isinstance(state, dict) else ())):
                        self._owners.setdefault(block, set()).update(names)
            self._parts |= dict.fromkeys(map(block_of, parameters), "parameters")
            self._parts |= dict.fromkeys(map(block_of, optimizer_state), "optimizer_state")
        weights = [block for block, part in self._parts.items() if block and part == "parameters"]
        self._parts |= {block: "gathered" for block in weights if _is_gathered(block)}
        for block, size in (*traced.peak.sizes.items(), *filter(None, [traced.refused])):
            if block.guessed and size in self._gradient_sizes:  # a weight's gradient, on its way to `.grad`
                block.stack, block.gradient = (), True
        self._place_untraced_blocks()
        self._workspaces = _workspaces(traced) - self._parts.keys()
        self._parts |= dict.fromkeys(self._workspaces, "activations")

    def _place_untraced_blocks(self) -> None:
        """A tensor kept from an untraced step takes the line that has left one of the same size in this step."""
        left: dict[int, set[stacks.Stack]] = {}
        for moment in sorted(self._trace.moments, key=lambda moment: moment.time)[-1:]:
            for block, size in moment.sizes.items():
                if block.born != BEFORE and not block.backward and block not in self._parts:
                    left.setdefault(size, set()).add(block.stack)
        for block, size in self._trace.peak.sizes.items():
            if block.kept and not block.stack and block not in self._parts and len(left.get(size, ())) == 1:
                (block.stack,) = left[size]

    def part(self, block: Block) -> HeldPart:
        if block in self._parts:
            return self._parts[block]
        if block.gradient:
            return "gradients"
        of_setup = block.born == BEFORE and not block.kept
        return "gathered" if block.for_engine or (of_setup and _is_a_buffer(block.stack)) else "activations"

    def holder(self, block: Block, size: int, building: bool = False) -> Holder:
        part = self.part(block)
        if block in self._workspaces:
            return Holder(bytes=size, part=part, module=WORKSPACES, where=None)
        if building and block not in self._parts:
            makes_weights = any(_MAKES_WEIGHTS.fullmatch(function) for _, _, function in block.stack)
            part = "parameters" if makes_weights else "gathered" if _is_a_buffer(block.stack) else "activations"
        module = self._names.text(self._owners[block]) if self._owners.get(block) else self._names.of_stack(block.stack)
        if part == "gradients" and not module:
            module = self._names.text(self._gradient_sizes.get(size, ()))
        where = stacks.where(block.stack)
        if part == "activations" and not module and _mentions(block, _CROSS_ENTROPY):
            module = "(the loss)"
        if part == "activations" and not module and any("/torch/optim/" in file for file, _, _ in block.stack):
            module = "(the optimizer's temporaries)"
        if part == "activations" and not (module or where):
            module = "(made in a step that was not traced)" if block.born == BEFORE else "(the backward pass)"
        return Holder(bytes=size, part=part, module=module, where=where)

    def holders(self, moment: Moment, building: bool = False) -> list[Holder]:
        """The largest holders, and for each part the sum of the smaller ones."""
        sizes: Counter[tuple[HeldPart, str | None, str | None]] = Counter()
        for block, size in moment.sizes.items():
            holder = self.holder(block, size, building)
            sizes[holder["part"], holder["module"], holder["where"]] += size
        for place, size in sizes.most_common()[_MOST_HOLDERS:]:
            del sizes[place]
            sizes[place[0], SMALLER, None] += size
        return [Holder(bytes=size, part=p, module=m, where=w) for (p, m, w), size in sizes.most_common() if size]

    def _by_part(self, moment: Moment) -> dict[HeldPart, int]:
        sizes = dict.fromkeys(HELD_PARTS, 0)
        for block, size in moment.sizes.items():
            sizes[self.part(block)] += size
        return sizes

    def at_peak(self, between_steps: tuple[int, int] | None = None) -> AtPeak:
        sizes = self._by_part(self._trace.peak)
        parts: tuple[HeldPart, ...] = ("parameters", "optimizer_state")
        for part, size in zip(parts, between_steps or (), strict=False):
            sizes["gathered"] += sizes[part] - size  # Gemini's shards look like its gathered chunks
            sizes[part] = size
        return AtPeak(
            tensor_bytes=sum(sizes.values()),
            parameter_bytes=sizes["parameters"],
            gradient_bytes=sizes["gradients"],
            optimizer_state_bytes=sizes["optimizer_state"],
            temporary_bytes=sizes["activations"],
        )

    def step_memory(self, parameter_bytes: int = 0) -> StepMemory:
        """Memory through the step, by part. `parameter_bytes` finds Gemini's shards, which it replaces as it runs."""
        moments = sorted(self._trace.moments, key=lambda moment: moment.time)
        sizes = list(map(self._by_part, moments))
        for each in sizes:
            shards = min(max(0, parameter_bytes - each["parameters"]), each["gathered"])
            each["parameters"] += shards
            each["gathered"] -= shards
        return StepMemory(
            times=[moment.time for moment in moments],
            parts={part: [each[part] for each in sizes] for part in HELD_PARTS},
            phase_ends=self._trace.phase_ends,
        )

    def savable(self, sizes: dict[Block, int]) -> Savable:
        """The bytes of `sizes` that checkpointing, a chunked loss or sharding could save."""
        activations = {block: size for block, size in sizes.items() if self.part(block) == "activations"}
        activations = {block: size for block, size in activations.items() if block not in self._workspaces}
        in_layers = {block for block in activations if "*" in (self._names.of_stack(block.stack) or "")}
        outside = {block: size for block, size in activations.items() if block not in in_layers}
        named = (size for block, size in outside.items() if not block.guessed and _mentions(block, _LOSS))
        logits = max(named, default=0)
        loss = sum(size for size in outside.values() if 0.45 * logits <= size <= 2.2 * logits)  # in 16 bits or in 32
        saved = {block: activations[block] for block in in_layers if not block.backward and not _is_checkpointed(block)}
        held = self._by_part(Moment(0, sizes))
        return Savable(
            checkpointing_bytes=_beyond_inputs(saved, loss),
            loss_bytes=loss,
            state_bytes=held["parameters"] + held["optimizer_state"] + self._state_to_come,
            moments_bytes=self._state_to_come + (held["optimizer_state"] if self._has_adam else 0),
            sharded=any(stacks.is_sharding(block.stack) for block in sizes),
        )


def _moments_to_come(optimizer: torch.optim.Optimizer) -> int:
    """The bytes of Adam's two moments that its first step has yet to make."""
    name, own = type(optimizer).__name__, vars(optimizer)
    groups = own.get("param_groups", []) if name.endswith(("Adam", "AdamW")) and "CPU" not in name else []
    weights = (weight for group in groups for weight in group["params"] if not own.get("state", {}).get(weight))
    return sum(2 * local(weight).numel() * weight.element_size() for weight in weights if weight.requires_grad)


@functools.cache
def _is_a_buffer(stack: stacks.Stack) -> bool:
    """Whether a block from set-up is a library's buffer, and not the script's own tensor, such as its data."""
    files = (file for file, _, _ in stack if not re.search(r"/virtual_gpu/|/torch/(?!distr|nn/parallel)", file))
    return stacks.author(next(files, "<none>")) != "user" and not stacks.calls(stack, "forward")


def _is_gathered(block: Block) -> bool:
    """Whether a block is a gathered copy, at which a layer's parameters point while it runs."""
    return any(_GATHERS.search(function) for _, _, function in stacks.engine_frames(block.stack))


def _mentions(block: Block, words: re.Pattern[str]) -> bool:
    own = next(((file, line) for file, line, _ in block.stack if stacks.author(file) != "machinery"), ("", 0))
    return bool(words.search(" ".join([linecache.getline(*own), *(function for _, _, function in block.stack)])))


def _is_checkpointed(block: Block) -> bool:
    return any(file.endswith(("/utils/checkpoint.py", "/checkpointing.py")) for file, _, _ in block.stack)


def _workspaces(traced: MemoryTrace) -> set[Block]:
    """The blocks that are cuBLAS workspaces. A tensor may have the size of Hopper's, but not its lifetime."""
    sizes, lasting = traced.peak.sizes, set(traced.alive.values()) if traced.moments else ()
    rounds = [block for block in lasting if sizes.get(block) == _HOPPER_WORKSPACE and block.born == BEFORE]
    rounds = [block for block in rounds if block.kept and not block.for_engine]
    alone = [block for block in rounds if sum(other.stack == block.stack for other in rounds) == 1]
    passing = [block for block, size in sizes.items() if size == _HOPPER_WORKSPACE and block.momentary]  # newer torches
    return {block for block, size in sizes.items() if size == _WORKSPACE}.union(alone, passing, [ROUNDING])


def _beyond_inputs(saved: dict[Block, int], loss: int) -> int:
    """The bytes that checkpointing saves. It keeps each layer's input, and one layer's activations at a time."""
    total, repeats = sum(saved.values()), Counter((block.stack, size) for block, size in saved.items())
    if not total:
        return 0
    # One line makes one or more tensors of a size in each layer. The rarest are temporaries of the layer that failed.
    layers = below = 0
    for (_, size), count in sorted(repeats.items(), key=lambda entry: entry[1]):
        if below <= total / 5:
            layers, below = count, below + count * size
    layer = total / layers
    hidden = min((size for size in saved.values() if size > layer / 300), default=0)  # a norm's statistics are smaller
    return max(0, round(total - layers * hidden - max(0, layer - loss)))
