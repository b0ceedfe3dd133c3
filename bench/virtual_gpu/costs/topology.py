"""How a job's GPUs are laid out."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Group(NamedTuple):
    """The ranks of a collective."""

    ranks: int
    per_node: int  # the most of them that share a node

    @property
    def spans_nodes(self) -> bool:
        return self.ranks > self.per_node


@dataclass(frozen=True)
class Cluster:
    ranks: int = 1
    gpus_per_node: int = 1  # that the job uses

    @classmethod
    def for_launch(cls, ranks: int, asked_per_node: int, most_per_node: int) -> "Cluster":
        """Ranks that a launcher puts on a node with too few GPUs are spread evenly over as few nodes as hold them."""
        asked = min(ranks, asked_per_node)
        nodes = math.ceil(asked / most_per_node)
        return cls(ranks, math.ceil(asked / nodes))

    def group(self, members: Iterable[int]) -> Group:
        on_nodes = Counter(rank // self.gpus_per_node for rank in members)
        return Group(on_nodes.total(), max(on_nodes.values()))
