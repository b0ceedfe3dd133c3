"""The settings that every engine has. Each says where it is declared what it means, and if it changes the work."""

from dataclasses import asdict, dataclass, field
from typing import Any, Final, Generic, Literal

from shardbench.schema.declare import AUTO, Auto, Effect, Pending, Source, chosen, not_work, read_back, resolved, work
from shardbench.schema.layout import Layout
from shardbench.schema.optimizers import OptimizerSpec, optimizer_spec

VIRTUAL = "virtual:"
MOST_RANKS, MOST_REPEATS, MOST_PASSES = 65_536, 10_000, 2**14
OF_CHECKPOINTING = ("checkpoint_every", "checkpoint_policy")  # which mean nothing without it

_DATA: Final = ("batches", "tokens_per_step", "positions_per_step", "loss")
_SHAPES: Final = ("weights", "parameters", "loss")
_UPDATES: Final = ("skipped_steps", "loss")
_OPTIMIZER: Final = ("optimizer", "loss")
_RECOMPUTED: Final = ("checkpointing", "use_cache", "checkpointed_blocks")
_ADAPTED: Final = (*_SHAPES, "trainable_parameters")
_PLACEMENT: Final = (*_DATA, "world_size", "nodes", "threads")
_QUIRKS: Final = ("quirks", *_UPDATES)


