"""Facts about a model, from its config alone or from a worker that has built it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelOutline:
    """The `ModelFacts` that a preset or a config.json gives without a worker. An unknown limit is None."""

    family: str
    heads: int
    key_value_heads: int
    is_encoder_decoder: bool
    max_positions: int | None
    sliding_window: int | None
    feed_forward: int | None
    blocks: int
    experts: int


@dataclass(frozen=True)
class ModelFacts:
    """A model as one environment builds it."""

    parameters: int
    width: int
    max_positions: int | None
    attention: list[str]  # the kernels it has, best first
    checkpoint_impl: list[str]  # the methods it has, preferred first
    has_experts: bool = False
    max_target_positions: int | None = None  # of an encoder-decoder model's decoder
    frozen_parameters: int = 0
    skips_idle_experts: bool = False  # it does not call an expert that got no token
    is_encoder_decoder: bool = False
    family: str = ""  # transformers' model_type
    heads: int = 0
    key_value_heads: int = 0
    blocks: int = 0
    experts: int = 0  # in each block that has any
    vocabulary: int = 0
    sliding_window: int | None = None
    feed_forward: int | None = None  # the width inside a block's feed-forward layers
    packing_obstacle: str | None = None  # why it cannot keep packed rows apart
    attention_chunk: int | None = None  # the positions that attend to each other, in layers like Llama 4's

    @property
    def trainable_parameters(self) -> int:
        return self.parameters - self.frozen_parameters


KnownModel = ModelOutline | ModelFacts
