"""How long a collective takes, by its size, its group and the links between them. Pure, like cost_model.py.

"aiconfigurator" is NVIDIA's tables of timings (github.com/ai-dynamo/aiconfigurator), with which
scripts/costs/kernels.py compares these formulas.
"""

import enum
import itertools
import math
from typing import NamedTuple

from virtual_gpu.costs.cards import LEAST_NVLINK_GB_S, Card
from virtual_gpu.costs.topology import Group


class Pattern(enum.IntEnum):
    """The order is that of nccl.c."""

    CHAIN = 0  # broadcast, reduce
    ONE_PASS = 1  # all-gather, reduce-scatter
    TWO_PASSES = 2  # all-reduce
    SEND = 3  # point to point
    EXCHANGE = 4  # all-to-all, gather, scatter


class _Protocol(NamedTuple):
    rate_frac: float
    start_s: float
    link_hop_s: float
    network_hop_s: float


# NCCL's own figures, from src/graph/tuning.cc: its protocol for small messages (LL), and that for large ones (Simple).
_RING = _Protocol(0.5, 6.6e-6, 0.6e-6, 2.7e-6), _Protocol(1, 8.4e-6, 3.4e-6, 14e-6)
_TREE = _Protocol(0.5, 6.8e-6, 0.6e-6, 5e-6), _Protocol(0.92, 8.4e-6, 4e-6, 14e-6)

# The share of NVLink's nominal rate that a long message reaches, between two cards and among more. Fitted to
# aiconfigurator: the A100 for the first pair of each, and the H100, H200 and B200 for the second.
_NVLINK_ONE_PASS, _NVLINK_TWO_PASSES = ((0.61, 0.76), (0.64, 0.81)), ((0.72, 0.79), (0.78, 0.87))
_SWITCH_REDUCES = 1.07  # in place of the last, where 8 such cards let their switch do the sums
_NVLINK_FILL_S = 20e-6  # see _filled
# The same for 2, 4 and 8 cards that share a host's PCIe: its L40S up to generation 4, and its RTX PRO 6000 for 5.
_PCIE, _PCIE_5 = (0.6, 0.15, 0.047), (0.5, 0.37, 0.36)
_PCIE_4_GB_S, _PCIE_5_GB_S = 32, 64  # the nominal rates of 16 lanes, at which those shares were measured
# Large all-reduces on 4 to 512 nodes reach 345 to 358 of 400 GB/s (github.com/stas00/ml-engineering, network/).
_NETWORK_EFFICIENCY = 0.9
# NCCL takes whole multiprocessors: 2 for PCIe or for each adapter (NVIDIA/nccl issue 689), and 24 for NVLink (1703).
_MULTIPROCESSORS_PER_PORT, _MULTIPROCESSORS_FOR_NVLINK = 2, 24


def _filled(sending_s: float, fill_s: float) -> float:
    """A pipeline is idle as it fills and drains. With the best size of slice, that grows as the root of the message."""
    return sending_s + math.sqrt(fill_s * sending_s)


def _nvlink_share(card: Card, pattern: Pattern, cards: int) -> float:
    if pattern == Pattern.TWO_PASSES and cards >= 8 and card.architecture >= 90:
        return _SWITCH_REDUCES
    shares = _NVLINK_TWO_PASSES if pattern == Pattern.TWO_PASSES else _NVLINK_ONE_PASS
    return shares[card.architecture >= 90][cards > 2]


def _link_share(card: Card, pattern: Pattern, cards: int) -> float:
    """The share of the link's nominal rate that a long message reaches.

    Between the measured links it is interpolated on log scales, so the rate reached grows with the nominal rate and
    never jumps.
    """
    column = 0 if cards <= 2 else 1 if cards <= 4 else 2
    measured = [
        (_PCIE_4_GB_S, _PCIE[column]),
        (_PCIE_5_GB_S, _PCIE_5[column]),
        (LEAST_NVLINK_GB_S, _nvlink_share(card, pattern, cards)),
    ]
    for (slow_gb_s, slow_share), (fast_gb_s, fast_share) in itertools.pairwise(measured):
        if card.link_gb_s < fast_gb_s:
            position = max(0, math.log(card.link_gb_s / slow_gb_s, fast_gb_s / slow_gb_s))
            return slow_share * math.pow(fast_share / slow_share, position)
    return measured[-1][1]


