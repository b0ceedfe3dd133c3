"""A pipeline of even stages, by the library and the schedule that its arguments name. A step has 8 micro-batches."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

kind, MICRO, ROWS, WIDTH = sys.argv[1], 8, 8192, 4096
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, stages = dist.get_rank(), 4


def layers(count):
    return [nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(count)]


def loss_of(output, _):
    return output.mean()


def batch(rows):
    return torch.empty(rows, WIDTH, device="cuda", requires_grad=True)


if kind == "deepspeed":
    import deepspeed

    deepspeed.init_distributed()
    model = deepspeed.PipelineModule(layers(8), num_stages=stages, loss_fn=loss_of, partition_method="uniform")
    config = {"train_micro_batch_size_per_gpu": ROWS, "gradient_accumulation_steps": MICRO}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)
    for _ in range(12):
        engine.train_batch(iter((batch(ROWS), torch.zeros(1)) for _ in range(MICRO)))
else:
    from torch.distributed import pipelining

    chunks, device = 2 if kind == "Interleaved1F1B" else 1, torch.device("cuda", torch.cuda.current_device())
    parts = nn.ModuleList(nn.Sequential(*layers(2 // chunks)) for _ in range(chunks))
    own = [
        pipelining.PipelineStage(part, rank + stages * place, stages * chunks, device, batch(ROWS), batch(ROWS))
        for place, part in enumerate(parts)
    ]
    schedule = getattr(pipelining, f"Schedule{kind}")(own if chunks > 1 else own[0], MICRO, loss_fn=loss_of)
    optimizer = torch.optim.SGD(parts.parameters())
    for _ in range(12):
        schedule.step(*[batch(MICRO * ROWS)] * (rank == 0), target=torch.zeros(MICRO, device="cuda"))
        optimizer.step()
        optimizer.zero_grad()
