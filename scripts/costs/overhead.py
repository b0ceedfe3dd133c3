"""Compares shardbench's step time with that of a plain training loop: GPT-2 under FSDP, on one rank.

The two run in turns, and each side's fastest launch counts, because other programs can only slow a launch down.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shardbench.schema.presets import PRESETS
from shardbench.schema.spec import Spec

CASE = {"engine": "fsdp", "world_size": 1, "precision": "fp32", "activation_checkpointing": False, "threads": 1}
CASE |= {"repeats": 1, "warmup_steps": 5, "wandb.mode": "disabled"}


def plain_loop(spec: Path) -> float:
    """Train the case that `spec` describes with torch and transformers alone, and return the median step time."""
    import torch
    import torch.distributed as dist
    import transformers
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

    settings = Spec.read(spec).settings
    device, backend = (torch.device("cuda", 0), "nccl") if settings.device == "cuda" else (torch.device("cpu"), "gloo")
    torch.set_num_threads(settings.threads)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    plain = {"use_cache": False, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(
        **PRESETS[settings.model].config(), **plain, attn_implementation=settings.attention
    )
    gpt2 = transformers.GPT2LMHeadModel(config)
    by_block = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={type(gpt2.transformer.h[0])})
    model = FullyShardedDataParallel(gpt2, auto_wrap_policy=by_block, device_id=device, use_orig_params=True)
    optimizer, seconds = torch.optim.AdamW(model.parameters(), settings.lr, fused=True), []
    for tokens in torch.randint(3, 67, (settings.total_steps, 2, settings.batch_size, settings.seq_len)):
        began = time.perf_counter()
        inputs, labels = tokens.to(device)
        torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), labels.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[settings.warmup_steps :])


def both_step_times(case: dict[str, object], scratch: Path) -> tuple[float, float]:
    """Run the case with shardbench, and then with the plain loop in the same environment."""
    from rich.console import Console

    import shardbench
    from shardbench.envs.install import python_for
    from shardbench.envs.variables import link_package, worker_variables

    (ours,) = shardbench.run(None, case, scratch / "run", quiet=True).summary["cases"]
    if ours["status"] != "ok":
        sys.exit(f"The case did not train: {ours['reason']}")
    spec = scratch / "run" / "trials" / ours["id"] / "1" / "spec.json"
    settings = Spec.read(spec).settings
    python = python_for(settings.env, Console(stderr=True))
    link_package(scratch)
    variables = worker_variables(python, settings, scratch) | {"GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output([python, __file__, "--plain-loop", spec], env=variables, text=True)
    return ours["step_time_s"], float(printed.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2-tiny", help="a GPT-2 preset")
    parser.add_argument("--launches", type=int, default=7)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--plain-loop", type=Path, help=argparse.SUPPRESS)
    options, times = parser.parse_args(), []
    if options.plain_loop:
        print(plain_loop(options.plain_loop))
        return
    for _ in range(options.launches):
        with tempfile.TemporaryDirectory() as scratch:
            times.append(both_step_times(CASE | {"model": options.model, "steps": options.steps}, Path(scratch)))
        print("shardbench {:.4f} s, plain loop {:.4f} s".format(*times[-1]), flush=True)
    ours, plain = map(min, zip(*times, strict=True))
    print(f"Measured: shardbench's fastest launch takes {ours / plain - 1:+.1%} longer a step than the plain loop's.")


if __name__ == "__main__":
    main()
