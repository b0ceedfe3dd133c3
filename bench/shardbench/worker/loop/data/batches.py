"""One rank's share of a step's samples, as padded tensors."""

import hashlib
from dataclasses import dataclass

import torch

from shardbench.schema.spec import Spec
from shardbench.worker.loop.data.samples import make_samples
from shardbench.worker.loop.lower_bounds import check_step_fits
from shardbench.worker.loop.tasks import Task


@dataclass(frozen=True)
class StepData:
    micro_batches: list[dict[str, torch.Tensor]]  # model inputs and "labels", one for each
    tokens: int  # this rank's real tokens, source and target
    positions: int  # the same with padding
    loss_tokens: int  # predicted tokens of all ranks together


class Batches:
    """Step n holds the same samples however they are divided among ranks and micro-batches."""

    def __init__(self, spec: Spec, task: Task, rank: int) -> None:
        check_step_fits(spec.settings, task)
        self._settings, self._task, self._samples = spec.settings, task, make_samples(spec, task)
        self._synthetic = spec.data_file is None
        self._group = spec.settings.layout.data_rank(rank)

    def step(self, step: int) -> StepData:
        settings, task = self._settings, self._task
        numbers = range(step * settings.samples_per_step, (step + 1) * settings.samples_per_step)
        share = settings.batch_size * settings.grad_accumulation
        own = [self._samples(number) for number in numbers[self._group * share : (self._group + 1) * share]]
        # Each rank counts the whole step's tokens for itself, which spares a collective inside the clock.
        if self._synthetic:
            loss_tokens = len(numbers) * task.predicted_tokens(own[0])
        else:
            loss_tokens = sum(task.predicted_tokens(self._samples(number)) for number in numbers)
        return StepData(
            micro_batches=[
                task.collate(own[i : i + settings.batch_size]) for i in range(0, share, settings.batch_size)
            ],
            tokens=sum(len(sample.source) + len(sample.target) for sample in own),
            positions=share * sum(task.lengths),
            loss_tokens=loss_tokens,
        )

    def digest(self) -> str:
        """A hash of the first step's first 64 samples."""
        samples = [self._samples(number) for number in range(min(64, self._settings.samples_per_step))]
        return hashlib.sha256(repr((self._settings.samples_per_step, samples)).encode()).hexdigest()[:12]
