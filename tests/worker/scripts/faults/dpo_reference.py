"""DPO holds a frozen second copy of the model (after LlamaFactory 4810 and trl pull request 5542).

shardbench device=virtual:a100-40gb -- python dpo_reference.py [--fixed]      (a Python with trl)
Right answer: OOM in step 1. 8.56 billion bf16 weights are 15.9 GiB: the policy, its gradients and the reference make 47.8 GiB.
--fixed computes the reference's log-probabilities beforehand, and fits: 31.9 GiB + under 3 for 128 tokens.
"""

import random
import sys

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

fixed = "--fixed" in sys.argv
words = ["pad", "end"] + [f"w{index}" for index in range(510)]
core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="pad"))
core.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="pad", eos_token="end")
config = LlamaConfig(
    vocab_size=512,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=10,
    num_attention_heads=64,
    num_key_value_heads=8,
)


def build():
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


rows = [
    {key: " ".join(random.choices(words[2:], k=31)) + " " for key in ("prompt", "chosen", "rejected")}
    for _ in range(16)
]
arguments = DPOConfig(
    "out", per_device_train_batch_size=1, optim="sgd", precompute_ref_log_probs=fixed, save_strategy="no", report_to=[]
)
DPOTrainer(
    build(),
    None if fixed else build(),
    args=arguments,
    train_dataset=Dataset.from_list(rows),
    processing_class=tokenizer,
).train()
