"""The settings that every engine has. Each says where it is declared what it means, and if it changes the work."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Final, Generic, Literal

from shardbench.schema.declare import AUTO, Auto, Effect, Pending, Source, chosen, not_work, read_back, resolved, work
from shardbench.schema.layout import Layout
from shardbench.schema.optimizers import OptimizerSpec, optimizer_spec

VIRTUAL = "virtual:"
MOST_RANKS, MOST_REPEATS, MOST_PASSES = 65_536, 10_000, 2**14
MOST_STAGES = 64  # a prediction runs a process for each
OF_PIPELINES = ("microbatches", "pipeline_schedule")  # which mean nothing with one stage
OF_CHECKPOINTING = ("checkpoint_every", "checkpoint_policy")  # which mean nothing without it

_DATA: Final = ("batches", "tokens_per_step", "positions_per_step", "loss")
_SHAPES: Final = ("weights", "parameters", "loss")
_UPDATES: Final = ("skipped_steps", "loss")
_OPTIMIZER: Final = ("optimizer", "loss")
_RECOMPUTED: Final = ("checkpointing", "use_cache", "checkpointed_blocks")
_ADAPTED: Final = (*_SHAPES, "trainable_parameters")
_PLACEMENT: Final = (*_DATA, "world_size", "nodes", "threads")
_QUIRKS: Final = ("quirks", *_UPDATES)


def idle_keys(values: Mapping[str, Any]) -> tuple[str, ...]:
    """The keys that mean nothing in a case with these values."""
    if values.get("command"):
        return ()
    without_checkpointing = OF_CHECKPOINTING * (not values.get("activation_checkpointing"))
    return without_checkpointing + (OF_PIPELINES if values.get("pipeline_parallel", 1) == 1 else ())


@dataclass(frozen=True)
class Quirks:
    """The `quirks.*` keys: what published runs did that a fair run does not."""

    hold_output: bool = read_back(False, "Keep each step's output alive through the next forward pass.", *_QUIRKS)
    hold_logits: bool = read_back(False, "Keep the logits alive through their own backward pass.", *_QUIRKS)
    fp16_loss: bool = read_back(False, "Compute the loss in the logits' 16-bit type.", *_QUIRKS)
    attention_mask: bool = read_back(False, "Pass an all-ones attention mask to a causal model.", *_QUIRKS)
    skip_optimizer_step: bool = read_back(False, "Apply no optimizer step, as if every gradient overflowed.", *_QUIRKS)
    keep_gradients: bool = read_back(
        False, "Zero the gradients without freeing them, as torch 1.13 does by default.", *_QUIRKS
    )
    shift_logits: bool = read_back(
        False, "Shift the fp32 logits by copying them, as transformers did up to 4.48.", *_QUIRKS
    )
    upcast_in_pieces: bool = read_back(
        False,
        "Compute the loss from the full logits in 8 pieces, each cast to fp32 separately, as torchtitan did.",
        *_QUIRKS,
    )
    recompute_all: bool = read_back(
        False, "Recompute a checkpointed block to its very end, as torch did before 2.1.", *_QUIRKS
    )
    compile_loss: bool = read_back(False, "Compile the loss.", *_QUIRKS)
    fp32_norms: bool = read_back(
        False,
        "Keep frozen norms and biases, and therefore the residual stream, in fp32, as TRL's QLoRA does.",
        *_QUIRKS,
    )
    flash_attention_1: bool = read_back(
        False, "On the virtual GPU, time attention at the speed of the kernels before FlashAttention-2.", *_QUIRKS
    )

    @property
    def need_the_logits(self) -> bool:
        held = self.hold_logits or self.hold_output
        return held or self.fp16_loss or self.shift_logits or self.upcast_in_pieces or self.compile_loss

    def named(self) -> list[str]:
        return [name for name, on in asdict(self).items() if on]


@dataclass(frozen=True)
class Lora:
    """The `lora.*` keys, under the names and with the defaults of peft's LoraConfig."""

    # fmt: off
    r: int = work(8, "The rank of the adapters.", *_ADAPTED, ge=1, le=2**16)
    lora_alpha: float = work(8.0, "An adapter's output is scaled by `lora_alpha` divided by `r`.", "loss", gt=0)
    lora_dropout: float = work(0.0, "The dropout rate on an adapter's input.", "loss", ge=0, lt=1)
    target_modules: str = work(AUTO,
        "The layers that get an adapter: `all-linear`, or names such as `q_proj+v_proj`. "
        "`auto` uses peft's default for the model family.", *_ADAPTED)
    modules_to_save: str = work("none", "Modules that are trained in full alongside the adapters, such as `lm_head`.",
        *_ADAPTED)
    use_rslora: bool = work(False, "Scale by `lora_alpha` divided by the square root of `r` (rank-stabilised LoRA).",
        "loss")
    # fmt: on

    def arguments(self) -> dict[str, Any]:
        targets = self.target_modules
        return asdict(self) | {
            "target_modules": targets if targets == "all-linear" else None if targets == AUTO else targets.split("+"),
            "modules_to_save": None if self.modules_to_save == "none" else self.modules_to_save.split("+"),
        }


