"""Facts about models, data and probes that need torch but no launch, gathered in one process."""

import contextlib
import json
import os
import resource
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from shardbench.schema.errors import BadInput, Unsupported
from shardbench.schema.presets import PRESETS
from shardbench.schema.settings import Settings
from shardbench.schema.spec import Spec
from shardbench.worker import adam_kernels
from shardbench.worker.failures import is_device_oom
from shardbench.worker.loop.data.batches import Batches
from shardbench.worker.loop.loss import summed_loss
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.models.flops import flops_per_sample
from shardbench.worker.memory.live_tensors import LiveTensors
from shardbench.worker.patches import torch_cpu
from shardbench.worker.record.cuda_memory import CudaMemoryMonitor, derive

folder = Path(sys.argv[1])
(folder / "rows.json").write_text('[["hello there", "hi"], ["ab", "a much longer target"]]')


def spec(model, model_dir=None, data=None, **settings):
    values = {"model": model, "seq_len": 24, "target_len": 12, "world_size": 1, "batch_size": 2} | settings
    return Spec(Settings(**values), model_dir=model_dir and str(model_dir), data_file=data and str(folder / data))


def built(given):
    model = Blueprint(given)
    model.materialise(model.slots)
    return model


def refusal(given):
    try:
        Blueprint(given)
    except (BadInput, Unsupported) as error:
        return f"{type(error).__name__}: {error}"


def presets():
    counts = {name: Blueprint(spec(name, seq_len=2)).facts().parameters for name in PRESETS}
    return {"parameters": counts, "peak_rss_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def flops(name):
    given = spec(name)
    model = built(given)
    (inputs,) = Batches(given, model.task, 0).step(0).micro_batches
    labels = inputs.pop("labels")
    with FlopCounterMode(display=False) as counter:
        summed_loss(model.module(**inputs).logits, labels).backward()
    return [2 * flops_per_sample(model), counter.get_total_flops()]


def loss_on_padded_text(name):
    """Ours on the padded batch, and transformers' own on each sample with no padding."""
    given = spec(name, data="rows.json")
    model = built(given)
    data = Batches(given, model.task, 0).step(0)
    (inputs,) = data.micro_batches
    labels = inputs.pop("labels")
    ours = summed_loss(model.module(**inputs).logits, labels).item() / data.loss_tokens
    total = count = 0
    for source, target in (("hello there", "hi"), ("ab", "a much longer target")):
        paired = model.config.is_encoder_decoder
        texts = (source, target[:12]) if paired else [f"{source} {target}"[:24]] * 2
        ids, wanted = (torch.tensor([[3 + byte for byte in text.encode()]]) for text in texts)
        predicted = wanted.numel() - (not paired)
        total += model.module(input_ids=ids, labels=wanted).loss.item() * predicted
        count += predicted
    return [ours, total / count]


def weights():
    def value(name="transformer.h.1.mlp.c_fc.weight", **settings):
        return built(spec("gpt2-tiny", **settings)).module.get_parameter(name).detach()

    first, model = value(), built(spec("gpt2-tiny")).module
    return {
        "first_values": first.flatten()[:3].tolist(),
        "std": first.std().item(),
        "held_by_bf16": torch.equal(first, first.bfloat16().float()),
        "same_in_a_deeper_model": torch.equal(first, value(model_config={"n_layer": 6})),
        "same_with_another_seed": torch.equal(first, value(seed=1)),
        "same_under_another_name": torch.equal(first, value("transformer.h.0.mlp.c_fc.weight")),
        "tied": model.lm_head.weight is model.transformer.wte.weight,
    }


def saved_models():
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    bart = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    originals = {
        "llama": transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, **shape)),
        "bart": transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=300, **bart)),
    }
    gaps = {}
    for name, original in originals.items():
        for parameter in original.parameters():
            parameter.data = parameter.data.bfloat16().float()
        original.eval().save_pretrained(folder / name, max_shard_size="40KB")
        given = spec(name, folder / name, pretrained=True)
        model = built(given)
        (inputs,) = Batches(given, model.task, 0).step(0).micro_batches
        del inputs["labels"]
        gaps[name] = (model.module(**inputs).logits - original(**inputs).logits).abs().max().item()
    transformers.BertConfig(**shape).save_pretrained(folder / "bert")
    return gaps


