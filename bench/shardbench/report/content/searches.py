"""What `fit` and `tune` found."""

from shardbench.report import units
from shardbench.report.content.model import Row, Section
from shardbench.schema.searches import ProbeResult, Search
from shardbench.schema.settings import Settings


def probe_row(label: str, key: str, probe: ProbeResult, speed: str = "tokens/s") -> Row:
    return {
        "case": label,
        "status": probe.status.replace("_", " "),
        key: units.number(probe.value),
        "steps": str(probe.steps),
        speed: units.rate(probe.tokens_per_s),
        "peak memory": units.size(probe.peak_allocated_bytes),
        "reserved": units.size(probe.peak_reserved_bytes),
    }


def search_sentence(search: Search) -> str:
    label, key, best = search.label, search.key, search.best
    if search.status == "unfinished":
        return f"{label}: the search did not finish."
    if search.status == "oom":
        return f"{label}: no {key} fits: {search.reason}"
    if search.status != "ok":
        return f"{label}: {search.status}, so there is no answer: {search.reason}"
    top = "the highest that was tried" if search.best_is_highest_tried else "the largest that fits"
    sentence = (
        f"{label}: {key}={units.number(best)} is {top} ({search.source}), and survived {search.confirmed_steps} steps."
    )
    if search.best_interval and search.best_interval[0] < search.best_interval[1]:
        sentence += f" On real GPUs it is likely to be {units.between(search.best_interval, units.number)}."
    failures = (each for each in search.confirmations if each.status == "oom")
    if late := min(failures, key=lambda each: each.value, default=None):
        sentence += f" {units.number(late.value)} ran out of memory only in a longer run, after {late.steps} steps."
    if search.started_from:
        sentence += f" The search began at the virtual GPU's answer, {units.number(search.started_from)}."
    if search.fastest == best:
        return f"{sentence} {units.number(best)} is also the fastest."
    return f"{sentence} The fastest is {units.number(search.fastest)}."


def search_section(searches: list[Search]) -> Section:
    key, speed = searches[0].key, searches[0].speed_unit

    def row(search: Search) -> Row:
        largest, fastest = (search.by_value[size] if size else None for size in (search.best, search.fastest))
        return {
            "case": search.label,
            "largest": units.number(search.best),
            speed: units.rate(largest.tokens_per_s if largest else None),
            "peak memory": units.size(largest.peak_allocated_bytes if largest else None),
            "fastest": units.number(search.fastest),
            f"its {speed}": units.rate(fastest.tokens_per_s if fastest else None),
            "launches": str(len(search.all_probes)),
        }

    sentences = list(map(search_sentence, searches))
    if searches[0].source == "measured" and any(search.fastest != search.best for search in searches):
        sentences.append("A probe is one short launch. The cases above have the repeated timings.")
    layouts = [Settings.from_flat(search.settings).layout for search in searches if not search.settings.get("command")]
    if len({layout.group for layout in layouts}) > 1:
        sentences.append("batch_size is per data-parallel group, so a split model trains on a smaller global batch.")
    probes = [probe_row(s.label, key, each, speed) for s in searches for each in s.all_probes]
    return Section(f"Search of {key}", searches[0].source, list(map(row, searches)), sentences, 1, {"Probes": probes})
