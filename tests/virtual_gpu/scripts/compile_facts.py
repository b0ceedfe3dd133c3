"""torch.compile, and Triton kernels of the program's own."""

import torch
import triton
import triton.language as tl
from probing import answer, empty, fact, gpu, timed


@triton.autotune([triton.Config({"BLOCK": size}) for size in (512, 1024)], key=["count"])
@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pointers = target + places
    tl.store(pointers, 2 * tl.load(source + places, places < count), places < count)


def doubled(source, target):
    double[lambda meta: (triton.cdiv(source.numel(), meta["BLOCK"]),)](source, target, source.numel())
    return target


@fact
def own_kernel():
    large, other = empty(2**26), empty(2**26)
    small, stale = torch.ones(4, device="cuda"), torch.full((4,), torch.nan, device="cuda")
    doubled(small, stale)
    return timed(lambda: doubled(large, other)), small.tolist(), stale.tolist(), gpu.approximated


@fact
def fused():
    def chain(x, weight):
        return ((x @ weight).sin() * 2 + torch.ones_like(x)).cos()

    def peak(function):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function(square, square)
        return torch.cuda.max_memory_allocated() - before

    square, compiled = empty(8192, 8192), torch.compile(chain)
    return {"time": timed(lambda: compiled(square, square)), "peaks": [peak(chain), peak(compiled)]}


@fact
def branched_on():
    checks = torch.compile(lambda x: (x.float().sum(), x.isnan().any()))
    large = empty(64, 64)
    checks(large)
    stale = [torch.full((128,), torch.nan, device="cuda") for _ in range(8)]
    del stale
    return [each.item() for each in checks(large)]


@fact
def lookup():
    table, ids = empty(2**23, 1024), torch.zeros(2**20, dtype=torch.long, device="cuda")
    embed = torch.compile(lambda: torch.nn.functional.embedding(ids, table) + 1)
    return timed(embed)


@fact
def padded():
    rows, head, product = empty(8192, 1024), empty(1024, 50257), torch.compile(lambda a, b: (a @ b).sum(1))
    return timed(lambda: rows @ head), timed(lambda: product(rows, head))


@fact
def own_kernel_compiled():
    large, both = empty(2**26), torch.compile(lambda x: doubled(x, torch.empty_like(x)), fullgraph=True)
    return timed(lambda: both(large))


@fact
def flex():
    from torch.nn.attention.flex_attention import flex_attention

    query, key, value = (empty(4, 16, 4096, 64, requires_grad=True) for _ in range(3))
    attend = torch.compile(flex_attention)
    return timed(lambda: attend(query, key, value).sum().backward())


@fact
def control_flow():
    square, flag = empty(8192, 8192), torch.ones((), dtype=torch.bool, device="cuda")
    return timed(lambda: torch.cond(flag, lambda x: x @ x, lambda x: x + 1, (square,)))


answer()
