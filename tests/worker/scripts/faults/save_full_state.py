"""FSDP trains, then gathers the whole model on each GPU to save it (after stanford_alpaca 65).

shardbench device=virtual:a100-40gb env=cai-latest -- torchrun --nproc-per-node 8 save_full_state.py [--fixed]
Right answer: OOM at the save after step 10. 24 blocks x 2 GiB = 48 GiB whole, on a card of 40.
--fixed gathers to rank 0's host (48 GiB there), and fits: 6 GiB of weights, 6 of gradients, and at most 4 blocks whole.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

fixed = "--fixed" in sys.argv
dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def block():
    return nn.Sequential(nn.Linear(8192, 32768, device="cuda"), nn.GELU(), nn.Linear(32768, 8192, device="cuda"))


model = FSDP(nn.Sequential(*[FSDP(block()) for _ in range(24)]))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for _ in range(10):
    model(torch.randn(256, 8192, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
with FSDP.state_dict_type(
    model, StateDictType.FULL_STATE_DICT, FullStateDictConfig(offload_to_cpu=fixed, rank0_only=fixed)
):
    state = model.state_dict()
if dist.get_rank() == 0:
    torch.save(state, "final.pt")
