"""A comparison of two cases, as sentences."""

from shardbench.analysis.fairness import same_loop
from shardbench.analysis.memory_split import PARTS
from shardbench.schema.results import Comparison, OkCase

_ALIKE = 1.1  # speeds whose ratio is surely within this factor are a tie
_MOST_WITH_VALUES = 6
_CAUSES = {
    "compute": "more time in matmuls and attention",
    "memory_traffic": "more time in copies, casts and other memory-bound kernels",
    "communication": "communication",
    "offload": "offloading",
    "launch": "waiting for the CPU to launch kernels",
    "bubble": "a larger pipeline bubble",
}


def _names(a: str, b: str) -> tuple[str, str, str]:
    """The words that two labels share, and the words that only each has."""
    first, second = a.split(), b.split()
    own_a = " ".join(word for word in first if word not in second) or "the usual case"
    own_b = " ".join(word for word in second if word not in first) or "the usual case"
    return " ".join(word for word in first if word in second), own_a, own_b


def _why_memory(lean: OkCase, heavy: OkCase) -> str:
    if not (lean.memory_split_bytes and heavy.memory_split_bytes):
        return ""
    less, more = vars(lean.memory_split_bytes), vars(heavy.memory_split_bytes)
    return f", mostly in {PARTS[max(list(PARTS)[:5], key=lambda part: more[part] - less[part])]}"


def _extra_shares(quick: OkCase, slow: OkCase, parts: str) -> dict[str, float]:
    """How much longer the slower case takes for a token in each part of its step, as a share of that step."""
    mine, theirs = getattr(quick, parts) or {}, getattr(slow, parts) or {}
    scale = quick.step_time_s * quick.tokens_per_s / (slow.step_time_s * slow.tokens_per_s)
    return {part: (theirs[part] - mine[part] / scale) / slow.step_time_s for part in mine if part in theirs}


def _gap(quick: OkCase, slow: OkCase) -> float:
    """The share of its step that the slower case would have to save to catch up."""
    return 1 - slow.tokens_per_s / quick.tokens_per_s


def _why_faster(quick: OkCase, slow: OkCase, slow_name: str) -> str:
    if causes := _extra_shares(quick, slow, "step_time_split_s"):
        cause = max(causes, key=causes.__getitem__)
        # A step that waits for the CPU hides its kernels, so one cause can grow by more than the whole gap.
        lost = min(causes[cause], _gap(quick, slow))
        return f" The reason: {slow_name} loses {lost:.0%} of its step to {_CAUSES[cause]}."
    phases = _extra_shares(quick, slow, "phase_times_s")
    return f" It gains most in the {max(phases, key=phases.__getitem__)} phase." if phases else ""


def _option_to_try(quick: OkCase, slow: OkCase) -> str:
    """Name an option of the slower engine that could close most of the gap."""
    option = slow.settings.options.faster_communication(slow.settings)
    if not option or slow.settings.device == "cpu" or slow.settings.engine == quick.settings.engine:
        return ""
    if not slow.step_time_split_s:
        return f" Try {option}, which may close the gap." if slow.settings.layout.peers > 1 else ""
    waiting = slow.step_time_split_s["communication"] / slow.step_time_s
    return f" {option} could change this." if waiting > _gap(quick, slow) / 2 else ""


def _memory_decides(a: OkCase, b: OkCase, names: tuple[str, str]) -> str:
    (lean, name), (heavy, _) = sorted(zip((a, b), names, strict=True), key=lambda side: side[0].peak_allocated_bytes)
    saved = 1 - lean.peak_allocated_bytes / heavy.peak_allocated_bytes
    if saved < 0.02:
        return ", and their memory is the same within 2%, so either will do."
    return f", so memory decides: {name} needs {saved:.0%} less{_why_memory(lean, heavy)}."


def _listed(pair: Comparison, kind: str, names: tuple[str, str]) -> str:
    """The differences of one kind. Only the first few get their values, and only the first says whose each is."""
    found = [each for each in pair.differences if each.kind == kind]
    first = [f"{each.key} ({names[0]}: {each.a}, {names[1]}: {each.b})" for each in found[:1]]
    further = [f"{each.key} ({each.a} against {each.b})" for each in found[1:_MOST_WITH_VALUES]]
    return ", ".join([*first, *further, *(each.key for each in found[_MOST_WITH_VALUES:])])


def comparison(pair: Comparison, a: OkCase, b: OkCase, brief: bool = False, runs: tuple[str, str] = ("", "")) -> str:
    shared, name_a, name_b = _names(a.label + runs[0], b.label + runs[1])
    shared = ", ".join(filter(None, [shared, pair.at and f"at {pair.at}"]))
    shared = f"{shared}: " if shared else ""
    unfair, disclosed = (_listed(pair, kind, (name_a, name_b)) for kind in ("unfair", "disclosed"))
    if not pair.fair:
        return f"{shared}{name_a} against {name_b} is not fair, so there is no winner. They differ in {unfair}."

    ratio, memory = pair.speed_ratio, pair.memory_ratio
    interval = pair.speed_ratio_interval or pair.predicted_ratio_interval
    why = _why_memory(*((a, b) if memory < 1 else (b, a))) if abs(memory - 1) >= 0.02 else ""
    if ratio < 1:
        a, b, name_a, name_b, ratio, memory = b, a, name_b, name_a, 1 / ratio, 1 / memory
        interval = interval and (1 / interval[1], 1 / interval[0])
    predicted = a.source == "predicted"
    if predicted and interval:
        doubt = f"predicted, likely {interval[0]:.2f} to {interval[1]:.2f}"
    elif predicted:
        doubt = "predicted, so no winner is named"
    elif interval is None:
        doubt = "from one launch, which is too few to name a winner"
    else:
        doubt = f"95% interval {interval[0]:.2f} to {interval[1]:.2f}"
        doubt += f" over {pair.rounds} rounds" if pair.rounds else ""
    verb = "would run" if predicted else "ran"
    amount = "the same" if abs(memory - 1) < 0.005 else f"{abs(memory - 1):.0%} {'more' if memory > 1 else 'less'}"
    if interval and not pair.faster and max(interval[1], 1 / interval[0]) <= _ALIKE:
        sentence = f"{shared}{name_a} {verb} at {ratio:.2f}x the speed of {name_b} ({doubt}), which is a tie"
        sentence += _memory_decides(a, b, (name_a, name_b))
    else:
        doubt += ": too close to call" if interval and not pair.faster else ""
        sentence = (
            f"{shared}{name_a} {verb} at {ratio:.2f}x the speed of {name_b} ({doubt}), with {amount} memory{why}."
        )
    if pair.faster:
        sentence += _why_faster(a, b, name_b) + _option_to_try(a, b)
    batches = a.settings.samples_per_step, b.settings.samples_per_step
    if batches[0] != batches[1] and a.settings.layout.group != b.settings.layout.group:
        sentence += f" Their global batches differ: {batches[0]} and {batches[1]} samples."
    if pair.whole_stacks:
        sentence += " They also ran with different versions of torch or transformers, which may explain part of this."
    losses_differ = "loss" in [difference.key for difference in pair.differences]
    if not predicted and pair.largest_loss_gap is not None and not losses_differ:
        sentence += f" Their losses agree within {max(pair.largest_loss_gap, 1e-4):.2g}."
    if brief:
        return sentence
    if not same_loop(a, b):
        sentence += " Both scripts were seen to do the same work, but their losses are not compared."
    elif predicted:
        sentence += " Both have the same settings for their work. A prediction has no losses to compare."
    return sentence + (f" They differ in {disclosed}." if disclosed else "")
