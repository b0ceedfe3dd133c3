"""Numbered samples of tokens. A sample depends on the seed and its number alone."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from shardbench.schema.errors import BadInput
from shardbench.schema.json_files import read_json
from shardbench.schema.spec import WINDOW, Spec
from shardbench.worker.loop.tasks import PackedCausalLm, PackedSample, Sample, Task, whole_text
from shardbench.worker.loop.tokens import FIRST_TOKEN, Bytes, tokenizer_for

Samples = Callable[[int], Sample]


def make_samples(spec: Spec, task: Task) -> Samples:
    return _TextSamples(spec, task, Path(spec.data_file)) if spec.data_file else _SyntheticSamples(spec, task)


def _random_words(count: int, *seed: int) -> Any:
    """PCG64's raw bits: unlike its distributions, NumPy keeps them the same from version to version."""
    return np.random.PCG64(list(seed)).random_raw(count)


class _SyntheticSamples:
    """A walk round a ring of 64 tokens, one or two places at a time.

    A model first learns which tokens occur and then which follow which, so its loss falls from the first step.
    """

    def __init__(self, spec: Spec, task: Task) -> None:
        self._seed, self._source_len, self._length = spec.settings.seed, task.lengths[0], sum(task.lengths)
        self._ring = min(64, task.vocabulary - FIRST_TOKEN)
        if self._ring < 2:
            raise BadInput(f"a vocabulary of {task.vocabulary} tokens is too small for synthetic data")

    def __call__(self, number: int) -> Sample:
        words = (_random_words(self._length, self._seed, number) >> np.uint64(32)).astype(np.int64)
        tokens = (FIRST_TOKEN + (words[0] + np.cumsum(1 + words % 2)) % self._ring).tolist()
        return Sample(tokens[: self._source_len], tokens[self._source_len :])


class _TextSamples:
    """The user's rows, all tokenised before training, and gone through again if the run outlasts them."""

    def __init__(self, spec: Spec, task: Task, rows: Path) -> None:
        self._settings = settings = spec.settings
        tokenizer, texts = tokenizer_for(spec), read_json(rows)
        each = (task.sample(source, target, tokenizer) for source, target in texts)
        samples = self._packed(texts, tokenizer) if isinstance(task, PackedCausalLm) else each
        self._samples = [sample for sample in samples if task.predicted_tokens(sample) > 0]
        if not self._samples:
            raise BadInput(f"{settings.data}: no row is long enough to train on")
        highest = max(max(sample.source + sample.target) for sample in self._samples)
        if highest >= task.vocabulary:
            raise BadInput(f"the tokenizer gives token {highest}, but {settings.model} has only {task.vocabulary}")

    def _packed(self, rows: list[Any], tokenizer: Bytes) -> list[Sample]:
        """Shuffle each window of rows and join them with end markers. A sample may begin or end inside a row."""
        tokens, row_of_token, length = list[int](), list[int](), self._settings.seq_len
        for start in range(0, len(rows), WINDOW):
            order = np.argsort(
                _random_words(len(rows[start : start + WINDOW]), self._settings.seed, start), kind="stable"
            )
            for number in (start + int(place) for place in order):
                source, target = rows[number]
                tokens += whole_text(source, target, tokenizer)
                tokens += [tokenizer.end] * (tokens[-1:] != [tokenizer.end])
                row_of_token += [number] * (len(tokens) - len(row_of_token))
        cuts = (slice(start, start + length) for start in range(0, max(1, len(tokens) - length + 1), length))
        return [PackedSample(tokens[cut], [], list(Counter(row_of_token[cut]).values())) for cut in cuts]

    def __call__(self, number: int) -> Sample:
        epoch, position = divmod(number, len(self._samples))
        if self._settings.packing:  # whose rows are shuffled already
            return self._samples[position]
        start = position - position % WINDOW
        size = min(WINDOW, len(self._samples) - start)
        order = np.argsort(_random_words(size, self._settings.seed, epoch, start), kind="stable")
        return self._samples[start + int(order[position - start])]
