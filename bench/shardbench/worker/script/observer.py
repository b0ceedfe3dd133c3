"""Finds a script's steps from its calls to models, autograd and optimizers, and ends it after the last."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardbench.schema.spec import STOP_FILE
from shardbench.worker.failures import classify
from shardbench.worker.script.optimizer_cycle import parameters_of
from shardbench.worker.script.rank import ScriptRank, wait_to_be_killed
from shardbench.worker.script.step_inputs import StepInputs
from shardbench.worker.script.training_state import has_weights


def _gradients_of(optimizer: Any) -> list[torch.Tensor]:
    with torch._C.DisableTorchFunction():
        return [parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None]


class Observer:
    """The listener of patches/step_hooks.py and job_hooks.py. A step is one whole cycle of the script's optimizers."""

    def __init__(self, rank: ScriptRank) -> None:
        self._rank, self._state, self._cycle = rank, rank.state, rank.cycle
        self._inputs: StepInputs | None = None  # of the running step
        self._in_forward = self._in_backward = False
        self._stepping: list[bool] = []  # for each optimizer that is stepping, whether it has called another
        self._has_gradients = self._has_loss = self._stepped_in_backward = False
        self._is_on = self.sees_every_module = True
        self._skipper, self._trained = rank.skipper, weakref.WeakSet[nn.Module]()
        self._steps_in_backward = False  # as in the last step that was run
        os.register_at_fork(after_in_child=self._leave_to_the_parent)

    def _leave_to_the_parent(self) -> None:
        """A process forked before any training may be a rank. One forked later loads data."""
        if self._inputs:
            self._is_on = self.sees_every_module = False

    def _begin(self) -> StepInputs:
        self._inputs, self._has_gradients = StepInputs(self._rank.settings.virtual), False
        self._cycle.begin()
        self._rank.begin_step()
        return self._inputs

    @contextlib.contextmanager
    def _outermost(self) -> Iterator[None]:
        """Surround a call by the script itself. Errors are read here, since the script may catch and hide them."""
        self.sees_every_module = self._rank.computation is not None
        try:
            yield
        except Exception as error:
            if classify(error)["status"] != "crashed":
                self._rank.note_failure(error)
                self._cycle.note_failure()
                self._inputs = None
            raise
        finally:
            self.sees_every_module = self._rank.computation is not None or not (self._in_forward or self._in_backward)

    def call(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._in_forward or self._in_backward:
            return self._watched(module, call, args, kwargs)
        if not has_weights(module):
            return call(module, *args, **kwargs)
        run = functools.partial(self._watched, module, call, args, kwargs)
        return self._call_a_model(module, run, args, kwargs, torch.is_grad_enabled())

    def generate(self, model: nn.Module, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """All of a generation counts as one call, since its calls of the model depend on each other."""
        if self._in_forward or self._in_backward or not self._is_on:
            return run()
        return self._call_a_model(model, run, args, kwargs, trains=False)

    def _call_a_model(self, module: nn.Module, run: Callable[[], Any], args: Any, kwargs: Any, trains: bool) -> Any:
        rank, is_main = self._rank, threading.current_thread() is threading.main_thread()
        self._state.note("model" if trains else "other model", module)
        if is_main:
            rank.stop_if_out_of_time()
        inputs = (self._inputs or self._begin()) if trains else self._inputs
        forgot_no_grad = trains and not module.training and module in self._trained and rank.timed_steps_are_done
        if is_main and (forgot_no_grad or not (trains or (inputs and inputs.calls))):
            rank.begin_phase("evaluate", id(module))
            rank.evaluates_with_gradients = forgot_no_grad
        elif trains:
            rank.begin_phase("train")
            rank.enter("forward")
        if trains and inputs:
            inputs.add_call(module, args, kwargs)
            rank.samples_in_a_pass = inputs.calls[-1].samples
            if captured := rank.graphs.capturing:
                captured.calls.append(inputs.calls[-1])
            self._trained.update([module] * module.training)
        with self._outermost():
            self._in_forward = True
            try:
                return self._skipper.call(module, run, args, kwargs, trains) if self._skipper and is_main else run()
            except RuntimeError as error:
                vars(error)["_is_from_a_model"] = True
                raise
            finally:
                self._in_forward = False

    def saving(self, writes: bool) -> None:
        """The script asks for a state dict, or `writes` a checkpoint."""
        is_inside = self._in_forward or self._in_backward or self._stepping
        is_main = threading.current_thread() is threading.main_thread()
        if self._is_on and self._inputs and is_main and not is_inside:
            self._rank.begin_phase("save", None if writes else "state_dict")

    def expects_a_graph(self) -> None:
        self._rank.graphs.is_expected = True

    def capturing(self, graph: Any) -> None:
        """The capture of a CUDA graph begins, or with None ends."""
        if graph is None:
            self._rank.graphs.end(is_inside_a_model=self._in_forward or self._in_backward)
            return
        self._rank.graphs.begin(graph)
        if self._skipper:
            self._skipper.run_the_next_step()

    @contextlib.contextmanager
    def replaying(self, graph: Any) -> Iterator[None]:
        """Count a replay as the calls that were made while its graph was captured."""
        captured, is_inside = self._rank.graphs.of_graph.get(graph), self._in_forward or self._in_backward
        if is_inside or not (self._is_on and self._inputs and captured and (captured.calls or captured.steppers)):
            yield
            return
        self._rank.begin_phase("train")
        self._rank.enter("forward" if captured.calls else "optimizer")
        self._inputs.calls += captured.calls
        self._inputs.was_replayed = True
        yield
        self._has_gradients |= captured.has_backward
        for stepper in captured.steppers:
            self._inputs.add_update(None)
            self._end_turn(stepper())

    def trainer_stepped(self, planned_steps: int, steps_per_epoch: int) -> list[str]:
        """What a trainer is now to do, of `evaluate`, `save` and `finish`."""
        if not self._rank.progress.trainer_stepped(planned_steps, steps_per_epoch):
            return []
        return ["finish", *(name for name in ("evaluate", "save") if not self._rank.phases.visits[name])]

    def postpone(self, clear_gradients: Callable[[], None]) -> None:
        assert self._skipper
        self._skipper.postpone(clear_gradients)

    def skips_backward(self) -> bool:
        return bool(self._skipper and self._skipper.is_skipping)

    def engine_backward_ended(self) -> None:
        if self._skipper:
            self._skipper.recount_gradients()

    def skips_update(self, optimizer: Any) -> bool:
        return bool(self._skipper and self._is_on and not self._in_backward and self._skipper.skips_update(optimizer))

    @property
    def may_skip(self) -> bool:
        return self._rank.timed_steps_are_done

    def _watched(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (computation := self._rank.computation) is None:
            return call(module, *args, **kwargs)
        computation.before(module, self._in_backward)
        output = call(module, *args, **kwargs)
        computation.after(module, output)
        return output

    @contextlib.contextmanager
    def scaling(self, loss: Any, weight: float) -> Iterator[None]:
        """Note the loss before a scaler multiplies it."""
        if self._inputs and not self._has_loss and self._is_on:
            self._has_loss = True
            self._inputs.add_loss(loss, weight)
        yield

    @contextlib.contextmanager
    def backward(self, losses: Any) -> Iterator[None]:
        is_nested = self._in_backward or self._in_forward  # as a chunked loss is
        if self._is_on and not is_nested:
            inputs = self._inputs or self._begin()
            self._rank.join(losses)
            self._rank.begin_phase("train")
            self._rank.enter("backward")
            if captured := self._rank.graphs.capturing:
                captured.has_backward = True
            if not self._has_loss:
                inputs.add_loss(losses, 1)
        if self._rank.computation:
            self._rank.computation.see_graph(losses)
        if is_nested or not self._is_on:
            self._has_gradients = True
            yield
            return
        with self._outermost(), self._skipper.backward(losses) if self._skipper else contextlib.nullcontext():
            self._in_backward, self._stepped_in_backward = True, False
            try:
                yield
            finally:
                self._in_backward = self._has_loss = False
        self._has_gradients = True
        if not self.skips_backward():
            self._steps_in_backward = self._stepped_in_backward
        if self._stepping:  # the backward pass ran in an optimizer's closure
            self._rank.enter("optimizer")
        elif self._steps_in_backward:  # all the optimizers that step in autograd's hooks share one turn
            self._end_turn(self)

    def built(self, optimizer: torch.optim.Optimizer) -> None:
        self._cycle.note_built(optimizer)
        if self._skipper:
            self._skipper.run_the_next_step()

    @contextlib.contextmanager
    def stepping(self, owner: Any, stepper: Any) -> Iterator[None]:
        """Surround a call of `owner.step`. `stepper` is the owner too, or the optimizer that a scaler may skip."""
        is_outermost = self._is_on and not self._stepping and not self._in_backward
        if is_outermost and self._inputs:
            if not self._has_gradients and self._inputs.calls and (given := _gradients_of(owner)):
                self._rank.join(given)  # the script has set them itself, as from `autograd.grad`
                self._has_gradients = True
            self._rank.begin_phase("train")
            self._rank.enter("optimizer")
        with self._noting(owner), self._outermost() if is_outermost else contextlib.nullcontext():
            self.sees_every_module |= is_outermost  # it may call the model itself, as Lightning's closure does
            yield
        if self._inputs:
            self._cycle.note_stepped(stepper)
            if is_outermost:
                if captured := self._rank.graphs.capturing:
                    captured.steppers.append(weakref.ref(stepper))
                self._end_turn(stepper)

    @contextlib.contextmanager
    def _noting(self, owner: Any) -> Iterator[None]:
        """Tell the innermost optimizer, which holds the state, from the wrappers that call it."""
        is_optimizer = isinstance(owner, torch.optim.Optimizer)
        if is_optimizer and self._has_gradients and self._rank.computation and not self._in_backward:
            self._state.see_gradients(owner)
        self._stepping[:] = [is_optimizer or called for called in self._stepping] + [False]
        try:
            yield
        finally:
            holds_state = not self._stepping.pop() and is_optimizer
        if self._inputs:
            self._state.note("optimizer" if holds_state else "wrapper", owner)
            if holds_state and (self._has_gradients or self._in_backward):
                self._stepped_in_backward = self._in_backward
                self._inputs.add_update(owner)

    def _end_turn(self, stepper: Any) -> None:
        assert self._inputs
        if self._skipper:
            self._skipper.end_update()
        if self._rank.is_provisional and not self._cycle.is_member(stepper):
            self._rank.merge_provisional_steps(self._inputs)
            self._cycle.begin(from_the_start=True)
            self._has_gradients = True
        if not (self._cycle.take_turn(stepper) and self._has_gradients):
            self._rank.enter("data")
            return
        if self._rank.end_step(self._inputs) or (self._rank.settings.changes_files and _is_asked_to_stop()):
            wait_to_be_killed()
        self._rank.stop_if_out_of_time()  # a replayed or wholly compiled step calls no model
        self._state.end_step()
        self._begin()
        self.sees_every_module = True

    def failed(self, error: BaseException) -> None:
        if self._is_on:
            self._rank.fail(error)

    def at_exit(self) -> None:
        if self._is_on:
            self._rank.at_exit()


def _is_asked_to_stop() -> bool:
    """Whether Ctrl-C or a timeout has come. A script that went on training would begin one save after another."""
    return Path(os.environ["SHARDBENCH_SITE"], STOP_FILE).exists()