def _link_bytes_per_s(card: Card, pattern: Pattern, cards: int) -> float:
    return _link_share(card, pattern, cards) * card.link_frac * card.link_gb_s * 1e9


def _adapter_bytes_per_s(card: Card) -> float:
    """The network rate of one GPU. Each has an adapter of its own, whatever other groups do."""
    return _NETWORK_EFFICIENCY * card.network_gb_s * 1e9 / card.gpus_per_node


def _in_the_node_s(card: Card, pattern: Pattern, cards: int, size: float) -> float:
    return _filled(size / _link_bytes_per_s(card, pattern, cards), _NVLINK_FILL_S if card.has_nvlink else 0)


def _one_hop_s(card: Card, pattern: Pattern, group: Group, size: float) -> float:
    """The time of a send or an all-to-all. Traffic that leaves the node runs beside traffic that stays in it."""
    near, far = (group.per_node - 1) / group.ranks, (group.ranks - group.per_node) / group.ranks
    if pattern == Pattern.SEND:
        near, far = float(not far), float(bool(far))
    inside_s = _in_the_node_s(card, pattern, group.per_node, near * size)
    outside_s = far * size / min(_adapter_bytes_per_s(card), _link_bytes_per_s(card, pattern, 2))
    return _RING[0].start_s + (_RING[1].network_hop_s if far else _RING[0].link_hop_s) + max(inside_s, outside_s)


def seconds(card: Card, pattern: Pattern, group: Group, size: float) -> float:
    """`size` is the bytes of the whole, unsharded tensor.

    A pass round a ring has ranks - 1 hops, and moves (ranks - 1) / ranks of it over every link. Across nodes NCCL takes
    the fastest of its protocols, and for an all-reduce also tries a tree of the nodes.
    """
    if group.ranks == 1:
        return 0
    if pattern in (Pattern.SEND, Pattern.EXCHANGE):
        return _one_hop_s(card, pattern, group, size)
    passes, nodes = 2 if pattern == Pattern.TWO_PASSES else 1, math.ceil(group.ranks / group.per_node)
    moved = size if pattern == Pattern.CHAIN else size * passes * (group.ranks - 1) / group.ranks
    if not group.spans_nodes:
        latency_s = _RING[0].start_s + passes * (group.ranks - 1) * _RING[0].link_hop_s
        return latency_s + _in_the_node_s(card, pattern, group.ranks, moved)
    rate = min(_link_bytes_per_s(card, pattern, max(2, group.per_node)), _adapter_bytes_per_s(card) * group.per_node)

    def by(protocol: _Protocol, link_hops: float, network_hops: float, sent: float) -> float:
        latency_s = protocol.start_s + passes * (
            link_hops * protocol.link_hop_s + network_hops * protocol.network_hop_s
        )
        return latency_s + _filled(sent / (rate * protocol.rate_frac), latency_s)

    ways = [by(protocol, group.ranks - nodes, nodes - 1, moved) for protocol in _RING]
    if pattern == Pattern.TWO_PASSES:
        ways += [by(protocol, group.per_node - 1, math.log2(nodes), 2 * size) for protocol in _TREE]
    return min(ways)


def takes_only_the_network(group: Group) -> bool:
    """Whether the group's collectives can run beside one that stays inside the node."""
    return group.spans_nodes and group.per_node == 1


def multiprocessors_frac(card: Card, group: Group) -> float:
    """The share of the card that kernels do without while one of the group's collectives runs."""
    if group.spans_nodes:
        taken = _MULTIPROCESSORS_PER_PORT * group.per_node
    else:
        taken = _MULTIPROCESSORS_FOR_NVLINK if card.has_nvlink else _MULTIPROCESSORS_PER_PORT
    return min(0.5, taken / card.multiprocessors) if group.ranks > 1 else 0
