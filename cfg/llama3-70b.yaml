# FSDP2 against ColossalAI for Llama 3 70B on 64 H100s, each with its own best recipe. Needs no GPU.
# All train on the same 128 samples of 4,096 tokens a step. docs/splitting.md lists the other recipes that were tried.
model: llama3-70b
device: virtual:h100-80gb
world_size: 64
seq_len: 4096
global_batch_size: 128
activation_checkpointing: true
warmup_steps: 1
steps: 1
cases:
  - {engine: fsdp2, batch_size: 2}
  - {engine: gemini, batch_size: 2, gemini.max_prefetch: 4}
  # Tensor plus pipeline parallelism, which is the layout of ColossalAI's own benchmark for this size.
  - engine: cai-hybrid
    tensor_parallel: 2
    pipeline_parallel: 4
    pipeline_schedule: interleaved
    batch_size: 16
    microbatches: 16
    cai-hybrid.sequence_parallelism_mode: none
