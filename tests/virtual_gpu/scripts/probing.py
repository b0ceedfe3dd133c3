"""What the scripts beside it share. Each prints one JSON object, with an answer for each of its `fact`s."""

import json
import os
import traceback

import torch

from virtual_gpu import CannotPredict
from virtual_gpu.costs.cards import CARDS
from virtual_gpu.costs.cost_model import Cause
from virtual_gpu.costs.topology import Cluster
from virtual_gpu.gpu import VirtualGpu
from virtual_gpu.native import runtime

gpu = VirtualGpu(CARDS["h100-80gb"], Cluster(8, 8))
_facts = []
fact = _facts.append


def empty(*shape, dtype=torch.bfloat16, **options):
    return torch.empty(shape, dtype=dtype, device="cuda", **options)


def timed(work):
    """Its second run, in seconds by cause."""
    work()
    torch.cuda.synchronize()
    start = runtime.now()
    work()
    torch.cuda.synchronize()
    return {cause.name: end - begin for cause, begin, end in zip(Cause, start, runtime.now(), strict=True)}


def refused(work):
    """The error, and whether its traceback has the line of `work`."""
    try:
        work()
    except CannotPredict as error:
        return [str(error), any(frame.f_code is work.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))]
    return None


def answer():
    answers = {}
    with gpu:
        for each in _facts:
            try:
                answers[each.__name__] = each()
            except Exception:
                answers[each.__name__] = traceback.format_exc()[-1500:]
        print(json.dumps(answers), flush=True)
        os._exit(0)  # leaving the block would raise for the calls that were refused on purpose
