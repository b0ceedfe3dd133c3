"""Finds a script's steps from its calls to models, autograd and optimizers, and ends it after the last."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from shardbench.schema.settings import Settings
from shardbench.worker.failures import classify
from shardbench.worker.observer.recorder import Recorder
from shardbench.worker.observer.state import TrainingState, has_weights
from shardbench.worker.observer.tally import Tally

_MOST_STEPS_OF_OTHERS = 8  # after these the first optimizer is taken to have been replaced


def _gradients_of(optimizer: Any) -> list[torch.Tensor]:
    groups = optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else []
    with torch._C.DisableTorchFunction():
        return [own.grad for group in groups for own in group["params"] if own.grad is not None]


class Observer:
    """A step runs from one step of the first optimizer to its next. Others that take turns with it lie within."""

    def __init__(self, settings: Settings, recorder: Recorder) -> None:
        self._settings, self._recorder, self._state = settings, recorder, recorder.state
        self._tally: Tally | None = None  # of the step that is running
        self._leader: int | None = None  # the id of the optimizer whose step ends one
        self._latest: int | None = None  # and of the one that has just stepped, unless a scaler skipped it
        self._steps_of_others = 0
        self._calls = self._backwards = 0  # how deep in each the script now is
        self._stepping: list[bool] = []  # for each optimizer that is stepping, whether it has called another
        self._has_gradients = self._has_loss = False
        self._is_on = self.sees_every_module = True
        os.register_at_fork(after_in_child=self._leave_to_the_parent)

    def _leave_to_the_parent(self) -> None:
        """A process forked before any training may be a rank. One forked later loads data."""
        if self._tally:
            self._is_on = self.sees_every_module = False

    def _begin(self) -> Tally:
        self._tally, self._has_gradients, self._steps_of_others = Tally(self._settings.virtual), False, 0
        self._recorder.begin_step()
        return self._tally

    @contextlib.contextmanager
    def _outermost(self) -> Iterator[None]:
        """The script may catch an error, and hide it or try again, so what it shows is read as it passes."""
        self.sees_every_module = self._recorder.work is not None
        try:
            yield
        except Exception as error:
            if classify(error)["status"] != "crashed":
                self._recorder.note_failure(error)
                self._tally = self._leader = None
            raise
        finally:
            self.sees_every_module = self._recorder.work is not None or not (self._calls or self._backwards)

    def call(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._calls or self._backwards:
            return self._watched(module, call, args, kwargs)
        if not has_weights(module):
            return call(module, *args, **kwargs)
        trains = torch.is_grad_enabled()
        TrainingState.keep(self._state.models if trains else self._state.other_models, module)
        if trains:
            tally = self._tally or self._begin()
            self._recorder.enter("forward")
            tally.add_inputs(module, args, kwargs)
        with self._outermost():
            self._calls += 1
            try:
                return self._watched(module, call, args, kwargs)
            finally:
                self._calls -= 1

    def _watched(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (work := self._recorder.work) is None:
            return call(module, *args, **kwargs)
        work.before(module, in_backward=bool(self._backwards))
        output = call(module, *args, **kwargs)
        work.after(module, output)
        return output

    @contextlib.contextmanager
    def scaling(self, loss: Any, weight: float) -> Iterator[None]:
        """Sees the loss before a scaler multiplies it."""
        if self._tally and not self._has_loss and self._is_on:
            self._has_loss = True
            self._tally.add_loss(loss, weight)
        yield

    @contextlib.contextmanager
    def backward(self, losses: Any) -> Iterator[None]:
        if self._backwards or self._calls or not self._is_on:  # a part of the outer pass, as a chunked loss makes
            if self._recorder.work:
                self._recorder.work.see_graph(losses)
            self._has_gradients = True
            yield
            return
        tally = self._tally or self._begin()
        self._recorder.join(losses)
        self._recorder.enter("backward")
        if self._recorder.work:
            self._recorder.work.see_graph(losses)
        if not self._has_loss:
            tally.add_loss(losses, 1)
        with self._outermost():
            self._backwards += 1
            try:
                yield
            finally:
                self._backwards, self._has_loss = 0, False
        self._has_gradients = True
        if self._stepping:  # the pass was an optimizer's closure
            self._recorder.enter("optimizer")
        elif tally.stepped:  # the optimizers have run in its hooks
            self._end(tally)

    @contextlib.contextmanager
    def stepping(self, owner: Any) -> Iterator[None]:
        is_outermost = self._is_on and not self._stepping and not self._backwards
        if is_outermost and self._tally:
            self._latest = None
            if not self._has_gradients and self._tally.main.passes and (given := _gradients_of(owner)):
                self._recorder.join(given)  # the script has set them itself, as from `autograd.grad`
                self._has_gradients = True
            self._recorder.enter("optimizer")
        with self._noting(owner), self._outermost() if is_outermost else contextlib.nullcontext():
            self.sees_every_module |= is_outermost  # it may call the model itself, as Lightning's closure does
            yield
        if is_outermost and self._tally:
            if self._has_gradients and self._leader_has_stepped():
                self._end(self._tally)
            else:  # a second optimizer, whose time falls to the next step
                self._recorder.enter("data")

    def _leader_has_stepped(self) -> bool:
        self._steps_of_others += 1
        if self._leader is None or self._steps_of_others > _MOST_STEPS_OF_OTHERS:
            self._leader = self._latest
        return self._latest in (None, self._leader)

    @contextlib.contextmanager
    def _noting(self, owner: Any) -> Iterator[None]:
        is_optimizer = isinstance(owner, torch.optim.Optimizer)
        if is_optimizer and self._has_gradients and self._recorder.work and not self._backwards:
            self._state.see_gradients(owner)
        self._stepping[:] = [is_optimizer or called for called in self._stepping] + [False]
        try:
            yield
        finally:
            holds_state = not self._stepping.pop() and is_optimizer
        if self._tally:
            TrainingState.keep(self._state.optimizers if holds_state else self._state.wrappers, owner)
            self._latest = id(owner) if holds_state else self._latest
            if holds_state and (self._has_gradients or self._backwards):
                self._tally.add_update(owner)

    def _end(self, tally: Tally) -> None:
        if self._recorder.end_step(tally):
            _wait_to_be_killed()
        self._begin()
        self.sees_every_module = True

    def failed(self, error: BaseException) -> None:
        if self._is_on:
            self._recorder.fail(error)

    def at_exit(self) -> None:
        if self._is_on:
            self._recorder.at_exit()


def _wait_to_be_killed() -> NoReturn:
    """An exception would run the script's handlers, which may save a checkpoint, and leaving would fail the others."""
    sys.stdout.flush()
    sys.stderr.flush()
    while True:
        signal.pause()
