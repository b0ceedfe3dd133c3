"""Only a pipeline's last stage holds the logits of a large vocabulary (after Megatron-DeepSpeed 166 and DeepSpeed 1378).

shardbench device=virtual:a100-40gb env=cai-latest -- torchrun --nproc-per-node 4 pipeline_last_stage.py [--fixed]
Right answer: OOM on rank 3 in step 1. One micro-batch's logits are 64 x 1024 tokens x 250,000 words x 4 bytes = 61 GiB.
--fixed takes micro-batches of 1, and fits: rank 3 has 4 x 1 GiB of logits, at most four copies of them, and 2 GiB of state.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

micro = 1 if "--fixed" in sys.argv else 64
dist.init_process_group("nccl")
rank, last = dist.get_rank(), dist.get_world_size() - 1
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
layers = [nn.Embedding(250000, 1024)] if rank == 0 else []
layers += [nn.Linear(1024, 1024), nn.GELU()] + ([nn.Linear(1024, 250000)] if rank == last else [])
model = nn.Sequential(*layers).to(device)
tokens = torch.randint(250000, (4 * micro, 1024), device=device)
example = tokens[:micro] if rank == 0 else torch.randn(micro, 1024, 1024, device=device)
stage = PipelineStage(model, rank, last + 1, device, input_args=example)
schedule = ScheduleGPipe(
    stage, 4, loss_fn=lambda logits, y: nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten())
)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for _ in range(10):
    schedule.step(*([tokens] if rank == 0 else []), target=tokens if rank == last else None)
    optimizer.step()
    optimizer.zero_grad()
