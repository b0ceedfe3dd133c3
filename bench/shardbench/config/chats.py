"""Reads a column of conversations, in OpenAI's form or in ShareGPT's."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardbench.schema.errors import BadInput

Chat = list[dict[str, str]]  # each message's role and content
_WHOLE, _HALVES = ("messages", "conversations", "conversation"), ("prompt", "completion")  # the second are TRL's
_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")}  # ShareGPT's


def chat_columns(
    by_key: Mapping[str, str], first_rows: Sequence[Mapping[str, object]], asked: Sequence[str]
) -> tuple[str, ...]:
    """The columns that make up a conversation: the `asked` ones, or the usual ones. Empty for plain text."""

    def holds_messages(key: str) -> bool:
        cells = (row.get(by_key.get(key, "")) for row in first_rows)
        return any(isinstance(cell, list) and (asked or (cell and isinstance(cell[0], dict))) for cell in cells)

    for keys in [asked] if asked else [*([key] for key in _WHOLE), _HALVES]:
        if all(map(holds_messages, keys)):
            return tuple(by_key[key] for key in ("system", *keys) if key in by_key)
    return ()


def read_chat(value: Any, column: str, place: str) -> Chat:
    if isinstance(value, str) and column.strip().lower() == "system":
        value = [{"role": "system", "content": value}] if value else []
    try:
        if value is not None and not isinstance(value, list):
            raise BadInput("is not a list of messages")
        return [_message(message, number) for number, message in enumerate(value or [], 1)]
    except BadInput as error:
        raise BadInput(f"'{column}' in {place} {error}") from error


def _message(message: Any, number: int) -> dict[str, str]:
    """One message's role and content. Keys may be null, since Parquet gives every message the keys of all."""
    role = message.get("role") or message.get("from") if isinstance(message, dict) else None
    if not isinstance(role, str) or message.keys().isdisjoint(("content", "value", "tool_calls")):
        raise BadInput(f"has a message (number {number}) with neither 'role' and 'content' nor 'from' and 'value'")
    content = message.get("content") or message.get("value") or ""
    if isinstance(content, list):  # parts, of which a language model takes the text
        content = "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)
    if isinstance(content, dict):
        raise BadInput(f"has a message (number {number}) whose content is an object, and not text")
    return {"role": _ROLES.get(role, role), "content": str(content).encode(errors="replace").decode()}
