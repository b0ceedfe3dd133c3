"""A resumed run keeps its checkpoint on the GPU beside the model (after transformers 22123 and imagen-pytorch 131).

shardbench device=virtual:a100-40gb env=cai-latest -- python resume.py [--fixed]
Right answer: OOM in the first backward pass. 16 GiB of weights + 16 loaded + 16 of gradients = 48 GiB.
--fixed loads to the host (16 GiB there), and fits in 32 GiB and a little. The script first writes the checkpoint that it resumes from.
"""

import os
import sys

import torch
from torch import nn

model = nn.Sequential(*[nn.Linear(16384, 16384, bias=False, device="cuda") for _ in range(16)])
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
if not os.path.exists("last.pt"):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 100}, "last.pt")

checkpoint = torch.load("last.pt", map_location="cpu" if "--fixed" in sys.argv else "cuda", weights_only=True)
model.load_state_dict(checkpoint["model"])
optimizer.load_state_dict(checkpoint["optimizer"])
for step in range(checkpoint["step"], 200):
    model(torch.randn(64, 16384, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
