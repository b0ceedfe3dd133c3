"""Keeps every step's output. With `compiled` it keeps nothing, and its model has a hook and reads the environment."""

import os
import sys

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 1024)

    def forward(self, x):
        return self.head(x) * len(os.environ.get("SCALE", "1"))  # makes the output


model, outputs = Model(), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if "compiled" in sys.argv:
    model.head.register_forward_hook(lambda module, inputs, output: output.sin().cos().tanh().exp())
    model = torch.compile(model, fullgraph=True)
for step in range(50):
    output = model(torch.ones(1024 + step * ("growing" in sys.argv), 16))
    output.mean().backward()
    optimizer.step()
    outputs += [] if "compiled" in sys.argv else [output.detach()]
    del output
