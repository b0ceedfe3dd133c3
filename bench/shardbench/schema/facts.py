"""Facts about the machine and its environments, which are collected before any trial."""

from collections.abc import Sequence
from dataclasses import dataclass, field

ALLOCATOR_OPTIONS = (
    "backend expandable_segments garbage_collection_threshold max_non_split_rounding_mb max_split_size_mb "
    "pinned_num_register_threads pinned_use_background_threads pinned_use_cuda_host_register "
    "release_lock_on_cudamalloc roundup_power2_divisions"
).split()


def has_kernels(architectures: Sequence[int], card: int) -> bool:
    """Whether a build runs on a GPU. A kernel runs only on its own and later GPUs of the same generation."""
    return any(built // 10 == card // 10 and built <= card for built in architectures)


@dataclass(frozen=True)
class Stack:
    """An environment's libraries."""

    torch: str
    features: list[str]  # those that some version lacks, the allocator's options among them
    architectures: list[int]  # the cards that torch has kernels for, as in 80 for compute capability 8.0
    missing_engines: dict[str, str]  # why each cannot be imported


@dataclass(frozen=True)
class Health:
    """Whether an environment can use the GPUs and compile kernels."""

    architectures: list[int]
    cuda: str | None = None
    cuda_error: str | None = None  # why CUDA does not start
    compile_obstacle: str | None = None
    error: str | None = None  # why torch does not start


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    free_bytes: int
    architecture: int  # 80 for compute capability 8.0

    @property
    def has_bf16(self) -> bool:
        return self.architecture >= 80

    @property
    def has_fp8(self) -> bool:
        return self.architecture >= 89


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int
    memory_bytes: int
    gpus: list[Gpu]
    alloc_conf: str = "default"  # what the user has exported
    nodes: int = 1  # machines like this one
    driver_cuda: str | None = None  # the newest CUDA that the driver knows, as in "12.8"
    gpu_faults: list[str] = field(default_factory=list)  # of the driver, or of GPUs that are not among `gpus`
