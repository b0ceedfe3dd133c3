"""Turns real runs and their predictions into errors. It needs only the standard library, as `selfcheck` does."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast, get_args

from shardbench.accuracy import ranges
from shardbench.accuracy.ranges import Figure
from shardbench.report import units
from shardbench.schema.results import Interval, Result
from shardbench.schema.settings import Asked, Settings

FIGURES: tuple[Figure, ...] = get_args(Figure)
_MANY_RETRIES = 10  # with this many, the allocator takes much of a step, and a short prediction has fewer of them
_SCALES = {1: "1 GPU", 8: "2 to 8 GPUs", 64: "9 to 64 GPUs"}


@dataclass(frozen=True)
class RealRun:
    id: str
    source: str  # who ran it, such as a repository's name
    credit: str  # the whole of the source column
    card: str
    gpus: int | None
    status: str | None  # None where its results are blank
    figures: dict[Figure, float]
    settings: Asked | None  # None where it cannot be expressed
    left_out: str | None = None  # why not
    time_left_out: str | None = None  # why its step time is not scored
    rank: int | None = None  # whose memory was read, where that is known
    job: tuple[str, ...] = ()  # what it trained, and on what. Runs of one job can be compared


@dataclass(frozen=True)
class Row:
    """A real run beside its prediction. `status` and the top-level figures are the predicted ones."""

    id: str
    source: str
    credit: str
    card: str
    gpus: int | None
    status: str
    reason: str | None = None
    case: str | None = None
    step_time_s: float | None = None
    step_time_s_interval: Interval | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    peak_reserved_bytes_interval: Interval | None = None
    unchecked: list[str] | None = None
    traits: list[str] = field(default_factory=list)
    waiting_frac: float | None = None
    measured_status: str | None = None
    measured: dict[Figure, float] = field(default_factory=dict)
    errors: dict[Figure, float] = field(default_factory=dict)  # predicted over measured, less 1
    time_left_out: str | None = None
    unscored_time_error: float | None = None
    by_own_script: bool = False

    def error(self, figure: Figure) -> float | None:
        """The error of one figure, whether or not it counts towards the score."""
        return self.errors.get(figure, self.unscored_time_error if figure == "step_time_s" else None)

    @property
    def scored(self) -> bool:
        return self.measured_status is not None and self.status in ("ok", "oom")


@dataclass(frozen=True)
class Spread:
    """Statistics of some absolute errors. `bias` is the median of the signed errors."""

    cases: int
    median: float
    worst: float
    percentile_90: float
    bias: float


@dataclass(frozen=True)
class Tally:
    hits: int
    of: int


@dataclass(frozen=True)
class Score:
    rows: int
    scored: int
    errors: dict[Figure, Spread]
    fit_or_oom: Tally


@dataclass(frozen=True)
class Scoreboard:
    rows: list[Row]
    overall: Score
    by_source: dict[str, Score]
    by_card: dict[str, Score]
    by_scale: dict[str, Score]
    covered: dict[str, dict[Figure, Tally]]  # by intervals that were made without that source


def real_run(name: str, source: str, gpu: str, settings: Asked, measured: Result) -> RealRun:
    """A measured result as a real run. `settings` are those that predict it."""
    figures = {figure: value for figure in FIGURES if (value := getattr(measured, figure))}
    retried = (measured.alloc_retries or 0) >= _MANY_RETRIES
    time_left_out = f"its allocator retried {_MANY_RETRIES} times or more" if retried else None
    gpus = settings.layout.ranks
    return RealRun(name, source, source, gpu, gpus, measured.status, figures, settings, time_left_out=time_left_out)


def unpredicted(run: RealRun) -> Row:
    row = Row(run.id, run.source, run.credit, run.card, run.gpus, "unsupported", run.left_out)
    return replace(row, measured_status=run.status, measured=run.figures, time_left_out=run.time_left_out)


def row_of(run: RealRun, predicted: Result, settings: Settings, case_id: str) -> Row:
    """A real run beside its prediction. Every error that shardbench reports is computed here."""
    row = replace(unpredicted(run), status=predicted.status, reason=predicted.reason, case=case_id)
    row = replace(row, by_own_script=bool(settings.command))
    if predicted.status != "ok":
        return row
    is_a_pipeline = predicted.effective.get("pipeline_parallel", settings.pipeline_parallel) > 1
    for stage in (each for each in predicted.ranks or [] if run.rank in each.ranks and is_a_pipeline):
        peaks = {"peak_allocated_bytes": stage.peak_allocated_bytes, "peak_reserved_bytes": stage.peak_reserved_bytes}
        predicted = replace(predicted, **cast(Any, peaks), peak_reserved_bytes_interval=None)
    measured = run.figures if run.status == "ok" else {}
    errors = {figure: getattr(predicted, figure) / value - 1 for figure, value in measured.items()}
    return replace(
        row,
        unscored_time_error=errors.pop("step_time_s", None) if run.time_left_out else None,
        errors=errors,
        step_time_s=predicted.step_time_s,
        step_time_s_interval=predicted.step_time_s_interval,
        peak_allocated_bytes=predicted.peak_allocated_bytes,
        peak_reserved_bytes=predicted.peak_reserved_bytes,
        peak_reserved_bytes_interval=predicted.peak_reserved_bytes_interval,
        unchecked=predicted.unchecked,
        traits=ranges.traits_of(settings, predicted.effective),
        waiting_frac=ranges.waiting_frac(predicted.step_time_split_s or {}),
    )


def figure_cells(row: Row, figure: Figure) -> dict[str, str]:
    """One figure of a row as text. A side that has no figure shows its status."""
    shown = units.duration if figure == "step_time_s" else units.size
    measured, predicted, error = row.measured.get(figure), getattr(row, figure), row.error(figure)
    return {
        "measured": shown(measured) if measured else row.measured_status or "-",
        "predicted": shown(predicted) if predicted else row.status,
        "error": "-" if error is None else f"{error:+.2%}",
    }


def spread_of(errors: Sequence[float]) -> Spread:
    sizes = sorted(map(abs, errors))
    percentile_90 = sizes[math.ceil(0.9 * len(sizes)) - 1]
    return Spread(len(sizes), statistics.median(sizes), sizes[-1], percentile_90, statistics.median(errors))


def score(rows: Sequence[Row]) -> Score:
    scored = [row for row in rows if row.scored]
    errors = {figure: [row.errors[figure] for row in scored if figure in row.errors] for figure in FIGURES}
    spreads = {figure: spread_of(found) for figure, found in errors.items() if found}
    right = sum(row.status == row.measured_status for row in scored)
    return Score(len(rows), len(scored), spreads, Tally(right, len(scored)))


def _scale(row: Row) -> str:
    return next((name for most, name in _SCALES.items() if (row.gpus or 0) <= most), "over 64 GPUs")


def _by(rows: Sequence[Row], key: Callable[[Row], str]) -> dict[str, Score]:
    return {name: score([row for row in rows if key(row) == name]) for name in dict.fromkeys(map(key, rows))}


def _covered(rows: Sequence[Row], source: str) -> dict[Figure, Tally]:
    """How many of a source's real figures lie inside ranges that were made from the other sources' runs."""
    others = [run for run in ranges.checked_runs() if run.source != source]
    hits: dict[Figure, list[bool]] = {}
    for row in (row for row in rows if row.source == source):
        widths = ranges.widths(row.traits, row.waiting_frac or 0, others)
        for figure in (figure for figure in widths if figure in row.errors):
            hits.setdefault(figure, []).append(1 / widths[figure] <= 1 + row.errors[figure] <= widths[figure])
    return {figure: Tally(sum(found), len(found)) for figure, found in hits.items()}


def scoreboard(rows: list[Row]) -> Scoreboard:
    by_source, by_size = _by(rows, lambda row: row.source), sorted(rows, key=lambda row: row.gpus or 0)
    covered = {source: _covered(rows, source) for source in by_source}
    return Scoreboard(rows, score(rows), by_source, _by(rows, lambda row: row.card), _by(by_size, _scale), covered)
