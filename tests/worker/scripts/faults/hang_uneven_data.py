"""A stream dealt out by rank gives rank 0 one batch more than the others (after pytorch 141069).

shardbench device=virtual:a100-40gb env=cai-latest -- torchrun --nproc-per-node 8 hang_uneven_data.py [--fixed]
Right answer: it hangs in step 3. Of 17 batches rank 0 gets 3 and the rest 2, so it reduces gradients while they are at the barrier.
--fixed drops the remainder, and fits in under 1 GiB. The epochs are short, so that a short trial sees the end of one.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for _ in range(dist.get_rank(), 16 if "--fixed" in sys.argv else 17, dist.get_world_size()):
            yield torch.randn(256, 2048)


model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 2048)).cuda()
)
optimizer = torch.optim.AdamW(model.parameters())
for epoch in range(5):
    for batch in torch.utils.data.DataLoader(Stream(), batch_size=None):
        model(batch.cuda()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
