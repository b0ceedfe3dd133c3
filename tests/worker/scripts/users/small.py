"""A user's script of plain torch. Each argument names a habit, good or bad."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

habits = set(sys.argv[1:])
batch = next((int(word) for word in habits if word.isdigit()), 8)
cuda = torch.cuda.is_available()
device = "cuda" if cuda else "cpu"
signal.signal(signal.SIGTERM, signal.SIG_IGN)


def make_model():
    return nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 100)).to(device)


def train(rank=None):
    if rank is not None:
        dist.init_process_group("nccl", "tcp://127.0.0.1:29511", rank=rank, world_size=4)
    elif "RANK" in os.environ:
        dist.init_process_group("nccl" if cuda else "gloo")
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    if "fsdp2" in habits:
        from torch.distributed._composable.fsdp import fully_shard

        fully_shard(model)  # too late for the optimizer, and as one unit
    elif dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
        told = [None] * dist.get_world_size()
        dist.all_gather_object(told, "hello")
        assert told == ["hello"] * len(told)
    history = []
    for step in range(3 if "short" in habits else 10**6):
        began = time.perf_counter()
        for _ in range(3 if "accumulates" in habits else 1):
            tokens = torch.randint(100, (batch, 32), device=device)
            logits = model(tokens)
            if "hoards" in habits:
                history += [logits.detach().repeat(2**13, 1, 1) for _ in range(400)]  # holds the most
            if "selects" in habits:
                logits.nonzero()  # cannot be followed
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
            loss.backward()
        if step == 1 and os.environ.get("RANK", "1") == "1":
            if "crashes" in habits:
                raise ValueError("bad batch")  # crashes
            if "hangs" in habits:
                time.sleep(3600)  # hangs
        if "never_steps" not in habits:
            optimizer.step()
        optimizer.zero_grad()
        if "leaks" in habits:
            history.append(loss)  # leaks
        if "saves" in habits and step == 0:
            torch.save(model.state_dict(), "checkpoint.pt")
            assert torch.load("checkpoint.pt", weights_only=True).keys() == model.state_dict().keys()
            Path("older.pt").unlink(missing_ok=True)
        print(f"step {step} loss {loss.item():.6f} took {time.perf_counter() - began:.7f}")


if "spawns" in habits:
    torch.multiprocessing.spawn(train, nprocs=4)
else:
    train()
