"""Trainer keeps every evaluation logit on the GPU for compute_metrics (after transformers 15466).

shardbench device=virtual:a100-40gb env=cai-latest -- python eval_logits.py [--fixed]
Right answer: OOM in the evaluation after step 20. 512 samples x 1024 tokens x 128,256 words x 2 bytes or more = 125 GiB.
--fixed keeps the argmax only (4 MiB), and fits: a batch's logits are 2 GiB in fp32, and the model is 0.5 GiB.
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


def samples(count):
    return [{"input_ids": row, "labels": row} for row in torch.randint(128256, (count, 1024))]


config = LlamaConfig(
    vocab_size=128256,
    hidden_size=512,
    intermediate_size=2048,
    num_hidden_layers=2,
    num_attention_heads=8,
    use_cache=False,
)
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    max_steps=40,
    bf16=True,
    eval_strategy="steps",
    eval_steps=20,
    save_strategy="no",
    report_to=[],
)
Trainer(
    LlamaForCausalLM(config),
    arguments,
    train_dataset=samples(160),
    eval_dataset=samples(512),
    compute_metrics=lambda result: {"rows": len(result.predictions)},
    preprocess_logits_for_metrics=(lambda logits, _: logits.argmax(-1)) if "--fixed" in sys.argv else None,
).train()
