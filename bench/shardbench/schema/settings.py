"""All the settings of a case, with its engine's options, and those of a whole run."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, cast

from shardbench.schema.common_settings import CommonSettings, Fp8, Lora, Quirks
from shardbench.schema.declare import AUTO, Auto, Effect, Pending, chosen, of_the_run
from shardbench.schema.engines import ENGINES
from shardbench.schema.engines.base import EngineOptions
from shardbench.schema.facts import Stack
from shardbench.schema.model_facts import ModelFacts

MODEL_CONFIG, VARS = "model_config.", "vars."
SCRIPT = "script"
"""The model and the engine of a user's command, unless the command is told which to use."""
_Options = TypeVar("_Options", bound=EngineOptions)


@dataclass(frozen=True)
class Settings(CommonSettings[Pending]):
    """A case's resolved settings. As `Asked`, they may still hold `auto` wherever a field's type has `Pending`."""

    options: EngineOptions = field(default_factory=EngineOptions)

    def options_as(self, kind: type[_Options]) -> _Options:
        assert isinstance(self.options, kind)
        return self.options

    def with_lengths(self, model: ModelFacts) -> "Settings[Pending]":
        """Fill in `seq_len` and `target_len` where they were left to us."""
        seq_len = chosen(self.seq_len, min(512, model.max_positions or 512))
        return replace(self, seq_len=seq_len, target_len=chosen(self.target_len, seq_len))

    def flat(self) -> dict[str, Any]:
        """Every key as a user writes it, with dots for the nested ones."""
        values = dict(vars(self))
        values |= {MODEL_CONFIG + key: value for key, value in values.pop("model_config").items()}
        values |= {VARS + key: value for key, value in values.pop("vars").items()}
        values |= {f"quirks.{key}": value for key, value in vars(values.pop("quirks")).items()}
        lora, fp8, options = (vars(values.pop(section)) for section in ("lora", "fp8", "options"))
        values |= {f"fp8.{key}": value for key, value in fp8.items() if self.precision == "fp8"}
        values |= {f"lora.{key}": value for key, value in lora.items() if self.adapter == "lora"}
        return values | {f"{self.engine}.{key}": value for key, value in options.items()}

    @staticmethod
    def from_flat(values: dict[str, Any]) -> "Settings":
        """The inverse of `flat`. Other engines' options are left out."""

        def under(prefix: str) -> dict[str, Any]:
            return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}

        engine = values.get("engine", Settings.engine)
        return Settings(
            **{key: value for key, value in values.items() if "." not in key},
            model_config=under(MODEL_CONFIG),
            vars=under(VARS),
            quirks=Quirks(**under("quirks.")),
            lora=Lora(**under("lora.")) if values.get("adapter") == "lora" else Lora(),
            fp8=Fp8(**under("fp8.")) if values.get("precision") == "fp8" else Fp8(),
            options=EngineOptions() if engine == SCRIPT else ENGINES[engine].options(**under(f"{engine}.")),
        )


Asked = Settings[Auto]


@dataclass(frozen=True)
class Case:
    """Settings that have been resolved as far as `facts` and `stack` are known."""

    settings: Settings
    refusal: str | None = None  # why it is `unsupported`
    facts: ModelFacts | None = None
    stack: Stack | None = None


@functools.cache
def effect_of(key: str) -> Effect:
    """How a key affects the work. A key that does not say is taken to change it."""
    section, _, name = key.partition(".")
    if name and section in ("model_config", "vars"):
        return cast(Effect, Settings.__dataclass_fields__[section].metadata["each"])
    sections: dict[str, Any] = {"quirks": Quirks, "lora": Lora, "fp8": Fp8}
    owner = (sections.get(section) or ENGINES[section].options) if name else Settings
    return cast(Effect, owner.__dataclass_fields__[name or key].metadata.get("effect", Effect("as_set")))


@dataclass(frozen=True)
class WandbSettings:
    """The `wandb.*` keys. They belong to the run, not to a case."""

    mode: Literal["auto", "offline", "disabled"] = of_the_run(
        "auto", "`auto` logs online if you are logged in, and otherwise offline. `WANDB_MODE` is honoured."
    )
    project: str = of_the_run(AUTO, "The W&B project. `auto` is `WANDB_PROJECT`, or else `shardbench`.")
    entity: str = of_the_run(AUTO, "The W&B entity. `auto` is `WANDB_ENTITY`, or else your default entity.")
    timeout_s: float = of_the_run(60.0, "How long a run waits for W&B before it stops logging.", ge=1, le=86400)


@dataclass(frozen=True)
class SlurmSettings:
    """The `slurm.*` keys, for the file that `--sbatch` writes. `auto` leaves a choice to Slurm unless it says more."""

    partition: str = of_the_run(AUTO, "The Slurm partition.")
    account: str = of_the_run(AUTO, "The Slurm account.")
    time: str = of_the_run(AUTO, "The job's time limit, as in `2:00:00`.")
    memory: str = of_the_run(
        AUTO, "The memory to request on each node, such as `200G`. `auto` requests all of a whole node's memory."
    )
    gpus_per_node: int | Auto = of_the_run(
        AUTO, "The GPUs to request on each node. `auto` is derived from `world_size` and `nodes`.", ge=0
    )
    cpus_per_node: int | Auto = of_the_run(
        AUTO, "The CPUs to request on each node. `auto` requests whole nodes, shared with no other job.", ge=1
    )
