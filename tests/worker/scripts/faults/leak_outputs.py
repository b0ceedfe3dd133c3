"""A Lightning module keeps each step's detached predictions until the epoch ends (after pytorch-lightning 15514).

shardbench device=virtual:a100-40gb -- python leak_outputs.py [--fixed]      (a Python with lightning)
Right answer: OOM before step 160 of 1,000. Each step keeps 16,384 x 4,096 x 4 bytes = 256 MiB: 250 GiB in all.
--fixed keeps a mean only, and fits in under 4 GiB.
"""

import sys

import lightning
import torch
from torch import nn


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 4096))
        self.outputs = []

    def training_step(self, batch):
        prediction = self.net(torch.randn(16384, 4096, device=self.device))
        self.outputs.append(prediction.detach().mean() if "--fixed" in sys.argv else prediction.detach())
        return prediction.square().mean()

    def on_train_epoch_end(self):
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(accelerator="gpu", devices=1, max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(Module(), torch.utils.data.DataLoader(range(1000)))
