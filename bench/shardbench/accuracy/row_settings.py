"""Turns a row of real runs into the settings under which our loop does the same work. It never reads the results."""

import json
import math
import re
from pathlib import Path
from typing import Any

from shardbench.accuracy.row_models import model_of
from shardbench.accuracy.sources import Source
from shardbench.config.cards import all_cards, card_of, device_like
from shardbench.config.keys import check
from shardbench.config.sources import Entry, Written
from shardbench.schema.common_settings import OF_PIPELINES, VIRTUAL
from shardbench.schema.errors import BadInput
from shardbench.schema.layout import CHUNKS_PER_STAGE
from shardbench.schema.presets import PRESETS
from shardbench.schema.settings import MODEL_CONFIG, Asked, Settings

Values = dict[str, Any]


class Cells(dict[str, str]):
    """A row. A column that the file lacks is blank."""

    def __missing__(self, column: str) -> str:
        return ""

    @property
    def source(self) -> str:
        return re.split(r"[@\s]", self["source"])[0] or "unnamed"

    @property
    def cannot_be_compiled(self) -> bool:
        """Whether the run was compiled under torch's context parallelism, where our loop cannot compile."""
        split = self["engine"].lower() == "fsdp2" and self["sequence_parallel"] not in ("", "1")
        return split and self["compile"].lower() in ("yes", "true")


_COPIED = {
    "gpus": "world_size",
    "batch_per_gpu": "batch_size",
    "adapter_rank": "lora.r",
    **{name: name for name in "seq_len grad_accumulation tensor_parallel sequence_parallel reduce_dtype".split()},
    **{name: name for name in "adapter quantization compile alloc_conf link_gb_s network_gb_s".split()},
    **{name: name for name in ("pipeline_parallel", "microbatches", "expert_parallel")},
}
_TORCH_ADAM, _OWN_ADAM = {"optimizer_kernel": "torch"}, {"optimizer_kernel": "auto"}
_CHECKPOINTED = {"activation_checkpointing": True}
_FLASH_2 = {"attention": "sdpa", "cudnn_attention": False}
_MEANINGS: dict[str, dict[str, Values]] = {
    "precision": {name: {"precision": name} for name in ("bf16", "fp16", "fp32", "fp8")},
    "fp8": {"no": {}} | {name: {"precision": "fp8", "fp8.recipe": name} for name in ("tensorwise", "rowwise")},
    "pipeline_schedule": {
        **{name: {"pipeline_schedule": name} for name in CHUNKS_PER_STAGE},
        "interleaved_1f1b": {"pipeline_schedule": "interleaved"},
    },
    "master_weights": {"fp32": {}, "none": {"master_weights": "bf16"}, "bf16": {"master_weights": "bf16"}},
    "checkpointing": {
        "none": {},
        "full": _CHECKPOINTED,
        "selective_op": _CHECKPOINTED | {"checkpoint_policy": "selective_op"},
        "selective_layer": _CHECKPOINTED | {"checkpoint_every": 2},
    },
    "attention": {
        "eager": {"attention": "eager"},
        "sdpa": {"attention": "sdpa"},
        "flash2": _FLASH_2,
        "flex": _FLASH_2,
        "te": {"attention": "sdpa"},  # Transformer Engine calls cuDNN's kernel, as torch does where it can
        "flash": _FLASH_2 | {"quirks.flash_attention_1": True},
    },
    "fused_loss": {"no": {}, "chunked": {"quirks.upcast_in_pieces": True}, "yes": {"loss_chunk_size": 2048}},
    "offload": {
        "none": {},
        "optimizer": {"offload": "optimizer"},
        **{name: {"offload": "all"} for name in ("params", "params+optimizer", "all")},
        "auto": {"gemini.placement_policy": "auto"},
    },
    "optimizer": {
        **dict.fromkeys(("adam", "adamw"), _TORCH_ADAM),
        **dict.fromkeys(("adam_fused", "adamw_fused", "hybrid_adam", "cpu_adam"), _OWN_ADAM),
        **{name: {"optimizer": name.replace("_", "-")} for name in ("adamw_8bit", "adamw-8bit", "adafactor", "sgd")},
    },
}
SETTING_COLUMNS = (*_COPIED, *_MEANINGS, *"model card gpus_per_node engine sharding adapter_targets notes".split())
_STRATEGIES = {"full": "FULL_SHARD", "hybrid": "HYBRID_SHARD", "none": "NO_SHARD"}
_STRATEGIES |= dict.fromkeys(("grad_op", "zero2"), "SHARD_GRAD_OP")
# By engine, and then by sharding. The first of each is what a blank cell means.
_ENGINES: dict[str, dict[str, Values]] = {
    "single": {"none": {"engine": "ddp"}},
    "ddp": {"none": {"engine": "ddp"}, "zero1": {"engine": "torch-zero"}},
    "fsdp": {name: {"engine": "fsdp", "fsdp.sharding_strategy": strategy} for name, strategy in _STRATEGIES.items()},
    "fsdp2": {
        **{name: {"engine": "fsdp2"} for name in ("full", "hybrid")},
        "none": {"engine": "fsdp2", "fsdp2.shard_group_size": 1},
        **{name: {"engine": "fsdp2", "fsdp2.reshard_after_forward": False} for name in ("grad_op", "zero2")},
    },
    "deepspeed": {f"zero{stage}": {"engine": "deepspeed", "deepspeed.stage": stage} for stage in (3, 2, 1, 0)},
    "colossalai": {
        **{name: {"engine": "gemini"} for name in ("gemini", "zero3")},
        **{name: {"engine": f"cai-{name}"} for name in ("zero1", "zero2", "hybrid")},
    },
}
_ENGINES |= {
    name: {"full": {"engine": name}} for name in ("gemini", "cai-zero1", "cai-zero2", "cai-hybrid", "torch-zero")
}
_OTHER_CARD_NAMES = {"h100-96gb-hbm2e": "h100-96gb"}
_NOMINAL_MEMORY_FRAC = 0.1  # a driver reports less than a card is sold with
_PCIE_3_X8_GB_S = 7.9  # two cards that share a desktop's 16 lanes


