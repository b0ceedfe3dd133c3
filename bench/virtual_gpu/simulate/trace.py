"""A part of the ranks' timelines, in the Trace Event Format that Perfetto and chrome://tracing open."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from virtual_gpu.simulate.simulator import Timeline
from virtual_gpu.simulate.work_log import Action

_HOST_PHASES, _GPU_PHASES = 1, 2  # the ids of a rank's first tracks
_LEAST_GAP = 0.005  # of the step. A shorter wait between kernels is not drawn in a schedule
_MOST_ENTRIES = 500_000  # of a step's log that are traced. A longer trace is slow to write and to open
_COPIES = {Action.COPY_TO_DEVICE: "copy to device", Action.COPY_TO_HOST: "copy to host"}


class Part(NamedTuple):
    """A timeline from one mark to another, such as one step."""

    timeline: Timeline
    first_mark: int
    last_mark: int


def _work(timeline: Timeline, first: int, last: int) -> list[dict[str, Any]]:
    work: list[dict[str, Any]] = []
    latest_kernel: dict[int, dict[str, Any]] = {}  # by stream
    start, end = timeline.mark_positions[first], timeline.mark_positions[last]
    positions = slice(start, min(end, start + _MOST_ENTRIES))
    for entry, span in zip(timeline.entries[positions], timeline.spans[positions], strict=True):
        if not span.seconds:
            continue
        if entry.action == Action.CHARGE_KERNEL:
            latest_kernel.get(entry.stream, {})["end_s"] = span.start_s + span.seconds
            continue
        each = {"stream": entry.stream, "start_s": span.start_s, "end_s": span.start_s + span.seconds}
        each["name"] = _COPIES.get(entry.action) or timeline.log.labels[entry.label]
        if entry.action == Action.LAUNCH_KERNEL:
            latest_kernel[entry.stream] = each
            each["cat"] = "kernel"
        else:
            each |= {"cat": "copy" if entry.action in _COPIES else "collective", "args": {"bytes": int(entry.amount)}}
        work.append(each)
    return work


def _events(timeline: Timeline, first: int, last: int, origin_s: float, title: str) -> Iterator[dict[str, Any]]:
    process = 1 + timeline.log.rank
    marks, work, ends_ns = timeline.marks(first, last), _work(timeline, first, last), dict[int, int]()

    def event(track: int, start_s: float, end_s: float, **fields: Any) -> dict[str, Any]:
        """Round to whole nanoseconds, because Perfetto drops a span that overlaps the last by a rounding error."""
        start = max(round((start_s - origin_s) * 1e9), ends_ns.get(track, 0))
        end = ends_ns[track] = max(round((end_s - origin_s) * 1e9), start)
        return {"ph": "X", "pid": process, "tid": track, "ts": start / 1000, "dur": (end - start) / 1000, **fields}

    streams = dict.fromkeys([0, *(each["stream"] for each in work)])
    tracks = {stream: _GPU_PHASES + 1 + index for index, stream in enumerate(streams)}
    titles = ["host phases", "GPU phases", "default stream", *(f"stream {index}" for index in range(1, len(tracks)))]
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": title}}
    for track, name in enumerate(titles, _HOST_PHASES):
        yield {"ph": "M", "pid": process, "tid": track, "name": "thread_name", "args": {"name": name}}
    for begin, end in itertools.pairwise(marks):
        yield event(_HOST_PHASES, begin.host_s, end.host_s, name=begin.name, cat="phase")
        yield event(_GPU_PHASES, sum(begin.stream), sum(end.stream), name=begin.name, cat="phase")
    for each in work:
        yield event(tracks[each.pop("stream")], **each)


def write_trace(path: Path, parts: list[Part]) -> None:
    """Several parts are the stages of a pipeline, in order."""
    origin_s = min(timeline.marks(first, first)[0].host_s for timeline, first, _ in parts)
    titles = [f"stage {stage}, rank {part.timeline.log.rank} (predicted)" for stage, part in enumerate(parts)]
    titles = titles if parts[1:] else ["virtual GPU (predicted)"]
    events = [event for part, title in zip(parts, titles, strict=True) for event in _events(*part, origin_s, title)]
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8")


def schedule(parts: list[Part]) -> list[tuple[int, str, float, float]]:
    """When each stage computes: its number, the phase, and the start and end in seconds from the first kernel."""
    bars: list[tuple[int, str, float, float]] = []
    for stage, (timeline, first, last) in enumerate(parts):
        marks = timeline.marks(first, last)
        least_gap_s = _LEAST_GAP * (sum(marks[-1].stream) - sum(marks[0].stream))
        for mark in marks[:-1]:
            work = _work(timeline, mark.number, mark.number + 1)
            kernels = [
                (each["start_s"], each["end_s"]) for each in work if each["cat"] == "kernel" and not each["stream"]
            ]
            gaps = [
                place for place in range(1, len(kernels)) if kernels[place][0] - kernels[place - 1][1] > least_gap_s
            ]
            runs = itertools.pairwise([0, *gaps, len(kernels)] if kernels else [])
            spans = ((kernels[begin][0], kernels[end - 1][1]) for begin, end in runs)
            bars += [(stage, mark.name, start, end) for start, end in spans if end - start > least_gap_s / 10]
    origin_s = min((start for _, _, start, _ in bars), default=0)
    return [(stage, phase, start - origin_s, end - origin_s) for stage, phase, start, end in bars]
