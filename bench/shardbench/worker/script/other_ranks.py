"""A predicted rank's dealings with the other ranks that run. Each reports to rank 0, which alone writes results."""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, cast

import torch

from shardbench.schema.commands import is_users
from shardbench.schema.records import OTHER_RANKS, Holder, RankReport
from shardbench.worker.memory import stacks
from shardbench.worker.record.virtual import VirtualRecorder
from virtual_gpu.native import runtime
from virtual_gpu.ranks.hub import HubClient, own_rank
from virtual_gpu.ranks.matching import Halt
from virtual_gpu.ranks.peers import Peers

_CONTEXT_BYTES = 500 * 2**20  # assumed: what a CUDA context without NCCL takes on a GPU
_is_users = functools.cache(is_users)


def _users_line() -> str:
    """The script's innermost line. It is in the main thread, even while autograd's makes a collective."""
    frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{stacks.short_path(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def _line_of_the_most_on_gpu_0() -> str | None:
    segments = (segment for segment in torch.cuda.memory._snapshot()["segments"] if segment["device"] == 0)
    blocks = [block for segment in segments for block in segment["blocks"] if block.get("frames")]
    frames = max(blocks, key=lambda block: block["size"])["frames"] if blocks else []
    return stacks.where(tuple((frame["filename"], frame["line"], frame["name"]) for frame in frames))


class OtherRanks:
    def __init__(
        self, recorder: VirtualRecorder, halt: Callable[[Halt], NoReturn], on_news: Callable[[], None]
    ) -> None:
        """`on_news` is called in rank 0 when another rank's memory on its GPU has changed."""
        self._gpu, self._on_news, self._hub = recorder.gpu, on_news, HubClient()
        self.reports: dict[int, RankReport] = {}
        self.peers = self._gpu.peers = Peers(self._hub, lambda: (_users_line(), recorder.step, recorder.phase), halt)
        self._hub.on_reports = self._take_reports
        self._reported_on_gpu_0 = 0
        if own_rank():
            self.peers.before_waiting = self._report_memory_on_gpu_0

    def _take_reports(self, reports: dict[int, dict[str, Any]]) -> None:
        for rank, report in reports.items():
            self.reports[rank] = self.reports.get(rank, RankReport()) | cast(RankReport, report)
        if any("on_gpu_0" in report for report in reports.values()):
            self._on_news()

    def report(self, fields: RankReport) -> None:
        self._hub.tell("report", fields)

    def _report_memory_on_gpu_0(self) -> None:
        """A rank that uses no other GPU has been shown its own as the first, by CUDA_VISIBLE_DEVICES."""
        held = runtime.library().vgpu_held_bytes(0)
        if held != self._reported_on_gpu_0 and torch.cuda.is_initialized() and torch.cuda.current_device():
            self._reported_on_gpu_0 = held
            line = _line_of_the_most_on_gpu_0()
            self.report({"on_gpu_0": Holder(bytes=held, part="gathered", module=OTHER_RANKS, where=line)})

    def on_gpu_0(self) -> Holder | None:
        """What all the node's other ranks hold on rank 0's GPU, if each does as the one that holds the most."""
        holders = [report["on_gpu_0"] for report in self.reports.values() if "on_gpu_0" in report]
        if not (holders and self._gpu.cluster):
            return None
        most = max(holders, key=lambda holder: holder["bytes"])
        return most | {"bytes": most["bytes"] * (self._gpu.cluster.gpus_per_node - 1)}

    def context_bytes(self) -> int:
        """Their CUDA contexts there, which stay when the tensors have gone."""
        return _CONTEXT_BYTES * (self._gpu.cluster.gpus_per_node - 1) if self._gpu.cluster and self.on_gpu_0() else 0

    def end(self, stopped: bool) -> Halt | None:
        """Say that this rank is done. Rank 0 then waits for the others, which may yet fail or deadlock."""
        if own_rank():
            self._report_memory_on_gpu_0()
            self._hub.tell("end", stopped, False)
            return None
        return cast(Halt | None, self._hub.ask("end", stopped, True))

    def leave(self, why: str) -> None:
        self.report({"dropped": why})
        self._hub.tell("leave")

    def first(self, name: str) -> tuple[int, Any] | None:
        """The lowest rank that has reported this field, with its value. Of a dropped rank only `dropped` counts."""
        found = (
            (rank, dict(report).get(name))
            for rank, report in sorted(self.reports.items())
            if name == "dropped" or "dropped" not in report
        )
        return next(((rank, value) for rank, value in found if value), None)