def _one_of(column: str, text: str, choices: dict[str, Any]) -> Any:
    if text.lower() not in choices:
        raise BadInput(f"{column} cannot be '{text}'. Choices: {', '.join(choices)}.")
    return choices[text.lower()]


def _device(card: str) -> str:
    if not card:
        raise BadInput("its card is blank.")
    name = "-".join(card.lower().removeprefix(VIRTUAL).split())
    names = _OTHER_CARD_NAMES.get(name, name), re.sub(r"-\d+gb$", "", name)
    device = next((VIRTUAL + each for each in names if each in all_cards()), None) or device_like(card)
    if not device:
        related = [each for each in all_cards() if each.startswith(name)]
        advice = f"Write {' or '.join(related)}" if related else "Run `calibrate` on it, or add it to cards.yaml"
        raise BadInput(f"no virtual GPU is the {card}. {advice}.")
    found, size = card_of(device), re.search(r"(\d+)-?gb\b", name)
    named = device == VIRTUAL + name or (size and f"{size[1]}GB" in found.title)
    if size and not named and not math.isclose(int(size[1]) * 1024, found.memory_mib, rel_tol=_NOMINAL_MEMORY_FRAC):
        raise BadInput(f"no virtual GPU is the {card}: {device} has {found.memory_mib:,} MiB. Add it to cards.yaml.")
    return device


def _links_in_notes(cells: Cells, per_node: int) -> Values:
    """A network speed is per node unless the notes say per GPU."""
    notes, values = cells["notes"], Values()
    if network := re.search(r"(?:\b(\d+) ?x ?)?(\d[\d.,]*) ?([GT])b(?:/s|ps)( per GPU)?", notes):
        adapters, rate, unit, per_gpu = network.groups()
        if not re.fullmatch(r"\d+(,\d{3})*(\.\d+)?", rate):
            raise BadInput(f"its notes give the network as '{network[0]}'. Write it as in 12.5 Gb/s.")
        gigabits = float(rate.replace(",", "")) * (1000 if unit == "T" else 1) * int(adapters or 1)
        values["network_gb_s"] = gigabits / 8 * (per_node if per_gpu else 1)
    return values | ({"link_gb_s": _PCIE_3_X8_GB_S} if "slow PCIe" in notes else {})


def _count(cells: Cells, column: str, otherwise: int = 0) -> int:
    if not cells[column] and otherwise:
        return otherwise
    if not re.fullmatch(r"0*[1-9]\d{0,8}", cells[column]):
        raise BadInput(f"{column} must be a whole number above 0, not '{cells[column]}'.")
    return int(cells[column])


