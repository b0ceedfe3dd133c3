"""DDP with a small batch, so that the all-reduce decides the step. An argument is a number of ranks to spawn."""

import json
import os
import sys

import torch
import torch.distributed as dist


def train(rank=-1, ranks=-1):
    dist.init_process_group("nccl", rank=rank, world_size=ranks)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8192, 8192, device="cuda"))
    variables = {name: text for name, text in os.environ.items() if name.endswith("_ALLOC_CONF")}
    print("allocator:", json.dumps([variables, torch.cuda.memory_snapshot()[0]["is_expandable"]]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        model(torch.randn(8, 8192, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if sys.argv[1:]:
    torch.multiprocessing.spawn(train, (int(sys.argv[1]),), nprocs=int(sys.argv[1]))
else:
    train()
