"""A Trainer that reports to W&B, pushes to the Hub, and rotates real checkpoints."""

from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, n_positions=4))
data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 4
saving = {"save_steps": 1, "save_total_limit": 1, "push_to_hub": True, "hub_strategy": "checkpoint"}
arguments = TrainingArguments("ckpt", max_steps=2, logging_steps=1, report_to="wandb", use_cpu=True, **saving)
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train()
assert "/me/ckpt/commit/" in trainer.push_to_hub()
assert "/me/new/commit/" in model.push_to_hub("new")
assert [path.name for path in Path("ckpt").glob("checkpoint*")] == ["checkpoint-2"]
