"""The worker environments that shardbench can make, in the order that `env: auto` prefers them."""

from dataclasses import dataclass

from shardbench.schema.facts import Machine, has_kernels

CONDA_PREFIX = "conda:"
FIRST_CUDA_ON_CONDA_FORGE = 12  # as a compiler


@dataclass(frozen=True)
class Build:
    """A wheel of torch."""

    cuda: int  # the major version, which is all that the driver must match
    architectures: tuple[int, ...]


@dataclass(frozen=True)
class Environment:
    name: str
    python: str
    requirements: str  # a path in the checkout, like the script's
    torch_script: str | None  # installs torch, where the requirements leave it out
    engines: tuple[str, ...]
    download_gb: float
    builds: tuple[Build, ...] = ()  # several where the script chooses

    def obstacle(self, machine: Machine) -> str | None:
        """Why this environment cannot use the machine's GPUs, as far as is known before any download."""
        builds = self.builds
        for gpu in machine.gpus:
            if self.name == "nightly" and gpu.architecture > max(_CUDA_13.architectures):
                continue  # it will have kernels for cards that came after this table
            builds = tuple(build for build in builds if has_kernels(build.architectures, gpu.architecture))
            if not builds:
                return f"has no kernels for the {gpu.name}"
        needed = min((build.cuda for build in builds), default=0)
        if machine.gpus and machine.driver_cuda and int(machine.driver_cuda.partition(".")[0]) < needed:
            return f"needs a driver for CUDA {needed}, and this one is for {machine.driver_cuda}"
        return None


_TORCH = ("fsdp", "ddp", "torch-zero")
_COLOSSALAI = (*_TORCH, "gemini", "cai-zero1", "cai-zero2")
_HYBRID = (*_COLOSSALAI, "cai-hybrid")
_NEWEST = (*_TORCH, "fsdp2", "deepspeed")

_CUDA_11 = Build(11, (37, 50, 60, 70, 75, 80, 86))
_CUDA_12 = Build(12, (50, 60, 70, 75, 80, 86, 90))
_CUDA_12_8 = Build(12, (70, 75, 80, 86, 90, 100, 120))
_CUDA_13 = Build(13, (75, 80, 86, 90, 100, 120))
_ANY = (_CUDA_12, _CUDA_12_8, _CUDA_13)

ENVIRONMENTS = {
    environment.name: environment
    for environment in [
        Environment("cai-latest", "3.11", "cai/requirements-latest.txt", None, _HYBRID, 3.2, (_CUDA_12,)),
        Environment("cai-cu128", "3.11", "cai/requirements-cu128.txt", None, _HYBRID, 4.2, (_CUDA_12_8,)),
        Environment("nightly", "3.11", "requirements-nightly.txt", "install-nightly-torch.sh", _NEWEST, 3.2, _ANY),
        Environment("cai", "3.10", "cai/requirements.txt", None, _COLOSSALAI, 1.9, (_CUDA_11,)),
        Environment("1.13", "3.10", "requirements-1.13.txt", "install-1.13-torch.sh", _TORCH, 1.9, (_CUDA_11,)),
        # It stands for the nightly of September 2023.
        Environment("2.1", "3.11", "locks/2.1.txt", None, _TORCH, 2.7, (_CUDA_12,)),
    ]
}
