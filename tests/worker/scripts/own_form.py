"""Trains with each folder's plan_setup.py as its reader would, on the weights and batches of the spec beside it.

On the virtual GPU it prints the peak memory of the set-up and of the last step, and on CPU ranks each step's loss.
"""

import contextlib
import json
import multiprocessing
import os
import pkgutil
import re
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from shardbench.schema.engines import ENGINES
from shardbench.schema.spec import Spec
from shardbench.worker import features, warm_imports
from shardbench.worker.dtypes import DTYPES
from shardbench.worker.loop.data.batches import Batches
from shardbench.worker.loop.engines import import_engines
from shardbench.worker.loop.loss import summed_loss
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.packing import row_masks
from shardbench.worker.loop.predict import virtual_gpu_of
from shardbench.worker.loop.tasks import task_for
from shardbench.worker.patches import torch_cpu
from shardbench.worker.patches.virtual_engines import adapt_engine
from virtual_gpu.patches.torch_patches import adapt_torch

ON_CPU = {'"cuda"': '"cpu"', ".cuda()": "", "torch.cuda.current_device()": 'torch.device("cpu")'}
ON_CPU |= {"CPUOffloadPolicy()": "CPUOffloadPolicy(pin_memory=False)"}


class Reader:
    """Does what the docstring of plan_setup.py says to."""

    def __init__(self, folder, spec):
        self.settings = settings = spec.settings
        self.device = "cuda" if settings.virtual else "cpu"
        source = (folder / "plan_setup.py").read_text()
        for old, new in ({} if settings.virtual else ON_CPU).items():
            source = source.replace(old, new)
        sys.path.insert(0, str(folder))
        self.recipe = {"__file__": str(folder / "plan_setup.py")}
        exec(source, self.recipe)
        self.notes = self.recipe["__doc__"]
        for name in re.findall(r"First call ([\w.]+)", self.notes):
            pkgutil.resolve_name(name)()
        plain = replace(settings, adapter="none", master_weights="fp32", packing=False)
        blueprint = Blueprint(replace(spec, settings=plain))
        model, self.config = blueprint.whole(torch.device("cpu"), torch.float32), blueprint.config
        stacks = list(dict.fromkeys(block.stack for block in blueprint.blocks))
        with self.same_adapters(spec):
            self.model, self.optimizer = self.recipe["set_up"](model, stacks)
        self.batches = Batches(spec, task_for(settings, self.config), dist.get_rank())

    def same_adapters(self, spec):
        """peft draws its own first weights, which the plan's take the place of."""
        if self.settings.adapter == "none" or self.settings.virtual:
            return contextlib.nullcontext()
        peft, weights = self.recipe["peft"], Blueprint(spec).whole(torch.device("cpu")).state_dict()
        inject = peft.inject_adapter_in_model
        return mock.patch.object(
            peft, "inject_adapter_in_model", lambda *given: inject(*given).load_state_dict(weights)
        )

    def loss(self, inputs, contexts):
        """Summed over this rank's tokens."""
        model, settings, labels = self.model, self.settings, inputs.pop("labels")
        ones = torch.ones_like(inputs["input_ids"])
        if "row_masks" in self.notes:
            inputs["attention_mask"] = row_masks(self.config, inputs["position_ids"], DTYPES[settings.precision])
        if "summed_loss" in self.recipe:
            inputs |= {"attention_mask": ones} if "attention_mask of ones" in self.notes else {}
            return self.recipe["summed_loss"](model, model(**inputs).logits, labels)
        if "loss_parallel" in self.notes:
            contexts.enter_context(torch.distributed.tensor.parallel.loss_parallel())
        if (parts := settings.sequence_parallel) > 1:
            inputs["position_ids"] = torch.arange(settings.seq_len, device=self.device).repeat(settings.batch_size, 1)
            if "context_parallel" in self.notes:
                inputs["attention_mask"] = ones
                buffers = [*inputs.values(), labels]
                cut = {"buffers": buffers, "buffer_seq_dims": [1] * len(buffers), "no_restore_buffers": {*buffers}}
                contexts.enter_context(
                    torch.distributed.tensor.experimental.context_parallel(model.sequence_mesh, **cut)
                )
            else:
                inputs = {
                    key: each.chunk(parts, 1)[dist.get_rank() % parts].contiguous() for key, each in inputs.items()
                }
                labels = labels.chunk(parts, 1)[dist.get_rank() % parts]

        def logits():
            with torch.autocast(self.device, torch.bfloat16, enabled="autocast" in self.notes):
                return model(**inputs).logits

        if "sliced_head" in self.notes:
            return model.sliced_head.loss(logits, labels)
        loss = summed_loss(logits(), labels)
        return loss.to_local() if hasattr(loss, "to_local") else loss

    def skip_reduction(self, contexts):
        model = self.model
        if "optimizer.no_sync()" in self.notes:
            contexts.enter_context(self.optimizer.no_sync())
        elif "booster.no_sync" in self.notes:
            contexts.enter_context(model.no_sync())
            contexts.enter_context(model.booster.no_sync(model, self.optimizer))
        elif "only the last reduces" in self.notes:
            contexts.enter_context(model.no_sync())

    def step(self, number):
        """Returns this rank's share of the mean loss."""
        settings, model, optimizer, data, losses = (
            self.settings,
            self.model,
            self.optimizer,
            self.batches.step(number),
            [],
        )
        is_deepspeed = settings.engine == "deepspeed"
        averaged = settings.layout.data * len(data.micro_batches) if is_deepspeed else settings.layout.peers
        for on_host in data.micro_batches:
            with contextlib.ExitStack() as contexts:
                if on_host is not data.micro_batches[-1]:
                    self.skip_reduction(contexts)
                if "run_pipeline" in self.notes:
                    if "loss_parallel" in self.notes:
                        contexts.enter_context(torch.distributed.tensor.parallel.loss_parallel())
                    given = dict(on_host), on_host["labels"], averaged / data.loss_tokens
                    del given[0]["labels"]
                    is_last = on_host is data.micro_batches[-1]
                    losses.append(
                        torch.as_tensor(self.recipe["run_pipeline"](model, optimizer, *given, is_last) / given[2])
                    )
                    continue
                loss = self.loss({key: each.to(self.device) for key, each in on_host.items()}, contexts)
                with torch._C.DisableTorchFunction():
                    losses.append(loss.detach())
                    loss = loss.view(()) * (averaged / data.loss_tokens)
                if is_deepspeed:
                    model.backward(loss)
                    model.step()
                else:
                    optimizer.backward(loss) if hasattr(optimizer, "backward") else loss.backward()
        if "with model.clip_grad_norm_" in self.notes:
            model.clip_grad_norm_(settings.max_grad_norm)
        elif "Clip the gradient" in self.notes:
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        if not is_deepspeed:
            optimizer.step()
            optimizer.zero_grad()
        if "after_step" in self.notes:
            self.recipe["float8"].after_step(model)
        return sum(losses) / data.loss_tokens / settings.tensor_parallel


