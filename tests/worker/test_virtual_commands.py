"""What a command on the virtual GPU takes from its launcher, its settings and the user's variables."""

import json
import re
import shlex

import pytest
import yaml

from support.harness import TESTS, run_cli

pytestmark = pytest.mark.all

USERS = TESTS / "worker" / "scripts" / "users"
DDP, FLASH = (shlex.quote(str(USERS / name)) for name in ("all_reduces.py", "colossal_flash.py"))
EXPANDABLE = "expandable_segments:True"
GRADIENT_BYTES = 4 * 8192**2


def predict(python, folder, cases, variables=None):
    config = {
        "env": str(python),
        "device": "virtual:h100-80gb",
        "wandb.mode": "disabled",
        "whole_job": False,
        "cases": [*cases.values()],
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    run = run_cli("config.yaml", out=folder / "run", cwd=folder, env=variables)
    logs = (run.folder / "trials" / case["id"] / "1" / "launch.log" for case in run.summary["cases"])
    results = zip(cases, run.summary["cases"], logs, strict=True)
    return {name: case | {"log": log.read_text()} for name, case, log in results}


def allocator_of(case):
    """The allocator's variables as the script saw them, and whether its segments were expandable."""
    return json.loads(re.search(r"allocator: (.*)", case["log"])[1])


@pytest.fixture(scope="module")
def predicted(real_python, tmp_path_factory):
    eight_nodes = f"torchrun --nnodes 8 --nproc-per-node 8 {DDP}"
    cases = {
        "eight nodes": {"command": eight_nodes},
        "one node of 128": {"command": f"torchrun --nproc-per-node 128 {DDP}"},  # more than torch can index
        "one node of 64": {"command": f"torchrun --nproc-per-node 64 {DDP}"},
        "slow network": {"command": eight_nodes, "network_gb_s": 10, "alloc_conf": "default"},
        "slow link": {"command": f'sh -ec "nvidia-smi; python {DDP} 2"', "link_gb_s": 10},
        "too new a GPU": {"command": f"python {DDP} 2", "device": "virtual:b200"},
        "flash": {"command": f"torchrun --nproc-per-node 2 {FLASH} gemini"},
    }
    return predict(real_python, tmp_path_factory.mktemp("commands"), cases, {"PYTORCH_ALLOC_CONF": EXPANDABLE})


def test_ranks_that_one_node_cannot_hold_are_priced_on_several(predicted):
    crowded, spread = predicted["one node of 64"], predicted["eight nodes"]
    assert (crowded["status"], crowded["settings"]["nodes"]) == ("ok", 8)
    assert crowded["step_time_s"] == pytest.approx(spread["step_time_s"], rel=0.001)
    assert (predicted["one node of 128"]["status"], predicted["one node of 128"]["settings"]["nodes"]) == ("ok", 16)


def test_a_command_takes_the_links_that_it_is_given(predicted):
    over_the_link_s, over_the_network_s = GRADIENT_BYTES / (0.6 * 10e9), 2 * 63 / 64 * GRADIENT_BYTES / (0.9 * 10e9)
    assert predicted["slow link"]["step_time_s"] == pytest.approx(over_the_link_s, rel=0.15)
    assert predicted["slow network"]["step_time_s"] == pytest.approx(over_the_network_s, rel=0.15)


def test_a_script_can_log_nvidia_smi(predicted):
    assert "This is shardbench's virtual GPU." in predicted["slow link"]["log"]


def test_the_exported_alloc_conf_reaches_the_script_unless_the_setting_overrules_it(predicted):
    variables, is_expandable = allocator_of(predicted["eight nodes"])
    assert (variables["PYTORCH_ALLOC_CONF"], is_expandable) == (EXPANDABLE, True)
    assert predicted["eight nodes"]["settings"]["alloc_conf"] == EXPANDABLE
    assert allocator_of(predicted["slow network"]) == [{}, False]


def test_a_torch_with_no_kernels_for_the_gpu_is_refused(predicted):
    case = predicted["too new a GPU"]
    assert case["status"] == "unsupported" and "has no kernels for the B200" in case["reason"]


def assert_attention_is_fused(case, heads):
    assert (case["status"], case["reason"], case["effective"]["attention"]) == ("ok", None, "sdpa")
    scores_bytes = 2 * heads * 4096**2 * 2
    assert case["peak_allocated_bytes"] < 3 * scores_bytes  # eager attention keeps them in bf16 and in fp32


def test_colossalais_flash_attention_is_predicted(predicted):
    assert_attention_is_fused(predicted["flash"], heads=4)


def test_colossalais_other_plugin_and_other_launchers(real_python, tmp_path):
    cases = {
        "hybrid": {"command": f"torchrun --nproc-per-node 2 {FLASH} hybrid"},
        "spawn": {"command": f"python {DDP} 20"},
        "colossalai": {"command": f"colossalai run --nproc_per_node 20 {DDP}"},
    }
    found = predict(real_python, tmp_path, cases, {"PYTORCH_CUDA_ALLOC_CONF": EXPANDABLE})
    assert_attention_is_fused(found["hybrid"], heads=2)
    assert [found[name]["settings"]["nodes"] for name in ("spawn", "colossalai")] == [3, 3]
    assert allocator_of(found["spawn"]) == [{"PYTORCH_CUDA_ALLOC_CONF": EXPANDABLE}, True]


LIGHTNING = """
import lightning, torch
fabric = lightning.Fabric(accelerator="cuda", devices=2, num_nodes=4, strategy="ddp")
fabric.launch()
model = torch.nn.Linear(64, 64)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
while True:
    fabric.backward(model(torch.ones(8, 64, device=fabric.device)).sum())
    optimizer.step()
"""


def test_lightning_accelerate_and_deepspeed_get_the_nodes_that_they_need(python_of, tmp_path):
    (tmp_path / "fabric.py").write_text(LIGHTNING)
    cases = {
        "lightning": {"command": "python fabric.py"},
        "accelerate": {"command": f"accelerate launch --multi_gpu --num_processes 32 {DDP}"},
        "deepspeed": {"command": f"deepspeed --num_gpus 32 --no_local_rank {DDP}"},
    }
    found = predict(python_of("examples"), tmp_path, cases)
    layouts = {name: (case["reason"], case["settings"]["nodes"]) for name, case in found.items()}
    assert layouts == dict.fromkeys(cases, (None, 4))
