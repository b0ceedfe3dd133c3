"""GPT-2 under FSDP or Gemini in a hand-written loop, with no monitors: what shardbench's step time is held against.

Start it under torchrun with a trial's spec.json. Of shardbench it takes only that file's sizes, and what every CPU rank
is set up with. Rank 0 prints when each step ended, and what it took the ranks on average.
"""

import functools
import json
import os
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
from shardbench.worker.processes import steady_cpu_rank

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


def main(settings: Settings) -> None:
    cuda = settings.device == "cuda"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if cuda else torch.device("cpu")
    torch.set_num_threads(settings.threads)
    if cuda:
        torch.cuda.set_device(device)
    else:
        steady_cpu_rank()
        if not features.native_cpu_matmul(torch.bfloat16):
            cpu_torch.cpu_matmul_in_fp32()
    dist.init_process_group("nccl" if cuda else "gloo")

    plain = {"use_cache": False, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(
        **PRESETS[settings.model].config(), **plain, attn_implementation=settings.attention
    )
    torch.manual_seed(0)
    set_up = under_fsdp if settings.engine == "fsdp" else under_gemini
    model, optimizer, backward = set_up(transformers.GPT2LMHeadModel(config), settings, device)

    torch.manual_seed(dist.get_rank())
    times = []
    dist.barrier()
    if dist.get_rank() == 0:
        print("training", flush=True)
    for tokens in torch.randint(3, 67, (settings.total_steps, 2, settings.batch_size, settings.seq_len)):
        began = time.perf_counter()
        inputs, labels = tokens.to(device)
        loss = torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1).float(), labels.flatten())
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if cuda:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - began, time.time()))

    # With no barrier, one rank's delay is the other's in the next step. Taking the slowest would count it twice.
    steps = torch.tensor(times[settings.warmup_steps :], dtype=torch.float64, device=device) / dist.get_world_size()
    dist.all_reduce(steps)
    if dist.get_rank() == 0:
        print(f"steps={json.dumps(steps.tolist())}", flush=True)
    dist.barrier()  # a rank that left sooner would break the other's last collective
    os._exit(0)


if __name__ == "__main__":
    main(Spec.read(Path(sys.argv[1])).settings)
