"""What a rank writes, one record to a line, and how its trial ended."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict, get_args

from shardbench.schema import naming
from shardbench.schema.json_files import optional
from shardbench.schema.settings import Settings

Status = Literal["ok", "oom", "unsupported", "diverged", "crashed", "timeout", "deadlock"]
Phase = Literal["data", "forward", "backward", "optimizer"]
PHASES: tuple[Phase, ...] = get_args(Phase)
JobPhase = Literal["setup", "train", "evaluate", "save"]
JOB_PHASES: tuple[JobPhase, ...] = get_args(JobPhase)
HeldPart = Literal["parameters", "gradients", "optimizer_state", "activations", "gathered"]
HELD_PARTS: tuple[HeldPart, ...] = get_args(HeldPart)


def phase_peak(phase: str) -> str:
    """The name of the metric for a phase's peak memory."""
    return f"memory/{phase}_peak_allocated_bytes"


class StepMemory(TypedDict):
    """Bytes through one step. Time counts its operators, or the allocator's events."""

    times: list[int]
    parts: dict[HeldPart, list[int]]
    phase_ends: list[tuple[str, int]]


Schedule = list[tuple[int, str, float, float]]
"""When a pipeline's stages compute in one step: the stage, the phase, and its start and end in seconds."""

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
        "step_memory": StepMemory,  # of the traced step. It is drawn, and never logged
        "schedule": Schedule,  # likewise
    },
    total=False,
)


class Finding(TypedDict):
    code: str
    message: str
    advice: str


class Versions(TypedDict, total=False):
    """Library versions. A record also has those of Python, the engines, CUDA and NCCL."""

    torch: str
    transformers: str


class Hardware(TypedDict, total=False):
    device_name: str
    device_memory_bytes: int
    compute_capability: str
    driver: str | None
    usual_host_bytes: int  # of a node with that virtual GPU
    threads: int
    cpu_tuning: str


class TrainerFacts(TypedDict):
    """What a script that uses transformers' TrainingArguments has asked for."""

    per_device_train_batch_size: int
    per_device_eval_batch_size: int
    gradient_accumulation_steps: int
    gradient_checkpointing: bool
    optim: str
    from_the_command_line: bool
    has_bitsandbytes: bool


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
    optimizer_elements_by_rank: list[int]  # of a prediction whose ranks have uneven shares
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
    patches: list[str]
    frozen_bytes: int
    frozen_whole_bytes: int
    quantization: str
    checkpointed_blocks: int
    stage_ranks: list[int]  # a rank of each stage of a predicted pipeline
    optimizer_class: str
    even_routing: bool
    memory_from_other_costs: bool
    other_processes_bytes: int
    cudnn_attention: bool  # a prediction has priced attention as that kernel
    cost_model: int  # the revision that a prediction came from. The first did not say
    pipeline_parallel: int
    pipeline_schedule: str  # the library's class
    blocks_per_chunk: list[int] | None
    microbatches: int
    expert_parallel: int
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
    idle_optimizers: list[str]  # the classes of those that were built and never stepped
    trainer: TrainerFacts
    held_back_files: list[str]
    held_back_services: list[str]


class AtPeak(TypedDict):
    tensor_bytes: int
    parameter_bytes: int
    gradient_bytes: int
    optimizer_state_bytes: int
    temporary_bytes: int


SMALLER, WORKSPACES, OTHER_RANKS = "(smaller holders)", "(kernels' workspaces and rounding)", "(other ranks)"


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
    evaluates_with_gradients: bool
    room_bytes: int  # the most that the allocator could have had
    outside_bytes: int  # the rest of the GPU
    moments_bytes: int  # of Adam, with those that a first step has yet to make
    expandable_segments: bool
    # Only a user's command has these.
    samples: int  # in its latest forward pass
    frozen_model_bytes: int  # of a second model that it calls and does not train
    engine: str
    offloads: bool


class Leak(TypedDict):
    variable: str | None
    kept_at: str | None
    made_at: str | None
    bytes_per_step: int  # of tensors
    at_least: bool  # a checkpointed graph hides what it has saved
    nodes_per_step: int  # of autograd's graph, which is in host memory. 0 for tensors that are kept without it


class Held(TypedDict, total=False):
    """The holders of memory at the peak of the traced step, or at a failure."""

    learning: Effective  # of a script that ran out of memory: its optimizer, its weights' dtype and its size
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
    log_marks: list[int]  # of a prediction: its first and last mark in the log, and the micro-batches left out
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
    rank: int  # of a prediction, where rank 0 records the failure of any rank