@dataclass(frozen=True)
class Quirks:
    """The `quirks.*` keys: what published runs did that a fair run does not."""

    hold_output: bool = read_back(False, "Keep each step's output alive through the next forward pass.", *_QUIRKS)
    hold_logits: bool = read_back(False, "Keep the logits alive through their own backward pass.", *_QUIRKS)
    fp16_loss: bool = read_back(False, "Compute the loss in the logits' 16-bit type.", *_QUIRKS)
    attention_mask: bool = read_back(False, "Give a causal model a mask of ones.", *_QUIRKS)
    skip_optimizer_step: bool = read_back(False, "Apply no optimizer step, as if every gradient overflowed.", *_QUIRKS)
    keep_gradients: bool = read_back(
        False, "Zero the gradients and keep their memory, as torch 1.13 does by default.", *_QUIRKS
    )
    shift_logits: bool = read_back(
        False, "Shift the fp32 logits by copying them, as transformers did up to 4.48.", *_QUIRKS
    )
    upcast_in_pieces: bool = read_back(
        False, "Take the loss of whole logits in 8 pieces, each cast to fp32 by itself, as torchtitan did.", *_QUIRKS
    )
    recompute_all: bool = read_back(
        False, "Recompute a checkpointed block to its very end, as torch did before 2.1.", *_QUIRKS
    )
    compile_loss: bool = read_back(False, "Compile the loss.", *_QUIRKS)
    fp32_norms: bool = read_back(
        False, "Keep frozen norms and biases in fp32, and so the residual stream, as TRL's QLoRA does.", *_QUIRKS
    )
    flash_attention_1: bool = read_back(
        False, "On the virtual GPU, price attention as the kernels before FlashAttention-2.", *_QUIRKS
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
    r: int = work(8, "The adapters' rank.", *_ADAPTED, ge=1, le=2**16)
    lora_alpha: float = work(8.0, "Their output is scaled by this over `r`.", "loss", gt=0)
    lora_dropout: float = work(0.0, "Dropout on their input.", "loss", ge=0, lt=1)
    target_modules: str = work(AUTO,
        "The layers that get one: `all-linear`, or names, as in `q_proj+v_proj`. `auto`: peft's choice for the family.",
        *_ADAPTED)
    modules_to_save: str = work("none", "Modules that train whole beside them, as in `lm_head`.", *_ADAPTED)
    use_rslora: bool = work(False, "Scale by `lora_alpha` over the root of `r`.", "loss")
    # fmt: on

    def arguments(self) -> dict[str, Any]:
        targets = self.target_modules
        return asdict(self) | {
            "target_modules": targets if targets == "all-linear" else None if targets == AUTO else targets.split("+"),
            "modules_to_save": None if self.modules_to_save == "none" else self.modules_to_save.split("+"),
        }


@dataclass(frozen=True)
class CommonSettings(Generic[Pending]):
    # fmt: off
    command: str = not_work("",
        "[Your own training command](commands.md), in place of our loop. On the command line it follows `--`.")
    model: str = work("gpt2-auto", "A preset, a hub id (`owner/name`) or a folder.")
    pretrained: bool = read_back(False, "Load the model's safetensors weights instead of random ones.", "weights",
        *_DATA)
    data: str = read_back("synthetic", "`synthetic`, or a CSV, JSON, JSON Lines, Parquet or text file.", *_DATA)
    packing: bool = work(False, "Join the data's rows end to end, so that a sample has no padding.", *_DATA)
    input_column: str = read_back(AUTO,
        "The data's input column, or several as `a+b`. `auto`: `input`, `text` or the like.", *_DATA)
    target_column: str = read_back(AUTO,
        "The data's target column, or `none`. `auto`: `target`, `output` or the like.", *_DATA)
    encoding: str = read_back(AUTO, "The data file's, as in `cp1251`. `auto`: detected from its start.", *_DATA)
    tokenizer: str = read_back(AUTO,
        "`bytes`, a hub id or a folder. `auto`: the model's own, or `bytes` for a preset with random weights.", *_DATA)
    engine: str = not_work("fsdp", "The engine that shards the model.")
    env: str = not_work(AUTO,
        "An environment's name, `conda:NAME`, or the path of a Python. `auto`: one that suits the engines and GPUs.")
    device: str = read_back(AUTO, "`cuda`, `cpu`, or `virtual:CARD` to predict. `auto`: `cuda` where there is a GPU.",
        "hardware", "threads", "optimizer_kernel", "outside_allocator_mib")
    world_size: int | Pending = work(AUTO, "Ranks. `auto`: every visible GPU, or 2 CPU ranks.", *_PLACEMENT, ge=1,
        le=MOST_RANKS)
    nodes: int | Pending = work(AUTO,
        "Machines that share the ranks evenly. `auto`: as few of the run's as hold them.", *_PLACEMENT, ge=1)
    tensor_parallel: int = work(1, "Ranks that [split each layer's width](splitting.md) among them.", ge=1,
        le=MOST_RANKS)
    sequence_parallel: int = work(1, "Ranks that split each sample's positions among them.", ge=1, le=MOST_RANKS)
    batch_size: int = work(4, "Samples in one forward pass of a rank, or of a group that splits them.", *_DATA, ge=1)
    grad_accumulation: int = work(1, "Forward and backward passes per optimizer step.", *_DATA, ge=1,
        le=MOST_PASSES)
    global_batch_size: int | Auto = work(AUTO,
        "Samples per optimizer step over all ranks. `grad_accumulation` then follows from it.", *_DATA, ge=1)
    seq_len: int | Pending = work(AUTO, "Positions per sample. `auto`: the preset's, otherwise up to 512.", *_DATA,
        *_SHAPES, "target_len", ge=2, le=2**20)
    target_len: int | Pending = read_back(AUTO, "Decoder positions of an encoder-decoder model. `auto`: `seq_len`.",
        "positions_per_step", *_DATA, ge=2, le=2**20)
    precision: Literal["bf16", "fp16", "fp32"] | Pending = read_back(AUTO,
        "The compute type. `auto`: bf16, or fp16 on GPUs older than Ampere.",
        "compute_dtype", "reduce_dtype", *_UPDATES)
    master_weights: Literal["fp32", "bf16"] = read_back("fp32",
        "The type of the weights that the optimizer updates, and of its state.", "master_dtype", "reduce_dtype",
        "optimizer_kernel", "loss", "weights_unchanged")
    reduce_dtype: Literal["auto", "fp32", "bf16"] = read_back("auto",
        "The type that gradients are averaged over ranks in. `auto`: `precision`, or under DDP `master_weights`.",
        "reduce_dtype", "loss")
    adapter: Literal["none", "lora"] = work("none", "`lora` freezes the model, and trains peft's adapters.", *_ADAPTED,
        *(f"lora.{name}" for name in asdict(Lora())))
    quantization: Literal["none", "nf4"] = read_back("none",
        "`nf4` keeps the blocks' frozen linear layers in bitsandbytes' 4 bits, quantized twice, as QLoRA does.",
        "quantization", "loss")
    attention: Literal["eager", "sdpa"] | Pending = read_back(AUTO,
        "`auto`: the best kernel that every case of that model has.", "attention")
    cudnn_attention: bool = work(True,
        "Let `sdpa` be cuDNN's kernel where torch prefers it, as it does on Hopper and Blackwell from 2.9.")
    activation_checkpointing: bool = read_back(False, "Recompute every block's activations in the backward pass.",
        *_RECOMPUTED, "checkpoint_every", "checkpoint_policy")
    checkpoint_policy: Literal["full", "selective_op"] = work("full",
        "`selective_op` keeps a checkpointed block's attention and every other matrix product, as torchtitan does.",
        *_RECOMPUTED, "checkpoint_impl")
    checkpoint_every: int = work(1, "With `activation_checkpointing`, recompute only every Nth block.", *_RECOMPUTED,
        "checkpoint_impl", ge=1)
    checkpoint_impl: Literal["torch", "transformers"] | Pending = read_back(AUTO,
        "torch's non-reentrant wrapper, or the model's own method. `auto`: one that every case of that model has.",
        *_RECOMPUTED)
    offload: Literal["none", "optimizer", "all"] = read_back("none", "What is kept in host memory.", "offload",
        "optimizer_kernel")
    loss_chunk_size: int = work(0,
        "Compute the output head and the loss for this many tokens at a time. 0 makes all the logits at once.", ge=0)
    optimizer: Literal["adamw", "adamw-8bit", "adafactor", "sgd"] = read_back("adamw",
        "torch's, but for bitsandbytes' 8-bit AdamW. SGD has no momentum.", "optimizer_class", "optimizer_kernel",
        *_OPTIMIZER)
    optimizer_kernel: Literal["auto", "torch"] = read_back("auto",
        "`auto`: the engine's fastest AdamW. `torch`: torch's default, unfused AdamW.", "optimizer_kernel")
    compile: bool = work(False, "Compile every block with `torch.compile`, in the first warm-up step.")
    use_cache: bool = read_back(False, "Let the model build its key-value cache, which training never reads.",
        "use_cache")
    dropout: float = read_back(0.0, "Every dropout rate of the model.", "dropout", "loss", ge=0, lt=1)
    lr: float = read_back(1e-4, "The learning rate.", *_OPTIMIZER, "weights_unchanged", ge=0)
    adam_eps: float = read_back(1e-8, "AdamW's epsilon.", *_OPTIMIZER, gt=0)
    weight_decay: float = read_back(0.01, "The weight decay, on every parameter that trains.", *_OPTIMIZER, ge=0)
    max_grad_norm: float = work(0.0, "Clip the gradient to this norm. 0 does not clip.", *_OPTIMIZER, ge=0)
    initial_loss_scale: float = read_back(1024.0,
        "Where fp16's loss scale starts. Low, because Gemini sums ranks' gradients in fp16.", *_UPDATES, ge=1,
        le=2**32)
    seed: int = work(0, "Decides the weights and the batches.", *_DATA, "weights", ge=0, lt=2**32)
    train_tokens: int | Auto = not_work(AUTO,
        "The tokens of your whole training, as in `2B`. Each case then has a `train_time_s`.", ge=1, le=10**18)
    price_per_gpu_hour: float | Auto = not_work(AUTO,
        "Gives each case a `train_cost` too. `price_per_gpu_hour.CARD` is that of one virtual card.", ge=0)
    steps: int = not_work(10, "Timed steps.", ge=1)
    warmup_steps: int = not_work(3, "Untimed steps before them.", ge=0)
    repeats: int = not_work(3, "Separate launches of each case. A virtual one needs only one.", ge=1, le=MOST_REPEATS)
    max_repeats: int | Auto = not_work(AUTO,
        "Rounds are added up to this many while a race is too close to call, if `repeats` is 2 or more. `auto`: +6.",
        ge=1, le=MOST_REPEATS)
    stall_timeout_s: float | Auto = not_work(AUTO,
        "The longest that a warm-up or timed step may take. `auto`: see [stalls](faults.md#stalls).", gt=0,
        le=30 * 86400)
    timeout_s: float = not_work(1800.0, "The longest that one launch may take.", gt=0, le=30 * 86400)
    alloc_conf: str = work(AUTO,
        "The ranks' `PYTORCH_CUDA_ALLOC_CONF`, with `+` between options. `auto`: yours, else `default`.")
    memory_limit: int | Auto = work(AUTO,
        "Act as a GPU of this size, as in `40GB`. On CPU it bounds a rank's live tensors. `auto`: no limit.")
    outside_allocator_mib: float | Auto = work(AUTO,
        "What a virtual card holds beside the allocator. `auto`: the card's.", ge=0)
    link_gb_s: float | Auto = work(AUTO,
        "A virtual card's nominal GB/s to the others in its node, one way. `auto`: the card's.", gt=0)
    network_gb_s: float | Auto = work(AUTO,
        "A virtual node's GB/s to the others: 50 for one adapter of 400 Gb/s. `auto`: the card's.", gt=0)
    threads: int | Pending = work(AUTO, "CPU threads per rank. `auto`: the machine's cores, shared evenly.", ge=1,
        le=4096)
    memory_snapshot: bool = not_work(False, "Save a CUDA allocator snapshot of one extra, untimed step.")
    memory_snapshot_step: int | Auto = not_work(AUTO, "Take it after this step instead, with no history.", ge=0)
    memory_split: bool = not_work(True, "Find what the peak holds. On CPU that is always done.")
    profile: bool = not_work(False, "Save a profiler trace of one extra, untimed step.")
    launch: Literal["auto", "plain"] = not_work("auto",
        "`auto`: fork ranks from a warm process where that is safe. `plain`: always start them afresh.")
    # fmt: on
    model_config: dict[str, Any] = field(default_factory=dict, metadata={"each": Effect("as_set", _SHAPES)})
    vars: dict[str, str] = field(default_factory=dict, metadata={"each": Effect("not_work")})  # for `command`
    quirks: Quirks = field(default_factory=Quirks)
    lora: Lora = field(default_factory=Lora)

    def __post_init__(self) -> None:
        """So that a search which moves the batch or the ranks keeps the global batch."""
        if self.global_batch_size != AUTO and self.world_size != AUTO:
            passes = self.global_batch_size // (self.layout.data * self.batch_size)
            object.__setattr__(self, "grad_accumulation", max(1, passes))

    @property
    def virtual(self) -> bool:
        return self.device.startswith(VIRTUAL)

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
        return Layout(resolved(self.world_size), chosen(self.nodes, 1), self.tensor_parallel, self.sequence_parallel)

    @property
    def optimizer_spec(self) -> OptimizerSpec:
        return optimizer_spec(self.optimizer, self.lr, self.adam_eps, self.weight_decay, self.master_weights)

    @property
    def card_changes(self) -> dict[str, Any]:
        """The fields of a virtual card that these settings replace."""
        given = {"outside_mib": self.outside_allocator_mib, "link_gb_s": self.link_gb_s}
        return {key: value for key, value in (given | {"network_gb_s": self.network_gb_s}).items() if value != AUTO}

    @property
    def recorded_ranks(self) -> int:
        """On the virtual GPU only rank 0 runs, and a user's command is observed on this machine alone."""
        return 1 if self.virtual else self.layout.ranks_per_node if self.command else self.layout.ranks

    @property
    def samples_per_step(self) -> int:
        return self.layout.data * self.grad_accumulation * self.batch_size

    @property
    def most_repeats(self) -> int:
        """One launch gives no interval, so there is no open race to add to."""
        return max(self.repeats, chosen(self.max_repeats, self.repeats + 6)) if self.repeats > 1 else 1

    @property
    def total_steps(self) -> int:
        return self.warmup_steps + self.steps
