"""The real worker, in which rank 1 fails as the case's seed says."""

import os
import signal
import sys
import time

import torch

from shardbench.worker.__main__ import main
from shardbench.worker.loop.training import Training


def fail(error):
    raise error


FAULTS = {
    1: ("backward", lambda: os.kill(os.getpid(), signal.SIGKILL)),
    2: ("optimizer", lambda: os.kill(os.getpid(), signal.SIGSEGV)),
    3: ("forward", lambda: fail(ValueError("planted"))),
    4: ("backward", lambda: fail(torch.cuda.OutOfMemoryError("CUDA out of memory"))),
    5: ("forward", lambda: torch.empty(2**50)),
    6: ("optimizer", lambda: time.sleep(3600)),
    7: ("optimizer", lambda: os.kill(os.getpid(), signal.SIGSTOP)),
    8: ("forward", lambda: fail(ValueError("planted"))),  # while rank 0 is deaf, and busy elsewhere
}
run = Training.run


def run_with_a_fault(training):
    phase, fault = FAULTS.get(training.settings.seed, (None, None))
    recorder = training.recorder
    enter = recorder.enter

    def entering(name):
        enter(name)
        if (recorder.rank, recorder.step, name) == (1, 2, phase):
            fault()
        if (recorder.rank, recorder.step, name, training.settings.seed) == (0, 2, "data", 8):
            time.sleep(3600)

    if training.settings.seed == 8:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    recorder.enter = entering
    run(training)


Training.run = run_with_a_fault
main(*sys.argv[1:])
