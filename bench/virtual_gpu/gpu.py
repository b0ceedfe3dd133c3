"""The virtual GPU, as a block of a program sees it."""

import atexit
import functools
import os
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode

from virtual_gpu import CannotPredict
from virtual_gpu.capture.dispatch import VirtualOperators
from virtual_gpu.capture.operators import Kind
from virtual_gpu.capture.threads import follow_threads
from virtual_gpu.costs.cards import Card
from virtual_gpu.costs.cost_model import CostModel
from virtual_gpu.costs.topology import Cluster
from virtual_gpu.native import runtime
from virtual_gpu.patches.compile_patches import adapt_compilers
from virtual_gpu.patches.device_patches import adapt_device, kernel_architecture
from virtual_gpu.patches.torch_patches import adapt_torch
from virtual_gpu.ranks.peers import Peers


def _leave_every_mode() -> None:
    while _get_current_dispatch_mode():
        _pop_mode()


class VirtualGpu(VirtualOperators):
    """A context in which CUDA is `card` and this process is `rank`. The process must start with `shim_variables`.

    With no `cluster`, the program's launcher has named the rank, and its first process group shows the cluster.
    """

    # torch would hide it from Dynamo at some cost to every operator. compile_patches.py does, if anything is compiled.
    __torch_dispatch__ = VirtualOperators.watch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self, card: Card, cluster: Cluster | None = None, rank: int = 0) -> None:
        self.cluster, self._rank = cluster, rank
        self.peers: Peers | None = None
        """The other ranks that run. Without them, every rank is taken to hold what this one holds."""
        if cluster:  # each rank sees its own GPU alone, as under Slurm's --gpus-per-task
            sizes = {
                "RANK": rank,
                "LOCAL_RANK": 0,
                "WORLD_SIZE": cluster.ranks,
                "LOCAL_WORLD_SIZE": cluster.gpus_per_node,
            }
            os.environ.update({name: str(number) for name, number in sizes.items()})
        adapt_torch(self._see_world)
        self._lacks_kernels = False
        torch.cuda._lazy_call(lambda: self._choose_kernels(card))
        model = CostModel(card)
        runtime.begin(model, cluster or Cluster(), rank)
        if not hasattr(torch.cuda.Stream, "stream_id"):  # see the watcher. Otherwise a script may set the allocator up
            torch.cuda.init()
        super().__init__(model)
        adapt_device()
        adapt_compilers(self)

    def _choose_kernels(self, card: Card) -> None:
        """CUB asks the shim what its kernels were built for, and fails unless that is one of torch's builds."""
        built_for = kernel_architecture(card.architecture)
        self._lacks_kernels = built_for is None
        os.environ["VGPU_KERNEL_ARCHITECTURE"] = str(built_for or card.architecture)

    def _see_world(self, ranks: int) -> None:
        if self.cluster is None:
            most = self.model.card.gpus_per_node
            asked = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("VGPU_SPAWNED") or most
            self.cluster = Cluster.for_launch(ranks, int(asked), most)
            runtime.begin(self.model, self.cluster, self._rank)

    def _run(self, operator: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.peers is None:
            return super()._run(operator, kind, args, kwargs)
        return self.peers.run(operator, args, kwargs, functools.partial(super()._run, operator, kind, args, kwargs))

    def follow_the_whole_program(self) -> None:
        """Stay entered for good, and in every thread. A forked child is a data loader's worker, whose work is real."""
        self.__enter__()  # type: ignore[no-untyped-call]
        follow_threads(self)
        os.register_at_fork(after_in_child=_leave_every_mode)
        atexit.register(runtime.library().cudaDeviceSynchronize)

    def take_host_peak(self) -> int:
        """The most bytes that host tensors have held since the last call."""
        return self._host.take_recent_peak()

    def count_on_the_host(self, tensors: list[torch.Tensor]) -> None:
        """Count host tensors that no operator has made, as those that are read from a file."""
        self._host.count(tensors)

    def check(self) -> None:
        """Raises if the program has not run as it would on a GPU. torch may have swallowed an unknown call's error."""
        if self._lacks_kernels:
            lacking = f"torch {torch.__version__} has no kernels for the {self.model.card.title}"
            raise CannotPredict(f"{lacking}: use a build of torch that supports this GPU")
        if name := runtime.unknown_call():
            raise CannotPredict(f"the virtual GPU does not know {name}")

    def __exit__(self, *exception: Any) -> None:
        runtime.library().cudaDeviceSynchronize()  # or NCCL's watchdog would wait for ever on a clock that has stopped
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self.check()
