"""A run's results, as summary.json holds them. docs/results.md explains each field. Unknown is None."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeGuard

from shardbench.schema.declare import Source
from shardbench.schema.facts import Machine
from shardbench.schema.json_files import optional
from shardbench.schema.records import (
    Effective,
    Ending,
    Finding,
    Hardware,
    Holder,
    JobPhase,
    Metrics,
    Phase,
    PhasePeak,
    Status,
    Versions,
)
from shardbench.schema.searches import Plan, Search
from shardbench.schema.settings import Settings

FORMAT = 1
Interval = tuple[float, float]
Cause = Literal["compute", "memory_traffic", "communication", "offload", "launch", "bubble"]
ScalingPart = Literal["sharded", "replicated", "activations", "gathered"]
SplitPart = Literal["state", "divided", "whole", "gathered"]
DifferenceKind = Literal["unfair", "disclosed", "subject"]


@dataclass(frozen=True)
class MemorySplit:
    parameters: int
    gradients: int
    optimizer_state: int
    activations: int
    gathered: int
    allocator_cache: int | None
    outside_allocator: int | None


@dataclass(frozen=True)
class Remedy:
    change: str
    saves_bytes: int  # an estimate


@dataclass(frozen=True)
class Coverage:
    """How much of the job was seen."""

    steps_run: int
    steps_skipped: int
    reached_end: bool
    stopped_because: str | None
    ranks_run: list[int]
    planned_steps: int | None = None
    phases_not_seen: list[JobPhase] = field(default_factory=list)


@dataclass(frozen=True)
class RankPeaks:
    """The peaks of a set of ranks that behave alike."""

    ranks: list[int]
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Figures:
    step_time_s: float | None = None
    tokens_per_s: float | None = None
    positions_per_s: float | None = None
    samples_per_s: float | None = None
    model_tflops_per_rank: float | None = None
    utilisation_frac: float | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    peak_rss_bytes: int | None = None
    peak_host_tensor_bytes: int | None = None
    peak_node_host_bytes: int | None = None
    alloc_retries: int | None = None


@dataclass(frozen=True, kw_only=True)
class Result(Figures, Ending):
    """The result of a trial or a case. Only an `ok` one has figures."""

    versions: Versions = field(default_factory=Versions)
    hardware: Hardware = field(default_factory=Hardware)
    effective: Effective = field(default_factory=Effective)
    findings: list[Finding] = field(default_factory=list)
    missing_counters: list[str] = field(default_factory=list)
    compile_time_s: float | None = None
    losses: list[float | None] = field(default_factory=list)
    optimizer_steps: int = 0
    tokens_per_step: int | None = None
    step_time_range_s: Interval | None = None
    step_time_split_s: dict[Cause, float] | None = None
    phase_times_s: dict[Phase, float] | None = None
    memory_split_bytes: MemorySplit | None = None
    peak_holders: list[Holder] | None = None  # an `oom` one has these too, as they were at the failure
    peak_in_setup: bool | None = None
    failed_allocation: Holder | None = None
    lacking_bytes: int | None = None  # at the least
    remedies: list[Remedy] | None = None
    coverage: Coverage | None = None
    phases: list[PhasePeak] | None = None
    ranks: list[RankPeaks] | None = None
    job_time_s: float | None = None
    # Of a prediction: where the real figure is likely to lie, and what no run that was checked had.
    step_time_s_interval: Interval | None = None
    peak_reserved_bytes_interval: Interval | None = None
    unchecked: list[str] | None = None
    step_time_draws: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class Launch(Figures):
    """The part of a trial's result that its case keeps."""

    repeat: int  # from 1
    status: Status
    launch: str
    wall_s: float
    process_peak_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class TrialResult(Result, Launch):
    outside_allocator_bytes: int | None = None
    forward_peak_bytes: int | None = None  # which grows with the batch even where a later phase has the peak
    kernel_time_s: float | None = None  # of a prediction: the step's kernels alone, which no wait shortens or hides
    curve: list[Metrics] = field(default_factory=list)  # its memory over steps
    settings: Settings | None = None  # with those that a user's command has decided


@dataclass(frozen=True)
class CaseName:
    id: str
    label: str
    variant: dict[str, str]
    settings: Settings
    source: Source


@dataclass(frozen=True, kw_only=True)
class CaseResult(Result, CaseName):
    tokens_per_s_interval: Interval | None = None
    offload_device_bytes: int | None = None
    padding_frac: float | None = None
    train_time_s: float | None = None
    train_cost: float | None = None
    launches: list[Launch] = field(default_factory=list)

    @property
    def engine(self) -> str:
        """The case's engine. For a user's command, this is the one that was observed."""
        return self.effective.get("engine", self.settings.engine)


