"""Puts an observer into a process, once it has imported torch."""

import atexit
import os
import sys
from dataclasses import replace
from types import TracebackType

from shardbench.schema.declare import chosen
from shardbench.schema.spec import Spec, TrialFiles
from shardbench.worker.patches import job_hooks, step_hooks, training_arguments
from shardbench.worker.record.recorder import Recorder
from shardbench.worker.script.observer import Observer
from shardbench.worker.script.rank import ScriptRank
from virtual_gpu import CannotPredict
from virtual_gpu.costs.cards import Card
from virtual_gpu.ranks.hub import own_rank


def attach(spec: Spec, files: TrialFiles, obstacle: CannotPredict | None) -> None:
    try:
        if obstacle:
            raise obstacle
        rank = _on_the_virtual_gpu(spec, files) if spec.card else ScriptRank(Recorder(spec.settings, files))
    except CannotPredict as error:
        ScriptRank(Recorder(replace(spec.settings, device="cpu"), files)).refuse(str(error))
    observer = Observer(rank)
    job_hooks.listen(observer, predicts=spec.settings.virtual, skips=bool(rank.skipper))
    step_hooks.listen(observer)
    training_arguments.follow(spec.settings.training_arguments, files.trainer)
    report = sys.excepthook

    def report_to_both(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        observer.failed(error)

    sys.excepthook = report_to_both
    atexit.register(observer.at_exit)


def _on_the_virtual_gpu(spec: Spec, files: TrialFiles) -> ScriptRank:
    from shardbench.worker.patches.torch_virtual import adapt_script
    from shardbench.worker.patches.virtual_engines import adapt_engines_when_imported
    from shardbench.worker.record.virtual import VirtualRecorder, leave_out_our_python
    from shardbench.worker.script.one_of_several import OneOfSeveralRanks
    from virtual_gpu.gpu import VirtualGpu

    assert spec.card
    card, settings = Card(**spec.card), spec.settings
    memory_mib = min(card.memory_mib, chosen(settings.memory_limit, card.memory_bytes) // 2**20)
    os.environ["VGPU_MEMORY_MIB"] = str(memory_mib)
    leave_out_our_python()
    gpu = VirtualGpu(replace(card, **settings.card_changes), rank=own_rank())
    gpu.follow_the_whole_program()
    adapt_script(settings, gpu)
    adapt_engines_when_imported(gpu)
    return OneOfSeveralRanks(VirtualRecorder(settings, files, gpu))
