"""Every rank loads rank 0's checkpoint with no map_location, so all copies land on GPU 0 (after pytorch/examples 1078).

shardbench device=virtual:a100-40gb env=cai-latest -- torchrun --nproc-per-node 8 all_on_gpu0.py [--fixed]
Right answer: OOM on GPU 0 before the first step. Its own 6 GiB + 8 ranks x 6 GiB loaded = 54 GiB.
--fixed loads to each rank's own card, and fits: weights, the loaded copy, gradients and DDP's buckets are 24 GiB.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("nccl")
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
model = nn.Sequential(*[nn.Linear(8192, 8192, bias=False, device=device) for _ in range(24)])
if dist.get_rank() == 0:
    torch.save(model.state_dict(), "start.pt")
dist.barrier()
snapshot = torch.load("start.pt", map_location=device if "--fixed" in sys.argv else None, weights_only=True)
model.load_state_dict(snapshot)

model = nn.parallel.DistributedDataParallel(model, device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for _ in range(20):
    model(torch.randn(64, 8192, device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
