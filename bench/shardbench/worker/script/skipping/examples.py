"""Remembers the model calls that were run, and makes up the outputs of a later call that is no larger."""

import functools
import io
import itertools
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils._mode_utils import no_dispatch

from virtual_gpu.capture import values
from virtual_gpu.capture.origins import Origin, mark, origin_of
from virtual_gpu.hooks.storages import local, storage_of
from virtual_gpu.hooks.watcher import wraps_tensors

_MOST_LEAVES, _MOST_EXAMPLES = 5000, 64
_SETTINGS = (int, float, str)
_KEPT_AS_THEY_ARE = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, torch.nn.Module, torch.Generator)


class _Flattener(pickle.Pickler):
    """Pickle walks any batch or output, so it is used to split one into its leaves and the structure around them."""

    def __init__(self, file: io.BytesIO, leaves: list[Any]) -> None:
        super().__init__(file)
        self.leaves = leaves
        self.fast = True  # or the structure would depend on which equal objects are the same one

    def persistent_id(self, thing: Any) -> int | None:
        is_array = type(thing).__name__ == "ndarray"
        if not (is_array or type(thing) in _SETTINGS or isinstance(thing, (torch.Tensor, *_KEPT_AS_THEY_ARE))):
            return None
        if len(self.leaves) == _MOST_LEAVES:
            raise pickle.PicklingError("too large to be a batch")
        self.leaves.append(thing)
        return len(self.leaves) - 1


def _flattened(thing: Any) -> tuple[bytes, list[Any]] | None:
    flattener = _Flattener(file := io.BytesIO(), leaves := list[Any]())
    try:
        flattener.dump(thing)
    except Exception:  # a script's own classes may raise anything
        return None
    finally:
        flattener.leaves = []  # a pickler refers to itself, and so lives until the next garbage collection
    return file.getvalue(), leaves


class _Rebuilder(pickle.Unpickler):
    def __init__(self, structure: bytes, leaves: list[Any]) -> None:
        super().__init__(io.BytesIO(structure))
        self._leaves = leaves

    def persistent_load(self, number: int) -> Any:
        return self._leaves[number]


class Inputs(NamedTuple):
    """A call's arguments."""

    kind: Hashable  # their structure and types. Only calls of one kind are compared
    sizes: tuple[int, ...]  # every dimension of every tensor
    settings: tuple[Any, ...]  # the numbers and strings among them, and in the model's attributes
    tensors: list[torch.Tensor]


def describe(args: Any, kwargs: dict[str, Any], attributes: tuple[Any, ...]) -> Inputs | None:
    if (flat := _flattened((args, kwargs))) is None:
        return None
    structure, leaves = flat
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if any(tensor.is_nested or (tensor.requires_grad and local(tensor) is not tensor) for tensor in tensors):
        return None
    arrays = [leaf for leaf in leaves if type(leaf).__name__ == "ndarray"]
    sizes = [size for each in (*tensors, *arrays) for size in each.shape]
    kinds: list[Hashable] = [(each.dtype, each.dim(), each.is_cuda, each.requires_grad) for each in tensors]
    kinds += [each.ndim for each in arrays]
    if isinstance(mask := kwargs.get("attention_mask"), torch.Tensor) and values.is_small(mask):
        with no_dispatch():  # transformers takes another kernel where there is padding
            kinds.append(bool(values.on_host(mask).all()))
    settings = tuple(leaf for leaf in leaves if type(leaf) in _SETTINGS) + attributes
    return Inputs((structure, *kinds, len(settings)), tuple(sizes), settings, tensors)


