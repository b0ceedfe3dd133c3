"""The rates of fused attention kernels, by kernel, generation of card, direction, length and head width. Pure."""

from typing import Literal, NamedTuple

from virtual_gpu.costs.cards import Card

Kernel = Literal["flash", "flash-1", "efficient", "cudnn"]


class _Rate(NamedTuple):
    """An attention kernel's speed. Each pair is for the forward and the backward pass, with heads of 128."""

    of_products: tuple[float, float]  # on long sequences, as a share of the best rate of the card's matrix products
    half_rate_keys: tuple[float, float]  # where a query meets this many keys, the rate is half of that
    other_heads: float = 0.88  # with heads of 64 or 256


# By the first architecture that each holds for. The sources, all on GitHub:
#   flash: FlashAttention-2. The charts of Dao-AILab/flash-attention (A100, H100), ai-dynamo/aiconfigurator (A100),
#     NVIDIA/cudnn-frontend's benchmarks (B200), thu-ml/SageAttention's charts and gpu-mode/ring-attention#10 (RTX).
#   flash-1: the Triton kernel of early 2023, from triton-lang/triton pull request 1917 (A100). On Hopper it is taken to
#     gain what the first FlashAttention does in those charts.
#   efficient: xformers, in the same charts (A100, and RTX going forward). The rest keep its ratio to flash: assumed.
#   cudnn: NVIDIA/cudnn-frontend's benchmarks (H200, B200) and the same charts (narrow heads).
_FLASH_RAMP, _EFFICIENT_RAMP, _FIRST_RAMP = (160, 270), (130, 170), (270, 370)
_RATES: dict[Kernel, dict[int, _Rate]] = {
    "flash": {
        0: _Rate((0.77, 0.715), _FLASH_RAMP),
        86: _Rate((1.01, 0.96), _FLASH_RAMP, 1),
        90: _Rate((0.45, 0.415), _FLASH_RAMP),
        100: _Rate((0.235, 0.19), _FLASH_RAMP),
        120: _Rate((1.01, 0.96), _FLASH_RAMP, 1),
    },
    "flash-1": {0: _Rate((0.47, 0.315), _FIRST_RAMP, 1), 90: _Rate((0.266, 0.177), _FIRST_RAMP, 1)},
    "efficient": {
        0: _Rate((0.41, 0.335), _EFFICIENT_RAMP, 0.76),
        86: _Rate((0.66, 0.54), _EFFICIENT_RAMP, 0.76),
        90: _Rate((0.24, 0.195), _EFFICIENT_RAMP, 0.76),
        100: _Rate((0.125, 0.09), _EFFICIENT_RAMP, 0.76),
        120: _Rate((0.66, 0.54), _EFFICIENT_RAMP, 0.76),
    },
    "cudnn": {90: _Rate((0.89, 0.76), (470, 640), 0.7), 100: _Rate((0.86, 0.68), (1000, 1000), 0.7)},
}


def flops_per_s(card: Card, kernel: Kernel, backward: bool, keys: float, head_width: int) -> float:
    """`keys` are those that a query meets on average. Where cuDNN has no measured rate, it is given flash's."""
    generations = _RATES["flash" if kernel == "cudnn" and card.architecture // 10 not in (9, 10) else kernel]
    rate = generations[max(first for first in generations if first <= card.architecture)]
    long = card.tensor_tflops * 1e12 * card.tensor_efficiency * card.attention_frac * rate.of_products[backward]
    return long * keys / (keys + rate.half_rate_keys[backward]) * (1 if 64 < head_width <= 128 else rate.other_heads)
