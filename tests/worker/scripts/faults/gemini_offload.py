"""Gemini keeps master weights and Adam's state on the GPU unless told otherwise (after ColossalAI 5139).

shardbench device=virtual:a100-40gb env=cai-latest -- colossalai run --nproc_per_node 8 gemini_offload.py [--fixed]
Right answer: OOM by the first optimizer step. 31.3 billion weights x 14 bytes / 8 ranks = 51 GiB.
--fixed sets offload_optim_frac=1, and fits: 7.3 GiB of bf16 shards and a few whole chunks. The host has 44 GiB or more a rank.
"""

import sys

import colossalai
import torch
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin
from colossalai.lazy import LazyInitContext
from colossalai.nn.optimizer import HybridAdam
from transformers import LlamaConfig, LlamaForCausalLM

colossalai.launch_from_torch()
booster = Booster(plugin=GeminiPlugin(precision="bf16", offload_optim_frac=1.0 if "--fixed" in sys.argv else 0.0))
config = LlamaConfig(
    vocab_size=32000,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=36,
    num_attention_heads=64,
    num_key_value_heads=8,
    use_cache=False,
)
with LazyInitContext(default_device=torch.device("cuda", torch.cuda.current_device())):
    model = LlamaForCausalLM(config)
model, optimizer, *_ = booster.boost(model, HybridAdam(model.parameters(), lr=1e-5))
for _ in range(10):
    tokens = torch.randint(32000, (1, 256), device="cuda")
    booster.backward(model(input_ids=tokens, labels=tokens).loss, optimizer)
    optimizer.step()
    optimizer.zero_grad()
