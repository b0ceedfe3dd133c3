"""The gradients that a skipped backward pass would have left. They are allocated only if something could notice."""

import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from shardbench.worker.script.optimizer_cycle import parameters_of
from virtual_gpu.capture import callers
from virtual_gpu.hooks.storages import local, storage_of

_GRAD: Any = torch.Tensor.grad  # torch's own descriptor


class _Gradient(NamedTuple):
    parameter: "weakref.ref[torch.Tensor]"
    size: int
    storage: StorageWeakRef  # which outlives the gradient if it is a bucket of DDP's or FSDP's
    view: tuple[Any, ...]

    def is_given(self) -> bool:
        return (parameter := self.parameter()) is not None and _GRAD.__get__(parameter) is not None

    def give(self) -> None:
        if (parameter := self.parameter()) is None or _GRAD.__get__(parameter) is not None:
            return
        bucket = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        if bucket is not None and bucket.nbytes() >= self.size and local(parameter) is parameter:
            gradient = torch.empty(0, dtype=parameter.dtype, device=bucket.device).set_(bucket, *self.view)
        else:
            gradient = torch.empty_like(parameter, requires_grad=False)
        if gradient.shape == parameter.shape:
            _GRAD.__set__(parameter, gradient)


class SkippedGradients:
    """Each optimizer's smallest parameter really gets a gradient, and stands for the rest.

    That lets a loss scaler step, and shows whether the script has since cleared its gradients, in whatever way.
    """

    def __init__(self) -> None:
        self._of_optimizer = weakref.WeakKeyDictionary[Any, list[_Gradient]]()  # the smallest first
        self._are_pending, self._just_stepped = False, weakref.WeakSet[Any]()

    def remember(self, optimizer: Any) -> None:
        """Note the gradients that an optimizer is about to step with."""
        found = []
        with torch._C.DisableTorchFunction():
            for parameter in parameters_of(optimizer):
                gradient = _GRAD.__get__(parameter)
                if gradient is None or (gradient.shape, gradient.dtype) != (parameter.shape, parameter.dtype):
                    continue
                if (storage := storage_of(own := local(gradient))) is not None:
                    view = own.storage_offset(), own.shape, own.stride()
                    size = own.numel() * own.element_size()
                    found.append(_Gradient(weakref.ref(parameter), size, StorageWeakRef(storage), view))
        self._of_optimizer[optimizer] = sorted(found, key=lambda each: (not each.size, each.size))
        self._just_stepped.add(optimizer)

    def forget_cleared(self) -> None:
        """Call it after a step. An engine that has cleared its gradients in that would leave none behind."""
        for optimizer in self._just_stepped:
            self._of_optimizer[optimizer] = [each for each in self._of_optimizer[optimizer] if each.is_given()]
        self._just_stepped.clear()

    def bucket_bytes(self) -> int:
        """The size of the storages that still hold the last gradients."""
        revive = torch.UntypedStorage._new_with_weak_ptr
        known = {each.storage.cdata for gradients in self._of_optimizer.values() for each in gradients}
        return sum(storage.nbytes() for storage in map(revive, known) if storage is not None)

    def assume(self) -> None:
        """Act as if a backward pass had just run."""
        for gradients in self._of_optimizer.values():
            for smallest in gradients[:1]:
                smallest.give()
        if not self._are_pending:
            self._are_pending = True
            nn.Parameter.grad = property(self._read, _GRAD.__set__, _GRAD.__delete__)  # type: ignore[assignment]

    def _read(self, parameter: nn.Parameter) -> Any:
        """Libraries allow for a parameter with no gradient, and a script's own code often does not."""
        if callers.is_the_scripts(sys._getframe(1)):
            self.allocate()
        return _GRAD.__get__(parameter)

    def _uncleared(self) -> list[list[_Gradient]]:
        return [each for each in self._of_optimizer.values() if each and self._are_pending and each[0].is_given()]

    def missing(self) -> list[int]:
        """The sizes of the gradients that the script would now be holding."""
        return [each.size for gradients in self._uncleared() for each in gradients[1:] if each.storage.expired()]

    def allocate(self) -> None:
        uncleared = self._uncleared()
        self._end()
        with torch.inference_mode(False), torch.no_grad():
            for gradient in (gradient for gradients in uncleared for gradient in gradients):
                gradient.give()

    def drop(self) -> None:
        """Take back what `assume` gave, before a real backward pass of the same step."""
        for gradients in self._uncleared():
            _GRAD.__set__(gradients[0].parameter(), None)
        self._end()

    def _end(self) -> None:
        if self._are_pending:
            self._are_pending = False
            del nn.Parameter.grad
