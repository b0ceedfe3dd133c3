"""Llama under ColossalAI with its flash attention, on whole rows and on padded ones. The argument names the plugin."""

import sys

import colossalai
import torch
import transformers
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin, HybridParallelPlugin
from colossalai.nn.optimizer import HybridAdam

colossalai.launch_from_torch()
sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))
if sys.argv[1] == "gemini":
    plugin = GeminiPlugin(precision="bf16", min_chunk_size_m=1, search_range_m=1, enable_flash_attention=True)
else:
    plugin = HybridParallelPlugin(tp_size=2, pp_size=1, precision="bf16", enable_flash_attention=True)
model, optimizer, *_ = Booster(plugin=plugin).boost(model, HybridAdam(model.parameters()))
for step in range(10):
    tokens = torch.randint(256, (2, 4096)).cuda()
    mask = torch.ones_like(tokens)
    if step == 0:
        mask[0, 3000:] = 0
    optimizer.backward(model(input_ids=tokens, attention_mask=mask, labels=tokens).loss)
    optimizer.step()
    optimizer.zero_grad()
