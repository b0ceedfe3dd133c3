"""Training tasks: how text becomes a model's inputs and labels, and how its loss is computed."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, cast

import torch
import transformers
from torch import nn

from shardbench.schema.settings import Settings
from shardbench.worker.dtypes import DTYPES
from shardbench.worker.loop.loss import IGNORED, SlicedHead, summed_loss
from shardbench.worker.loop.packing import row_masks
from shardbench.worker.loop.tokens import Bytes, Chat

Inputs = dict[str, torch.Tensor]
Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Sample:
    source: list[int]
    target: list[int]  # empty for a causal model


@dataclass(frozen=True)
class PackedSample(Sample):
    row_lengths: list[int]  # of the rows, or pieces of rows, that `source` joins


def whole_text(source: str | Chat, target: str | None, tokenizer: Bytes) -> list[int]:
    if isinstance(source, str):
        return tokenizer.encode(f"{source} {target}" if target else source)
    return tokenizer.encode_chat(source)


@functools.cache
def _compiled(loss: Loss) -> Loss:
    return torch.compile(loss)


def _padded(rows: Iterable[list[int]], length: int, filler: int) -> torch.Tensor:
    return torch.tensor([row + [filler] * (length - len(row)) for row in rows])


class Task(ABC):
    model_classes: Any  # transformers' mapping from a config's class to the model's

    def __init__(self, settings: Settings, config: Any) -> None:
        self._settings, self.vocabulary = settings, config.vocab_size
        self._config, self.width = config, config.hidden_size
        own = getattr(config, "decoder_vocab_size", None) or getattr(config, "tgt_vocab_size", None)
        self.classes = min(own or self.vocabulary, self.vocabulary)  # the logits of a position, at least
        self._pad = getattr(config, "pad_token_id", None) or 0
        start = getattr(config, "decoder_start_token_id", None)
        self._start = self._pad if start is None else start
        self.sliced_head: SlicedHead | None = None
        self._held: Any = None

    @property
    @abstractmethod
    def lengths(self) -> tuple[int, int]:
        """The positions of a sample's source and of its target."""

    @abstractmethod
    def sample(self, source: str | Chat, target: str | None, tokenizer: Bytes) -> Sample: ...

    @abstractmethod
    def predicted_tokens(self, sample: Sample) -> int: ...

    @abstractmethod
    def collate(self, samples: list[Sample]) -> Inputs:
        """The model's inputs, and "labels"."""

    @abstractmethod
    def logits(self, model: Callable[[Inputs], Any], inputs: Inputs) -> torch.Tensor:
        """The logits. Unless a quirk holds it, nothing else of the model's output outlives this call."""

    def loss(
        self, model: Callable[[Inputs], Any], inputs: Inputs, labels: torch.Tensor, of_logits: Loss = summed_loss
    ) -> torch.Tensor:
        """The loss, summed over the predicted tokens."""
        if self.sliced_head:
            return self.sliced_head.loss(lambda: self.logits(model, inputs), labels)
        logits = self.logits(model, inputs)
        quirks = self._settings.quirks
        if quirks.fp16_loss:
            return self._sixteen_bit_loss(logits, labels)
        if quirks.shift_logits:
            whole = logits.float()
            return of_logits(whole[:, :-1].contiguous(), labels[:, :-1].contiguous())
        loss = _compiled(of_logits) if quirks.compile_loss else of_logits
        if quirks.upcast_in_pieces:
            return torch.stack(list(map(loss, logits.chunk(8, 1), labels.chunk(8, 1)))).sum()
        return loss(logits, labels)

    def _sixteen_bit_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        mean = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED)
        return mean.float() * (labels != IGNORED).sum()

    def end_step(self) -> None:
        if not self._settings.quirks.hold_output:
            self._held = None