class PhasePeak(TypedDict):
    name: JobPhase
    step: int | None  # of the GPU's peak
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None
    peak_host_bytes: int | None


class RankReport(TypedDict, total=False):
    """What one rank of a user's command has seen of the job so far."""

    phases: list[PhasePeak]
    holders: list[Holder]  # at the highest of those peaks
    leak: Leak
    fills_at_step: int  # when the leak will have filled the GPU
    host_leak: Leak
    stopped_because: str | None
    caught_oom: str  # the latest that the script has survived, in words
    # The rest are only of the other ranks of a prediction.
    failure: Failed
    dropped: str  # why the job went on without it
    is_a_stage: bool  # of rank 0's pipeline
    on_gpu_0: Holder  # what it has put on rank 0's GPU


class Job(RankReport, total=False):
    phase: JobPhase  # that is running
    steps_run: int
    steps_skipped: int
    reached_end: bool
    phases_not_seen: list[JobPhase]  # of those that the script's source has. One that was cut short is among them
    planned_steps: int  # where a trainer has told
    steps_per_epoch: int
    mean_step_size: float  # the positions of all the steps, against those of the timed ones
    other_phases_s: float  # of a prediction: the time outside training steps
    late_error: str  # which ended a prediction after its timed steps, and may be the virtual GPU's doing
    other_ranks: dict[str, RankReport]


class Pipeline(TypedDict):
    """A predicted rank 0's steps, timed again beside the logs of the other stages."""

    stages: list[int]  # their ranks
    sharing: int  # the stages, unless its steps have already counted a batch once for them all
    step_times: list[Metrics]
    schedule: Schedule


class Draws(TypedDict):
    """A predicted step's time under each of virtual_gpu/costs/draws.py's machines, over its time as modelled."""

    stages: list[int]
    factors: list[float]


class Finished(TypedDict):
    process_peak_bytes: int


@dataclass
class RankRecords:
    """One rank's records by event, in the order written. There is at most one of each, but for steps and `job`."""

    joined: list[Joined] = field(default_factory=list)
    built: list[Built] = field(default_factory=list)
    step: list[Step] = field(default_factory=list)
    provisional: list[object] = field(default_factory=list)  # a script's steps that may yet be parts of one
    inspected: list[Inspected] = field(default_factory=list)
    job: list[Job] = field(default_factory=list)  # each replaces the one before
    pipeline: list[Pipeline] = field(default_factory=list)
    draws: list[Draws] = field(default_factory=list)  # each replaces the one before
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


KEPT, SIMULATED = "kept", "simulated"
"""The `launch` of a prediction that was copied from the cache, or simulated from a log with other costs."""


@dataclass(frozen=True, kw_only=True)
class Outcome(Ending):
    launch: str  # how the ranks were started: "fork", or why not. Or KEPT, or SIMULATED
    exit: int | None
    wall_s: float
    held_back: dict[str, list[str]] | None = optional()  # "files" and "services", of a command
    trainer: dict[str, Any] | None = optional()  # `TrainerFacts`
    unknown_values: list[str] | None = optional()  # the lines on which a script acted on an uncomputed value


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
        """The case's settings, updated with those that a user's command decided."""
        observed = [joined.get("observed") for joined in self.ranks[0].joined]
        return replace(self.case.settings, **observed[0]) if observed and observed[0] else self.case.settings

    @property
    def by_rank(self) -> dict[int, RankRecords]:
        """`ranks` by their numbers, which have gaps in a predicted pipeline."""
        spacing = self.case.settings.recorded_ranks.step
        return {place * spacing: records for place, records in enumerate(self.ranks)}

    @property
    def steps_done(self) -> int:
        """The number of steps that every rank has finished."""
        return min(len(rank.step) for rank in self.ranks)

    @property
    def all_finished(self) -> bool:
        return all(rank.finished for rank in self.ranks)

    @property
    def failures(self) -> dict[int, Failed]:
        return {number: rank.failed[0] for number, rank in self.by_rank.items() if rank.failed}


def trains_most_parameters(seen: Effective) -> bool | None:
    """False for adapters or a mostly frozen model, and None if the counts are unknown."""
    trained, total = seen.get("trainable_parameters"), seen.get("parameters")
    return 2 * trained >= total if trained and total else None