def _model(cells: Cells, folder: Path) -> Values:
    name, sizes = model_of(cells["model"], folder)
    length, preset = _count(cells, "seq_len"), PRESETS.get(name)
    if preset and preset.family != "t5":
        key = "n_positions" if preset.family == "gpt2" else "max_position_embeddings"
        sizes[key] = max(length, (preset.config() | sizes)[key])
    if sizes.get("sliding_window"):  # the flash kernel takes a window, where sdpa would be given a whole mask
        sizes["sliding_window"] = None
    return {"model": name} | {MODEL_CONFIG + key: json.dumps(value).strip('"') for key, value in sizes.items()}


def _check_consistent(cells: Cells, engine: str) -> None:
    """Refuse a cell that would be ignored, since a different run from the row's would then be scored."""
    if cells["offload"].lower() == "auto" and engine != "gemini":
        raise BadInput(f"offload 'auto' is Gemini's, and the engine is {engine}.")
    if cells["engine"].lower() == "single" and _count(cells, "gpus") > 1:
        raise BadInput(f"its engine is single, and it has {cells['gpus']} GPUs.")
    if cells["adapter"].lower() in ("", "none") and (cells["adapter_rank"] or cells["adapter_targets"]):
        raise BadInput("it has an adapter_rank or adapter_targets, and no adapter.")


def _gpus_per_node(cells: Cells) -> int:
    return min(_count(cells, "gpus"), _count(cells, "gpus_per_node", card_of(_device(cells["card"])).gpus_per_node))


def cluster_of(cells: Cells) -> Values:
    """The settings that describe a row's machines. A blank `alloc_conf` is not the variable that the user exported."""
    values = {"device": _device(cells["card"]), "alloc_conf": "default"} | _links_in_notes(cells, _gpus_per_node(cells))
    return values | {name: cells[name] for name in ("alloc_conf", "link_gb_s", "network_gb_s") if cells[name]}


def settings_of(cells: Cells, folder: Path, source: Source) -> Asked:
    """The settings that predict a row. `folder` holds the file of runs."""
    of_the_source = source.settings_for(cells)  # first, since it may know why the row is left out
    values, per_node = cluster_of(cells), _gpus_per_node(cells)
    device = values["device"]
    _count(cells, "batch_per_gpu")
    values |= {"nodes": -(-_count(cells, "gpus") // per_node), "warmup_steps": 2, "steps": 1, "memory_split": False}
    values |= _model(cells, folder) | of_the_source
    if margin := re.search(r"margin ratio ([\d.]+\d)", cells["notes"]):
        values["gemini.gpu_margin_mem_ratio"] = margin[1]
    shardings = _one_of("engine", cells["engine"], _ENGINES)
    values |= _one_of("sharding", cells["sharding"] or next(iter(shardings)), shardings)
    _check_consistent(cells, values["engine"])
    usual = "cai-cu128" if card_of(device).architecture >= 100 else "cai-latest"  # which has no kernels for Blackwell
    values.setdefault("env", "nightly" if values["engine"] in ("fsdp2", "deepspeed") else usual)
    if (values["engine"], cells["sharding"].lower()) == ("fsdp2", "hybrid"):
        values["fsdp2.shard_group_size"] = max(1, per_node // _count(cells, "tensor_parallel", 1))
    for column, meanings in _MEANINGS.items():
        values |= _one_of(column, cells[column], meanings) if cells[column] else {}
    values |= {key: cells[column] for column, key in _COPIED.items() if cells[column]}
    values |= {"lora.target_modules": "+".join(cells["adapter_targets"].split())} if cells["adapter_targets"] else {}
    if "checkpoint_policy" in values or "checkpoint_every" in values:
        values["checkpoint_impl"] = "torch"
    if cells.cannot_be_compiled:
        values["compile"] = False
    if values.get("pipeline_parallel", "1") == "1":
        values = {key: value for key, value in values.items() if key not in OF_PIPELINES}
    if "loss_chunk_size" in values:
        values |= dict.fromkeys(("quirks.shift_logits", "quirks.fp16_loss", "quirks.hold_output"), False)
    entries = (Entry(key, [Written(str(value), "the row")], "the row", folder) for key, value in values.items())
    return Settings.from_flat({key: given.values[0] for key, given in check(entries).items()})
