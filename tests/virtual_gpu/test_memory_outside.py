"""What a GPU holds outside torch's allocator decides an OOM near the limit."""

import json
import os
import subprocess

import pytest

from support.harness import ROOT

SCRIPT = """
import json, torch, torch.distributed as dist
free = [torch.cuda.mem_get_info()[0]]
dist.init_process_group("nccl")
for group in (None, None, dist.new_group([0, 1]), dist.new_group([0])):
    dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    free.append(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
print(json.dumps([torch.cuda.get_device_properties(0).total_memory, free]))
"""


def test_an_h100_offers_what_a_real_one_does_and_each_communicator_takes_some(real_python, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [real_python, "-m", "virtual_gpu", "--world-size=8", "--card=h100-80gb", "script.py"]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT / "bench")})
    total, free = json.loads(output)
    assert total / 2**30 == pytest.approx(79.19, abs=0.01)
    assert [(free[0] - each) / 2**20 for each in free[1:]] == [544, 544, 1088, 1088]
