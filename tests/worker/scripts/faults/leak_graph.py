"""A second metric is kept for the epoch's mean with its graph, which no backward pass frees (after pdearena pull request 4).

shardbench device=virtual:a100-40gb env=cai-latest -- python leak_graph.py [--fixed]
Right answer: OOM before step 160 of 1,000. Each metric keeps a difference of 16,384 x 4,096 x 4 bytes = 256 MiB: 250 GiB in all.
--fixed detaches it, and fits in under 4 GiB.
"""

import sys

import torch
from torch import nn

model = nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 4096)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
history = []
for _ in range(1000):
    field, target = torch.randn(2, 16384, 4096, device="cuda")
    prediction = model(field)
    error = (prediction - target).abs().mean()
    nn.functional.mse_loss(prediction, target).backward()
    optimizer.step()
    optimizer.zero_grad()
    history.append({"error": error.detach() if "--fixed" in sys.argv else error})
print(torch.stack([entry["error"] for entry in history]).mean())
