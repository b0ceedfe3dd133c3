"""Where a case's peak memory goes. The parts add up to the whole."""

from dataclasses import fields

from shardbench.schema.records import AtPeak
from shardbench.schema.results import MemorySplit

_TITLES = {"activations": "activations and temporaries", "gathered": "gathered parameters and buffers"}
_TITLES["outside_allocator"] = "outside the allocator"
PARTS = {part.name: _TITLES.get(part.name, part.name.replace("_", " ")) for part in fields(MemorySplit)}


def memory_split(held: AtPeak, allocated: int, reserved: int | None, outside: int | None) -> MemorySplit:
    """Divide the peak into parts, given the worst rank's tensors in `held`. The first five add up to `allocated`.

    What the allocator counts beyond the tensors is kernels' scratch memory and rounding, and goes with the temporaries.
    """
    left = min(held["tensor_bytes"], allocated)
    parts = []
    # Gradients come last, because an engine that writes them over its parameters has no further bytes for them.
    for part in ("optimizer_state_bytes", "parameter_bytes", "temporary_bytes", "gradient_bytes"):
        parts.append(min(held[part], left))
        left -= parts[-1]
    state, parameters, temporaries, gradients = parts
    activations = temporaries + max(0, allocated - held["tensor_bytes"])
    cache = None if reserved is None else reserved - allocated
    return MemorySplit(parameters, gradients, state, activations, left, cache, outside)
