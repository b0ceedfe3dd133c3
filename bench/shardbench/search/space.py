"""A plan's candidates. Each is a strategy (an engine, its options and offload) with a choice of what to recompute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardbench.schema import naming
from shardbench.schema.common_settings import OF_CHECKPOINTING, OF_PIPELINES
from shardbench.schema.declare import AUTO
from shardbench.schema.engines import ENGINES
from shardbench.schema.engines.pytorch import FsdpOptions
from shardbench.schema.errors import BadInput
from shardbench.schema.layout import DEGREES
from shardbench.schema.model_facts import ModelFacts
from shardbench.schema.results import OkTrial, TrialResult
from shardbench.schema.settings import Asked, Case, Settings
from shardbench.search.bounds import Bounds

# These stand where the user gives no value. The first of each list is tried first.
SPACE = [
    f"engine={','.join(ENGINES)}",
    "offload=none,optimizer,all",
    "activation_checkpointing=false,true",
    "loss_chunk_size=0,2048,256",
    "fsdp.sharding_strategy=FULL_SHARD,SHARD_GRAD_OP,HYBRID_SHARD",
    "fsdp2.reshard_after_forward=true,false",
    "gemini.shard_param_frac=1,0",
    "gemini.max_prefetch=4,0",
    "deepspeed.stage=3,2,1",
]
_PREFETCH = "gemini.max_prefetch"
_RECOMPUTE_KEYS = ("activation_checkpointing", "loss_chunk_size")
_OFF: tuple[tuple[str, str], ...] = (
    ("activation_checkpointing", "false"),
    ("loss_chunk_size", "0"),
    ("offload", "none"),
)
_OFF += tuple((key, "1") for key in DEGREES)
_CHOICES = (*_RECOMPUTE_KEYS, "offload", "batch_size", "env", "alloc_conf", *OF_CHECKPOINTING, *DEGREES, *ENGINES)
_CHOICES += (*OF_PIPELINES, "precision", "fp8")  # a precision is only ever chosen among those that the user lists
_CLUSTER_KEYS = ("device", "world_size", "nodes")

Recompute = tuple[bool, int]


class Best(NamedTuple):
    batch_size: int
    probe: OkTrial


class Kernels(NamedTuple):
    """Candidates that share these, and recompute the same, do the same work for each sample."""

    env: str
    autocast: bool  # which keeps more in fp32
    split: object
    precision: object = None


@dataclass(eq=False)
class Candidate:
    settings: Settings
    variant: dict[str, str]
    model: ModelFacts
    batches: Sequence[int]
    bounds: Bounds = field(init=False)  # which counts places in `batches`, from 1
    finished: dict[int, OkTrial] = field(default_factory=dict)  # by batch: its probes, with one micro-batch's times
    failure: TrialResult | None = None
    speculative: bool = False  # a split that the user did not ask for

    def __post_init__(self) -> None:
        self.bounds = Bounds(len(self.batches), start=2)

    @property
    def label(self) -> str:
        return naming.label(self.settings, _without_defaults(self.variant))

    def strategy(self, *ignored: str) -> str:
        return repr(
            [self.settings.engine, *(p for p in self.variant.items() if p[0] not in (*_RECOMPUTE_KEYS, *ignored))]
        )

    @property
    def recompute(self) -> Recompute:
        return self.settings.activation_checkpointing, self.settings.loss_chunk_size

    @property
    def kernels(self) -> Kernels:
        settings = self.settings
        split = settings.layout.is_split and (settings.engine, settings.layout, settings.pipeline_schedule)
        precision = settings.precision, settings.fp8, settings.precision == "fp8" and ENGINES[settings.engine].package
        return Kernels(settings.env, settings.engine in ("ddp", "torch-zero"), split, precision)

    @property
    def least_activation_bytes(self) -> float:
        """A lower bound on the smallest batch's activations. A block saves at least 8 tensors of its width."""
        settings, model = self.settings, self.model
        samples = self.batches[0] // settings.microbatches
        tokens = samples * min(settings.seq_len, settings.target_len) / settings.layout.group
        saved = tokens * model.width * 2 * (1 if settings.activation_checkpointing else 8) * max(0, model.blocks - 1)
        return saved + 8 * min(tokens, settings.loss_chunk_size or tokens) * model.vocabulary

    @property
    def offloads(self) -> bool:
        return bool(self.settings.options.offloads(self.settings))

    @property
    def resident_parameters(self) -> float:
        """The number of parameters whose training state one GPU holds."""
        return 0 if self.offloads else self.model.trainable_parameters / self.settings.options.shards(self.settings)

    @property
    def frozen_bytes(self) -> float:
        """A lower bound on the frozen weights that one GPU holds."""
        options, each = self.settings.options, 0.5 if self.settings.quantization == "nf4" else 2
        if not options.shards_frozen(self.settings):
            return each * self.model.frozen_parameters
        return 0 if self.offloads else each * self.model.frozen_parameters / options.shards(self.settings)

    @property
    def cluster(self) -> tuple[str, int, int]:
        return self.settings.device, self.settings.world_size, self.settings.nodes

    @property
    def best(self) -> Best | None:
        """The fastest probe that fits."""
        largest = self.batches[self.bounds.fitting - 1] if self.bounds.fitting else 0
        fitting = [Best(batch, probe) for batch, probe in self.finished.items() if batch <= largest]
        return max(fitting, key=lambda best: best.probe.tokens_per_s, default=None)


