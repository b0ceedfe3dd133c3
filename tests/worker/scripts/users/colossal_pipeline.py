"""Llama under ColossalAI's HybridParallelPlugin, with 2 stages of 2 tensor-parallel ranks and 4 micro-batches."""

import colossalai
import torch
import transformers
from colossalai.booster import Booster
from colossalai.booster.plugin import HybridParallelPlugin
from colossalai.nn.optimizer import HybridAdam

colossalai.launch_from_torch()
sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))
booster = Booster(plugin=HybridParallelPlugin(tp_size=2, pp_size=2, num_microbatches=4, precision="bf16", zero_stage=1))
model, optimizer, *_ = booster.boost(model, HybridAdam(model.parameters()))
for _ in range(10):
    tokens = torch.randint(256, (32, 1024))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    booster.execute_pipeline(iter([batch]), model, lambda outputs, _: outputs["loss"], optimizer)
    optimizer.step()
    optimizer.zero_grad()
