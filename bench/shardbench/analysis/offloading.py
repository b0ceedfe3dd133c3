"""Compares each offloaded case with the same case kept on the GPU. On CPU ranks offloading saves nothing."""

from collections.abc import Iterator

from shardbench.schema import naming
from shardbench.schema.records import Finding
from shardbench.schema.results import Offloading, OkCase
from shardbench.schema.settings import effect_of


def held(case: OkCase) -> int | None:
    """The bytes of offloaded state that are still on the GPU at the peak: staged copies and working buffers."""
    offload, split = case.effective.get("offload", "none"), case.memory_split_bytes
    if offload == "none" or not split or case.settings.device == "cpu":
        return None
    return split.optimizer_state + split.gathered + (split.parameters + split.gradients if offload == "all" else 0)


def offloading(cases: list[OkCase]) -> list[Offloading]:
    def twin_of(case: OkCase) -> tuple[str, str, str]:
        placement = [key for key in case.variant if "offload" in effect_of(key).shows_in]
        return case.source, case.settings.model, naming.label_without(case.label, *placement)

    on_gpus = [case for case in cases if case.settings.device != "cpu"]
    resident = {twin_of(case): case for case in on_gpus if case.effective.get("offload") == "none"}
    found = []
    for case in on_gpus:
        if case.effective.get("offload", "none") != "none" and (twin := resident.get(twin_of(case))):
            saved, speed = twin.peak_allocated_bytes - case.peak_allocated_bytes, case.tokens_per_s / twin.tokens_per_s
            found.append(Offloading(case.id, twin.id, saved, case.offload_device_bytes, speed))
    return found


def findings(cases: list[OkCase]) -> Iterator[tuple[str, Finding]]:
    for pair in offloading(cases):
        if pair.saved_bytes <= 0:
            level = f"{-pair.saved_bytes / 2**20:,.1f} MiB above" if pair.saved_bytes else "the same as"
            message = f"Offloading saves no memory: its peak is {level} resident"
            size = pair.held_bytes
            message += "." if size is None else f", with {size / 2**20:,.1f} MiB of buffers and staged copies."
            advice = "Use offload=none, or smaller buckets and less prefetch."
            yield pair.case, Finding(code="offload_does_not_pay", message=message, advice=advice)