class _Trained:
    step_time_s: float
    tokens_per_s: float
    peak_allocated_bytes: int
    tokens_per_step: int
    step_time_range_s: Interval
    phase_times_s: dict[Phase, float]


class OkTrial(_Trained, TrialResult):
    """A trial whose figures the type checker knows are present. `OkCase` is the same for a case."""


class OkCase(_Trained, CaseResult):
    pass


def trained(trial: TrialResult) -> TypeGuard[OkTrial]:
    return trial.status == "ok"


def is_ok(case: CaseResult) -> TypeGuard[OkCase]:
    return case.status == "ok"


@dataclass(frozen=True)
class Difference:
    key: str
    a: object
    b: object
    kind: DifferenceKind


@dataclass(frozen=True)
class Comparison:
    a: str
    b: str
    subject: list[str]
    fair: bool
    differences: list[Difference]
    faster: str | None
    whole_stacks: bool
    speed_ratio: float
    speed_ratio_interval: Interval | None
    memory_ratio: float
    largest_loss_gap: float | None
    reserved_ratio: float | None
    rounds: int | None
    at: str | None = optional()
    predicted_ratio_interval: Interval | None = optional()


@dataclass(frozen=True)
class ScalingRow:
    case: str
    world_size: int
    peak_allocated_bytes: int
    parts_bytes: dict[ScalingPart, int]
    ideal_bytes: int
    tokens_per_s: float
    efficiency_frac: float


@dataclass(frozen=True)
class Savings:
    world_sizes: tuple[int, int]
    base_bytes: int
    ranks_bytes: int
    checkpointing_bytes: int
    both_bytes: int


@dataclass(frozen=True)
class Scaling:
    label: str
    source: Source
    rows: list[ScalingRow]
    savings: Savings | None


@dataclass(frozen=True)
class Offloading:
    case: str
    resident: str
    saved_bytes: int
    held_bytes: int | None
    speed_ratio: float


@dataclass(frozen=True)
class SplitRow:
    """One length of a split case. The ratios are split over unsplit, where both are `ok`."""

    seq_len: int
    case: str
    unsplit: str
    memory_ratio: float | None
    speed_ratio: float | None


@dataclass(frozen=True)
class Undivided:
    """The parts of a split case's peak at one length, including what the split did not divide."""

    seq_len: int
    memory_ratio: float
    parts_bytes: dict[SplitPart, int]
    whole: list[Holder]  # the largest activations that did not shrink
    peak_moved: bool = False  # to another moment of the step, so that the division is rough


@dataclass(frozen=True)
class SplitSavings:
    seq_len: int
    base_bytes: int
    split_bytes: int
    checkpointing_bytes: int
    both_bytes: int


@dataclass(frozen=True)
class BreakEven:
    """Where a split pays. Each `_from` is the shortest length from which the claim holds at every longer one."""

    label: str
    source: Source
    degree: int
    rows: list[SplitRow]
    saves_memory_from: int | None
    faster_from: int | None
    needed_from: int | None  # only the split fits
    undivided: Undivided | None
    savings: SplitSavings | None


@dataclass(frozen=True)
class RunInfo:
    shardbench: str
    id: str
    name: str
    created: str
    command: list[str]
    machine: Machine


@dataclass(frozen=True)
class Summary:
    format: int
    run: RunInfo
    unfinished: list[str]
    warnings: list[str]
    cases: list[CaseResult]
    comparisons: list[Comparison]
    scaling: list[Scaling]
    offloading: list[Offloading]
    searches: list[Search]
    plan: Plan | None
    break_even: list[BreakEven] = field(default_factory=list)

    @property
    def own_searches(self) -> list[Search]:
        """The searches, without the virtual ones that only gave a real search its starting point."""
        return [search for search in self.searches if not search.only_a_start]

    @property
    def statuses(self) -> set[str]:
        return {part.status for parts in (self.cases, self.own_searches, [self.plan]) for part in parts if part}

    @property
    def has_failures(self) -> bool:
        """Whether anything crashed, hung or diverged. `oom` and `unsupported` are answers."""
        return not self.statuses.isdisjoint(("crashed", "timeout", "deadlock", "diverged"))


def part_of(value: object, kind: type) -> dict[str, Any]:
    """The fields that `value` has from its base class `kind`."""
    return {each.name: getattr(value, each.name) for each in fields(kind)}