def same_samples_however_divided():
    def step(**settings):
        given = spec("gpt2-tiny", **settings)
        ranks = [Batches(given, Blueprint(given).task, rank).step(3) for rank in range(given.settings.world_size)]
        return torch.cat([one["input_ids"] for data in ranks for one in data.micro_batches]).tolist()

    return [step(batch_size=4), step(batch_size=1, world_size=2, grad_accumulation=2), step(batch_size=4, seed=1)]


def live_bytes():
    kept = torch.zeros(1000)
    with LiveTensors(torch.device("cpu")) as live:
        live.end_phase("before")
        view, temporary = kept[:10], torch.zeros(2**20)
        del temporary
        live.end_phase("temporary")
        kept.untyped_storage().resize_(0)
        live.end_phase("shrinking")
        live.end_phase("shrunk")
    del view
    peaks = live.read()
    before = peaks["memory/before_peak_allocated_bytes"]
    return [peaks[f"memory/{phase}_peak_allocated_bytes"] - before for phase in ("temporary", "shrunk")]


def widened_matmul():
    a, b = torch.randn(8, 300).bfloat16(), torch.randn(300, 8).bfloat16()
    exact = torch.addmm(a[:, :8].double(), a.double(), b.double(), alpha=2)
    torch_cpu.cpu_matmul_in_fp32()
    product = torch.addmm(a[:, :8], a, b, alpha=2)
    return [str(product.dtype), ((product - exact).abs() / exact.abs().max()).max().item()]


STATS = {
    "allocated_bytes.all.current": 550,
    "active_bytes.all.current": 1100,
    "reserved_bytes.all.current": 2000,
    "inactive_split_bytes.all.current": 500,
    "segment.all.current": 2,
    "allocation.all.current": 5,
    "num_alloc_retries": 3,
}


def cuda_peaks():
    """Three phases that peak at 5, 9 and 7, then a step that peaks at 3."""
    readings = [STATS | {"allocated_bytes.all.peak": n, "reserved_bytes.all.peak": 10 * n} for n in (5, 9, 7, 3)]
    with mock.patch.multiple(
        torch.cuda, memory_stats=mock.Mock(side_effect=readings), reset_peak_memory_stats=mock.Mock()
    ):
        probe = CudaMemoryMonitor()
        probe.end_phase("forward")
        probe.end_phase("backward")
        return [probe.read(), probe.read()]


def stale_compile_lock():
    stale = folder / "extensions" / "adam" / "lock"
    stale.parent.mkdir(parents=True)
    stale.touch()
    places = {"SHARDBENCH_CACHE": str(folder), "SHARDBENCH_SCRATCH": str(folder), "HOME": str(folder)}
    os.environ.update(places, TORCH_EXTENSIONS_DIR=str(folder / "extensions"))
    failing = mock.Mock(side_effect=RuntimeError("Error building\nadam.cu: error: no"))
    with mock.patch.object(adam_kernels, "obstacle", return_value=None):
        kept = adam_kernels.load_kernels("a", lambda: None) is None and stale.exists()
        with contextlib.suppress(KeyboardInterrupt):
            adam_kernels.load_kernels("a", mock.Mock(side_effect=KeyboardInterrupt))
        reasons = [adam_kernels.load_kernels("a", failing) for _ in range(2)]
    return [kept, stale.exists(), reasons, failing.call_count]


FAMILIES = ("gpt2-tiny", "t5-tiny")
answers = {
    "presets": presets(),
    "flops": {name: flops(name) for name in FAMILIES},
    "loss": {name: loss_on_padded_text(name) for name in FAMILIES},
    "weights": weights(),
    "saved_models": saved_models(),
    "refusals": {
        "encoder only": refusal(spec("bert", folder / "bert")),
        "unknown key": refusal(spec("llama", folder / "llama", model_config={"hiden_size": 8})),
        "other shape": refusal(spec("llama", folder / "llama", pretrained=True, model_config={"hidden_size": 8})),
        "impossible": refusal(spec("gpt2-tiny", model_config={"n_head": 7})),
    },
    "samples": same_samples_however_divided(),
    "live_bytes": live_bytes(),
    "derived": [derive(STATS | {"requested_bytes.all.current": 1000}), derive(STATS)],
    "oom": [is_device_oom(e) for e in (torch.cuda.OutOfMemoryError(), RuntimeError("shapes do not match"))],
    "cuda_peaks": cuda_peaks(),
    "compile_lock": stale_compile_lock(),
    "matmul": widened_matmul(),
}
print(json.dumps(answers))
