"""GPT-2 under FSDP or Gemini in a hand-written loop, with no monitors: what shardbench's step time is held against.

It is given a trial's spec.json and a folder. Of shardbench it takes only that file's sizes, and what every CPU rank is
set up with. Each rank stops itself before its first step, and at last writes when each step began and ended. Unless
torchrun has started it, it forks its ranks.
"""

import functools
import importlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from shardbench.schema.presets import PRESETS
from shardbench.schema.settings import Settings
from shardbench.schema.spec import Spec
from shardbench.worker.compat import cpu_torch, features
from shardbench.worker.cpu_tuning import steady_cpu_rank

Training = tuple[Any, Any, Callable[[torch.Tensor], None]]  # the model, its optimizer, and how to go backward


def under_fsdp(model: Any, settings: Settings, device: torch.device) -> Training:
    from torch.distributed import fsdp
    from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

    model = fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={GPT2Block}),
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16),
        device_id=device,
        use_orig_params=True,
    )
    return model, torch.optim.AdamW(model.parameters(), settings.lr, fused=True), torch.Tensor.backward


def under_gemini(model: Any, settings: Settings, device: torch.device) -> Training:
    from colossalai.booster import Booster
    from colossalai.booster.plugin import GeminiPlugin
    from colossalai.nn.optimizer import HybridAdam

    from shardbench.worker.compat import cpu_colossalai, gemini_optimizer

    if device.type == "cpu":
        cpu_colossalai.adapt()
        cpu_colossalai.cpu_gemini_tiers()
        gemini_optimizer.gemini_torch_adamw()
        adam = gemini_optimizer.TorchAdamW(model.parameters(), lr=settings.lr, fused=True)
    else:
        adam = HybridAdam(model.parameters(), lr=settings.lr, weight_decay=settings.weight_decay)
    chunks = {key: getattr(settings.options, key) for key in ("min_chunk_size_m", "search_range_m", "hidden_dim")}
    model, optimizer, *_ = Booster(plugin=GeminiPlugin(precision="bf16", **chunks)).boost(model, adam)
    return model, optimizer, optimizer.backward


def train(rank: int, settings: Settings, folder: Path) -> None:
    cuda = settings.device == "cuda"
    device = torch.device("cuda", rank) if cuda else torch.device("cpu")
    torch.set_num_threads(settings.threads)
    if cuda:
        torch.cuda.set_device(device)
    else:
        steady_cpu_rank()
        if not features.native_cpu_matmul(torch.bfloat16):
            cpu_torch.cpu_matmul_in_fp32()
    rendezvous = f"file://{folder}/rendezvous"
    dist.init_process_group("nccl" if cuda else "gloo", rendezvous, rank=rank, world_size=settings.world_size)

    plain = {"use_cache": False, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(
        **PRESETS[settings.model].config(), **plain, attn_implementation=settings.attention
    )
    torch.manual_seed(0)
    set_up = under_fsdp if settings.engine == "fsdp" else under_gemini
    model, optimizer, backward = set_up(transformers.GPT2LMHeadModel(config), settings, device)

    torch.manual_seed(rank)
    steps = []
    dist.barrier()
    os.kill(os.getpid(), signal.SIGSTOP)
    for tokens in torch.randint(3, 67, (settings.total_steps, 2, settings.batch_size, settings.seq_len)):
        began = time.time()
        inputs, labels = tokens.to(device)
        loss = torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1).float(), labels.flatten())
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if cuda:
            torch.cuda.synchronize()
        steps.append((began, time.time()))

    (folder / f"rank{rank}.json").write_text(json.dumps(steps[settings.warmup_steps :]))
    dist.barrier()  # a rank that left sooner would break the other's last collective
    os._exit(0)


def own_rank(settings: Settings) -> int:
    """Ranks that are forked after their imports share those pages, and have them at the same addresses."""
    if "RANK" in os.environ:
        return int(os.environ["RANK"])
    importlib.import_module("torch.distributed.fsdp" if settings.engine == "fsdp" else "colossalai.booster.plugin")
    torch.optim.AdamW([torch.zeros(1)])  # which imports torch's compiler
    for rank in range(settings.world_size):
        if not os.fork():
            return rank
    sys.exit(any(os.wait()[1] for _ in range(settings.world_size)))


if __name__ == "__main__":
    given = Spec.read(Path(sys.argv[1])).settings
    train(own_rank(given), given, Path(sys.argv[2]))
