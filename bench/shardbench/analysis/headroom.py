"""How much of its GPU a case leaves free."""

from shardbench.schema.declare import chosen
from shardbench.schema.results import OkCase


def free_frac(case: OkCase) -> float | None:
    """The share of the fullest GPU, or of `memory_limit`, that is free at the peak. None on CPU with no limit."""
    settings, split = case.settings, case.memory_split_bytes
    sizes = [chosen(settings.memory_limit, None), settings.device != "cpu" and case.hardware.get("device_memory_bytes")]
    if not any(sizes):
        return None
    outside = (split and split.outside_allocator) or chosen(settings.outside_allocator_mib, 0) * 2**20
    return 1 - ((case.peak_reserved_bytes or case.peak_allocated_bytes) + outside) / min(filter(None, sizes))