class _Output(NamedTuple):
    """One tensor of a call's output."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    input_number: int | None  # if it is one of the inputs itself
    contents: torch.Tensor | None  # on the host, if the virtual GPU had any
    origin: Origin
    distribute: (
        Callable[[torch.Tensor], torch.Tensor] | None
    )  # for a DTensor, of which the rest describe the local part


def _remembered(tensor: torch.Tensor, inputs: Inputs) -> _Output:
    number = next((number for number, given in enumerate(inputs.tensors) if given is tensor), None)
    contents = distribute = None
    if local(tensor) is not tensor:
        whole: Any = tensor
        layout = {"device_mesh": whole.device_mesh, "placements": whole.placements, "run_check": False}
        distribute = functools.partial(type(whole).from_local, **layout, shape=whole.shape, stride=whole.stride())
    needs_gradient, tensor = tensor.requires_grad, local(tensor)
    if number is None and tensor.numel() and values.is_small(tensor) and not values.is_unknown([tensor]):
        with no_dispatch():
            contents = values.on_host(tensor).detach().flatten().clone()
    facts = tuple(tensor.shape), tensor.dtype, tensor.device, needs_gradient
    return _Output(*facts, number, contents, origin_of([tensor]), distribute)


def _allocated(output: _Output, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=output.dtype, device=output.device)
    if output.contents is not None and values.is_small(tensor):
        with no_dispatch():
            repeated = output.contents.repeat(1 + tensor.numel() // len(output.contents))
            values.on_host(tensor).copy_(repeated[: tensor.numel()].view(shape))
        mark(tensor, output.origin)
    else:
        mark(tensor, Origin.UNKNOWN)
    return tensor


class _SkippedCall(torch.autograd.Function):
    """Joins made-up outputs to the inputs, so that the script's own graph runs and is freed as it would be."""

    @staticmethod
    def forward(context: Any, make: Callable[[], list[torch.Tensor]], anchor: Any, *inputs: torch.Tensor) -> Any:
        context.set_materialize_grads(False)
        context.inputs = [(each.shape, each.dtype, each.device) for each in inputs]
        return tuple(make())

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        gradients = (torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in context.inputs)
        return None, None, *gradients


@functools.cache
def _anchor() -> torch.Tensor:
    """A leaf that makes the outputs need gradients, as the model's parameters would."""
    with no_dispatch(), torch.inference_mode(False):
        return torch.zeros((), device="cpu", requires_grad=True)


@dataclass
class Example:
    """A call that was run."""

    sizes: tuple[int, ...]
    settings: tuple[Any, ...]
    structure: bytes
    leaves: list[Any]  # of its output, with an `_Output` for each tensor
    kept_bytes: int  # what it left allocated beside its output, such as activations
    seconds: float
    extra_bytes: int = 2**60
    """How far its peak was above the memory before it. With gradients, that is the memory before its step."""

    @property
    def outputs(self) -> list[_Output]:
        return [leaf for leaf in self.leaves if isinstance(leaf, _Output)]


