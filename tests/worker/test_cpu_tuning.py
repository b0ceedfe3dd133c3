import os
import subprocess
import sys

import pytest

from support.harness import ROOT

TELL = "from shardbench.worker import cpu_tuning; cpu_tuning.steady_cpu_rank(); print(*cpu_tuning.applied, sep=',')"


@pytest.mark.parametrize(
    ("variables", "ours"),
    [
        ({}, True),
        ({"MALLOC_ARENA_MAX": "2"}, True),
        ({"GLIBC_TUNABLES": "glibc.malloc.arena_max=2"}, True),
        ({"MALLOC_TOP_PAD_": "4096"}, False),
        ({"GLIBC_TUNABLES": "glibc.malloc.arena_max=2:glibc.malloc.mmap_threshold=65536"}, False),
    ],
)
def test_only_a_users_own_thresholds_take_the_place_of_ours(variables, ours):
    variables |= {"PYTHONPATH": str(ROOT / "bench"), "PATH": os.defpath}
    said = subprocess.check_output([sys.executable, "-c", TELL], env=variables, text=True)
    assert said.strip().split(",") == ["SCHED_BATCH", *["malloc thresholds"] * ours]
