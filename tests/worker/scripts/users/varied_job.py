"""A short job with all that makes skipping hard, under the engine that its argument names.

Batches vary in length, two micro-batches make a step, and a late second one is the longest. It evaluates with growing
batches while its gradients are still allocated, keeps the results, averages its weights from step 17, and saves.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

engine = sys.argv[1]
LENGTHS = [160, 128, 192, 144, 176, 136, 184, 152] * 6
LENGTHS[25] = 320


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32000, 1024), nn.Linear(1024, 32000)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(2))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return {"logits": self.head(hidden)}


if engine != "scaler":
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = Model().cuda()
if engine in ("ddp", "torch-zero"):
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
elif engine == "fsdp":
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model = FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({nn.Sequential}), use_orig_params=True)
elif engine == "fsdp2":
    from torch.distributed._composable.fsdp import fully_shard

    for part in (*model.blocks, model):
        fully_shard(part)
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(enabled=engine == "scaler")
if engine == "torch-zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
elif engine in ("gemini", "cai-zero2"):
    from colossalai.booster import Booster, plugin
    from colossalai.nn.optimizer import HybridAdam

    if engine == "gemini":
        booster = Booster(plugin=plugin.GeminiPlugin(precision="fp16", enable_gradient_accumulation=True))
    else:
        booster = Booster(plugin=plugin.LowLevelZeroPlugin(stage=2, precision="bf16"))
    model, optimizer, *_ = booster.boost(model, HybridAdam(model.parameters()))
elif engine == "deepspeed":
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 16, "gradient_accumulation_steps": 2, "bf16": {"enabled": True}}
    config["zero_optimization"] = {"stage": 3}
    model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

kept = []
for step in range(24):
    if engine != "deepspeed":
        optimizer.zero_grad()
    for length in LENGTHS[2 * step : 2 * step + 2]:
        tokens = torch.randint(32000, (16, length), device="cuda")
        loss = nn.functional.cross_entropy(model(tokens)["logits"].flatten(0, 1), tokens.flatten())
        if engine == "deepspeed":
            model.backward(loss)
            model.step()
        elif engine in ("gemini", "cai-zero2"):
            booster.backward(loss, optimizer)
        else:
            scaler.scale(loss).backward()
    if engine == "scaler" and step == 9:
        print(sum(weight.grad.norm() for weight in model.parameters()))
    if engine != "deepspeed":
        scaler.step(optimizer)
        scaler.update()
    if step == 17:
        average = torch.zeros(2**26, device="cuda")
    if step in (7, 15, 22):
        with torch.no_grad():
            for length in (256, 256, 200, 180, 256, 512 + step, 300, 256):
                kept.append(model(torch.randint(32000, (32, length), device="cuda"))["logits"].amax(1))
    if step == 20:
        torch.save(model.state_dict(), f"rank{os.environ.get('RANK')}.pt")
