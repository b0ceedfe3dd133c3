# The 2023 study's comparison with its quirks removed: the same model and cards, with the cache off, no output held, one
# loss and one checkpointing method. FSDP runs on both of the study's stacks.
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
batch_size: [8, 32]
gemini: {search_range_m: 128, hidden_dim: 1600}
cases:
  - {engine: [fsdp, gemini], env: cai}
  - {engine: fsdp, env: "2.1"}
