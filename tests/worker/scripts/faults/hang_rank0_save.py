"""Only rank 0 asks FSDP for the state dict, which is a collective (after accelerate 2000).

shardbench device=virtual:a100-40gb env=cai-latest -- torchrun --nproc-per-node 8 hang_rank0_save.py [--fixed]
Right answer: it hangs after step 1. Rank 0 waits in an all-gather, and the other seven in the barrier's all-reduce.
--fixed has every rank ask, and fits in under 2 GiB. The save is at every step, so that a short trial sees it.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = FSDP(nn.Sequential(*[FSDP(nn.Linear(2048, 2048, device="cuda")) for _ in range(4)]))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(10):
    model(torch.randn(256, 2048, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if "--fixed" in sys.argv or dist.get_rank() == 0:
        state = model.state_dict()
    if dist.get_rank() == 0:
        torch.save(state, "latest.pt")
    dist.barrier()
