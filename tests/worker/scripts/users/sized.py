"""Trains with the batch and the accumulation that it is given. A sample takes about 6 GiB."""

import sys

import torch

batch, accumulation = map(int, sys.argv[1:])
model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(4))).cuda().bfloat16()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(6):
    for _ in range(accumulation):
        model(torch.randn(batch, 60000, 8192, device="cuda", dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
