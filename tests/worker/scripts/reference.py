"""A plain single-process loop with no engine, for each spec named. Only weights and samples are shared."""

import copy
import json
import sys
from dataclasses import replace
from pathlib import Path

import torch

from shardbench.schema.spec import Spec
from shardbench.worker.loop.data.batches import Batches
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.patches.torch_cpu import cpu_matmul_in_fp32

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SCALE = 256.0


def logits_of(model, inputs):
    """Each row of a packed sample goes through the model by itself, with no mask and no positions."""
    if "position_ids" not in inputs:
        return model(**inputs).logits
    samples = zip(inputs["input_ids"], inputs["position_ids"], strict=True)
    rows = (row for tokens, places in samples for row in tokens.tensor_split((places == 0).nonzero()[1:, 0]))
    return torch.cat([model(input_ids=row[None]).logits[0] for row in rows]).unflatten(0, inputs["input_ids"].shape)


def train(spec):
    settings = spec.settings
    blueprint = Blueprint(spec)
    blueprint.materialise(blueprint.slots)
    master = blueprint.module
    working = copy.deepcopy(master).to(DTYPES[settings.working_type])
    pairs = [pair for pair in zip(master.parameters(), working.parameters(), strict=True) if pair[0].requires_grad]
    adam = torch.optim.AdamW(dict(pairs), settings.lr, eps=settings.adam_eps, weight_decay=settings.weight_decay)
    whole = replace(settings, world_size=1, grad_accumulation=1, batch_size=settings.samples_per_step)
    whole = replace(
        whole, tensor_parallel=1, sequence_parallel=1, pipeline_parallel=1, expert_parallel=1, microbatches=1
    )
    batches = Batches(replace(spec, settings=whole), blueprint.task, rank=0)
    losses, norms = [], []
    for step in range(settings.total_steps):
        (inputs,) = batches.step(step).micro_batches
        labels = inputs.pop("labels")
        loss = torch.nn.functional.cross_entropy(logits_of(working, inputs).float().transpose(1, 2), labels)
        (loss * SCALE).backward()
        for kept, used in pairs:
            kept.grad, used.grad = used.grad.float() / SCALE, None
        limit = settings.max_grad_norm or float("inf")
        norms.append(min(torch.nn.utils.clip_grad_norm_(master.parameters(), limit).item(), limit))
        adam.step()
        working.load_state_dict(master.state_dict())
        losses.append(loss.item())
    return {"losses": losses, "grad_norms": norms}


torch.set_num_threads(1)
cpu_matmul_in_fp32()
print(json.dumps({path: train(Spec.read(Path(path))) for path in sys.argv[1:]}))
