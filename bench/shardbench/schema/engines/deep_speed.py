"""DeepSpeed's options, under the names of its `zero_optimization` section."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from shardbench.schema.common_settings import CommonSettings
from shardbench.schema.declare import AUTO, Auto, chosen, option
from shardbench.schema.engines.base import CAUSAL_FAMILIES, FLATTENED, SCALE_GROWTH_INTERVAL, EngineOptions, Splits
from shardbench.schema.facts import Stack
from shardbench.schema.layout import Layout
from shardbench.schema.model_facts import ModelFacts


@dataclass(frozen=True)
class DeepSpeedOptions(EngineOptions):
    splits: ClassVar[Splits] = {"sequence_parallel": CAUSAL_FAMILIES}

    stage: int = option(
        3, "The ZeRO stage. 1 shards the optimizer state, 2 also the gradients, and 3 also the parameters.", ge=0, le=3
    )
    reduce_bucket_size: int | Auto = option(
        AUTO, "The number of elements reduced at once. `auto` is 5e8, or the whole model if that is less.", ge=1
    )
    allgather_bucket_size: int | Auto = option(
        AUTO,
        "The number of elements all-gathered at once after a step. `auto` is 5e8, or the whole model if that is less.",
        ge=2,
    )
    contiguous_gradients: bool = option(True, "Copy gradients into one contiguous buffer as they are computed.")
    overlap_comm: bool | Auto = option(
        AUTO, "Overlap gradient reduction with the backward pass. `auto` is on at stage 3."
    )
    stage3_prefetch_bucket_size: int = option(
        50_000_000, "The number of elements that are all-gathered ahead of their use.", ge=0
    )
    stage3_param_persistence_threshold: int = option(
        100_000, "Parameters with at most this many elements stay gathered.", ge=0
    )
    stage3_max_live_parameters: int = option(10**9, "The most parameter elements that stay gathered at once.", ge=0)
    stage3_max_reuse_distance: int = option(
        10**9, "Keep a parameter gathered if it is needed again within this many elements.", ge=0
    )
    pin_memory: bool = option(True, "Pin the host memory that `offload` uses.")

    def shards(self, settings: CommonSettings) -> float:
        whole = (1, 0.25, 0.25, 0)[self.stage]
        return 1 / (whole + (1 - whole) / settings.layout.peers)

    def divides_heads(self, layout: Layout, heads: int, key_value_heads: int) -> bool:
        """Ulysses gives each rank some heads of the whole sequence, and copies key-value heads if they are too few."""
        return heads % layout.sequence == 0 and 0 in (
            key_value_heads % layout.sequence,
            layout.sequence % key_value_heads,
        )

    def shards_frozen(self, settings: CommonSettings) -> bool:
        return self.stage == 3

    def for_case(self, settings: CommonSettings) -> DeepSpeedOptions:
        return replace(self, overlap_comm=chosen(self.overlap_comm, self.stage == 3))

    def for_worker(self, model: ModelFacts, stack: Stack) -> DeepSpeedOptions:
        # A bucket is allocated whole, so DeepSpeed's own default would charge a small model a gigabyte.
        size = min(500_000_000, model.trainable_parameters + model.trainable_parameters % 2)
        return replace(
            self,
            reduce_bucket_size=chosen(self.reduce_bucket_size, size),
            allgather_bucket_size=chosen(self.allgather_bucket_size, size),
        )

    def as_config(self, settings: CommonSettings) -> dict[str, Any]:
        """These options and the case's settings, as DeepSpeed's JSON config."""
        zero = asdict(self)
        host = {"device": "cpu", "pin_memory": zero.pop("pin_memory") and settings.device != "cpu"}
        zero |= {"offload_optimizer": host} if settings.offload != "none" else {}
        zero |= {"offload_param": host} if settings.offload == "all" else {}
        all_bf16 = ("bf16_master_weights_and_grads", "bf16_optimizer_states") * (settings.master_weights == "bf16")
        reduced = chosen(settings.reduce_dtype, settings.precision)
        return {
            **({"seq_parallel_communication_data_type": reduced} if settings.sequence_parallel > 1 else {}),
            **({"communication_data_type": settings.reduce_dtype} if settings.reduce_dtype != AUTO else {}),
            **({"zero_allow_untested_optimizer": True} if settings.optimizer != "adamw" else {}),
            "train_micro_batch_size_per_gpu": settings.batch_size,
            "gradient_accumulation_steps": settings.grad_accumulation,
            "gradient_clipping": settings.max_grad_norm,
            "bf16": {"enabled": settings.precision == "bf16", **dict.fromkeys(all_bf16, True)},
            "fp16": {
                "enabled": settings.precision == "fp16",
                "initial_scale_power": round(math.log2(settings.initial_loss_scale)),
                "loss_scale_window": SCALE_GROWTH_INTERVAL,
                "hysteresis": 1,  # halve the scale at the first overflow, as torch does
            },
            "zero_optimization": zero,
            "timers": {"throughput": {"enabled": False}},  # it would synchronise the device twice in every pass
            "zero_force_ds_cpu_optimizer": False,
        }

    def refusal(self, settings: CommonSettings) -> str | None:
        least = {"none": 0, "optimizer": 1, "all": 3}[settings.offload]
        if settings.optimizer == "adafactor":
            return FLATTENED.format("DeepSpeed")
        if settings.master_weights == "bf16" and not self.stage:
            return "DeepSpeed needs stage 1 or more for master_weights=bf16"
        if self.stage < least:
            return f"DeepSpeed needs stage {least} or more for offload={settings.offload}"
        if settings.precision == "fp16" and settings.device == "cpu":
            return "DeepSpeed has no fp16 on CPU: use bf16"
        if settings.precision == "fp16" and not math.log2(settings.initial_loss_scale).is_integer():
            return "DeepSpeed's initial_loss_scale must be a power of two"
        if settings.compile and settings.sequence_parallel > 1:
            return "Ulysses' attention cannot be compiled"
        if settings.compile and self.stage == 3:
            return "stage 3's parameter hooks break the compiled graph at every layer: use stage 2 or less"
        return None
