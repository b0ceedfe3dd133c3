"""Every key that a user may write, and the check that turns a written value into a typed one."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from shardbench.config import commands, named_values, old_names
from shardbench.config.cards import all_cards
from shardbench.config.quantities import parse_bytes, with_exponent
from shardbench.config.sources import Entry, Written
from shardbench.schema.common_settings import Fp8, Lora, Quirks
from shardbench.schema.declare import AUTO
from shardbench.schema.engines import ENGINES
from shardbench.schema.errors import BadInput, nearest
from shardbench.schema.model_sizes import check_size
from shardbench.schema.settings import MODEL_CONFIG, VARS, Settings, SlurmSettings, WandbSettings

_LARGEST = 10**12
PRICE = "price_per_gpu_hour"
_LISTS_OF_NAMES = ("lora.target_modules", "lora.modules_to_save")


@dataclass(frozen=True)
class Key:
    name: str
    type: Any
    default: Any
    doc: str
    sweeps: bool
    bounds: dict[str, Any]

    @property
    def choices(self) -> list[str]:
        return list(ENGINES) if self.name == "engine" else list(get_args(self.type))

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        usual: dict[Any, dict[str, Any]] = {float: {"allow_inf_nan": False}, int: {"le": _LARGEST}}
        bounded: Any = Annotated[self.type, Field(**usual.get(self.type, {}) | self.bounds)]
        return TypeAdapter(bounded)

    def parse(self, text: str) -> Any:
        if text.lower() == AUTO == self.default:
            return AUTO
        if self.choices:
            return _choose(self.name, text, self.choices + ([AUTO] if self.default == AUTO not in self.choices else []))
        if self.name in ("memory_limit", "host_memory"):
            return parse_bytes(self.name, text)
        value: Any = text
        if self.type is int and "e" in (number := with_exponent(text) if self.name == "train_tokens" else text).lower():
            with contextlib.suppress(ValueError):
                value = float(number)  # 5e8
        try:
            return self._adapter.validate_python(value)
        except ValidationError as error:
            if self.type is bool:
                return _choose(self.name, text, ["true", "false"])
            problem = error.errors()[0]["msg"].removeprefix("Input ").partition(", unable")[0].partition(", got")[0]
            raise BadInput(f"{self.name} cannot be '{text}': it {problem}.") from error


def _choose(key: str, text: str, choices: list[str]) -> str:
    for choice in choices:
        if choice.lower() == text.lower():
            return choice
    raise BadInput(f"{key} cannot be '{text}'. Did you mean '{nearest(text, choices)}'? Choices: {', '.join(choices)}.")


def _keys(declaration: type, prefix: str = "") -> Iterator[Key]:
    hints = get_type_hints(declaration)
    for each in fields(declaration):
        if about := each.metadata if "doc" in each.metadata else None:
            hint = hints[each.name]
            kind = get_args(hint)[0] if get_origin(hint) is Union else hint  # the other is `auto`
            yield Key(prefix + each.name, kind, each.default, about["doc"], about["sweeps"], about["bounds"])


_SECTIONS: dict[str, type] = {"": Settings, "quirks.": Quirks, "wandb.": WandbSettings, "slurm.": SlurmSettings}
_SECTIONS |= {"lora.": Lora, "fp8.": Fp8}
_SECTIONS |= {f"{name}.": engine.options for name, engine in ENGINES.items()}
KEYS = {key.name: key for prefix, declaration in _SECTIONS.items() for key in _keys(declaration, prefix)}


@dataclass(frozen=True)
class Checked:
    values: list[Any]
    where: str


def check(entries: Iterable[Entry]) -> dict[str, Checked]:
    checked: dict[str, Checked] = {}
    for entry in old_names.translate(list(entries), _as_bool):
        entry = commands.whole_commands(entry) if entry.key == "command" else entry
        entry = _one_list(entry) if entry.key in _LISTS_OF_NAMES else entry
        if (section := f"{entry.key}.") in (*_SECTIONS, MODEL_CONFIG, VARS) and entry.key not in KEYS:
            if all(written.text in ("", "~", "null") for written in entry.values):  # its keys are commented out
                continue
            example = next((name for name in KEYS if name.startswith(section)), f"{section}KEY")
            raise BadInput(f"{entry.where}: '{entry.key}' is a section, and takes keys such as {example}.")
        if entry.key in checked:
            raise BadInput(f"{entry.where}: '{entry.key}' is given twice. To sweep it, list its values in one place.")
        if entry.key not in KEYS and not entry.key.startswith((MODEL_CONFIG, VARS, f"{PRICE}.")):
            raise BadInput(f"{entry.where}: there is no setting '{entry.key}'. Did you mean '{_nearest_key(entry)}'?")
        if entry.key in KEYS and not KEYS[entry.key].sweeps and len(entry.values) > 1:
            raise BadInput(f"{entry.where}: {entry.key} takes one value, and cannot be swept.")
        checked[entry.key] = Checked([_value(entry, written) for written in entry.values], entry.where)
    return checked


def _one_list(entry: Entry) -> Entry:
    """Join plain module names into one list, as peft takes them. Values that are already lists are a sweep."""
    texts = [written.text for written in entry.values]
    if len(texts) == 1 or any("+" in text or text in ("", "all-linear", "none", AUTO) for text in texts):
        return entry
    return replace(entry, values=[Written("+".join(texts), entry.where)])


def _as_bool(key: str, written: Written) -> bool:
    try:
        return bool(Key(key, bool, None, "", True, {}).parse(written.text))
    except BadInput as error:
        raise BadInput(f"{written.where}: {error}") from error


def _nearest_key(entry: Entry) -> str:
    section, _, option = entry.key.rpartition(".")
    misplaced = [name for name in KEYS if name.rpartition(".")[2] == option]
    everything = [*KEYS, *old_names.OLD_NAMES, "cases", MODEL_CONFIG + (option if section else "KEY")]
    return nearest(entry.key, misplaced or everything)


def _value(entry: Entry, written: Written) -> Any:
    try:
        if not written.text:
            raise BadInput(f"{entry.key} has no value.")
        if entry.key == "command":
            return commands.parse_command(written.text)
        if not written.text.isprintable():
            raise BadInput(f"{entry.key} holds a line break or a control character.")
        if entry.key.startswith(VARS):
            return written.text
        if entry.key == f"{MODEL_CONFIG}n_positions":  # which stands for seq_len where that is not given
            return replace(KEYS["seq_len"], name=entry.key, default=None).parse(written.text)
        if entry.key.startswith(MODEL_CONFIG):
            check_size(entry.key, entry.key.removeprefix(MODEL_CONFIG), value := _untyped(written.text))
            return value
        if entry.key.startswith(f"{PRICE}."):
            if (card := entry.key.removeprefix(f"{PRICE}.")) not in all_cards():
                raise BadInput(f"there is no GPU model '{card}' to price. Did you mean '{nearest(card, all_cards())}'?")
            return replace(KEYS[PRICE], name=entry.key).parse(written.text)
        value = KEYS[entry.key].parse(written.text)
        resolve = named_values.RESOLVERS.get(entry.key)
        return resolve(value, entry.base) if resolve and value != AUTO else value
    except BadInput as error:
        raise BadInput(f"{written.where}: {error}") from error


def _untyped(text: str) -> Any:
    """Infer a value's type from its text, since a transformers config has no schema."""
    words = {"true": True, "yes": True, "false": False, "no": False, "null": None}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
