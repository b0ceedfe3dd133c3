"""Facts about the shim, from plain torch calls. It must be preloaded."""

import ctypes
import json
import re
from dataclasses import replace
from pathlib import Path

import torch

from virtual_gpu.costs.cards import CARDS
from virtual_gpu.costs.cost_model import Cause
from virtual_gpu.costs.topology import Cluster
from virtual_gpu.gpu import VirtualGpu
from virtual_gpu.native import runtime

gpu = VirtualGpu(replace(CARDS["a100-80gb"], outside_mib=0), Cluster())


def timed(work):
    torch.cuda.synchronize()
    start = runtime.now()
    work()
    torch.cuda.synchronize()
    return {cause.name: end - begin for cause, begin, end in zip(Cause, start, runtime.now(), strict=True)}


def on_two_streams():
    square @ square
    with torch.cuda.stream(torch.cuda.Stream()):
        square.copy_(pinned, non_blocking=True)


def polled():
    square @ square
    event = torch.cuda.Event()
    event.record()
    at_once = event.query()
    while not event.query():
        pass
    return at_once


with gpu:
    square = torch.empty(8192, 8192, dtype=torch.float16, device="cuda")
    pinned = torch.empty(8192, 8192, dtype=torch.float16, pin_memory=True)
    heads = torch.empty(4, 16, 4096, 64, dtype=torch.float16, device="cuda")
    mask = torch.ones(64, 1024, dtype=torch.long).cuda()
    holed = mask.clone()
    holed[63, 1000] = 0
    (torch.zeros(2**30) + 1).sqrt_()
    answers = {
        "product": timed(lambda: square @ square),
        "sum": timed(lambda: square + square),
        "upload": timed(lambda: square.copy_(pinned, non_blocking=True)),
        "both": timed(on_two_streams),
        "attention": [
            timed(lambda flag=flag: torch.nn.functional.scaled_dot_product_attention(*[heads] * 3, is_causal=flag))
            for flag in (False, True)
        ],
        "done_at_once": polled(),
        "values": [bool((mask == 1).all()), bool((holed == 1).all()), (torch.tensor([3.0]).cuda() * 2 + 1).item()],
        "shaped_by_values": (holed == 0).nonzero().tolist(),
        "unknown_values": [bool(square.isinf().any()), bool(square.isfinite().all()), square.float().norm().item()],
        "host_bytes": gpu.peak_host_bytes,
        "resident_bytes": int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024,
        "known_so_far": runtime.unknown_call(),
    }
answers["unknown"] = [ctypes.CDLL(None).cudaIpcGetEventHandle(None, None), runtime.unknown_call()]
ctypes.CDLL("libnvidia-ml.so.1")
answers["drivers"] = sorted(
    {
        line.split()[-1]
        for line in Path("/proc/self/maps").read_text().splitlines()
        if re.search("libcuda.so|libnvidia-ml", line)
    }
)
print(json.dumps(answers))
