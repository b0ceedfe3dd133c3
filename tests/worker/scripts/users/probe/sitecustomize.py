"""Prints a script's graphs and peak as its third optimizer step begins, and its kernels since the second.

Earlier kernels depend on whether the compiler's cache is empty. With UNOBSERVED, the script is then ended.
"""

import importlib
import itertools
import json
import os
import sys

from virtual_gpu.hooks.imports import when_imported

UNOBSERVED = "UNOBSERVED" in os.environ
calls = itertools.count(1)
earlier_kernels = []


def kernels():
    import ctypes

    from virtual_gpu.native import runtime
    from virtual_gpu.simulate.work_log import Action, Entry

    log = runtime.log_so_far()
    entries = (Entry * (len(log.entries) // ctypes.sizeof(Entry))).from_buffer_copy(log.entries)
    return [
        f"{log.labels[entry.label]} {log.works[entry.work] if entry.action == Action.CHARGE_KERNEL else entry.amount}"
        for entry in entries
        if entry.action in (Action.LAUNCH_KERNEL, Action.CHARGE_KERNEL, Action.COLLECTIVE)
    ]


def before_step(*_):
    import torch

    from shardbench.worker import features

    torch.cuda.synchronize()
    features.wait_for_the_watchdog()  # which would otherwise free DDP's first buckets in real time
    if (call := next(calls)) == 2:
        earlier_kernels.extend(kernels())
    elif call == 3:
        counters = torch._dynamo.utils.counters
        facts = {"graphs": counters["stats"]["unique_graphs"], "graph_breaks": sum(counters["graph_break"].values())}
        facts |= {"peak": torch.cuda.max_memory_allocated(), "kernels": kernels()[len(earlier_kernels) :]}
        facts["peak_of_large_tensors"] = torch.cuda.memory_stats()["allocated_bytes.large_pool.peak"]
        print("\nprobe:", json.dumps(facts), file=sys.__stdout__, flush=True)
        if UNOBSERVED:
            os._exit(0)


def leave_unobserved():
    hooks = sys.modules["shardbench.worker.patches.step_hooks"]
    hooks.listen = hooks.share_peaks = lambda *_: None
    importlib.import_module("shardbench.worker.patches.job_hooks").listen = lambda *_, **__: None


when_imported("torch", lambda: sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(before_step))
if UNOBSERVED:
    when_imported("shardbench.worker.patches.step_hooks", leave_unobserved)
