"""The options of PyTorch's engines."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from shardbench.schema.common_settings import CommonSettings
from shardbench.schema.declare import AUTO, Auto, chosen, option, placement_option, resolved
from shardbench.schema.engines.base import CAUSAL_FAMILIES, FLATTENED, EngineOptions, Splits
from shardbench.schema.facts import Stack
from shardbench.schema.layout import Layout
from shardbench.schema.model_facts import ModelFacts

_DEEPSEEK = ("deepseek_v2", "deepseek_v3")


@dataclass(frozen=True)
class FsdpOptions(EngineOptions):
    # fmt: off
    sharding_strategy: Literal["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2"] = (
        option("FULL_SHARD", "What is sharded, and how long parameters stay gathered.")
    )
    shard_group_size: int | Auto = option(AUTO,
        "Under a hybrid strategy, the number of ranks that shard one copy of the model. `auto` is one node's ranks.",
        ge=1)
    use_orig_params: bool | Auto = option(AUTO,
        "Expose the original parameters to the optimizer. `auto` is on wherever that works.")
    backward_prefetch: Literal["BACKWARD_PRE", "BACKWARD_POST", "none"] = option("BACKWARD_PRE",
        "When the next unit is all-gathered in the backward pass.")
    forward_prefetch: bool = option(False, "All-gather the next unit before this one's forward pass.")
    limit_all_gathers: bool = option(True,
        "Use FSDP's rate limiter, which blocks the host to limit the all-gathers in flight.")
    cpu_offload: bool | Auto = placement_option(AUTO,
        "Keep parameters, gradients and Adam's state on the host. `auto` is on with `offload=all`.")
    no_sync: bool = option(False,
        "Accumulate unsharded gradients locally, and reduce them only in a step's last micro-batch.")
    # fmt: on

    @property
    def hybrid(self) -> bool:
        return "HYBRID" in self.sharding_strategy

    def offloads(self, settings: CommonSettings) -> bool:
        return resolved(self.cpu_offload)

    def shards(self, settings: CommonSettings) -> float:
        return 1 if self.sharding_strategy == "NO_SHARD" else resolved(self.shard_group_size)

    def shards_frozen(self, settings: CommonSettings) -> bool:
        return True

    def for_case(self, settings: CommonSettings) -> FsdpOptions:
        offload = chosen(self.cpu_offload, settings.offload == "all")
        return replace(
            self,
            cpu_offload=offload,
            shard_group_size=chosen(
                self.shard_group_size, settings.layout.ranks_per_node if self.hybrid else settings.layout.data
            ),
            use_orig_params=chosen(self.use_orig_params, False if offload and settings.device == "cpu" else AUTO),
        )

    @property
    def keeps_weights_gathered(self) -> bool:
        return self.sharding_strategy not in ("FULL_SHARD", "HYBRID_SHARD")

    def faster_communication(self, settings: CommonSettings) -> str | None:
        if self.sharding_strategy != "FULL_SHARD":
            return None
        return f"fsdp.sharding_strategy={'HYBRID_SHARD' if settings.layout.nodes > 1 else 'SHARD_GRAD_OP'}"

    def for_worker(self, model: ModelFacts, stack: Stack) -> FsdpOptions:
        return replace(self, use_orig_params=chosen(self.use_orig_params, "use_orig_params" in stack.features))

    def needs(self, settings: CommonSettings) -> list[str]:
        wanted = {
            "use_orig_params": self.use_orig_params,
            "hybrid sharding": self.hybrid,
            "fp16 with offload": self.cpu_offload and settings.precision == "fp16",
        }
        return [feature for feature in wanted if wanted[feature]]

    def refusal(self, settings: CommonSettings) -> str | None:
        if settings.optimizer == "adafactor":
            return FLATTENED.format("FSDP")
        if settings.offload == "optimizer":
            return "FSDP offloads the optimizer only together with the parameters: use offload=all"
        if self.cpu_offload and self.use_orig_params and settings.device == "cpu":
            return "on CPU ranks FSDP trains wrongly when it offloads with use_orig_params: set it to false"
        if self.cpu_offload and settings.grad_accumulation > 1 and not self.no_sync:
            return "FSDP loses accumulated gradients when it offloads: set fsdp.no_sync=true"
        if settings.compile and not self.use_orig_params:
            return "FSDP can be compiled only with use_orig_params"
        if self.hybrid and settings.layout.data % resolved(self.shard_group_size):
            return f"fsdp.shard_group_size={self.shard_group_size} does not divide world_size={settings.layout.data}"
        if not self.hybrid and self.shard_group_size != settings.layout.data:
            return f"fsdp.shard_group_size needs a hybrid sharding strategy, not {self.sharding_strategy}"
        return None


@dataclass(frozen=True)
class Fsdp2Options(EngineOptions):
    splits: ClassVar[Splits] = {
        "tensor_parallel": ("llama", "gpt2", "t5", "mistral", "qwen2", "qwen3"),
        "sequence_parallel": CAUSAL_FAMILIES,
        "pipeline_parallel": (*CAUSAL_FAMILIES, *_DEEPSEEK),
        "expert_parallel": ("mixtral", "qwen3_moe", *_DEEPSEEK),
    }
    schedules: ClassVar[tuple[str, ...]] = ("1f1b", "gpipe", "interleaved", "zero-bubble")
    fp8_recipes: ClassVar[tuple[str, ...]] = ("tensorwise", "rowwise")

    reshard_after_forward: bool | Auto = option(
        AUTO,
        "Free a block's gathered parameters between the forward and backward passes. "
        "`auto` is on except in a pipeline.",
    )
    shard_group_size: int | Auto = option(
        AUTO,
        "The number of ranks that shard one copy of the model. The groups are replicas. `auto` is all the ranks.",
        ge=1,
    )
    no_sync: bool = option(
        False, "Accumulate unsharded gradients locally, and reduce them only in a step's last micro-batch."
    )
    rotate_method: Literal["allgather", "alltoall"] = option(
        "allgather", "With `sequence_parallel`, whether keys and values are all-gathered or passed around a ring."
    )

    def shards(self, settings: CommonSettings) -> float:
        return resolved(self.shard_group_size) * settings.layout.tensor * settings.layout.pipeline

    def length_multiple(self, layout: Layout) -> int:
        """Each rank takes a piece from both ends of the sequence, which balances causal attention."""
        return layout.sequence * math.lcm(min(2, layout.sequence), layout.tensor)

    def shards_frozen(self, settings: CommonSettings) -> bool:
        return True

    def needs(self, settings: CommonSettings) -> list[str]:
        wanted = {"torchao": settings.precision == "fp8", "expert parallelism": settings.expert_parallel > 1}
        return [feature for feature in wanted if wanted[feature]]

    @property
    def keeps_weights_gathered(self) -> bool:
        return not self.reshard_after_forward

    def faster_communication(self, settings: CommonSettings) -> str | None:
        return "fsdp2.reshard_after_forward=false" if self.reshard_after_forward else None

    def for_case(self, settings: CommonSettings) -> Fsdp2Options:
        return replace(
            self,
            shard_group_size=chosen(self.shard_group_size, settings.layout.peers),
            reshard_after_forward=chosen(self.reshard_after_forward, settings.pipeline_parallel == 1),
        )

    def refusal(self, settings: CommonSettings) -> str | None:
        if other := {"adamw-8bit": "fsdp", "adafactor": "torch-zero"}.get(settings.optimizer):
            return f"{settings.optimizer} cannot update FSDP2's distributed tensors: use engine={other}"
        if settings.offload == "optimizer":
            return "FSDP2 offloads the optimizer only together with the parameters: use offload=all"
        if (peers := settings.layout.peers) % resolved(self.shard_group_size):
            ranks = (
                f"world_size={peers}" if peers == settings.world_size else f"the {peers} ranks with the same weights"
            )
            return f"fsdp2.shard_group_size={self.shard_group_size} does not divide {ranks}"
        if settings.layout.tensor > 1 and (settings.quantization, settings.lora.modules_to_save) != ("none", "none"):
            return "torch's tensor parallelism cannot split 4-bit layers, or lora.modules_to_save"
        if settings.precision == "fp16" and settings.layout.pipeline * settings.layout.expert > 1:
            return "torch's loss scaler cannot span pipeline stages or split experts: use precision=bf16"
        if resolved(self.shard_group_size) % settings.layout.expert:
            return f"expert_parallel={settings.layout.expert} does not divide fsdp2.shard_group_size"
        if settings.pipeline_schedule == "zero-bubble" and settings.compile:
            return "torch's zero-bubble schedule splits the backward pass, which a compiled block cannot do"
        if settings.pipeline_schedule == "zero-bubble" and self.reshard_after_forward:
            return "torch's zero-bubble schedule loses resharded weights' gradients: use reshard_after_forward=false"
        if settings.layout.sequence > 1 and settings.compile:
            return "torch's context parallelism swaps the attention function in every pass, which cannot be compiled"
        if (
            settings.offload == "all"
            and settings.device != "cpu"
            and (settings.precision == "fp16" or settings.max_grad_norm)
        ):
            return "with offloaded gradients FSDP2 can neither scale the loss nor clip over NCCL: use bf16, unclipped"
        return None


@dataclass(frozen=True)
class DdpOptions(EngineOptions):
    bucket_cap_mb: int = option(25, "The size of a gradient bucket, in MiB.", ge=1)
    gradient_as_bucket_view: bool = option(True, "Make gradients views into the buckets, which avoids a second copy.")

    def shards(self, settings: CommonSettings) -> float:
        return 1

    def refusal(self, settings: CommonSettings) -> str | None:
        if (settings.master_weights, settings.reduce_dtype) == ("bf16", "fp32"):
            return f"{settings.engine} reduces bf16 gradients in bf16"
        return None if settings.offload == "none" else f"{settings.engine} cannot offload"
