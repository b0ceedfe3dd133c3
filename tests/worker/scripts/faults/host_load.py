"""Each of 8 ranks builds the whole model in host memory before FSDP shards it (after pytorch 104755).

shardbench device=virtual:a100-40gb env=cai-latest -- torchrun --nproc-per-node 8 host_load.py [--fixed]
Right answer: the node needs 8 ranks x 80 blocks x 2 GiB = 1,280 GiB of RAM. A DGX with these cards has 1 TB, so it is killed.
The GPU fits: 20 GiB of frozen shards, and at most 3 blocks whole. --fixed builds on the meta device, and needs no host tensors.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8192, 32768), nn.GELU(), nn.Linear(32768, 8192))
        self.requires_grad_(False)


with torch.device("meta" if "--fixed" in sys.argv else "cpu"):
    model = nn.Sequential(*[Block() for _ in range(80)], nn.Linear(8192, 16))
model = FSDP(model, auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=torch.cuda.current_device())
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
for _ in range(10):
    model(torch.randn(256, 8192, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
