"""The progress of `fit`, `tune` and `plan`, as searches.json holds it. docs/search.md explains each field."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from shardbench.schema.declare import Source
from shardbench.schema.json_files import optional
from shardbench.schema.records import Status

ProbeStatus = Literal[Status, "no_headroom", "no_host_memory"]
SearchStatus = Literal[ProbeStatus, "unfinished"]
Role = Literal["equal", "fastest", "best", "unchunked"]
Size = int | float


@dataclass(frozen=True)
class ProbeResult:
    value: Size
    status: ProbeStatus
    reason: str | None
    out_of_memory: str | None
    step: int | None
    tokens_per_s: float | None
    step_time_s: float | None
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None
    peak_host_tensor_bytes: int | None
    steps: int
    folder: str


@dataclass(frozen=True)
class PlanProbe(ProbeResult):
    candidate: str
    needed_bytes: int | None
    source: Source | None = optional()


@dataclass
class Search:
    key: str
    label: str
    settings: dict[str, Any]  # flat
    source: Source
    status: SearchStatus = "unfinished"
    reason: str | None = None
    best: Size | None = None
    fastest: Size | None = None
    confirmed_steps: int | None = None
    started_from: Size | None = None
    best_is_highest_tried: bool = False
    probes: list[ProbeResult] = field(default_factory=list)
    confirmations: list[ProbeResult] = field(default_factory=list)
    cases: dict[Role, str] = field(default_factory=dict)
    only_a_start: bool | None = optional()
    unit: str | None = optional()  # of a command's speed
    best_interval: tuple[Size, Size] | None = optional()  # of a prediction: where the real answer is likely to lie

    @property
    def speed_unit(self) -> str:
        return f"{self.unit or 'tokens'}/s"

    @property
    def all_probes(self) -> list[ProbeResult]:
        return self.probes + self.confirmations

    @property
    def by_value(self) -> dict[Size, ProbeResult]:
        """The probe of each value. A confirmation run replaces the short probe."""
        return {probe.value: probe for probe in self.all_probes}


@dataclass(frozen=True)
class Choice:
    case: str
    engine: str
    candidate: str
    batch_size: int
    tokens_per_s: float
    step_time_s: float
    needed_bytes: int
    host_bytes: int | None
    # Older plans lack these.
    peak_allocated_bytes: int | None = optional()
    device: str | None = optional()
    world_size: int | None = optional()
    card_bytes: int | None = optional()
    grad_accumulation: int | None = optional()
    train_time_s: float | None = optional()
    train_cost: float | None = optional()
    step_time_s_interval: tuple[float, float] | None = optional()
    needed_bytes_interval: tuple[int, int] | None = optional()
    unchecked: list[str] | None = optional()
    step_time_draws: list[float] | None = optional()
    command: list[str] | None = optional()  # which runs this choice as it is
    training_arguments: dict[str, str] | None = optional()  # those of transformers' that were changed
    set_in_the_script: bool | None = optional()  # since it does not read them from its command line
    changes_learning: str | None = optional()

    def __post_init__(self) -> None:
        """Correct the range of an older plan, which is too high by a factor of `grad_accumulation`."""
        micro_batches = self.grad_accumulation or 1
        if self.step_time_s_interval and micro_batches > 1:
            low, high = self.step_time_s_interval
            if math.isclose(math.sqrt(low * high), self.step_time_s * micro_batches, rel_tol=1e-3):
                object.__setattr__(self, "step_time_s_interval", (low / micro_batches, high / micro_batches))

    @property
    def cluster(self) -> str:
        return f"{self.world_size} x {self.device}"


@dataclass(frozen=True)
class CandidateOutcome:
    candidate: str
    batch_size: int | None
    tokens_per_s: float | None
    failed: bool
    fate: str
    changes_learning: str | None = optional()


@dataclass(frozen=True)
class Fewest:
    world_size: int | None
    candidate: str | None
    most_tried: int


@dataclass
class Plan:
    source: Source
    model: str
    device: str
    world_size: int
    card_bytes: int
    headroom_frac: float
    host_bytes: int | None
    status: SearchStatus = "unfinished"
    best: list[Choice] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    confirmed_steps: int | None = None
    fewest_gpus: Fewest | None = None
    candidates: list[CandidateOutcome] = field(default_factory=list)
    probes: list[PlanProbe] = field(default_factory=list)
    clusters: list[str] | None = optional()  # where there are several. `best` then has the best of each
    unsupported: dict[str, str] | None = optional()  # why no set-up could be tried, by cluster
    cheapest: str | None = optional()  # a case's id, like the next
    fastest: str | None = optional()
    accelerate: Choice | None = optional()  # what accelerate.yaml sets up
    accelerate_differences: list[str] | None = optional()  # where training under that file departs from the plan
    accelerate_lacks: str | None = optional()  # why that is not the choice
    unit: str | None = optional()  # of a command's speed

    @property
    def speed_unit(self) -> str:
        return f"{self.unit or 'tokens'}/s"

    @property
    def best_so_far(self) -> tuple[str, float] | None:
        """The fastest candidate that has fitted, and its speed."""
        fitted = (
            (each.candidate, each.tokens_per_s) for each in self.probes if each.status == "ok" and each.tokens_per_s
        )
        return max(fitted, key=lambda pair: pair[1], default=None)

    def source_of(self, probe: PlanProbe) -> Source:
        """Whether a probe was measured or predicted. An older plan's fewest-GPU probes are known by their names."""
        return probe.source or ("predicted" if " world_size=" in probe.candidate else self.source)


@dataclass(frozen=True)
class Searches:
    searches: list[Search] = field(default_factory=list)
    plan: Plan | None = None
