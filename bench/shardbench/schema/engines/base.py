"""The interface between the controller and an engine's options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from shardbench.schema.common_settings import CommonSettings
from shardbench.schema.facts import Stack
from shardbench.schema.layout import Layout
from shardbench.schema.model_facts import KnownModel, ModelFacts

SCALE_GROWTH_INTERVAL = 2000  # of fp16's loss scale. The libraries' defaults differ.
FLATTENED = "{} flattens its parameters, and Adafactor needs each matrix whole: use ddp or torch-zero"
# Those that mix positions in their attention alone, and take each position's number from the caller.
CAUSAL_FAMILIES = ("llama", "gpt2", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
Splits = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class EngineOptions:
    splits: ClassVar[Splits] = {}
    """The families of models that it can split, by the key of the degree."""
    schedules: ClassVar[tuple[str, ...]] = ()
    fp8_recipes: ClassVar[tuple[str, ...]] = ()

    def for_case(self, settings: CommonSettings) -> EngineOptions:
        """Fill in the `auto` options that follow from the case's other settings."""
        return self

    def for_model(self, model: KnownModel) -> EngineOptions:
        """Fill in the `auto` options that follow from the kind of model."""
        return self

    def for_worker(self, model: ModelFacts, stack: Stack) -> EngineOptions:
        """Fill in the remaining `auto` options, from the model's size and the libraries' features."""
        return self.for_model(model)

    def refusal(self, settings: CommonSettings) -> str | None:
        """Why the engine cannot run this case, or would run it wrongly, in any environment."""
        return None

    def model_refusal(self, settings: CommonSettings, model: KnownModel) -> str | None:
        """Why the engine cannot run this model. It is asked after `for_model`."""
        return None

    def length_multiple(self, layout: Layout) -> int:
        """The number that a sample's length must be a multiple of."""
        return layout.sequence

    def divides_heads(self, layout: Layout, heads: int, key_value_heads: int) -> bool:
        return heads % layout.tensor == key_value_heads % layout.tensor == 0

    def needs(self, settings: CommonSettings) -> list[str]:
        """The features of `Stack` that the engine needs for this case."""
        return []

    def offloads(self, settings: CommonSettings) -> bool:
        return settings.offload != "none"

    @property
    def keeps_weights_gathered(self) -> bool:
        """Whether a rank holds whole working weights through a step, beside its shards."""
        return False

    def faster_communication(self, settings: CommonSettings) -> str | None:
        """An option that is off, and would hide or spare much of the engine's communication."""
        return None

    def shards_frozen(self, settings: CommonSettings) -> bool:
        """Whether frozen parameters are sharded as those that train are."""
        return False

    def shards(self, settings: CommonSettings) -> float:
        """The factor by which sharding divides the memory of the model's state."""
        return settings.layout.ranks
