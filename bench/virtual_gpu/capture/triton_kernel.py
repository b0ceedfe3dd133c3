"""A Triton kernel that is never compiled. Launching it charges what its source and its arguments say that it moves."""

import math
from typing import TYPE_CHECKING, Any

import torch

from virtual_gpu.capture import values
from virtual_gpu.capture.operators import bytes_of, operands_of, rounded, tf32_products
from virtual_gpu.capture.triton_source import accesses_in
from virtual_gpu.costs.cost_model import Work

if TYPE_CHECKING:
    from virtual_gpu.capture.dispatch import VirtualOperators

UNKNOWN_MASK_FRAC = 0.5  # of its blocks that flex attention computes, when its mask has no values: as if causal


class TritonKernel:
    def __init__(self, gpu: "VirtualOperators", name: str, source: str, generated: bool) -> None:
        """Inductor's `generated` kernels name their loop's sizes, so what they move is known and not guessed."""
        self._gpu, self._name, self._generated = gpu, name, generated
        self._accesses = accesses_in(source, name)

    def run(self, *args: Any, stream: int | None = None, **kwargs: Any) -> None:
        """Launch the kernel as Inductor's code does, which may leave the constants out."""
        names = self._accesses.parameters
        if len(args) < len(names):
            names = tuple(name for name in names if name not in self._accesses.constants)
        self.launch(dict(zip(names, args, strict=False)) | kwargs, stream)

    def launch(self, given: dict[str, Any], stream: int | None = None) -> None:
        # Reading shapes and filling in values is no work of the program's, so no mode may see it.
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            # A tensor descriptor or a reinterpreted tensor has the tensor as its base.
            found = {name: getattr(value, "base", value) for name, value in given.items()}
            tensors = {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}
            self._gpu.launch(self._name, self._work(given, tensors), stream)
            for name, tensor in tensors.items():
                if name in self._accesses.stores and tensor.is_cuda:
                    all_true = tensor.dtype == torch.bool and "all" in self._name.split("_")
                    values.fill_unknown("all" if all_true else self._name, [tensor])

    def _work(self, given: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Work:
        accesses = self._accesses
        sizes = [value for name, value in given.items() if self._generated and name.endswith("numel")]
        iterations = math.prod(sizes) if sizes else math.inf

        def moved(name: str, tensor: torch.Tensor) -> float:
            """A lookup touches only a part of its table, and what is loaded twice comes from the cache."""
            places = [count for count in (accesses.loads[name], accesses.stores[name]) if count] or [1]
            return sum(min(bytes_of(tensor), count * iterations * tensor.element_size()) for count in places)

        size = int(sum(moved(name, tensor) for name, tensor in tensors.items()))
        if {"arg_Q", "arg_K", "arg_KV_IDX"} <= tensors.keys():
            keys = tensors["arg_K"].shape[-2] * self._computed_frac(tensors)
            return ("attention", "flash", operands_of([tensors["arg_Q"]])[0], keys, "arg_DO" in tensors, size)
        if {"arg_A", "arg_B"} <= tensors.keys() and min(tensors["arg_A"].dim(), tensors["arg_B"].dim()) >= 2:
            a, b = rounded(operands_of([tensors["arg_A"], tensors["arg_B"]]), tf32_products)
            return "triton_matmul", a, b, size
        if accesses.multiplies or not self._generated:
            self._gpu.guessed.add(self._name)
        return "traffic", size

    def _computed_frac(self, tensors: dict[str, torch.Tensor]) -> float:
        counts = [tensors[name] for name in ("arg_KV_NUM_BLKS", "arg_FULL_KV_NUM_BLKS") if name in tensors]
        if blocks := sum(int(values.on_host(each).sum()) for each in counts if values.has_values(each)):
            return min(1, blocks / tensors["arg_KV_IDX"].numel())
        self._gpu.guessed.add("flex_attention (as if its mask were causal)")
        return UNKNOWN_MASK_FRAC