def peaks(folder, spec):
    gpu = virtual_gpu_of(spec)
    adapt_engine(spec.settings, gpu)
    dist.init_process_group("nccl")
    with gpu:
        reader = Reader(folder, spec)
        set_up = torch.cuda.max_memory_allocated()
        for number in range(spec.settings.total_steps):
            torch.cuda.reset_peak_memory_stats()
            reader.step(number)
    return {"set_up": set_up, "step": torch.cuda.max_memory_allocated()}


def adapt_to_cpu(settings):
    """What the engines need only because these ranks have no GPU."""
    if not features.native_cpu_matmul(DTYPES[settings.working_type]):
        torch_cpu.cpu_matmul_in_fp32()
    if settings.engine == "fsdp":
        torch_cpu.adapt_fsdp(settings.options.offloads(settings))
    elif settings.engine == "fsdp2":
        torch_cpu.cpu_ring_attention()
    elif settings.engine == "deepspeed":
        pkgutil.resolve_name("shardbench.worker.patches.deepspeed_cpu.cpu_deepspeed_on_gloo")()
    elif ENGINES[settings.engine].package == "colossalai":
        names = ["colossalai_cpu.adapt", *["colossalai_cpu.cpu_gemini_tiers"] * (settings.engine == "gemini")]
        for name in (
            names
            + ["torch_gloo.cpu_gloo_lists", "colossalai_shardformer.cpu_shardformer"] * (settings.layout.is_split)
            + ["torch_gloo.cpu_gloo_messages"] * (settings.pipeline_parallel > 1)
        ):
            pkgutil.resolve_name(f"shardbench.worker.patches.{name}")()


def losses(folder, spec, rank):
    ranks = spec.settings.world_size
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    adapt_to_cpu(spec.settings)
    reader = Reader(folder, spec)
    shares = [reader.step(number).item() for number in range(spec.settings.total_steps)]
    dist.barrier()
    return shares


def train(folder):
    spec = Spec.read(folder / "spec.json")
    with multiprocessing.get_context("fork").Pool(len(spec.settings.recorded_ranks)) as pool:
        if spec.settings.virtual:
            return pool.apply(peaks, (folder, spec))
        ranks = [pool.apply_async(losses, (folder, spec, rank)) for rank in range(spec.settings.world_size)]
        return list(map(sum, zip(*(rank.get(300) for rank in ranks), strict=True)))


folders = list(map(Path, sys.argv[1:]))
cases = [Spec.read(folder / "spec.json").settings for folder in folders]
if cases[0].virtual:
    adapt_torch()
if any(ENGINES[case.engine].package == "colossalai" for case in cases):
    warm_imports.before_colossalai()
import_engines([case.engine for case in cases])
results = {}
for folder in folders:
    try:
        results[folder.name] = train(folder)
    except Exception as error:  # so that the other cases are still judged
        results[folder.name] = f"{error!r}\n{error.__cause__}"
print(json.dumps(results))
