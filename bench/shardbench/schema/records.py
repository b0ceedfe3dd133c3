"""What a rank writes, one record to a line, and how its trial ended."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict, get_args

from shardbench.schema import naming
from shardbench.schema.json_files import optional
from shardbench.schema.settings import Settings

Status = Literal["ok", "oom", "unsupported", "diverged", "crashed", "timeout"]
Phase = Literal["data", "forward", "backward", "optimizer"]
PHASES: tuple[Phase, ...] = get_args(Phase)
HeldPart = Literal["parameters", "gradients", "optimizer_state", "activations", "gathered"]
HELD_PARTS: tuple[HeldPart, ...] = get_args(HeldPart)


def phase_peak(phase: str) -> str:
    """The name of a metric."""
    return f"memory/{phase}_peak_allocated_bytes"


class StepMemory(TypedDict):
    """Bytes through one step. Time counts its operators, or the allocator's events."""

    times: list[int]
    parts: dict[HeldPart, list[int]]
    phase_ends: list[tuple[str, int]]


# The metrics that are read by name. docs/metrics.md lists all, and the rest are only passed on.
Metrics = TypedDict(
    "Metrics",
    {
        "step": int,
        "time/step_s": float,
        "time/optimizer_s": float,
        "time/kernels_s": float,
        "train/timed": int,
        "train/loss": float | None,
        "train/optimizer_step_applied": int,
        "train/tokens": int,
        "train/positions": int,
        "train/padding_frac": float,
        "train/grad_norm": float | None,
        "train/loss_scale": float | None,
        "throughput/tokens_per_s": float,
        "throughput/positions_per_s": float,
        "throughput/samples_per_s": float,
        "throughput/model_tflops_per_rank": float | None,
        "throughput/utilisation_frac": float | None,
        "memory/peak_allocated_bytes": int,
        "memory/peak_reserved_bytes": int,
        "memory/reserved_bytes": int,
        "memory/alloc_retries": int,
        "gpu/memory_used_bytes": int | None,
        "gpu/other_processes": int | None,
        "gpu/throttled": int | None,
        "host/rss_bytes": int,
        "host/cpu_s": float,
        "host/cores_busy_s": float,
        "host/cores_idle_s": float,
        "host/peak_tensor_bytes": int,
        "step_memory": StepMemory,  # of the step that was followed. It is drawn, and never logged
    },
    total=False,
)


class Finding(TypedDict):
    code: str
    message: str
    advice: str


class Versions(TypedDict, total=False):
    """And Python's, the engines', CUDA's and NCCL's."""

    torch: str
    transformers: str


class Hardware(TypedDict, total=False):
    device_name: str
    device_memory_bytes: int
    compute_capability: str
    driver: str | None
    threads: int
    cpu_tuning: str


class Effective(TypedDict, total=False):
    """What really ran, read back from the model and the engine. docs/results.md adds each engine's own fields."""

    weights: str
    batches: str
    parameters: int
    compute_dtype: str
    master_dtype: str | None
    reduce_dtype: str
    optimizer: dict[str, Any]
    optimizer_kernel: str
    optimizer_state_elements: Any  # in a rank's record its own count, and in a result every rank's
    checkpointing: str
    attention: str
    use_cache: bool
    dropout: float
    offload: str
    quirks: list[str]
    sharding_strategy: str
    units: int
    placement_policy: str
    chunks: int
    unsharded_chunks: int
    chunk_padding_elements: int
    approximated: list[str]
    trainable_parameters: int
    frozen_bytes: int
    frozen_whole_bytes: int
    quantization: str
    checkpointed_blocks: int
    optimizer_class: str
    even_routing: bool
    cudnn_attention: bool  # a prediction has priced attention as that kernel
    cost_model: int  # the revision that a prediction came from. The first did not say
    tensor_parallel: int
    sequence_parallel: int
    # Only a user's command has these.
    engine: str
    world_size: int
    optimizer_state_bytes: int
    other_parameters: int
    passes_per_step: int
    input_shape: list[int]
    unit: Literal["tokens", "samples"]
    compiled: bool
    graph_breaks: int
    stale_parameters: int
    held_back_files: list[str]
    held_back_services: list[str]


class AtPeak(TypedDict):
    tensor_bytes: int
    parameter_bytes: int
    gradient_bytes: int
    optimizer_state_bytes: int
    temporary_bytes: int


