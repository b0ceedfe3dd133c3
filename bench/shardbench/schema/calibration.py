"""The facts and timings that `calibrate` and `selfcheck` collect from this machine's GPU."""

from dataclasses import dataclass

# What is timed. Each is large enough that its launch does not count, and all fit a card of 8 GB.
SIDE = 8192  # of a square product
FP32_SIDE = 4096
HEADS = (2, 32, 4096, 128)  # of causal attention: batch, heads, positions, width
MOVED_BYTES = 2**28  # of each tensor of a sum, of a copy from the host, and of what an all-gather gathers


@dataclass(frozen=True)
class GpuFacts:
    name: str
    memory_mib: int
    architecture: int
    multiprocessors: int
    count: int
    engines: list[str]  # those that this Python has
    versions: dict[str, str]


@dataclass(frozen=True)
class Timings:
    """The microbenchmarks' results. Each time is for one call."""

    burst_product_s: float
    sustained_product_s: float
    fp32_product_s: float
    sum_s: float
    attention_s: float | None  # forward and backward. None where torch has no fused kernel for the card
    upload_s: float
    operator_s: float
    all_gather_s: float | None  # None with one GPU
    ranks: int
    outside_mib: float