class CausalLm(Task):
    model_classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING

    @property
    def lengths(self) -> tuple[int, int]:
        return self._settings.seq_len, 0

    def sample(self, source: str | Chat, target: str | None, tokenizer: Bytes) -> Sample:
        return Sample(whole_text(source, target, tokenizer)[: self._settings.seq_len], [])

    def predicted_tokens(self, sample: Sample) -> int:
        return len(sample.source) - 1

    def collate(self, samples: list[Sample]) -> Inputs:
        """Pad after the text, where causal attention cannot see it, so that no mask is needed."""
        length = self._settings.seq_len
        labels = _padded((sample.source[1:] for sample in samples), length, IGNORED)
        return {"input_ids": _padded((sample.source for sample in samples), length, self._pad), "labels": labels}

    def logits(self, model: Callable[[Inputs], Any], inputs: Inputs) -> torch.Tensor:
        quirks = self._settings.quirks
        if quirks.attention_mask:
            inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        output = model(inputs)
        self._held = output.logits if quirks.hold_output or quirks.hold_logits else None
        return cast(torch.Tensor, output.logits)

    def _sixteen_bit_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The 2023 study shifted the logits by copying them."""
        return super()._sixteen_bit_loss(logits[:, :-1].contiguous(), labels[:, :-1].contiguous())


class PackedCausalLm(CausalLm):
    """Trains on each row of a sample as if it were a sample of its own. A synthetic sample is one row."""

    @staticmethod
    def _row_lengths(sample: Sample) -> list[int]:
        return sample.row_lengths if isinstance(sample, PackedSample) else [len(sample.source)]

    def predicted_tokens(self, sample: Sample) -> int:
        return len(sample.source) - len(self._row_lengths(sample))

    def collate(self, samples: list[Sample]) -> Inputs:
        inputs = super().collate(samples)
        rows = ([place for length in self._row_lengths(sample) for place in range(length)] for sample in samples)
        positions = _padded(rows, self._settings.seq_len, 0)
        inputs["labels"][:, :-1].masked_fill_(positions[:, 1:] == 0, IGNORED)  # no row predicts the next one's start
        return inputs | {"position_ids": positions}

    def logits(self, model: Callable[[Inputs], Any], inputs: Inputs) -> torch.Tensor:
        mask = row_masks(self._config, inputs["position_ids"], DTYPES[self._settings.working_type])
        return super().logits(model, inputs | {"attention_mask": mask})


class SequenceToSequence(Task):
    model_classes = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING

    @property
    def lengths(self) -> tuple[int, int]:
        return self._settings.seq_len, self._settings.target_len

    def sample(self, source: str | Chat, target: str | None, tokenizer: Bytes) -> Sample:
        """A text with no target is split at its middle. A conversation's target is its last message."""
        if not isinstance(source, str):
            *before, last = source
            source, target = "\n".join(f"{each['role']}: {each['content']}" for each in before), last["content"]
        encode = tokenizer.encode
        (seq_len, target_len), tokens = self.lengths, encode(source)
        middle = min(len(tokens) // 2, seq_len)
        read, wanted = (tokens[:middle], tokens[middle:]) if target is None else (tokens, encode(target))
        return Sample(read[:seq_len], wanted[:target_len] if read else [])

    def predicted_tokens(self, sample: Sample) -> int:
        return len(sample.target)

    def collate(self, samples: list[Sample]) -> Inputs:
        seq_len, target_len = self.lengths
        return {
            "input_ids": _padded((s.source for s in samples), seq_len, self._pad),
            "attention_mask": _padded(([1] * len(s.source) for s in samples), seq_len, 0),
            "decoder_input_ids": _padded(([self._start, *s.target[:-1]] for s in samples), target_len, self._pad),
            "labels": _padded((s.target for s in samples), target_len, IGNORED),
        }

    def logits(self, model: Callable[[Inputs], Any], inputs: Inputs) -> torch.Tensor:
        quirks, output = self._settings.quirks, model(inputs)
        self._held = output if quirks.hold_output else output.logits if quirks.hold_logits else None  # cache and all
        return cast(torch.Tensor, output.logits)


def task_for(settings: Settings, config: Any) -> Task:
    causal = PackedCausalLm if settings.packing else CausalLm
    kind = SequenceToSequence if config.is_encoder_decoder else causal
    # BERT and its kin have a causal head, but would see the tokens that they must predict.
    sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in kind.model_classes or (kind is causal and sees_ahead):
        raise LookupError(f"a {config.model_type} model is neither a causal nor an encoder-decoder language model")
    return kind(settings, config)
