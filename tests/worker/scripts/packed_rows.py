"""For each config in a folder: the loss of a packed batch beside that of its rows one by one, or why it is refused."""

import json
import sys
from pathlib import Path

import torch

from shardbench.schema.settings import Settings
from shardbench.schema.spec import Spec
from shardbench.worker.loop.data.batches import Batches
from shardbench.worker.loop.models.blueprint import Blueprint

folder, END = Path(sys.argv[1]), 2
(folder / "rows.json").write_text(
    json.dumps([["abcdefghijklmnopqrstuvwxyz"[n : n + 1 + 5 * n % 13], None] for n in range(12)])
)


def rows_of(tokens):
    """By the end markers alone."""
    return [row for row in tokens.tensor_split((tokens == END).nonzero()[:, 0] + 1) if len(row) > 1]


def losses(config, attention):
    sizes = {"seq_len": 24, "batch_size": 2, "world_size": 1}
    settings = Settings(model=str(config), packing=True, device="cpu", precision="fp32", attention="eager", **sizes)
    facts = Blueprint(Spec(settings, str(config))).facts()
    if facts.packing_obstacle:
        return facts.packing_obstacle
    kernel = attention if attention in facts.attention else "eager"
    spec = Spec(Settings(**vars(settings) | {"attention": kernel}), str(config), data_file=str(folder / "rows.json"))
    model = Blueprint(spec)
    model.materialise(model.slots)
    for parameter in model.module.parameters():
        parameter.data *= 5 if parameter.dim() > 1 else 1  # so that what a token attends to shows in the loss
    step = Batches(spec, model.task, 0).step(0)
    (inputs,) = step.micro_batches
    labels, rows = inputs.pop("labels"), [row for sample in inputs["input_ids"] for row in rows_of(sample)]

    def alone(row):
        logits = model.module(input_ids=row[None]).logits[0]
        return torch.nn.functional.cross_entropy(logits[:-1], row[1:], reduction="sum").item()

    return {
        "packed": [model.task.loss(lambda given: model.module(**given), inputs, labels).item(), step.loss_tokens],
        "alone": [sum(map(alone, rows)), sum(len(row) - 1 for row in rows)],
        "rows": len(rows),
    }


torch.set_num_threads(1)
configs = [path.parent for path in folder.glob("*/config.json")]
print(json.dumps({f"{each.name} {kernel}": losses(each, kernel) for each in configs for kernel in ("eager", "sdpa")}))