@dataclass(frozen=True)
class Fp8:
    """The `fp8.*` keys."""

    recipe: Literal["tensorwise", "rowwise"] = work(
        "tensorwise", "With `precision=fp8`, whether each matrix has one scale or one scale per row.", "loss"
    )


@dataclass(frozen=True)
class CommonSettings(Generic[Pending]):
    # fmt: off
    command: str = not_work("",
        "[Your own training command](commands.md), which replaces the built-in loop. "
        "On the command line it follows `--`.")
    write_files: bool = not_work(False,
        "Let a measured command [change your files and log to your trackers](held-back.md). A prediction never does.")
    whole_job: bool | Auto = not_work(AUTO,
        "Trace a command [to the end of the job, on several ranks](whole-job.md). `auto` is `true` on a virtual GPU.")
    whole_job_timeout_s: float = not_work(180.0,
        "How long a prediction may go on tracing the job after the timed steps.", gt=0, le=30 * 86400)
    skip_steps: bool = not_work(True,
        "In a whole-job prediction, skip steps that need no more memory than an earlier step.")
    training_arguments: str = not_work("",
        "Override some of a command's `TrainingArguments`, as in `per_device_train_batch_size:2+optim:adafactor`.")
    model: str = work("gpt2-auto", "A preset, a Hugging Face Hub id (`owner/name`) or a folder.")
    pretrained: bool = read_back(False, "Load the model's safetensors weights instead of random ones.", "weights",
        *_DATA)
    data: str = read_back("synthetic", "`synthetic`, or a CSV, JSON, JSON Lines, Parquet or text file.", *_DATA)
    packing: bool = work(False,
        "Concatenate the data's rows so that samples have no padding. Each row attends only to itself.", *_DATA)
    input_column: str = read_back(AUTO,
        "The data's input column, or several as `a+b`. `auto` looks for names such as `input` and `text`.", *_DATA)
    target_column: str = read_back(AUTO,
        "The data's target column, or `none`. `auto` looks for names such as `target` and `output`.", *_DATA)
    encoding: str = read_back(AUTO,
        "The data file's text encoding, such as `cp1251`. `auto` detects it from the start of the file.", *_DATA)
    tokenizer: str = read_back(AUTO,
        "`bytes`, a Hub id or a folder. `auto` is the model's tokenizer, or `bytes` for a preset with random weights.",
        *_DATA)
    engine: str = not_work("fsdp", "The engine that shards the model.")
    env: str = not_work(AUTO,
        "An environment's name, `conda:NAME`, or the path of a Python. "
        "`auto` picks one that suits the engines and GPUs.")
    device: str = read_back(AUTO,
        "`cuda` or `cpu` to measure, or `virtual:CARD` to predict for that GPU model. "
        "`auto` is `cuda` if there is a GPU.", "hardware", "threads", "optimizer_kernel", "outside_allocator_mib")
    world_size: int | Pending = work(AUTO, "The number of ranks. `auto` is one per visible GPU, or 2 on CPU.",
        *_PLACEMENT, ge=1, le=MOST_RANKS)
    nodes: int | Pending = work(AUTO,
        "The number of machines, over which the ranks are spread evenly. "
        "`auto` uses as few of the run's machines as can hold them.", *_PLACEMENT, ge=1)
    tensor_parallel: int = work(1, "The number of ranks that [split each layer's width](splitting.md).", ge=1,
        le=MOST_RANKS)
    sequence_parallel: int = work(1, "The number of ranks that split each sample's sequence.", ge=1, le=MOST_RANKS)
    pipeline_parallel: int = work(1, "The number of [pipeline stages](splitting.md#pipelines).", *OF_PIPELINES, ge=1,
        le=MOST_STAGES)
    microbatches: int | Pending = work(AUTO,
        "The number of micro-batches that a pipeline cuts a batch into. `auto` is one per stage.", ge=1, le=MOST_PASSES)
    pipeline_schedule: Literal["1f1b", "gpipe", "interleaved", "zero-bubble"] = work("1f1b",
        "The order of a pipeline's forward and backward passes.")
    expert_parallel: int = work(1,
        "The number of data-parallel ranks that [divide the experts](splitting.md#experts) among them.", ge=1,
        le=MOST_RANKS)
    batch_size: int = work(4,
        "Samples per forward pass on one rank, or on one tensor- or sequence-parallel group. "
        "In a pipeline it is the total over all `microbatches`.", *_DATA, ge=1)
    grad_accumulation: int = work(1, "Micro-batches per optimizer step.", *_DATA, ge=1,
        le=MOST_PASSES)
    global_batch_size: int | Auto = work(AUTO,
        "Samples per optimizer step over all ranks. If it is set, `grad_accumulation` is derived from it.", *_DATA,
        ge=1)
    seq_len: int | Pending = work(AUTO,
        "Tokens per sample. `auto` is the preset's length, or at most 512 for other models.", *_DATA, *_SHAPES,
        "target_len", ge=2, le=2**20)
    target_len: int | Pending = read_back(AUTO,
        "Decoder tokens per sample in an encoder-decoder model. `auto` is `seq_len`.", "positions_per_step", *_DATA,
        ge=2, le=2**20)
    precision: Literal["bf16", "fp16", "fp32", "fp8"] | Pending = read_back(AUTO,
        "The compute dtype. [`fp8`](splitting.md#fp8) is bf16 with 8-bit matmuls. "
        "`auto` is bf16, or fp16 on GPUs older than Ampere.", "compute_dtype", "reduce_dtype", "fp8.recipe", *_UPDATES)
    master_weights: Literal["fp32", "bf16"] = read_back("fp32",
        "The dtype of the weights that the optimizer updates, and of its state.", "master_dtype", "reduce_dtype",
        "optimizer_kernel", "loss", "weights_unchanged")
    reduce_dtype: Literal["auto", "fp32", "bf16"] = read_back("auto",
        "The dtype in which gradients are averaged over ranks. `auto` is `precision`, or `master_weights` under DDP.",
        "reduce_dtype", "loss")
    adapter: Literal["none", "lora"] = work("none", "`lora` freezes the model and trains peft's LoRA adapters.",
        *_ADAPTED, *(f"lora.{name}" for name in asdict(Lora())))
    quantization: Literal["none", "nf4"] = read_back("none",
        "`nf4` stores the blocks' frozen linear layers in bitsandbytes' 4-bit format with double quantization, as "
        "QLoRA does.", "quantization", "loss")
    attention: Literal["eager", "sdpa"] | Pending = read_back(AUTO,
        "The attention implementation. `auto` is the best one that every case with that model supports.", "attention")
    cudnn_attention: bool = work(True,
        "Let `sdpa` use cuDNN's kernel where torch prefers it, as torch 2.9 and later do on Hopper and Blackwell.")
    activation_checkpointing: bool = read_back(False, "Recompute every block's activations in the backward pass.",
        *_RECOMPUTED, "checkpoint_every", "checkpoint_policy")
    checkpoint_policy: Literal["full", "selective_op"] = work("full",
        "What a checkpointed block recomputes. "
        "`selective_op` saves the outputs of attention and of every second matmul, as torchtitan does.", *_RECOMPUTED,
        "checkpoint_impl")
    checkpoint_every: int = work(1, "With `activation_checkpointing`, recompute only every Nth block.", *_RECOMPUTED,
        "checkpoint_impl", ge=1)
    checkpoint_impl: Literal["torch", "transformers"] | Pending = read_back(AUTO,
        "Whether to checkpoint with torch's non-reentrant wrapper or the model's own method. "
        "`auto` is one that every case with that model supports.", *_RECOMPUTED)
    offload: Literal["none", "optimizer", "all"] = read_back("none", "What is offloaded to host memory.", "offload",
        "optimizer_kernel")
    loss_chunk_size: int = work(0,
        "Compute the output head and the loss for this many tokens at a time. 0 computes all the logits at once.", ge=0)
    optimizer: Literal["adamw", "adamw-8bit", "adafactor", "sgd"] = read_back("adamw",
        "The optimizer. `adamw-8bit` comes from bitsandbytes and the others from torch. SGD has no momentum.",
        "optimizer_class", "optimizer_kernel", *_OPTIMIZER)
    optimizer_kernel: Literal["auto", "torch"] = read_back("auto",
        "`auto` uses the engine's fastest AdamW, and `torch` uses torch's default, unfused AdamW.", "optimizer_kernel")
    compile: bool = work(False, "Compile every block with `torch.compile`, in the first warm-up step.")
    use_cache: bool = read_back(False, "Let the model build its key-value cache, which training never reads.",
        "use_cache")
    dropout: float = read_back(0.0, "The value of every dropout rate in the model.", "dropout", "loss", ge=0, lt=1)
    lr: float = read_back(1e-4, "The learning rate.", *_OPTIMIZER, "weights_unchanged", ge=0)
    adam_eps: float = read_back(1e-8, "AdamW's epsilon.", *_OPTIMIZER, gt=0)
    weight_decay: float = read_back(0.01, "The weight decay, which applies to every trainable parameter.", *_OPTIMIZER,
        ge=0)
    max_grad_norm: float = work(0.0, "Clip the gradient to this norm. 0 turns clipping off.", *_OPTIMIZER, ge=0)
    initial_loss_scale: float = read_back(1024.0,
        "The initial fp16 loss scale. The default is low because Gemini sums the ranks' gradients in fp16.", *_UPDATES,
        ge=1, le=2**32)
    seed: int = work(0, "The random seed for the weights and the batches.", *_DATA, "weights", ge=0, lt=2**32)
    train_tokens: int | Auto = not_work(AUTO,
        "The number of tokens in your full training run, such as `2B`. Each case then reports a `train_time_s`.", ge=1,
        le=10**18)
    price_per_gpu_hour: float | Auto = not_work(AUTO,
        "With this price, each case also reports a `train_cost`. "
        "`price_per_gpu_hour.CARD` sets the price of one virtual GPU model.", ge=0)
    steps: int = not_work(10, "The number of timed steps.", ge=1)
    warmup_steps: int = not_work(3, "The number of untimed steps before the timed ones.", ge=0)
    repeats: int = not_work(3, "The number of separate launches of each case. A prediction needs only one.", ge=1,
        le=MOST_REPEATS)
    max_repeats: int | Auto = not_work(AUTO,
        "While a comparison is undecided, launches are added up to this many per case, if `repeats` is 2 or more. "
        "`auto` is `repeats` plus 6.", ge=1, le=MOST_REPEATS)
    stall_timeout_s: float | Auto = not_work(AUTO,
        "The time limit for one warm-up or timed step. For `auto`, see [stalls](faults.md#stalls).", gt=0,
        le=30 * 86400)
    timeout_s: float = not_work(1800.0, "The time limit for one launch.", gt=0, le=30 * 86400)
    alloc_conf: str = work(AUTO,
        "The ranks' `PYTORCH_CUDA_ALLOC_CONF`, with `+` between options. "
        "`auto` uses your variable if it is set, and otherwise `default`.")
    memory_limit: int | Auto = work(AUTO,
        "Behave like a GPU with this much memory, such as `40GB`. On CPU it limits a rank's live tensors. "
        "`auto` sets no limit.")
    host_memory: int | Auto = not_work(AUTO,
        "A node's RAM, such as `512GiB`. A case that needs more is `oom`. "
        "`auto` only warns when a case needs more than a typical node has.")
    outside_allocator_mib: float | Auto = work(AUTO,
        "The total that a virtual GPU holds [outside torch's allocator](virtual-gpu.md#memory-outside-the-allocator),"
        " as a fixed amount. `auto` counts the driver, the context and each NCCL communicator in use.", ge=0)
    link_gb_s: float | Auto = work(AUTO,
        "The nominal one-way bandwidth from a virtual GPU to the others in its node. `auto` is the GPU model's.", gt=0)
    network_gb_s: float | Auto = work(AUTO,
        "The bandwidth from a virtual node to the other nodes. One 400 Gb/s adapter is 50. `auto` is the GPU model's.",
        gt=0)
    threads: int | Pending = work(AUTO, "CPU threads per rank. `auto` divides the machine's cores evenly.", ge=1,
        le=4096)
    memory_snapshot: bool = not_work(False, "Save a CUDA allocator snapshot of one extra, untimed step.")
    memory_snapshot_step: int | Auto = not_work(AUTO,
        "Take the snapshot after this step instead, without allocation history.", ge=0)
    memory_split: bool = not_work(True, "Find out what holds the memory at the peak. On CPU this is always done.")
    profile: bool = not_work(False, "Save a profiler trace of one extra, untimed step.")
    launch: Literal["auto", "plain"] = not_work("auto",
        "`auto` forks the ranks from a process that has already done the imports, where that is safe. "
        "`plain` always starts new processes.")
    # fmt: on
    model_config: dict[str, Any] = field(default_factory=dict, metadata={"each": Effect("as_set", _SHAPES)})
    vars: dict[str, str] = field(default_factory=dict, metadata={"each": Effect("not_work")})  # for `command`
    quirks: Quirks = field(default_factory=Quirks)
    lora: Lora = field(default_factory=Lora)
    fp8: Fp8 = field(default_factory=Fp8)

    def __post_init__(self) -> None:
        """Derive `grad_accumulation`, so that the global batch holds when a search changes the batch or ranks."""
        if self.global_batch_size != AUTO and self.world_size != AUTO:
            passes = self.global_batch_size // (self.layout.data * self.batch_size)
            object.__setattr__(self, "grad_accumulation", max(1, passes))

    @property
    def virtual(self) -> bool:
        return self.device.startswith(VIRTUAL)

    @property
    def changes_files(self) -> bool:
        return self.write_files and not self.virtual

    @property
    def follows_the_whole_job(self) -> bool:
        return bool(self.command) and chosen(self.whole_job, self.virtual)

    @property
    def checkpoints_selectively(self) -> bool:
        return self.checkpoint_every > 1 or self.checkpoint_policy != "full"

    @property
    def source(self) -> Source:
        return "predicted" if self.virtual else "measured"

    @property
    def layout(self) -> Layout:
        if self.command:  # whose ranks report their own shares of the work, once they have been seen
            return Layout(chosen(self.world_size, 1), chosen(self.nodes, 1))
        degrees = self.tensor_parallel, self.sequence_parallel, self.pipeline_parallel, self.expert_parallel
        return Layout(resolved(self.world_size), chosen(self.nodes, 1), *degrees)

    @property
    def working_type(self) -> str:
        """The type of the working weights and the activations."""
        return "bf16" if self.precision == "fp8" else self.precision

    @property
    def samples_per_pass(self) -> int:
        """The samples in one forward pass."""
        return max(1, self.batch_size // chosen(self.microbatches, self.pipeline_parallel))

    @property
    def optimizer_spec(self) -> OptimizerSpec:
        return optimizer_spec(self.optimizer, self.lr, self.adam_eps, self.weight_decay, self.master_weights)

    @property
    def card_changes(self) -> dict[str, Any]:
        """The fields of the virtual GPU model that these settings override."""
        changes: dict[str, Any] = {"link_gb_s": self.link_gb_s, "network_gb_s": self.network_gb_s}
        if self.outside_allocator_mib != AUTO:  # which is then the whole of it, however many communicators there are
            changes |= {"outside_mib": self.outside_allocator_mib, "communicator_mib": 0}
        if self.memory_limit != AUTO:  # a limit stands for the size that nvidia-smi shows
            changes["driver_mib"] = 0
        return {key: value for key, value in changes.items() if value != AUTO}

    @property
    def recorded_ranks(self) -> range:
        """The ranks that write records: each stage's first on the virtual GPU, and only this node's for a command."""
        layout = self.layout
        if self.virtual:
            return range(layout.ranks)[:: layout.ranks_per_stage]
        return range(layout.ranks_per_node if self.command else layout.ranks)

    @property
    def samples_per_step(self) -> int:
        return self.layout.data * self.grad_accumulation * self.batch_size

    @property
    def most_repeats(self) -> int:
        """The most launches of a case. A single launch gives no interval, so no rounds are added to it."""
        return max(self.repeats, chosen(self.max_repeats, self.repeats + 6)) if self.repeats > 1 else 1

    @property
    def total_steps(self) -> int:
        return self.warmup_steps + self.steps
