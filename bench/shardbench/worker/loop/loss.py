"""The loss: cross entropy in fp32, from the full logits or from a slice of them at a time."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardbench.schema.errors import Unsupported
from shardbench.worker.loop.logit_transforms import LogitTransforms

IGNORED = -100
"""The label of a position that takes no part in the loss."""


def summed_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Our own cross entropy, because the models' losses differ in precision between versions of transformers."""
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), ignore_index=IGNORED, reduction="sum")


class _SlicedLoss(torch.autograd.Function):
    """An autograd function that returns zero. `SlicedHead` adds the loss once it knows the logits' transforms.

    The backward pass computes each slice's logits again. It never re-enters autograd, which Gemini cannot bear.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        labels: torch.Tensor,
        size: int,
        transforms: LogitTransforms,
        *head: torch.Tensor,
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden, labels, *head)
        ctx.size, ctx.transforms = size, transforms
        return hidden.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, labels, *head = ctx.saved_tensors
        of_hidden = []
        # A 16-bit running sum would lose a little with every slice.
        of_head = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in head if ctx.needs_input_grad[4]]
        for part, wanted in zip(hidden.split(ctx.size), labels[:, None].split(ctx.size), strict=True):
            scale = upstream * (wanted != IGNORED)
            of_logits, slopes = ctx.transforms.apply(F.linear(part, *head))
            of_logits = of_logits.float().softmax(1).mul_(scale).scatter_add_(1, wanted.clamp(min=0), -scale)
            of_logits = functools.reduce(torch.Tensor.mul_, slopes, of_logits).to(part.dtype)
            of_hidden.append(of_logits @ head[0])
            if of_head:
                of_head[0] += of_logits.t() @ part
            if len(of_head) > 1:
                of_head[1] += of_logits.sum(0)
        of_frozen = [None] * (len(head) - len(of_head))
        return torch.cat(of_hidden), None, None, None, *(total.to(hidden.dtype) for total in of_head), *of_frozen


class SlicedHead:
    """Makes the model's output head return the summed loss in place of the logits.

    That must happen inside the model's forward pass, because only there has an engine gathered the head's weight.
    """

    _inputs: list[torch.Tensor]  # the hidden states and the head's weights, from its call until the model returns
    dtype: torch.dtype
    """What the logits were last computed in."""

    def __init__(self, model: Any, size: int) -> None:
        self._head, self._size = model.get_output_embeddings(), size
        self._head = getattr(self._head, "modules_to_save", {"default": self._head})["default"]  # peft's copy of it
        if type(self._head) is not nn.Linear:
            raise Unsupported("loss_chunk_size needs a model whose output head is one linear layer")
        vars(self._head)["forward"] = self._forward

    def loss(self, logits_of_model: Callable[[], torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
        self._labels, self._transforms = labels.flatten(), LogitTransforms()
        with contextlib.ExitStack() as self._noting:
            returned = logits_of_model()
        if not self._transforms.is_placeholder(returned):
            raise Unsupported("loss_chunk_size cannot follow what this model does to its logits after the output head")
        (hidden, *head), self._inputs = self._inputs, []
        with torch.no_grad(), torch._C.DisableTorchFunction():
            slices = zip(hidden.split(self._size), self._labels.split(self._size), strict=True)
            sums = [summed_loss(self._transforms.apply(F.linear(part, *head))[0], wanted) for part, wanted in slices]
            total = torch.stack(sums).sum()
        return returned.view(()) + total

    def _forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden.flatten(0, -2)
        self.dtype = F.linear(hidden[:1].detach(), hidden[:1].detach()).dtype  # autocast's, where that is on
        # Gemini gathers a parameter for one operator at a time, so all the slices use a copy.
        head = [own.to(self.dtype, copy=True) for own in (self._head.weight, self._head.bias) if own is not None]
        hidden = hidden.to(self.dtype)
        zero = _SlicedLoss.apply(hidden, self._labels, self._size, self._transforms, *head).view(1, 1, 1).clone()
        self._inputs, self._transforms.placeholder = [hidden, *head], zero.detach()
        self._noting.enter_context(self._transforms)
        return zero
