"""Steps its optimizers in the order that the argument spells, for ever. Each turn trains on 8 samples.

Model A is small and B is large. `+` steps B on the gradients of A's turn. `!` builds both models again.
"""

import gc
import sys

import torch
from torch import nn

gc.disable()


def build():
    models = {"A": nn.Linear(64, 64).cuda(), "B": nn.Linear(64, 4096).cuda()}
    optimizers = {name: torch.optim.Adam(model.parameters()) for name, model in models.items()}
    for name, model in models.items():
        vars(model)["loop"] = model, optimizers[name]  # only the collector would free them
    return models, optimizers


models, optimizers = build()
once, _, order = sys.argv[1].rpartition(":")
for turn in once + 100 * order:
    if turn == "!":
        models, optimizers = build()
    elif turn == "+":
        optimizers["B"].step()
    else:
        output = models[turn](torch.ones(8, 64, device="cuda"))
        (models["B"](output) if "+" in order else output).sum().backward()
        optimizers[turn].step()
