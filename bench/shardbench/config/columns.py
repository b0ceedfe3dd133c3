"""Chooses the input and target columns of a data file."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardbench.config.chats import Chat, chat_columns
from shardbench.schema.declare import AUTO
from shardbench.schema.errors import BadInput, nearest
from shardbench.schema.settings import Settings

_INPUTS = ("instruction", "input", "source", "prompt", "text")
_TARGETS = ("target", "output", "completion", "response")
_OTHER_TEXTS = ("question", "query", "content", "document", "article", "body", "sentence")
_AFTER_INSTRUCTION = ("input", "context", "source")  # Alpaca's and Dolly's layouts, and an editing task's


class Row(NamedTuple):
    source: str | Chat
    target: str | None


class Columns(NamedTuple):
    inputs: tuple[str, ...]
    target: str | None
    holds_chats: bool = False
    left_out: tuple[str, ...] = ()  # that a trainer would have put in the text

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.inputs, self.target) if self.target else self.inputs

    def row(self, cells: Mapping[str, str]) -> Row:
        parts = (_clean(cells[name]) for name in self.inputs)
        return Row("\n\n".join(filter(None, parts)), _clean(cells[self.target]) if self.target else None)

    def __str__(self) -> str:
        inputs = " + ".join(f"'{name.strip()}'" for name in self.inputs)
        if self.holds_chats:
            return f"conversations from {inputs}"
        target = f"target from '{self.target.strip()}'" if self.target else "no target column"
        return f"input from {inputs} and {target}" + (f", and not {_either(self.left_out)}" if self.left_out else "")


def _clean(text: str) -> str:
    """Normalise a cell's text, and replace lone surrogates, which JSON allows and no tokenizer takes."""
    return text.replace("\r\n", "\n").strip().encode(errors="replace").decode()


def key_of(name: str) -> str:
    return name.strip().lower()


def header_keys(settings: Settings) -> tuple[set[str], set[str]]:
    """The column names that identify a header line: those of an input, and those of a target."""
    source, target = settings.input_column, settings.target_column
    sources = _INPUTS if source == AUTO else [source, *source.split("+")]
    return set(map(key_of, sources)), set(_TARGETS) if target == AUTO else {key_of(target)}


def choose_columns(names: Iterable[str], first_rows: Sequence[Mapping[str, object]], settings: Settings) -> Columns:
    names = list(names)
    by_key = {key_of(name): name for name in names if name.strip()}
    if not by_key:
        raise BadInput("the first row names no columns")

    def named(setting: str, asked: str) -> str:
        if key_of(asked) not in by_key:
            raise BadInput(f"no column '{asked}' for {setting}. Did you mean '{nearest(asked, by_key.values())}'?")
        if sum(key_of(name) == key_of(asked) for name in names) > 1:
            raise BadInput(f"two columns are named '{asked}'")
        return by_key[key_of(asked)]

    source, target = settings.input_column, settings.target_column
    texts = {key for key, name in by_key.items() if any(isinstance(row.get(name), str) for row in first_rows)}
    has_plain_text = "text" in texts or not (texts.isdisjoint(_INPUTS) or texts.isdisjoint((*_TARGETS, key_of(target))))
    chats = chat_columns(by_key, first_rows, [] if source == AUTO else list(map(key_of, source.split("+"))))
    if chats and not (source == AUTO and has_plain_text):
        if target not in (AUTO, "none"):
            raise BadInput(f"'{chats[-1]}' holds whole conversations, so there is no target_column")
        return Columns(chats, None, holds_chats=True)
    if source == AUTO:
        free = [key for key in by_key if key != key_of(target)]
        if "source" in free and _is_label(by_key["source"], first_rows):
            free.remove("source")
        inputs = _usual_inputs(free, list(by_key), target)
    else:
        inputs = [source] if key_of(source) in by_key else source.split("+")
    if target == AUTO:
        targets = (key for key in _TARGETS if key in by_key and key not in map(key_of, inputs))
        target = next((key for key in targets if not _is_stray(by_key[key], first_rows)), "none")
    chosen = tuple(named("input_column", name) for name in inputs)
    left_out = tuple(by_key[key] for key in ("system", "history") if key in by_key and by_key[key] not in chosen)
    return Columns(chosen, None if target == "none" else named("target_column", target), left_out=left_out)


def _is_label(name: str, rows: Sequence[Mapping[str, object]]) -> bool:
    """Whether a column has so few distinct values that it must be a label, such as where each row is from."""
    return 0 < 3 * len({str(row.get(name)) for row in rows}) <= len(set(map(str, rows)))


def _is_stray(name: str, rows: Sequence[Mapping[str, object]]) -> bool:
    return 4 * sum(name in row for row in rows) < len(rows)


def _usual_inputs(free: list[str], keys: list[str], asked_target: str) -> list[str]:
    found = [key for key in _INPUTS if key in free]
    has_target = asked_target not in (AUTO, "none") or not set(_TARGETS).isdisjoint(keys)
    if found == ["source"]:
        if not set(_OTHER_TEXTS).isdisjoint(free) or (not has_target and set(free) - {"id", "source"}):
            found = []
    elif "source" in found and ("target" not in keys or "input" in found):
        found.remove("source")  # it says where the row came from
    if "text" in found and has_target and not {"input", "prompt", "instruction"}.isdisjoint(found):
        found.remove("text")  # it is the other columns, written out in a template
    if "instruction" in found and set(found[1:]) <= set(_AFTER_INSTRUCTION):
        return ["instruction", *(key for key in _AFTER_INSTRUCTION if key in free and key in (*found, "context"))]
    if len(found) > 1:
        ways = f"Choose with input_column={' or '.join(found)}, or join them with input_column={'+'.join(found)}"
        raise BadInput(f"the input could be {_either(found)}. {ways}.")
    if not found:
        problem = f"no column is named {_either(_INPUTS)}"
        if "source" in keys:
            problem = "'source' may only say where a row is from"
        raise BadInput(f"{problem}. Choose with input_column= and target_column= among: {', '.join(keys)[:300]}")
    return found


def _either(names: Iterable[str]) -> str:
    return " or ".join(f"'{name}'" for name in names)
