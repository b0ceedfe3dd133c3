"""The `fit`, `tune` and `plan` commands."""

from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer

from shardbench.cli.shared import Arguments, DryRun, Out, RunMode, Sbatch, Strict, Submit, Verbose, read_sweep
from shardbench.schema.errors import BadInput, nearest

Most = Annotated[int | None, typer.Option("--max", metavar="N", min=1, help="Try nothing larger.")]
_OUR_LOOP_ONLY = "tune chooses settings of our own loop, so it takes no command. Use fit, or sweep the command's vars."
Step = Annotated[int | None, typer.Option(metavar="N", min=1, help="Try only multiples of this.")]
_CONFIRM = "Steps that the answer must survive: 50, or 10 on the virtual GPU."
ConfirmSteps = Annotated[int | None, typer.Option(metavar="N", min=8, help=_CONFIRM)]


def _words(arguments: list[str] | None, **options: Any) -> list[str]:
    given = (f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None)
    return [*(arguments or []), *given]


def fit(
    arguments: Arguments = None,
    key: Annotated[str, typer.Option("--key", metavar="KEY", help="batch_size or seq_len.")] = "batch_size",
    step: Step = None,
    most: Most = None,
    confirm_steps: ConfirmSteps = None,
    out: Out = None,
    strict: Strict = False,
    dry_run: DryRun = False,
    sbatch: Sbatch = None,
    submit: Submit = False,
    verbose: Verbose = False,
) -> None:
    """Find each case's largest and fastest batch, and compare the engines."""
    _search("fit", arguments, key, (step, most, confirm_steps), RunMode(out, strict, dry_run, sbatch, submit, verbose))


def tune(
    key: Annotated[str, typer.Option("--key", metavar="KEY", help="loss_chunk_size or gemini.min_chunk_size_m.")],
    arguments: Arguments = None,
    step: Step = None,
    most: Most = None,
    confirm_steps: ConfirmSteps = None,
    out: Out = None,
    strict: Strict = False,
    dry_run: DryRun = False,
    sbatch: Sbatch = None,
    submit: Submit = False,
    verbose: Verbose = False,
) -> None:
    """Find each case's largest and fastest chunk size."""
    _search("tune", arguments, key, (step, most, confirm_steps), RunMode(out, strict, dry_run, sbatch, submit, verbose))


def _search(command: str, arguments: list[str] | None, key: str, limits: tuple[int | None, ...], mode: RunMode) -> None:
    from shardbench.app import fit as search
    from shardbench.app.dry_run import preview_search
    from shardbench.search.keys import KEYS_OF

    if key not in KEYS_OF[command]:
        other = next((name for name, keys in KEYS_OF.items() if key in keys), None)
        hint = f"`{other} --key {key}` does." if other else f"Did you mean '{nearest(key, KEYS_OF[command])}'?"
        raise BadInput(f"{command} searches {' or '.join(KEYS_OF[command])}, not '{key}'. {hint}")
    sweep = read_sweep(arguments)
    if command == "tune" and any(case.command for case in sweep.cases):
        raise BadInput(_OUR_LOOP_ONLY)
    options = search.FitOptions(key, *limits)
    words = _words(arguments, key=key, step=options.step, max=options.most, confirm_steps=options.confirm_steps)
    subjects = search.subjects_of(sweep, key)
    preview = partial(preview_search, subjects, subjects, asdict(options), mode.out, f"for a search of {key}")
    mode.start(command, words, sweep, preview, partial(search.fit, sweep, options))


def plan(
    arguments: Arguments = None,
    headroom: Annotated[
        str, typer.Option(metavar="PERCENT", help="The share of each GPU that must stay free.")
    ] = "10%",
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="A node's limit, as in 500GB.")] = None,
    most: Annotated[int | None, typer.Option("--max", metavar="N", min=1, help="The largest batch to try.")] = None,
    confirm_steps: ConfirmSteps = None,
    out: Out = None,
    strict: Strict = False,
    dry_run: DryRun = False,
    sbatch: Sbatch = None,
    submit: Submit = False,
    verbose: Verbose = False,
) -> None:
    """Choose the engine, sharding, splitting, checkpointing, offload and batch that train fastest.

    Any of those that you set is kept as it is, and a list narrows the choice. Lists of device and world_size are
    ranked by time, and with train_tokens and price_per_gpu_hour.CARD by cost. For example:

    \b
      shardbench plan model=gpt2-xl device=virtual:a100-40gb world_size=4
      shardbench plan device=virtual:rtx-4090 -- python sft.py --bf16

    For a command, it searches {batch_size}, {grad_accumulation} and any listed vars, or a Trainer's own arguments.
    """
    from shardbench.app import plan as search
    from shardbench.app import plan_command
    from shardbench.app.dry_run import preview_search
    from shardbench.config.quantities import parse_bytes, parse_percent
    from shardbench.config.sources import has_command
    from shardbench.search.space import SPACE

    host_bytes = None if host_memory is None else parse_bytes("--host-memory", host_memory)
    options = search.PlanOptions(parse_percent("--headroom", headroom), host_bytes, most, confirm_steps)
    sweep = read_sweep(arguments, default=None, defaults=[] if has_command(arguments or []) else SPACE)
    words = _words(arguments, headroom=headroom, host_memory=host_memory, max=most, confirm_steps=confirm_steps)
    if any(case.command for case in sweep.cases):
        asked, requested, run = plan_command.asked_of(sweep), sweep.cases, plan_command.plan_command
    else:
        asked, requested, run = search.asked_of(sweep, options), search.requested(sweep), search.plan
    preview = partial(preview_search, asked, requested, asdict(options), out, "to choose among")
    RunMode(out, strict, dry_run, sbatch, submit, verbose).start(
        "plan", words, sweep, preview, partial(run, sweep, options)
    )
