"""The card on which the cost model gives the times that were measured."""

import math
from dataclasses import replace

from shardbench.schema.calibration import FP32_SIDE, HEADS, MOVED_BYTES, SIDE, GpuFacts, Timings
from virtual_gpu import collectives
from virtual_gpu.cards import Card, peak_tflops
from virtual_gpu.cost_model import CALL_FRAC, KERNEL_S, CostModel, Operand, dense
from virtual_gpu.topology import Group

_HALF, _SINGLE = Operand((), (), "bfloat16", 2), Operand((), (), "float32", 4)
_ROUNDS = 6  # each rate also shows a little in the others' timings


def as_it_is(like: Card, gpu: GpuFacts) -> Card:
    """With what the driver says of it, and the rates of the card that it is like."""
    peak = peak_tflops(gpu.name) or like.tensor_tflops * gpu.multiprocessors / like.multiprocessors
    card = replace(like, title=gpu.name.removeprefix("NVIDIA "), tensor_tflops=peak, memory_mib=gpu.memory_mib)
    return replace(card, architecture=gpu.architecture, multiprocessors=gpu.multiprocessors)


def _product_s(card: Card, side: int, kind: Operand) -> float:
    square = dense((side, side), kind)
    return KERNEL_S + CostModel(card).product_of(square, square)[1]


def _closer(card: Card, timed: Timings) -> Card:
    model, burst_s = CostModel(card), _product_s(replace(card, sustained_frac=1), SIDE, _HALF)
    gains = {
        "tensor_efficiency": burst_s / timed.burst_product_s,
        "sustained_frac": _product_s(card, SIDE, _HALF) / burst_s * timed.burst_product_s / timed.sustained_product_s,
        "fp32_tflops": _product_s(card, FP32_SIDE, _SINGLE) / timed.fp32_product_s,
        "memory_gb_s": (KERNEL_S + model.traffic(3 * MOVED_BYTES)[1]) / timed.sum_s,
        "host_link_gb_s": (KERNEL_S + MOVED_BYTES / model.host_link_bytes_per_s) / timed.upload_s,
    }
    if timed.attention_s:
        query, fused = dense(HEADS, _HALF), card.architecture >= 80
        ways = (
            model.attention("flash" if fused else "efficient", query, HEADS[2] / 2, back, 0) for back in (False, True)
        )
        gains["attention_frac"] = sum(seconds for _, seconds in ways) / timed.attention_s
    if timed.all_gather_s:
        node = Group(timed.ranks, timed.ranks)
        gains["link_frac"] = (
            collectives.seconds(card, collectives.Pattern.ONE_PASS, node, MOVED_BYTES) / timed.all_gather_s
        )
    return replace(card, **{name: getattr(card, name) * gain for name, gain in gains.items()})


def calibrated(like: Card, gpu: GpuFacts, timed: Timings) -> Card:
    operator_us = timed.operator_s * 1e6 / (1 + CALL_FRAC)  # each was timed with the one call that ran it
    card = replace(as_it_is(like, gpu), operator_us=operator_us, outside_mib=timed.outside_mib)
    for _ in range(_ROUNDS):
        card = _closer(card, timed)
    if card.tensor_efficiency > 1:  # it is clocked above its nominal peak, or that was only guessed
        peak = math.ceil(card.tensor_tflops * card.tensor_efficiency)
        card = replace(card, tensor_tflops=peak, tensor_efficiency=card.tensor_tflops * card.tensor_efficiency / peak)
    return card
