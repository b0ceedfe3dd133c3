"""Shows a rank's collectives to the other running ranks, and gives its small tensors the values that they sent."""

import ctypes
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, cast

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from virtual_gpu.capture import callers, values
from virtual_gpu.capture.operators import named_arguments
from virtual_gpu.capture.origins import Origin, mark_written, origin_of
from virtual_gpu.capture.threads import in_the_background
from virtual_gpu.hooks.storages import storage_of
from virtual_gpu.hooks.watcher import tensors_in
from virtual_gpu.native import runtime
from virtual_gpu.ranks.hub import HubClient
from virtual_gpu.ranks.matching import Call, Halt, Question, Wishes

_NAMES = {  # the first that is found in an operator's name, with its underscores left out
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    **{name: name for name in ("broadcast", "barrier", "reduce", "gather", "scatter", "send", "recv")},
}
_MOST_SENT = 2**20  # elements
_REDUCTIONS: dict[str, Any] = {"max": torch.amax, "min": torch.amin, "product": torch.prod}


class _Value(NamedTuple):
    """A small tensor's contents. A placeholder's travel too, since C++ may have written them unseen."""

    contents: bytes
    dtype: str
    origin: Origin

    def tensor(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.contents), dtype=getattr(torch, self.dtype))


class _Receive(NamedTuple):
    """A receive that has been posted. Its tensor is not kept alive."""

    group: str
    peer: int
    call: Call
    storage: StorageWeakRef
    view: tuple[Any, ...]  # the offset, shape and strides
    dtype: torch.dtype


def can_exchange() -> bool:
    """Whether an operator's process group can be found, as it can from torch 2.3."""
    return dist.is_available() and hasattr(dist.ProcessGroup, "unbox")


def _travels(tensor: torch.Tensor) -> bool:
    return 0 < tensor.numel() <= _MOST_SENT and values.is_small(tensor)


def _value_of(tensor: torch.Tensor) -> _Value:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if not _travels(tensor):
        return _Value(bytes(min(tensor.numel(), _MOST_SENT) * tensor.element_size()), dtype, Origin.UNKNOWN)
    whole = values.on_host(tensor).contiguous()
    return _Value(ctypes.string_at(whole.data_ptr(), whole.numel() * whole.element_size()), dtype, origin_of([tensor]))


def _write(target: torch.Tensor, parts: list[_Value]) -> None:
    """Write the parts end to end. Nothing is written if they do not fill the target."""
    if not _travels(target):
        return
    joined = parts[0]._replace(contents=b"".join(part.contents for part in parts))
    if len(joined.contents) == target.numel() * target.element_size() and f"torch.{joined.dtype}" == str(target.dtype):
        values.on_host(target).copy_(joined.tensor().view(target.shape))
        mark_written(target, max(part.origin for part in parts))


def _reduced(parts: list[_Value], how: str) -> _Value:
    counts = Counter(parts)
    if len({(len(part.contents), part.dtype) for part in counts}) > 1:
        return parts[0]._replace(contents=b"")
    rows = torch.stack([part.tensor() for part in counts])
    if how in _REDUCTIONS:
        result = _REDUCTIONS[how](rows, 0)
    else:
        result = (rows * torch.tensor([*counts.values()], device="cpu")[:, None]).sum(0)
        result = result / len(parts) if how == "avg" else result
    return _value_of(result.to(rows.dtype))._replace(origin=max(part.origin for part in counts))


def _reduction(given: dict[str, Any]) -> str:
    """The name of a reduction. An operator's own argument is opaque before torch 2.6, so its caller's is read."""
    if isinstance(given["reduce_op"], str):
        return given["reduce_op"].lower()
    caller = next((frame for frame in callers.callers() if "op" in frame.f_code.co_varnames), None)
    asked = caller.f_locals.get("op") if caller and "/torch/distributed/" in caller.f_code.co_filename else None
    names = ("max", "min", "product", "avg") if asked is not None else ()
    return next((name for name in names if asked == getattr(dist.ReduceOp, name.upper())), "sum")


def _group_of(given: dict[str, Any]) -> Any:
    group = given.get("process_group", given.get("group_name"))
    if isinstance(group, str):
        return dist.distributed_c10d._resolve_process_group(cast(Any, group))
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def _first(given: dict[str, Any], *names: str) -> list[torch.Tensor]:
    return next((tensors_in([given[name]]) for name in names if name in given), [])


