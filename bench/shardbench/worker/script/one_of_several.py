"""A predicted rank that runs beside others, and how the job ends when any of them does."""

import contextlib
import os
import re
from typing import Any, NoReturn, cast

import torch

from shardbench.schema.records import Failed, Job, RankReport
from shardbench.worker.memory.profiler import MemoryProfiler
from shardbench.worker.record.virtual import VirtualRecorder
from shardbench.worker.script.other_ranks import OtherRanks
from shardbench.worker.script.rank import wait_to_be_killed
from shardbench.worker.script.virtual import VirtualScriptRank
from virtual_gpu.ranks.hub import own_rank, when_a_hub_runs
from virtual_gpu.ranks.matching import Halt
from virtual_gpu.simulate.simulator import Deadlock

_MISMATCH = re.compile("shapes cannot be multiplied|must match the size|same device|same dtype|should be the same")


class OneOfSeveralRanks(VirtualScriptRank):
    """A crash after the timed steps, or in another rank than 0, may be our doing, so it only limits what is seen."""

    def __init__(self, recorder: VirtualRecorder) -> None:
        self._ranks: OtherRanks | None = None
        self._late_error: str | None = None
        self._recorder, self._timed_stages = recorder, [0]
        super().__init__(recorder)
        when_a_hub_runs(lambda: setattr(self, "_ranks", OtherRanks(recorder, self._halt, self._share_the_gpu)))

    def collectives(self) -> int:
        return self._ranks.peers.calls if self._ranks else 0

    def agree_to_run(self, question: tuple[int, int], wants_to_run: bool, with_others: bool) -> bool:
        """All ranks skip a call or none does, or their collectives would no longer match."""
        if not (self._ranks and self.collectives()):
            return super().agree_to_run(question, wants_to_run, with_others)
        if not with_others:
            return wants_to_run
        agreed = self._ranks.peers.vote((self.step, *question), (wants_to_run, self.progress.wants_to_finish()))
        self.progress.is_finishing |= bool(agreed and agreed[1])
        return agreed is None or agreed[0]

    # What the other ranks put on GPU 0.

    def shared_bytes(self) -> tuple[int, int, int]:
        allocated, reserved, contexts = super().shared_bytes()
        if self._ranks and (holder := self._ranks.on_gpu_0()):
            return allocated + holder["bytes"], reserved + holder["bytes"], contexts + self._ranks.context_bytes()
        return allocated, reserved, contexts

    def _share_the_gpu(self) -> None:
        self.make_room_for_others()
        if torch.cuda.memory_reserved(0) > self.room():
            own = torch.cuda.memory_reserved(0) / 2**30
            self.fail(torch.cuda.OutOfMemoryError(f"CUDA out of memory on GPU 0, where rank 0 holds {own:.2f} GiB"))
            wait_to_be_killed()

    def _held_at_failure(self, profiler: MemoryProfiler, error: BaseException) -> dict[str, Any]:
        held = super()._held_at_failure(profiler, error)
        if self._ranks and (holder := self._ranks.on_gpu_0()) and "holders" in held:
            held["holders"] = sorted([holder, *held["holders"]], key=lambda each: -each["bytes"])
        return held

    def _time_the_pipeline(self) -> None:
        """Once every stage has saved the log of its timed steps, rank 0 simulates them together.

        The stages become known one by one, so this is done again whenever there are more.
        """
        reports = self._ranks.reports if self._ranks and self.timed_steps_are_done else {}
        stages = [0, *sorted(rank for rank, report in reports.items() if report.get("is_a_stage"))]
        if stages == self._timed_stages:
            return
        if all(self._recorder.files.work_log(rank).exists() for rank in stages):
            self._timed_stages = stages
            with contextlib.suppress(Deadlock):  # then its time stays approximated, which is a finding
                self._recorder.write_pipeline(stages, 1 if self.state.knows_its_pipeline() else len(stages))

    # Endings.

    def job_so_far(self, stopped_because: str | None) -> Job:
        job = super().job_so_far(stopped_because)
        if self._ranks and self._ranks.reports:
            job["other_ranks"] = {str(rank): report for rank, report in sorted(self._ranks.reports.items())}
        return job | {"late_error": self._late_error} if self._late_error else job

    def report(self, stopped_because: str | None) -> None:
        self._time_the_pipeline()
        super().report(stopped_because)
        if self._ranks and own_rank():
            own = {
                key: value
                for key, value in self.job_so_far(stopped_because).items()
                if key in RankReport.__annotations__
            }
            self._ranks.report(cast(RankReport, own))

    def finish(self, stopped_because: str | None) -> None:
        if not self._ranks:
            super().finish(stopped_because)
        elif own_rank():
            super().finish(stopped_because)
            self._exit(stopped=stopped_because not in (None, self.progress.finished_early))
        else:
            self.read_peaks()
            self.report(stopped_because)
            self._conclude(
                stopped_because, self._ranks.end(stopped_because not in (None, self.progress.finished_early))
            )

    def _conclude(self, stopped_because: str | None, halt: Halt | None) -> None:
        """Write rank 0's last records, once every other rank has ended."""
        assert self._ranks
        self._has_ended = True
        if failed := self._ranks.first("failure"):
            super().end_with(failed[1] | {"rank": failed[0]})
        elif halt and halt.call and halt.rank is not None:
            call = halt.call
            place = Failed(rank=halt.rank, step=call.step, phase=call.phase or "setup")
            super().end_with({**place, "status": "deadlock", "reason": halt.reason})
        elif self.timed_steps_are_done:
            super().finish(stopped_because or (self._ranks.first("stopped_because") or (0, None))[1])

    def _halt(self, halt: Halt) -> NoReturn:
        assert self._ranks
        if not own_rank():
            self._conclude(None, halt if halt.why == "deadlock" else self._ranks.end(stopped=True))
            wait_to_be_killed()
        if halt.why == "not needed":
            self._ranks.report({"phases": []})
        elif self.recorder.records:
            self.read_peaks()
            self.report(None)
        self._exit(stopped=halt.why != "not needed")

    def _exit(self, stopped: bool) -> NoReturn:
        assert self._ranks
        self._ranks.end(stopped)
        os._exit(0)

    def end_with(self, failure: dict[str, Any], error: BaseException | None = None) -> None:
        is_certain = failure["status"] == "oom" or self._is_the_scripts_own(error)
        if self._ranks and own_rank():
            if is_certain:
                super().end_with(failure)
                self._ranks.report({"failure": cast(Failed, failure)})
                self._exit(stopped=True)
            self._ranks.leave(failure["reason"])
            os._exit(0)
        if self.timed_steps_are_done and not is_certain:
            self._late_error = failure["reason"]
            self.finish("the script failed, perhaps only on the virtual GPU")
        else:
            super().end_with(self._with_other_ranks(failure))

    def _is_the_scripts_own(self, error: BaseException | None) -> bool:
        """Whether no made-up value or skipped step can have caused an error."""
        is_a_mismatch = hasattr(error, "_is_from_a_model") and bool(_MISMATCH.search(str(error)))
        may_follow_from_a_value = self.recorder.files.unknown_values.exists()
        return isinstance(error, NameError | ImportError | SyntaxError) or (
            is_a_mismatch and not may_follow_from_a_value
        )

    def _with_other_ranks(self, failure: dict[str, Any]) -> dict[str, Any]:
        """Add what the other ranks have to do with rank 0's failure."""
        holder, dropped = self._ranks and self._ranks.on_gpu_0(), self._ranks and self._ranks.first("dropped")
        if holder and failure["status"] == "oom":
            line = f", at {holder['where']}" if holder["where"] else ""
            more = f"The node's other ranks have put {holder['bytes'] / 2**30:.2f} GiB on GPU 0{line}"
        elif dropped and failure["status"] == "crashed":
            more = f"Before that, rank {dropped[0]} failed: {dropped[1]}"
        else:
            return failure
        return failure | {"reason": f"{failure['reason']}. {more}"}

    def at_exit(self) -> None:
        super().at_exit()
        if self._ranks and not self._has_ended and self.collectives():  # it has not trained, or not for long enough
            if own_rank():
                self._exit(stopped=False)
            self._conclude(None, self._ranks.end(stopped=False))