def _without_defaults(variant: dict[str, str]) -> dict[str, str]:
    return dict(pair for pair in variant.items() if pair not in _OFF)


def variants(cases: Sequence[Asked], swept: list[str]) -> list[dict[str, str]]:
    """The swept values of each chosen case, so that it is named as its candidate was."""
    return [_without_defaults(naming.variant(settings, swept)) for settings in cases]


def check_one_job(asked: list[Asked], also: tuple[str, ...] = ()) -> None:
    """`also` names further sections of keys that may be swept."""
    varying = naming.swept_keys(asked) + (["model"] if len({settings.model for settings in asked}) > 1 else [])
    if swept := [key for key in varying if key.partition(".")[0] not in (*_CHOICES, *_CLUSTER_KEYS, *also)]:
        raise BadInput(f"a plan is for one job, so {swept[0]} takes one value.")
    if len({settings.virtual for settings in asked}) > 1:
        raise BadInput("a plan cannot rank measured set-ups beside predicted ones: give it virtual GPUs only.")
    prices = {(settings.device, settings.price_per_gpu_hour) for settings in asked}
    each = "Give each GPU model its own, as in price_per_gpu_hour.h100-80gb=2.5"
    if len(prices) > len(dict(prices)):
        raise BadInput(f"a GPU model has several prices. {each}.")
    if (unpriced := [device for device, price in prices if price == AUTO]) and len(unpriced) < len(prices):
        raise BadInput(f"{min(unpriced)} has no price, and other GPU models have. {each}.")


def candidates(cases: list[Case], swept: list[str], batches: Callable[[Settings], Sequence[int]]) -> list[Candidate]:
    """The distinct candidates among the cases, with those that offload last."""
    found = [
        Candidate(case.settings, naming.variant(case.settings, swept), case.facts, batches(case.settings))
        for case in cases
        if case.facts and not case.refusal and batches(case.settings)
    ]
    # Where an engine's own option offloads, `offload=none` would only be a wrong name for the same thing.
    offloaded = {(c.strategy("offload"), c.recompute) for c in found if c.settings.offload != "none"}
    misnamed = [c for c in found if c.offloads and c.settings.offload == "none"]
    found = [c for c in found if c not in misnamed or (c.strategy("offload"), c.recompute) not in offloaded]
    # Gemini goes without prefetching only in a version that has none.
    prefetching = {(c.strategy(_PREFETCH), c.recompute) for c in found if c.variant.get(_PREFETCH, "0") != "0"}
    found = [
        c for c in found if c.variant.get(_PREFETCH) != "0" or (c.strategy(_PREFETCH), c.recompute) not in prefetching
    ]
    # On one node the hybrid strategy is full sharding under another name.
    if any(candidate.variant.get("fsdp.sharding_strategy") == "FULL_SHARD" for candidate in found):
        found = [candidate for candidate in found if not _is_plain_full_shard(candidate.settings)]
    # And with nothing to split, cai-hybrid is ColossalAI's ZeRO.
    if any(candidate.settings.engine == "cai-zero1" for candidate in found):
        found = [c for c in found if c.settings.engine != "cai-hybrid" or c.settings.layout.is_split]
    order = list(ENGINES)
    return sorted(found, key=lambda candidate: (candidate.offloads, order.index(candidate.settings.engine)))


def _is_plain_full_shard(settings: Settings) -> bool:
    options = settings.options
    is_hybrid = isinstance(options, FsdpOptions) and options.sharding_strategy == "HYBRID_SHARD"
    return is_hybrid and options.shards(settings) == settings.layout.data