def example_of(inputs: Inputs, output: Any, added_bytes: int, seconds: float) -> Example | None:
    """None if the output cannot be made up. `added_bytes` is how much more is allocated than before the call."""
    if (flat := _flattened(output)) is None:
        return None
    structure, leaves = flat
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if any(wraps_tensors(type(local(tensor))) or tensor.is_nested for tensor in tensors):
        return None
    given = {storage._cdata for storage in map(storage_of, inputs.tensors) if storage is not None}
    storages = (storage for storage in map(storage_of, tensors) if storage is not None)
    new = {each._cdata: each.nbytes() for each in storages if each.device.type == "cuda" and each._cdata not in given}
    with torch._C.DisableTorchFunction():
        leaves = [_remembered(leaf, inputs) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    kept_bytes = added_bytes - sum(new.values())
    return Example(inputs.sizes, inputs.settings, structure, leaves, kept_bytes, seconds)


def _terms(sizes: tuple[int, ...]) -> list[int]:
    """What an output's dimension may follow: nothing, a dimension of an input, or two that were flattened together."""
    return [0, *sizes, *(a * b for a, b in itertools.pairwise(sizes))]


class Examples:
    """The calls of one kind that were run."""

    def __init__(self) -> None:
        self._examples: dict[tuple[int, ...], Example] = {}  # by their sizes, with the latest last
        self._varying: set[int] = set()  # the settings that change from call to call, as a batch's number does
        self._shapes: dict[tuple[int, ...], list[tuple[int, ...]] | None] = {}

    @property
    def latest(self) -> Example | None:
        return next(reversed(self._examples.values()), None)

    def add(self, example: Example, follows_a_run_call: bool) -> None:
        if latest := self.latest:
            pairs = zip(latest.settings, example.settings, strict=True)
            changed = (place for place, (then, now) in enumerate(pairs) if then != now)
            self._varying.update(changed if follows_a_run_call else ())
            if (latest.structure, len(latest.leaves)) != (example.structure, len(example.leaves)):
                self._examples.clear()
        self._examples.pop(example.sizes, None)
        if len(self._examples) == _MOST_EXAMPLES:
            del self._examples[min(self._examples, key=sum)]
        self._examples[example.sizes], self._shapes = example, {}

    def covering(self, inputs: Inputs) -> Example | None:
        """The example of least memory that is as large as `inputs` in every dimension, if the outputs are known.

        A varying number that is 0 again starts an epoch, whose first call may be all that fills a list of results.
        """
        if not (latest := self.latest):
            return None
        for place, (now, then) in enumerate(zip(inputs.settings, latest.settings, strict=True)):
            if (now == 0 and type(now) is int) if place in self._varying else now != then:
                return None
        larger = (each for sizes, each in self._examples.items() if all(map(int.__le__, inputs.sizes, sizes)))
        found = min(larger, key=lambda each: each.extra_bytes, default=None)
        return found if found and self._output_shapes(inputs.sizes) is not None else None

    def _output_shapes(self, sizes: tuple[int, ...]) -> list[tuple[int, ...]] | None:
        if sizes not in self._shapes:
            same = self._examples.get(sizes)
            self._shapes[sizes] = [output.shape for output in same.outputs] if same else self._inferred_shapes(sizes)
        return self._shapes[sizes]

    def _inferred_shapes(self, sizes: tuple[int, ...]) -> list[tuple[int, ...]] | None:
        """Each dimension is a term of the inputs plus a constant. All such rules that fit the examples must agree."""
        known_terms = list(zip(*map(_terms, self._examples), strict=True))

        @functools.cache
        def dimension(seen: tuple[int, ...]) -> int:
            offsets = ({size - term for size, term in zip(seen, terms, strict=True)} for terms in known_terms)
            guesses = {term + min(each) for term, each in zip(_terms(sizes), offsets, strict=True) if len(each) == 1}
            return min(guesses) if len(guesses) == 1 else -1

        shapes = []
        for outputs in zip(*(example.outputs for example in self._examples.values()), strict=True):
            if len({len(output.shape) for output in outputs}) > 1:
                return None
            shapes.append(shape := tuple(map(dimension, zip(*(output.shape for output in outputs), strict=True))))
            is_computed = outputs[-1].contents is not None and outputs[-1].origin == Origin.COMPUTED
            if min(shape, default=0) < 0 or ((is_computed or outputs[-1].distribute) and shape != outputs[-1].shape):
                return None
        return shapes

    def made_up_output(self, example: Example, inputs: Inputs) -> Any:
        pairs = list(zip(example.outputs, self._output_shapes(inputs.sizes) or [], strict=True))

        def allocate(with_gradients: bool) -> list[torch.Tensor]:
            new = (pair for pair in pairs if pair[0].input_number is None)
            return [_allocated(output, shape) for output, shape in new if output.requires_grad == with_gradients]

        made = {False: iter(allocate(False)), True: iter(list[torch.Tensor]())}
        if any(output.requires_grad and output.input_number is None for output, _ in pairs):
            connected = (tensor for tensor in inputs.tensors if tensor.requires_grad)
            made[True] = iter(_SkippedCall.apply(lambda: allocate(True), _anchor(), *connected))

        def leaf_for(leaf: Any) -> Any:
            if not isinstance(leaf, _Output):
                return leaf
            if leaf.input_number is not None:
                return inputs.tensors[leaf.input_number]
            tensor = next(made[leaf.requires_grad])
            return leaf.distribute(tensor) if leaf.distribute else tensor

        leaves = list(map(leaf_for, example.leaves))
        output = _Rebuilder(example.structure, leaves).load()
        leaves.clear()  # as for a pickler
        return output
