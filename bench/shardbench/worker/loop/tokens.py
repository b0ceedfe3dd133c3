"""Text and conversations as tokens: a tokenizer's, or bytes."""

from typing import Any

import transformers

from shardbench.schema.errors import BadInput
from shardbench.schema.spec import Spec

FIRST_TOKEN = 3  # the ids below are padding and markers in most vocabularies
Chat = list[dict[str, str]]


class Bytes:
    end = 2

    def encode(self, text: str) -> list[int]:
        return [FIRST_TOKEN + byte for byte in text.encode()]

    def encode_chat(self, chat: Chat) -> list[int]:
        return self.encode("\n".join(f"{message['role']}: {message['content']}" for message in chat))


class Tokenizer(Bytes):
    def __init__(self, folder: str, name: str) -> None:
        try:
            self._own: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError, TypeError) as error:
            raise BadInput(f"no usable tokenizer in {folder}. Name one with tokenizer=, such as bytes.") from error
        self._name, self.end = name, Bytes.end if self._own.eos_token_id is None else self._own.eos_token_id

    def encode(self, text: str) -> list[int]:
        return list(self._own(text, verbose=False)["input_ids"])

    def encode_chat(self, chat: Chat) -> list[int]:
        if not getattr(self._own, "chat_template", None):
            ways = "Name an instruction-tuned model's with tokenizer=, or use tokenizer=bytes"
            raise BadInput(f"the data holds conversations, and {self._name} has no chat template here. {ways}.")
        try:
            text = self._own.apply_chat_template(chat, tokenize=False)
        except Exception as error:  # a template may raise anything, as for roles that do not alternate
            raise BadInput(f"{self._name}'s chat template refuses '{chat[0]['content'][:40]}': {error}") from error
        return list(self._own(text, add_special_tokens=False, verbose=False)["input_ids"])  # the template has its own


def tokenizer_for(spec: Spec) -> Bytes:
    return Tokenizer(spec.tokenizer_dir, spec.settings.tokenizer) if spec.tokenizer_dir else Bytes()
