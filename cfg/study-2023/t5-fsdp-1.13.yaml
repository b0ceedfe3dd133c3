# Alexander Isenko's 2023 runs of T5-3B under FSDP on torch 1.13.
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

model: t5-3b
batch_size: 8
env: "1.13"
outside_allocator_mib: 1824.75  # as the study measured it on this torch
fsdp.limit_all_gathers: false  # its default there
engine: fsdp
checkpoint_impl: torch
optimizer_kernel: torch
use_cache: true
quirks:
  hold_output: true
  fp16_loss: true
  skip_optimizer_step: true  # its loss was NaN throughout
  keep_gradients: true
