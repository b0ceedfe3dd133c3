"""Reads a YAML file and command-line overrides into entries that remember where they were written."""

import csv
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import yaml

from shardbench.config.text_files import encoding_of
from shardbench.schema.errors import BadInput, nearest
from shardbench.schema.paths import bundled

MAX_BYTES = 256 * 1024
MAX_DEPTH = 12
MAX_VALUES = 50_000  # after aliases are expanded
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NO_BREAK_SPACES = str.maketrans("\u00a0\u2007\u202f", "   ")  # as text pasted from a page or a chat has


@dataclass(frozen=True)
class Written:
    """A value as it was typed. Its key decides its type, so `env: 1.13` and `lr: 1e-3` both mean what they say."""

    text: str
    where: str


@dataclass(frozen=True)
class Entry:
    key: str
    values: list[Written]  # more than one is a sweep
    where: str
    base: Path  # what relative paths start from


@dataclass(frozen=True)
class ConfigFile:
    entries: list[Entry]
    cases: list[list[Entry]]  # the `cases:` list


def find_config(name: str, commands: Iterable[str] = ()) -> Path:
    """The user's own file, or else one of the ready configs."""
    path = next(filter(os.path.exists, [Path(name), bundled(name)]), None)  # Path.exists raises on too long a name
    if path is None:
        if name in commands:
            raise BadInput(f"{name} is a command, so it must come before the settings and options.")
        ready = (str(config.relative_to(bundled(""))) for config in bundled("cfg").rglob("*.yaml"))
        guess = nearest(name, [*commands, *ready])
        raise BadInput(f"'{name}' is not a command, a config file or a key=value setting. Did you mean '{guess}'?")
    return path


def has_command(overrides: list[str]) -> bool:
    """Whether the overrides give a user's command, which takes nothing from the default config."""
    return any(override.startswith("command=") for override in overrides)


def split_arguments(
    arguments: list[str], commands: Iterable[str] = (), default: str | None = "cfg/benchmark.yaml"
) -> tuple[Path | None, list[str]]:
    """The config file that the arguments name, or the default one, and their overrides."""
    configs = [argument for argument in arguments if "=" not in argument or argument.endswith((".yaml", ".yml"))]
    configs = [argument for argument in configs if not argument.startswith(("command=", "vars."))]
    if not configs:
        return bundled(default) if default and not has_command(arguments) else None, arguments
    path = find_config(configs[0], commands)
    if len(configs) > 1:
        raise BadInput(f"'{configs[1]}' is a second config file, or a setting that is not written as key=value.")
    return path, [argument for argument in arguments if argument not in configs]


def parse_override(argument: str) -> Entry:
    """Parse `key=value`. Commas make a sweep, and double quotes keep a comma inside a value."""
    key, _, text = argument.translate(_NO_BREAK_SPACES).partition("=")
    where = "command line" if key == "command" else f"command line, {argument}"
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    try:
        values = [value.strip() for value in next(csv.reader([text], skipinitialspace=True, strict=True))]
    except csv.Error as error:
        raise BadInput(f"{where}: {error}") from error
    return Entry(key.strip(), [Written(value, where) for value in values or [""]], where, Path.cwd())


def _check_size(path: Path, text: str) -> None:
    """Refuse a huge or deep document while parsing, since building its tree could overflow the stack."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, _LOADER)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise BadInput(f"{path} is nested more than {MAX_DEPTH} deep")
        if count > 2 * MAX_VALUES:
            raise BadInput(f"{path} holds more than {MAX_VALUES:,} values")


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise BadInput(f"{path}: it is over {MAX_BYTES // 1024} KiB, too large for a config")
        return raw.decode(encoding_of(raw))
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeError as error:
        raise BadInput(f"{path} is not text in one encoding. Save it as UTF-8.") from error


def _is_empty(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


def read_config(path: Path) -> ConfigFile:
    written = _read_text(path).translate(_NO_BREAK_SPACES)
    # YAML forbids tabs in indentation. At two columns each, a list entry's keys line up after its dash.
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(2), written).expandtabs(4)
    try:
        _check_size(path, text)
        documents = [root for root in yaml.compose_all(text, _LOADER) if not _is_empty(root)]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ". A tab is read as two spaces: try indenting with spaces" if "\t" in written else ""
        raise BadInput(f"{path}{line}: not valid YAML: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise BadInput(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from error
    if len(documents) > 1:
        where = f"{path}, line {documents[1].start_mark.line + 1}"
        raise BadInput(f"{where}: a second document follows '---'. List several cases under 'cases:'.")
    return _Walker(path).file(documents[0]) if documents else ConfigFile([], [])


class _Walker:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen = 0

    def _where(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._seen += 1
        if depth > MAX_DEPTH:
            raise BadInput(f"{self._where(node)}: nested more than {MAX_DEPTH} deep")
        if self._seen > MAX_VALUES:
            raise BadInput(f"{self._path} expands to more than {MAX_VALUES:,} values")

    def file(self, root: yaml.Node) -> ConfigFile:
        if not isinstance(root, yaml.MappingNode):
            raise BadInput(f"{self._where(root)}: a config is made of 'key: value' lines")
        listed = [(key, value) for key, value in root.value if key.value == "cases"]
        root.value = [pair for pair in root.value if pair[0].value != "cases"]
        if len(listed) > 1:
            raise BadInput(f"{self._where(listed[1][0])}: 'cases' is given twice")
        cases = []
        for key, value in listed:
            if _is_empty(value):
                continue
            if not isinstance(value, yaml.SequenceNode) or not value.value:
                raise BadInput(f"{self._where(key)}: 'cases' must be a list, with a '- key: value' entry for each")
            cases = [self._mapping(case, "", 1) for case in value.value]
        return ConfigFile(self._mapping(root, "", 0), cases)

    def _mapping(self, node: yaml.Node, prefix: str, depth: int) -> list[Entry]:
        self._count(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise BadInput(f"{self._where(node)}: expected 'key: value' here")
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key, value in node.value:
            if key.value == "<<":
                for parent in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    merged |= {entry.key: entry for entry in self._mapping(parent, prefix, depth + 1)}
                continue
            for entry in self._entries(key, value, prefix, depth):
                if entry.key in own:
                    raise BadInput(f"{entry.where}: '{entry.key}' is given twice (first at {own[entry.key].where})")
                own[entry.key] = entry
        return list((merged | own).values())

    def _entries(self, key: yaml.Node, value: yaml.Node, prefix: str, depth: int) -> list[Entry]:
        name = prefix + self._scalar(key, depth).text
        if isinstance(value, yaml.MappingNode):
            return self._mapping(value, f"{name}.", depth + 1)
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not items:
            raise BadInput(f"{self._where(key)}: '{name}' is an empty list, which would leave nothing to run")
        values = [self._scalar(item, depth) for item in items]
        return [Entry(name, values, self._where(key), self._path.absolute().parent)]

    def _scalar(self, node: yaml.Node, depth: int) -> Written:
        self._count(node, depth)
        if not isinstance(node, yaml.ScalarNode):
            raise BadInput(f"{self._where(node)}: expected a single value here")
        return Written(node.value.strip(), self._where(node))
