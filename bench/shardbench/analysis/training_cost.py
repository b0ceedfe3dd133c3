"""The time and cost of a whole training at a case's speed, without evaluation, checkpoints or restarts."""

from typing import NamedTuple

from shardbench.schema.declare import AUTO
from shardbench.schema.settings import Settings


class TrainingCost(NamedTuple):
    train_time_s: float | None
    train_cost: float | None


def training_cost(settings: Settings, tokens_per_s: float, job_time_s: float | None = None) -> TrainingCost:
    """The time and cost of `train_tokens`, or without that of a command's whole job at a price.

    CPU ranks get no cost, since their speed says nothing of a GPU's.
    """
    price = settings.price_per_gpu_hour
    seconds = settings.train_tokens / tokens_per_s if settings.train_tokens != AUTO else job_time_s
    if seconds is None or (settings.train_tokens, price) == (AUTO, AUTO):
        return TrainingCost(None, None)
    if price == AUTO or settings.device == "cpu":
        return TrainingCost(seconds, None)
    return TrainingCost(seconds, seconds / 3600 * settings.layout.ranks * price)
