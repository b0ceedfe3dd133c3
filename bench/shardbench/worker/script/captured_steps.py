"""Follows a script's CUDA graphs, whose replays do a step's work with no call that could be observed."""

import re
import weakref
from dataclasses import dataclass, field
from typing import Any

from shardbench.worker.script.progress import users_source
from shardbench.worker.script.step_inputs import ModelCall

_MOST_EXTRA_WARMUPS = 12
_SIGNS = re.compile(r"cuda\.graph\(|CUDAGraph\(|make_graphed_callables|reduce-overhead")


@dataclass
class CapturedStep:
    """The part of a step that one graph holds."""

    calls: list[ModelCall] = field(default_factory=list)
    has_backward: bool = False
    steppers: list["weakref.ref[Any]"] = field(default_factory=list)


class CapturedSteps:
    def __init__(self) -> None:
        self.of_graph = weakref.WeakKeyDictionary[Any, CapturedStep]()
        self.capturing: CapturedStep | None = None
        self.extra_warmups = 0
        self.is_expected = False  # as it is once the script has made a pool for graphs
        self.waited: list[dict[str, Any]] = []  # the records of the extra warm-up steps before any capture
        self._captured_in_this_step = self._has_captured = False

    def begin(self, graph: Any) -> None:
        self.capturing = self.of_graph[graph] = CapturedStep()

    def end(self, is_inside_a_model: bool) -> None:
        """A graph with no part of a step does not count. Libraries capture an empty one to keep their pool alive."""
        if self.capturing and (is_inside_a_model or self.capturing != CapturedStep()):
            self._captured_in_this_step = self._has_captured = True
            self.waited.clear()
        self.capturing = None

    def end_step(self, is_the_last_warmup: bool) -> bool:
        """Whether to warm up for one step more, because the steps that will be replayed have not begun."""
        captured, self._captured_in_this_step = self._captured_in_this_step or bool(self.capturing), False
        if not is_the_last_warmup or self.extra_warmups == _MOST_EXTRA_WARMUPS:
            return False
        repeats = captured or (not self._has_captured and (self.is_expected or bool(_SIGNS.search(users_source()))))
        self.extra_warmups += repeats
        return repeats

    def note_waited(self, record: dict[str, Any]) -> None:
        if not self._has_captured:
            self.waited.append(record)

    def give_up_waiting(self, wanted: int) -> list[dict[str, Any]]:
        """The script has ended with no capture, so its last extra warm-up steps count as ordinary ones after all."""
        steps = self.waited[-wanted:]
        self.extra_warmups -= len(steps)
        return steps
