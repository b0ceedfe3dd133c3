"""Training scripts that drive MemoryProfiler as the observer of a user's command does. Tests find lines by comment."""

import collections
import gc
import json
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from shardbench.worker.memory.profiler import MemoryProfiler

DEVICE, WIDTH, CLASSES, STEPS = torch.device(sys.argv[1]), 64, 2048, 7


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(8 * WIDTH, WIDTH)

    def forward(self, x):
        wide = self.up(x)  # up
        return x + self.down(wide * wide)


class Model(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.layers, self.head = nn.ModuleList(Layer() for _ in range(4)), nn.Linear(WIDTH, CLASSES)
        self.recomputes = recomputes

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        return self.head(x)  # head


class Own(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


class Log:
    def __init__(self):
        self.history = {}

    def note(self, step, value):
        self.history[step] = value  # history


def train(keeps, rows=256, steps=STEPS, retain=False, recomputes=False, spike=0):
    gc.collect()
    profiler, result = MemoryProfiler(DEVICE), {}
    torch.empty(spike, dtype=torch.uint8, device=DEVICE)  # spike
    model = Model(recomputes).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    losses, outputs, total, log, window = [], [], 0, Log(), collections.deque(maxlen=4)

    def state():
        moments = [value for each in optimizer.state.values() for value in each.values() if value.ndim]
        return [model], list(model.parameters()), moments

    try:
        for step in range(steps):
            if followed := step in (0, steps - 1):
                with Own():  # which ends while the step is still followed
                    profiler.begin_step()
                if DEVICE.type == "cuda":
                    torch.cuda.reset_peak_memory_stats()
            logits = model(torch.zeros(rows, WIDTH, device=DEVICE))  # logits
            loss = F.cross_entropy(logits, torch.zeros(rows, dtype=torch.long, device=DEVICE))  # loss
            profiler.end_phase("forward")
            loss.backward(retain_graph=retain)
            profiler.end_phase("backward")
            optimizer.step()
            profiler.end_phase("optimizer")
            if followed:
                result = profiler.end_step(*state())
                profiler.pause()
            optimizer.zero_grad(set_to_none=True)
            if keeps == "numbers":
                losses.append(loss.item())
                outputs.append(loss.detach())
                total += float(loss.detach())
                window.append(loss)
                log.previous = loss
            if keeps == "list":
                losses.append(loss)  # list
            if keeps == "sum":
                total += loss  # sum
            if keeps == "history":
                log.note(step, loss)
            if keeps == "outputs":
                outputs.append({"step": step, "logits": logits})  # outputs
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        return profiler.at_failure(error, *state()) | {"step": step}
    if DEVICE.type == "cuda":
        result["memory/peak_allocated_bytes"] = torch.cuda.max_memory_allocated()
    return result | {"leaks": profiler.leaks()}


def limited(mib, *arguments, **options):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(mib * 2**20 / torch.cuda.get_device_properties(0).total_memory)
    return train(*arguments, **options)


torch.set_num_threads(1)
if DEVICE.type == "cuda":
    torch.cuda.init()
torch.optim.Adam([torch.zeros(1)])  # which imports much
gc.freeze()  # or each of the many searches of the heap would go through all of torch
results = {keeps: train(keeps) for keeps in ("numbers", "list", "sum", "history", "outputs")}
results["retained"] = train("list", retain=True)
results["recomputed"] = train("list", retain=True, recomputes=True)
if DEVICE.type == "cuda":
    results["spike"] = train(None, steps=1, spike=2**28)
    results["large"] = train(None, rows=2**15, steps=2)
    results["large, recomputed"] = train(None, rows=2**15, steps=2, recomputes=True)
    results["oom"] = limited(1450, None, rows=2**15)
    results["leaks until oom"] = limited(1450, "list", rows=2**12, steps=100, retain=True)
assert not any(name in sys.modules for name in ("transformers", "psutil"))
print(json.dumps(results))
