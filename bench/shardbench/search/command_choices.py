"""The ways to run a user's command that a plan chooses among, and the words of each."""

import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from shardbench.schema import commands, naming
from shardbench.schema.records import Effective, TrainerFacts, trains_most_parameters
from shardbench.schema.results import OkTrial, TrialResult
from shardbench.schema.settings import Settings
from shardbench.search.bounds import Bounds

BATCH, ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
CHECKPOINTING, EVALUATION_BATCH = "gradient_checkpointing", "per_device_eval_batch_size"
_FULL_SIZE_ADAM = re.compile(r"adamw_(hf|torch|torch_fused|apex_fused)")


def _what_is_learned(seen: Effective) -> dict[str, str | None]:
    """The choices that decide what a run learns, or None if unknown. A key is the sentence for a difference."""
    share = {True: "most", False: "a few", None: None}[trains_most_parameters(seen)]
    return {
        "the optimizer is {}, and not {}": seen.get("optimizer_class"),
        "{} of the parameters are trained, and not {}": share,
        "the weights are kept in {}, and not in {}": seen.get("master_dtype"),
    }


def with_flags(command: str, flags: dict[str, str]) -> str:
    """The command with these `--name value` at its end, in place of any that it had."""
    kept, words = list[str](), shlex.split(command)
    while words:
        name, has_value, _ = (word := words.pop(0)).partition("=")
        if not (name.startswith("--") and name[2:].replace("-", "_") in flags):
            kept.append(word)
        elif not has_value and words and not words[0].startswith("--"):
            words.pop(0)
    return shlex.join([*kept, *(word for name, value in flags.items() for word in (f"--{name}", value))])


@dataclass(eq=False)
class CommandChoice:
    """One case of the sweep, with or without checkpointing, whose batch is still to be found."""

    case: Settings
    variant: dict[str, str]
    batches: list[int]
    samples_per_rank: int | None  # in a step. None where the global batch is not held
    trainer: TrainerFacts | None = None  # where the plan sets a Trainer's arguments itself
    as_given: Effective = field(default_factory=Effective)  # what the command did with the first of each variable
    arguments: dict[str, str] = field(default_factory=dict)  # those beside its batch
    finished: dict[int, OkTrial] = field(default_factory=dict)  # the probes that fit, by batch
    failure: TrialResult | None = None

    def __post_init__(self) -> None:
        self.bounds = Bounds(len(self.batches), start=1)
        self.label = naming.label(self.case, self.variant | self.arguments)

    @property
    def is_checkpointed(self) -> bool:
        as_given = bool(self.trainer and self.trainer["gradient_checkpointing"])
        return self.arguments.get(CHECKPOINTING, str(as_given).lower()) == "true"

    @property
    def changes_learning(self) -> str | None:
        probe = next(iter(self.finished.values()), None)
        before, now = self.as_given.copy(), probe.effective.copy() if probe else Effective()
        if self.trainer and "optim" in self.arguments:  # by the names that the user would write
            before["optimizer_class"], now["optimizer_class"] = self.trainer["optim"], self.arguments["optim"]
        pairs = zip(_what_is_learned(before).items(), _what_is_learned(now).values(), strict=True)
        return "; ".join(words.format(new, old) for (words, old), new in pairs if old and new and old != new) or None

    @property
    def takes_flags(self) -> bool:
        """Whether words at the command's end reach the script's parser, as they may not through a shell."""
        through_a_shell = any(re.fullmatch(r"(.*/)?(ba|z)?sh|.*\.sh", word) for word in shlex.split(self.case.command))
        return bool(self.trainer and self.trainer["from_the_command_line"]) and not through_a_shell

    def label_at(self, batch: int) -> str:
        has_a_batch = self.trainer or "batch_size" in commands.keys_used(self.case.flat())
        return f"{self.label} batch_size={batch}" if has_a_batch else self.label

    def accumulation(self, batch: int) -> int:
        return self.samples_per_rank // batch if self.samples_per_rank else self.case.grad_accumulation

    def training_arguments(self, batch: int) -> dict[str, str]:
        sizes = {BATCH: str(batch), ACCUMULATION: str(self.accumulation(batch))}
        return sizes | self.arguments if self.trainer else {}

    def at(self, batch: int) -> Settings:
        if not (arguments := self.training_arguments(batch)):
            return replace(self.case, batch_size=batch, grad_accumulation=self.accumulation(batch))
        if self.takes_flags:
            return replace(self.case, batch_size=batch, command=with_flags(self.case.command, arguments))
        given = [self.case.training_arguments, *map(":".join, arguments.items())]
        return replace(self.case, batch_size=batch, training_arguments="+".join(filter(None, given)))

    def words(self, batch: int) -> list[str]:
        return commands.words(self.at(batch).flat())

    @property
    def best(self) -> tuple[int, OkTrial] | None:
        """The fastest batch that is not known to be too big, with its probe."""
        limit = [*self.batches, math.inf][self.bounds.too_big - 1]
        fitting = [] if self.failure else [pair for pair in self.finished.items() if pair[0] < limit]
        return max(fitting, key=lambda pair: pair[1].tokens_per_s, default=None)


def with_and_without_checkpointing(choice: CommandChoice) -> Iterator[CommandChoice]:
    """The one that needs less memory comes first."""
    if not choice.trainer:
        yield choice
        return
    for wanted in (True, False):
        changed = {CHECKPOINTING: str(wanted).lower()} if wanted != choice.trainer["gradient_checkpointing"] else {}
        yield replace(choice, arguments=choice.arguments | changed, finished={})


def with_smaller_optimizers(choice: CommandChoice) -> Iterator[CommandChoice]:
    """The nearest to AdamW comes first."""
    if choice.trainer and _FULL_SIZE_ADAM.fullmatch(choice.trainer["optim"]):
        for name in ["adamw_bnb_8bit"] * choice.trainer["has_bitsandbytes"] + ["adafactor"]:
            yield replace(choice, arguments={"optim": name}, finished={})
