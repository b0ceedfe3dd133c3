"""The table of engines. An engine's options are the keys that start with its name."""

from dataclasses import dataclass

from shardbench.schema.engines.base import EngineOptions
from shardbench.schema.engines.colossal import CaiHybridOptions, CaiZeroOptions, GeminiOptions
from shardbench.schema.engines.deep_speed import DeepSpeedOptions
from shardbench.schema.engines.pytorch import DdpOptions, Fsdp2Options, FsdpOptions


@dataclass(frozen=True)
class EngineEntry:
    options: type[EngineOptions]
    package: str  # the library that it comes from
    implementation: str  # module:class under shardbench.worker.loop.engines


ENGINES = {
    "fsdp": EngineEntry(FsdpOptions, "torch", "fsdp:Fsdp"),
    "fsdp2": EngineEntry(Fsdp2Options, "torch", "fsdp2:Fsdp2"),
    "gemini": EngineEntry(GeminiOptions, "colossalai", "gemini:Gemini"),
    "cai-zero1": EngineEntry(CaiZeroOptions, "colossalai", "cai_zero:CaiZero1"),
    "cai-zero2": EngineEntry(CaiZeroOptions, "colossalai", "cai_zero:CaiZero2"),
    "deepspeed": EngineEntry(DeepSpeedOptions, "deepspeed", "deep_speed:DeepSpeed"),
    "ddp": EngineEntry(DdpOptions, "torch", "ddp:Ddp"),
    "torch-zero": EngineEntry(DdpOptions, "torch", "ddp:TorchZero"),
    "cai-hybrid": EngineEntry(CaiHybridOptions, "colossalai", "cai_hybrid:CaiHybrid"),
}
