# Alexander Isenko's 2023 runs of GPT-2 XL under Gemini.
# It is faithful to that study's quirks, and so is not a fair run: see fair.yaml and docs/study-2023.md.
device: virtual:a100-80gb  # device=cuda runs it on two real GPUs
world_size: 2
alloc_conf: default
precision: fp16
dropout: 0.1
attention: eager
activation_checkpointing: true
warmup_steps: 2
steps: 4

model: gpt2-xl
model_config.n_head: 32
batch_size: 8
env: cai
outside_allocator_mib: 1824.75  # as the study measured it on this torch
engine: gemini
gemini: {search_range_m: 128, hidden_dim: 1600}
checkpoint_impl: transformers
quirks:
  hold_logits: true
  fp16_loss: true
  attention_mask: true