class Peers:
    def __init__(
        self, hub: HubClient, place: Callable[[], tuple[str, int | None, str]], halt: Callable[[Halt], NoReturn]
    ) -> None:
        """`place` gives the program's line, step and phase. `halt` is called when this rank cannot go on."""
        self.hub, self._place, self._halt = hub, place, halt
        self.calls = 0
        self.before_waiting: Callable[[], None] = lambda: None
        self._members: dict[str, list[int]] = {}
        self._receives: list[_Receive] = []

    def _ask(self, action: str, *arguments: Any) -> Any:
        self.before_waiting()
        answer = self.hub.ask(action, *arguments)
        return self._halt(answer) if isinstance(answer, Halt) else answer

    def vote(self, question: Question, wishes: Wishes) -> Wishes | None:
        """Each wish that any running rank has, or None if another rank is somewhere else in the program."""
        return self._ask("vote", question, wishes)  # type: ignore[no-any-return]

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any], launch: Callable[[], Any]) -> Any:
        """Every operator that Python sees comes here. `launch` runs it, as if all the ranks held the same."""
        if in_the_background():
            return launch()
        if self._receives:
            self._deliver_to(tensors_in((*args, *kwargs.values())))
        namespace, _, own_name = operator._schema.name.partition("::")
        if namespace not in ("c10d", "_c10d_functional"):
            return launch()
        name = next((name for part, name in _NAMES.items() if part in own_name.replace("_", "")), None)
        given = named_arguments(operator, args, kwargs)
        if not name or not isinstance(group := _group_of(given), dist.ProcessGroup) or group.size() == 1:
            return launch()
        if group.group_name not in self._members:
            self._members[group.group_name] = dist.get_process_group_ranks(group)
        self.calls += 1
        if name in ("send", "recv"):
            self._message(name, group.group_name, given)
            result = launch()
            self._deliver_to([tensor for tensor in _first(given, "tensors", "tensor") if not tensor.is_cuda])
            return result
        return self._collective(name, own_name, group, given, launch)

    def _message(self, name: str, group: str, given: dict[str, Any]) -> None:
        if (place := given.get("dst", given.get("src"))) is None:  # a receive from any rank
            return
        peer, tensor = self._members[group][place], _first(given, "tensors", "tensor")[0]
        if tensor.is_cuda:
            runtime.log_message(name == "send", peer, tensor.numel() * tensor.element_size())
        if name == "send":
            self.hub.tell("send", group, peer, _value_of(tensor) if self._is_sent(tensor) else None)
            return
        self.hub.tell("expect", peer)
        if self._is_sent(tensor):
            view = tensor.storage_offset(), tensor.shape, tensor.stride()
            call = Call(f"recv from rank {peer}", None, *self._place())
            self._receives.append(_Receive(group, peer, call, StorageWeakRef(storage_of(tensor)), view, tensor.dtype))

    @staticmethod
    def _is_sent(tensor: torch.Tensor) -> bool:
        """Sender and receiver must agree on this, so it follows from the size and the type alone."""
        return 0 < tensor.numel() <= (1024 if tensor.is_floating_point() else _MOST_SENT)

    def _deliver_to(self, tensors: list[torch.Tensor]) -> None:
        """A receive waits only when its tensor is first used, since the sends of the same batch must go first."""
        used = {storage._cdata for storage in map(storage_of, tensors) if storage is not None}
        channels = {each[:2]: each for each in self._receives if each.storage.cdata in used}
        for receive in list(self._receives):
            if (last := channels.get(receive[:2])) is None:
                continue
            self._receives = [each for each in self._receives if each is not receive]
            if receive is last:
                del channels[receive[:2]]
            value = self._ask("receive", receive.group, receive.peer, receive.call)
            if value and (storage := torch.UntypedStorage._new_with_weak_ptr(receive.storage.cdata)) is not None:
                target = torch.empty(0, dtype=receive.dtype, device=storage.device).set_(storage, *receive.view)
                _write(target, [value])

    def _collective(
        self, name: str, operator: str, group: Any, given: dict[str, Any], launch: Callable[[], Any]
    ) -> Any:
        members = self._members[group.group_name]
        inputs = _first(given, "tensors", "input_tensors", "input_tensor", "input", "inputs", "input_list")
        outputs = _first(given, "output_tensors", "output_tensor", "tensors")
        is_even = name in ("all_reduce", "broadcast", "reduce") or bool(re.search("base|into_tensor", operator))
        elements = sum(tensor.numel() for tensor in inputs) if is_even and name != "all_to_all" else None
        if operator == "allgather_":  # whose parts may differ, if every rank knows their sizes
            elements = sum(tensor.numel() for tensor in outputs)
        own = outputs if name == "scatter" else inputs
        carries_values = name not in ("reduce_scatter", "all_to_all") and len(own) == 1 and _travels(own[0])
        sent = list(map(_value_of, inputs)) if carries_values else None
        waits = carries_values or name == "barrier"
        request = "collective", group.group_name, members, Call(name, elements, *self._place()), sent, waits
        if not waits:
            self.hub.tell(*request)
            return launch()
        of_rank = self._ask(*request)
        result = launch()
        if carries_values and len(of_rank) > 1 and None not in of_rank.values():
            of_members = [of_rank.get(member, of_rank[max(of_rank)]) for member in members]
            self._give_values(name, given, group.rank(), of_members, outputs or tensors_in([result]))
        return result

    def _give_values(
        self, name: str, given: dict[str, Any], place: int, sent: list[list[_Value]], outputs: list[torch.Tensor]
    ) -> None:
        """`sent` has each member's inputs, and `place` is this rank's among them."""
        root = given.get("root_rank", given.get("src", 0))
        if name == "scatter":
            if len(sent[root]) == len(sent):
                _write(outputs[0], [sent[root][place]])
            return
        parts = [each[0] for each in sent]
        if name == "broadcast":
            _write(outputs[0], [parts[root]])
        elif name in ("all_reduce", "reduce"):
            _write(outputs[0], [_reduced(parts, _reduction(given))])
        elif len(outputs) == 1:
            _write(outputs[0], parts)
        else:
            for output, part in zip(outputs, parts, strict=False):
                _write(output, [part])
