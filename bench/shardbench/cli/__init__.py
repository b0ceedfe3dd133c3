"""The command line. Each command imports what it needs, so that help and mistakes are answered at once."""

import re
import signal
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from shardbench.cli.accuracy import calibrate, selfcheck, validate
from shardbench.cli.env import doctor, env_app
from shardbench.cli.results import compare, publish, report
from shardbench.cli.search import fit, plan, tune
from shardbench.cli.shared import Arguments, DryRun, Out, RunMode, Sbatch, Strict, Submit, Verbose, read_sweep
from shardbench.report.console import make_console
from shardbench.schema import __version__
from shardbench.schema.errors import BadInput, SetupFailed
from shardbench.schema.paths import bundled

if TYPE_CHECKING:
    from shardbench.app.run import Destination, FinishedRun

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
_HELP = {"help_option_names": ["-h", "--help"]}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"shardbench {__version__}")
        raise typer.Exit


@app.callback(context_settings=_HELP)
def shardbench(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Fair benchmarks of sharded training engines. With no command it runs `run`, as in:

    \b
      shardbench model=gpt2-medium engine=fsdp,gemini batch_size=8,16
      shardbench device=virtual:h100-80gb -- torchrun --nproc-per-node 8 train.py
    """


@app.command()
def run(
    arguments: Arguments = None,
    out: Out = None,
    sbatch: Sbatch = None,
    submit: Submit = False,
    verbose: Verbose = False,
    dry_run: DryRun = False,
    strict: Strict = False,
    headroom: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Exit with 1 if a case leaves less of its GPU free.")
    ] = None,
) -> None:
    """Run a sweep and print the comparison.

    CONFIG defaults to cfg/benchmark.yaml, and each key=value overrides it. Commas sweep a key. docs/settings.md lists
    the keys. What follows `--` is your own training command, which runs in place of our loop: see docs/commands.md.

    Exit status: 0 when every case gave an answer, 1 when one crashed, hung or diverged, 2 for bad input.
    """
    from shardbench.config.sweep import load_sweep

    sweep = read_sweep(arguments, _commands())
    from shardbench.app.dry_run import preview

    if not arguments:  # a run that names a config or a setting does just what it names
        sweep = replace(sweep, cases_if_no_gpu=load_sweep(bundled("cfg/predicted.yaml"), []).cases)

    def start(to: "Destination") -> "FinishedRun":
        from shardbench.app.run import run_sweep

        return run_sweep(sweep, to)

    RunMode(out, strict, dry_run, sbatch, submit, verbose, headroom).start(
        "run", arguments or [], sweep, lambda: preview(sweep, out), start
    )


app.add_typer(env_app, name="env")
for _command in (fit, tune, plan, report, compare, publish, doctor, validate):
    app.command()(_command)
for _standalone in (calibrate, selfcheck):  # which read their own arguments, since they must start without typer
    _passed_on = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(context_settings=_passed_on, add_help_option=False)(_standalone)


@app.command(hidden=True)
def node(number: int) -> None:
    """Serve one node of a run under Slurm."""
    from shardbench.launch.node import serve

    console = make_console(stderr=True)
    console.quiet = number > 0  # the others would say the same
    serve(number, console)


def _commands() -> list[str]:
    return ["env", *(command.callback.__name__ for command in app.registered_commands if command.callback)]


def _with_command(arguments: list[str]) -> list[str]:
    from shardbench.config.commands import as_override

    place = arguments.index("--")
    own, rest = arguments[:place], arguments[place + 1 :]
    # A lone `--` before a config or lower-case settings only ends the options.
    if rest and all(re.fullmatch(r"[a-z][\w.-]*=.*|.*\.ya?ml", word) for word in rest):
        return arguments
    return [*own, as_override(rest)]


def _interrupt(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] not in (*_commands(), "--version", *_HELP["help_option_names"]):
        arguments.insert(0, "run")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, _interrupt)
    try:
        if "--" in arguments and arguments[0] in ("run", "fit", "tune", "plan"):
            arguments = _with_command(arguments)
        app(arguments, prog_name="shardbench")
    except (BadInput, SetupFailed) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
