"""Puts an observer into a process, once it has imported torch."""

import atexit
import os
import sys
from dataclasses import replace
from types import TracebackType

from shardbench.schema.declare import chosen
from shardbench.schema.spec import Spec, TrialFiles
from shardbench.worker.compat import step_hooks
from shardbench.worker.observer.observer import Observer
from shardbench.worker.observer.recorder import Recorder
from virtual_gpu import CannotPredict
from virtual_gpu.cards import Card


def attach(spec: Spec, files: TrialFiles, obstacle: CannotPredict | None) -> None:
    try:
        if obstacle:
            raise obstacle
        recorder = _on_the_virtual_gpu(spec, files) if spec.card else Recorder(spec.settings, files)
    except CannotPredict as error:
        Recorder(replace(spec.settings, device="cpu"), files).refuse(str(error))
    observer = Observer(spec.settings, recorder)
    step_hooks.listen(observer)
    report = sys.excepthook

    def report_to_both(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        observer.failed(error)

    sys.excepthook = report_to_both
    atexit.register(observer.at_exit)


def _on_the_virtual_gpu(spec: Spec, files: TrialFiles) -> Recorder:
    from shardbench.worker.compat.virtual_engines import adapt_engines_when_imported
    from shardbench.worker.compat.virtual_scripts import adapt_script
    from shardbench.worker.observer.virtual import VirtualRecorder
    from shardbench.worker.off_the_clock import leave_out_our_python
    from virtual_gpu.gpu import VirtualGpu

    assert spec.card
    card, settings = Card(**spec.card), spec.settings
    memory_mib = min(card.memory_mib, chosen(settings.memory_limit, card.memory_bytes) // 2**20)
    os.environ["VGPU_MEMORY_MIB"] = str(memory_mib)
    leave_out_our_python()
    gpu = VirtualGpu(replace(card, **settings.card_changes))
    gpu.follow_the_whole_program()
    adapt_script(settings)
    adapt_engines_when_imported(gpu)
    return VirtualRecorder(settings, files, gpu)
