"""The cases of `selfcheck`. Each tests a different part of the cost model, and all fit a GPU of 15 GB."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardbench.schema.calibration import GpuFacts
from shardbench.schema.settings import SCRIPT, Settings

_ALL = {"world_size": 1, "nodes": 1, "threads": 4, "repeats": 1, "warmup_steps": 3, "steps": 5, "env": "here"}
_ALL |= {"tokenizer": "bytes", "alloc_conf": "default", "checkpoint_impl": "torch", "attention": "sdpa"}
_ALL |= {"memory_split": False, "activation_checkpointing": True, "seq_len": 1024}
_LLAMA_SIZES = {"num_hidden_layers": 8, "hidden_size": 2048, "num_attention_heads": 16, "intermediate_size": 5632}
_LLAMA: dict[str, Any] = {"model": "llama2-7b", "seq_len": 4096, "batch_size": 1}
_LLAMA |= {f"model_config.{key}": size for key, size in (_LLAMA_SIZES | {"num_key_value_heads": 8}).items()}
_GPT2: dict[str, Any] = {"model": "gpt2-medium", "batch_size": 4, "attention": "eager"}
# T5 has no other attention before transformers 5.
_T5: dict[str, Any] = {"model": "t5-base", "batch_size": 8, "seq_len": 512, "attention": "eager"}
# With the engines that would do, of which the first that is installed runs.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("fsdp2 fsdp", _LLAMA),
    "eager-attention": ("fsdp", _GPT2),
    "gemini": ("gemini", _GPT2 | {"optimizer_kernel": "torch"}),  # its own kernel takes minutes to compile
    "t5": ("ddp", _T5 | {"activation_checkpointing": False}),
    "host-bound": ("ddp", {"model": "gpt2", "batch_size": 1, "seq_len": 64}),
    "offload": ("fsdp", {"model": "gpt2", "batch_size": 4, "offload": "all"}),
    "out-of-memory": ("fsdp", _GPT2 | {"activation_checkpointing": False, "memory_limit": 8 * 2**30}),
}
_ROOMY_MIB = 39_000
# These run selfcheck_script.py as a user's command. With each, the oldest GPU architecture that can.
SCRIPT_CASES = {"evaluate-and-save": 0, "compiled": 75, "cuda-graph": 75, "fp8": 89}
SCRIPT_STEPS = {"warmup_steps": 5, "steps": 4}
# The same training under two engines. Their losses must agree within the allowance that a fair comparison is given.
LOSS_CHECK = "losses"
_LOSS_ENGINES = ("ddp", "gemini fsdp2 fsdp")
NAMES = [*CASES, *SCRIPT_CASES, LOSS_CHECK]


def script_words(python: str, case: str, precision: str) -> list[str]:
    return [python, str(Path(__file__).with_name("selfcheck_script.py")), case, precision]


def _precision(gpu: GpuFacts) -> str:
    return "bf16" if gpu.architecture >= 80 else "fp16"


def _loop_case(gpu: GpuFacts, engines: str, values: dict[str, Any]) -> Settings | None:
    if not (engine := next((engine for engine in engines.split() if engine in gpu.engines), None)):
        return None
    own: dict[str, Any] = _ALL | values | {"engine": engine, "device": "cuda", "precision": _precision(gpu)}
    settings = Settings.from_flat(own | {"target_len": own["seq_len"]})
    return replace(settings, options=settings.options.for_case(settings))


def loss_cases(gpu: GpuFacts) -> list[Settings]:
    values = {"model": "gpt2", "batch_size": 4, "seq_len": 256, "steps": 17, "optimizer_kernel": "torch"}
    return [case for engines in _LOSS_ENGINES if (case := _loop_case(gpu, engines, values))]


def cases_for(gpu: GpuFacts, python: Path) -> dict[str, Settings]:
    """The cases that this GPU's Python can run. A large GPU gets larger batches, or all would be host-bound."""
    found = {}
    for name, (engines, values) in CASES.items():
        scale = 4 if gpu.memory_mib > _ROOMY_MIB and name != "host-bound" else 1
        if settings := _loop_case(gpu, engines, values | {"batch_size": scale * values["batch_size"]}):
            found[name] = settings
    has_compile = not gpu.versions["torch"].startswith("1.")
    for name in (name for name, oldest in SCRIPT_CASES.items() if gpu.architecture >= oldest and has_compile):
        own: dict[str, Any] = {"command": shlex.join(script_words(str(python), name, _precision(gpu)))}
        own |= {"model": SCRIPT, "engine": SCRIPT, "device": "cuda", "alloc_conf": "default", "repeats": 1}
        found[name] = Settings.from_flat(own | SCRIPT_STEPS | {"whole_job": False, "precision": _precision(gpu)})
    return found
