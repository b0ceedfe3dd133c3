"""Other machines that the cost model may have mistaken this one for.

Two logs that are simulated under the same draws share each error, which then cancels in the ratio of their times.
"""

import math
from typing import NamedTuple

from virtual_gpu.costs.cost_model import Cause, Cost, Work


class Draw(NamedTuple):
    """Factors on the time that each kind of work takes."""

    matmuls: float = 1
    attention: float = 1
    memory: float = 1
    links: float = 1
    offload: float = 1
    host: float = 1
    overlap: float = 1  # on the multiprocessors that a collective takes from the kernels beside it

    def applied_to(self, work: Work, cost: Cost) -> Cost:
        cause, seconds = cost
        by_cause = {Cause.COMPUTE: self.matmuls, Cause.MEMORY_TRAFFIC: self.memory, Cause.OFFLOAD: self.offload}
        return cause, seconds * (self.attention if work[0] == "attention" else by_cause.get(cause, self.host))


AS_MODELLED = Draw()
# Standard deviations of the factors' logarithms. They are assumed, and docs/accuracy.md checks them on real pairs.
_DEVIATIONS = Draw(matmuls=0.07, attention=0.12, memory=0.1, links=0.25, offload=0.25, host=0.3, overlap=0.4)
# Each factor is one deviation high or low, by the rows of a Hadamard matrix, so no two factors move together.
DRAWS = [
    Draw(*(math.exp(size * (-1) ** (row & column).bit_count()) for column, size in enumerate(_DEVIATIONS, 1)))
    for row in range(len(_DEVIATIONS) + 1)
]
