"""How a case's ranks divide its work."""

from dataclasses import dataclass

ACTIVATION_DEGREES = ("tensor_parallel", "sequence_parallel")  # which split each sample's activations
DEGREES = (*ACTIVATION_DEGREES, "pipeline_parallel", "expert_parallel")
CHUNKS_PER_STAGE = {"gpipe": 1, "1f1b": 1, "interleaved": 2, "zero-bubble": 2}
"""By pipeline schedule, how many separate runs of blocks each stage holds."""


@dataclass(frozen=True)
class Layout:
    """A group of ranks works on one batch. Each stage has a block of neighbouring ranks, with its part of each group.

    Experts are split across data-parallel ranks, which keep their own batches.
    """

    ranks: int
    nodes: int
    tensor: int = 1
    sequence: int = 1
    pipeline: int = 1
    expert: int = 1

    @property
    def per_stage(self) -> int:
        """The neighbouring ranks that split a sample between them, by tensor or sequence."""
        return self.tensor * self.sequence

    @property
    def group(self) -> int:
        return self.per_stage * self.pipeline

    @property
    def is_split(self) -> bool:
        return self.group * self.expert > 1

    @property
    def data(self) -> int:
        """The data-parallel degree: how many groups take different samples."""
        return max(1, self.ranks // self.group)

    @property
    def peers(self) -> int:
        """Ranks that have the same slice of each weight, and so share or shard it, and average its gradient."""
        return max(1, self.ranks_per_stage // self.tensor)

    @property
    def ranks_per_stage(self) -> int:
        return max(1, self.ranks // self.pipeline)

    def data_rank(self, rank: int) -> int:
        return rank % self.ranks_per_stage // self.per_stage

    @property
    def ranks_per_node(self) -> int:
        return max(1, self.ranks // self.nodes)