SMALLER, WORKSPACES = "(smaller holders)", "(kernels' workspaces and rounding)"


class Holder(TypedDict):
    bytes: int
    part: HeldPart
    module: str | None  # words in brackets where the bytes are no one module's
    where: str | None


class Savable(TypedDict, total=False):
    checkpointing_bytes: int
    loss_bytes: int  # the logits, and all that is as large in the loss
    loss_to_come_bytes: int  # what the loss had yet to make
    state_bytes: int  # the weights and the optimizer's state, of which a first step has not yet made all
    unused_bytes: int  # reserved and not allocated
    sharded: bool


class Leak(TypedDict):
    variable: str | None
    kept_at: str | None
    made_at: str | None
    bytes_per_step: int  # of tensors
    at_least: bool  # a checkpointed graph hides what it has saved
    nodes_per_step: int  # of autograd's graph, which is in host memory


class Held(TypedDict, total=False):
    """At the peak of the step that was followed, or at a failure."""

    holders: list[Holder]
    setup_holders: list[Holder]  # if building the model took more
    allocation: Holder | None  # the one that failed, or on CPU that made the peak
    savable: Savable
    leaks: list[Leak]


class Joined(TypedDict, total=False):
    versions: Versions
    hardware: Hardware
    observed: dict[str, Any]  # the settings that a user's command has decided, such as `world_size`


class Built(Metrics):
    parameters: int
    flops_per_sample: int | None
    findings: list[Finding]


class Step(Metrics, total=False):
    timed: bool
    applied: bool
    tokens: int
    positions: int
    samples: float  # of a user's command
    loss_tokens: int
    loss_sum: float | None
    loss_scale: float | None
    grad_norm_squared: float | None
    compile_time_s: float | None
    throttle_reasons: list[str] | None
    same_as_step: int  # of a prediction whose steps had begun to repeat, so that this one was not run


class Inspected(Metrics, Held):
    effective: Effective
    missing_counters: list[str]
    at_peak: AtPeak | None
    loss_sum: float | None


class Failed(Held, total=False):
    time: float
    status: Status
    reason: str
    phase: str
    step: int | None
    out_of_memory: str | None


class Finished(TypedDict):
    process_peak_bytes: int


@dataclass
class RankRecords:
    """By event, in the order written. There are many steps, and at most one of each other."""

    joined: list[Joined] = field(default_factory=list)
    built: list[Built] = field(default_factory=list)
    step: list[Step] = field(default_factory=list)
    inspected: list[Inspected] = field(default_factory=list)
    failed: list[Failed] = field(default_factory=list)
    finished: list[Finished] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Ending:
    status: Status
    reason: str | None = None
    rank: int | None = None
    phase: str | None = None
    step: int | None = None
    out_of_memory: str | None = None
    output: str | None = None  # the last lines that a user's command printed before it failed


KEPT = "kept"


@dataclass(frozen=True, kw_only=True)
class Outcome(Ending):
    launch: str  # how the ranks were started: "fork", or why not. KEPT where an earlier run's prediction was copied
    exit: int | None
    wall_s: float
    held_back: dict[str, list[str]] | None = optional()  # "files" and "services", of a command on the virtual GPU


@dataclass(frozen=True)
class StoredCase:
    id: str
    settings: Settings
    variant: dict[str, str]  # its values of the swept keys
    refusal: str | None

    @property
    def label(self) -> str:
        return naming.label(self.settings, self.variant)


@dataclass(eq=False)
class TrialRecords:
    """One launch of a case, finished or still running."""

    case: StoredCase
    repeat: int  # from 0
    ranks: list[RankRecords]
    outcome: Outcome | None

    @property
    def settings(self) -> Settings:
        """The case's, with those that a user's command has decided."""
        observed = [joined.get("observed") for joined in self.ranks[0].joined]
        return replace(self.case.settings, **observed[0]) if observed and observed[0] else self.case.settings

    @property
    def steps_done(self) -> int:
        """By every rank."""
        return min(len(rank.step) for rank in self.ranks)

    @property
    def all_finished(self) -> bool:
        return all(rank.finished for rank in self.ranks)

    @property
    def failures(self) -> dict[int, Failed]:
        return {number: rank.failed[0] for number, rank in enumerate(self.ranks) if rank.failed}
