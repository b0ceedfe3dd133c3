"""The conditions that a table's figures were taken under: hardware, workload, and what was seen of a user's command."""

from collections.abc import Callable, Iterable
from pathlib import Path

from shardbench.report import units
from shardbench.report.content.coverage import coverage_line, job_time_line
from shardbench.report.units import short_path
from shardbench.schema.engines import ENGINES
from shardbench.schema.results import CaseResult

_MOST_FILES_NAMED, _MOST_COMMANDS_DESCRIBED = 3, 12


def ran_on(cases: Iterable[CaseResult]) -> str:
    def hardware(case: CaseResult) -> str:
        ranks, name = case.settings.layout.ranks, case.hardware["device_name"]
        return f"{units.count(ranks, 'CPU rank')} ({name})" if case.settings.device == "cpu" else f"{ranks} x {name}"

    return " and ".join(dict.fromkeys(hardware(case) for case in cases if case.hardware))


def conditions(cases: list[CaseResult]) -> list[str]:
    commands = [case for case in cases if case.settings.command]
    return list(filter(None, [_set_up(cases), _padding(cases), *_covered(cases), _held_back(commands)]))


def details(cases: list[CaseResult]) -> list[str]:
    commands = [case for case in cases if case.settings.command]
    return list(filter(None, [*_meanings(cases), *map(_observed, commands[:_MOST_COMMANDS_DESCRIBED])]))


def _covered(cases: list[CaseResult]) -> list[str]:
    """What each `ok` is true of. Cases that had the same covered share a line."""
    labels: dict[str, list[str]] = {}
    for case in cases:
        if (line := coverage_line(case)) and (case.settings.command or case.settings.device != "cpu"):
            labels.setdefault(" ".join(filter(None, [line, job_time_line(case)])), []).append(case.label)
    named = [f"{units.first_few(names, 3)}: {line}" for line, names in labels.items()]
    return named[:_MOST_COMMANDS_DESCRIBED] if len(labels) > 1 else list(labels)


def _each(cases: list[CaseResult], value: Callable[[CaseResult], object], joined: str = " and ") -> str:
    return joined.join(dict.fromkeys(str(value(case)) for case in cases))


def _set_up(cases: list[CaseResult]) -> str | None:
    ran = [case for case in cases if case.hardware]
    ours = [case for case in ran if not case.settings.command]
    if not ran:
        return None
    parts = [f"torch {_each(ran, lambda case: case.versions['torch'].partition('+')[0])}"]
    for key in ("precision", "batch_size", "seq_len", "activation_checkpointing") if ours else ():
        values = sorted({str(getattr(case.settings, key)) for case in ours}, key=lambda text: (len(text), text))
        parts.append(f"{key}={' or '.join(values).lower()}")
    sentence = f"{ran[0].source.capitalize()} on {ran_on(ran)}, with {', '.join(parts)}."
    if ran[0].source == "predicted":
        return f"{sentence} None of this ran on a GPU."
    return sentence + " CPU speed says nothing about a GPU's." * any(case.settings.device == "cpu" for case in ran)


def _padding(cases: list[CaseResult]) -> str | None:
    if not (padded := [case for case in cases if case.padding_frac]):
        return None
    share = _each(padded, lambda case: f"{case.padding_frac or 0:.0%}", " or ")
    unpacked = any(not (case.settings.command or case.settings.packing) for case in padded)
    return f"Padding is {share} of a batch, and does not count as tokens.{' packing=true fills it.' * unpacked}"


def _meanings(cases: list[CaseResult]) -> list[str]:
    ran = [case for case in cases if case.hardware]
    ours, lines = [case for case in ran if not case.settings.command], []
    if any(case.settings.device != "cpu" for case in ran):
        lines.append(
            "Peak memory is the most that tensors took on the fullest GPU (torch's max_memory_allocated), and "
            "reserved adds what torch's allocator had cached."
        )
    if any(case.source == "predicted" for case in ran):
        lines.append("Host RAM is what the tensors of all a node's ranks take in its main memory.")
    if any(case.settings.device == "cpu" for case in ran):
        lines.append("On CPU, peak memory is the most that any rank's tensors took.")
    if ours:
        lines.append(f"Attention ran as {_each(ours, lambda case: case.settings.attention, ' or ')}.")
    stand_ins = (case.settings.engine for case in ours if case.settings.device == "cpu")
    if engines := [engine for engine in dict.fromkeys(stand_ins) if ENGINES[engine].package != "torch"]:
        lines.append(f"On CPU, {' and '.join(engines)} ran with torch's AdamW, since its own Adam kernel needs a GPU.")
    return lines


def _observed(case: CaseResult) -> str | None:
    seen = case.effective
    if "passes_per_step" not in seen:  # no step was traced
        return None
    trains, shape, micro_batches = seen["trainable_parameters"], seen.get("input_shape"), seen["passes_per_step"]
    stages, bubble_s = seen.get("pipeline_parallel"), (case.step_time_split_s or {}).get("bubble", 0)
    parts = [
        "no engine" if case.engine == "none" else case.engine,
        f"{seen['parameters']:,} parameters{' in the first stage' if stages else ''}"
        + (f" ({trains:,} train)" if trains != seen["parameters"] else ""),
        (others := seen.get("other_parameters")) and f"{others:,} more in models that it only runs",
        seen.get("compute_dtype"),
        shape
        and f"inputs of {' x '.join(map(str, shape))}"
        + (f" in {micro_batches} micro-batches" if micro_batches > 1 else ""),
        (attention := seen.get("attention")) and f"{attention} attention",
        (layers := seen.get("checkpointing")) not in (None, "none") and f"checkpointing ({layers})",
        seen.get("use_cache") and "a key-value cache",
        seen.get("offload", "none") != "none" and f"offload ({seen['offload']})",
        seen.get("compiled") and "compiled",
        stages and f"a pipeline of {stages} stages with a bubble of {bubble_s / (case.step_time_s or 1):.0%}",
    ]
    return f"Seen in {case.label}: {', '.join(part for part in parts if part)}."


def _held_back(cases: list[CaseResult]) -> str | None:
    files = list(dict.fromkeys(path for case in cases for path in case.effective.get("held_back_files", [])))
    services = list(dict.fromkeys(name for case in cases for name in case.effective.get("held_back_services", [])))
    sentences = [f"The script's requests to {', '.join(services)} were blocked."] if services else []
    if files:
        more = len(files) - _MOST_FILES_NAMED
        named = ", ".join(short_path(Path(file)) for file in files[:_MOST_FILES_NAMED])
        named += f" and {units.count(more, 'more file')}" if more > 0 else ""
        sentences.insert(0, f"Your files are unchanged: the script's writes to {named} went to a scratch folder.")
    is_measured = any(not case.settings.virtual for case in cases)
    to_allow = " With write_files=true, a measured run really saves and logs." * is_measured
    return " ".join(sentences) + to_allow if sentences else None
