"""Runs kernels that choose their code by the GPU, on each GPU that this torch has kernels for. Prints what failed."""

import ctypes
import json
import os

import torch
import torch.nn.functional as F

from virtual_gpu.costs.cards import virtual_cards
from virtual_gpu.gpu import VirtualGpu
from virtual_gpu.native import runtime
from virtual_gpu.patches.device_patches import kernel_architecture


def kernels(half):
    """Each is too large to be computed on the host alone, and large enough for CUB's device-wide algorithms."""
    floats, rows = torch.empty(2**20, device="cuda"), torch.empty(256, 8192, device="cuda", dtype=half)
    tokens = torch.arange(8192, device="cuda") % 1000
    table = torch.empty(1000, 64, device="cuda", dtype=half, requires_grad=True)
    heads = torch.empty(2, 4, 512, 64, device="cuda", dtype=half, requires_grad=True)
    images, filters = (torch.empty(8, 8, side, side, device="cuda", requires_grad=True) for side in (32, 3))

    def convolve(benchmark):
        torch.backends.cudnn.benchmark = benchmark
        F.conv2d(images, filters, padding=int(benchmark)).sum().backward()

    work = {
        "build": check_the_build_is_one_of_torchs,
        "sort": floats.sort,
        "sort of rows": rows.sort,
        "cumsum": lambda: floats.cumsum(0),
        "topk": lambda: (floats.topk(5000), rows.topk(8)),
        "unique": lambda: tokens.unique(return_inverse=True, return_counts=True),
        "unique_consecutive": tokens.unique_consecutive,
        "nonzero": tokens.nonzero,
        "masked_select": lambda: tokens[tokens > 5],
        "bincount": tokens.bincount,
        "randperm": lambda: torch.randperm(2**21, device="cuda"),
        "multinomial": lambda: rows.float().softmax(-1).multinomial(4, replacement=True),
        "embedding": lambda: F.embedding(tokens, table).sum().backward(),
        "embedding_bag": lambda: F.embedding_bag(tokens.view(64, -1), table).sum().backward(),
        "index": lambda: table[tokens].sum().backward(),
        "loss": lambda: F.cross_entropy(F.linear(F.layer_norm(table, [64]), table), tokens[:1000]).backward(),
        "convolution": lambda: [convolve(benchmark) for benchmark in (False, True)],
    }
    if attention := getattr(F, "scaled_dot_product_attention", None):
        work["attention"] = lambda: attention(heads, heads, heads, is_causal=True).sum().backward()
        work["masked attention"] = lambda: attention(heads, heads, heads, rows[:1, :512]).sum().backward()
    return work


def check_the_build_is_one_of_torchs():
    attributes = (ctypes.c_int * 64)()
    runtime.library().cudaFuncGetAttributes(attributes)
    ptx_version = attributes[8]  # after three sizes and two integers
    assert any(f"_{ptx_version}" in build for build in torch.cuda.get_arch_list()), ptx_version


def failures(card):
    sizes = {"ARCHITECTURE": card.architecture, "MULTIPROCESSORS": card.multiprocessors, "MEMORY_MIB": card.memory_mib}
    os.environ.update({f"VGPU_{name}": str(size) for name, size in sizes.items()})
    if not kernel_architecture(card.architecture):
        return None
    failed = {}
    with VirtualGpu(card):
        assert torch.cuda.get_device_capability() == divmod(card.architecture, 10)
        for name, work in kernels(torch.bfloat16 if card.architecture >= 80 else torch.float16).items():
            try:
                work()
            except Exception as error:
                failed[name] = repr(error)[:200]
    return failed


answers = {}
for name, card in virtual_cards().items():
    reading, writing = os.pipe()
    if not os.fork():  # torch asks about its GPU once in a process
        os.write(writing, json.dumps(failures(card)).encode())
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as answer:
        answers[name] = json.load(answer)
    os.wait()
print(json.dumps(answers))
