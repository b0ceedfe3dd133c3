"""Cards, drivers and system libraries that this machine does not have."""

import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

from shardbench.config import environments, resolve
from shardbench.config.sweep import load_sweep
from shardbench.envs import doctor, install, variables
from shardbench.launch.warm import WarmWorker
from shardbench.schema.environments import ENVIRONMENTS, Build
from shardbench.schema.errors import SetupFailed
from shardbench.schema.facts import Gpu, Health, Machine, Stack
from shardbench.schema.settings import Settings
from virtual_gpu.costs.cards import CARDS

ON_CUDA = Settings(device="cuda", alloc_conf="default")
CLASH = "ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4, version libnvJitLink.so.12"


def machine(architecture, driver, gpus=2):
    return Machine("CPU", 16, 2**37, [Gpu("Card", 2**36, 2**36, architecture)] * gpus, driver_cuda=driver)


@pytest.fixture
def resolved(tmp_path):
    def resolved(text, here):
        (tmp_path / "study.yaml").write_text(text)
        return resolve.for_machine(load_sweep(tmp_path / "study.yaml", []).cases, here)

    return resolved


@pytest.mark.parametrize(
    ("text", "architecture", "driver", "envs"),
    [
        ("engine: [fsdp, gemini]", 90, "12.0", ["cai-latest"] * 2),
        ("engine: [fsdp, gemini]", 100, "12.8", ["cai-cu128"] * 2),
        ("engine: [fsdp, gemini]", 120, "13.3", ["cai-cu128"] * 2),
        ("engine: [fsdp, gemini]", 80, "11.8", ["cai"] * 2),
        ("engine: [fsdp2, gemini]", 103, "13.0", ["nightly", "cai-cu128"]),
        ("engine: fsdp", 130, "14.0", ["nightly"]),
        ("device: cpu", 100, "12.8", ["cai-latest"]),
        ("device: [cpu, cuda]", 100, "12.8", ["cai-cu128"] * 2),
        ("device: virtual:h100-80gb", 80, "11.8", ["cai-latest"]),
    ],
)
def test_auto_chooses_by_card_and_driver(resolved, text, architecture, driver, envs):
    cases = resolved(text, machine(architecture, driver))
    assert [(case.settings.env, case.refusal) for case in cases] == [(env, None) for env in envs]


def test_auto_chooses_by_a_virtual_card_too(resolved, monkeypatch):
    monkeypatch.setattr(environments, "virtual_card", lambda _: replace(CARDS["h200"], architecture=100))
    assert resolved("device: virtual:h200", machine(80, None, gpus=0))[0].settings.env == "cai-cu128"


@pytest.mark.parametrize(
    ("text", "architecture", "driver", "words"),
    [
        ("{engine: gemini, env: cai-latest}", 100, "12.8", "has no kernels for the Card: use env=cai-cu128"),
        ("{engine: gemini, env: nightly}", 120, "12.8", "has no gemini: use env=cai-cu128"),
        ("env: cai-latest", 80, "11.8", "needs a driver for CUDA 12, and this one is for 11.8: use env=cai"),
        ("engine: gemini", 90, "11.8", "is for 11.8: upgrade the driver"),
        ("engine: gemini", 130, "14.0", "env=PATH, whose torch suits the GPU and which has gemini"),
    ],
)
def test_a_hopeless_environment_is_refused_before_any_download(resolved, text, architecture, driver, words):
    assert resolved(text, machine(architecture, driver))[0].refusal.endswith(words)


def test_a_nightly_made_on_another_machine_is_to_be_updated(resolved):
    here = machine(70, "12.4")
    refusal = environments.stack_refusal(
        resolved("engine: deepspeed", here)[0].settings, Stack("2.16.0", [], [75, 80], {}), here
    )
    assert "run `env update nightly`" in refusal and "cai-latest" not in refusal


def test_a_gpu_whose_memory_is_unknown_gets_no_tiny_model(resolved):
    here = Machine("CPU", 16, 2**37, [Gpu("Card", 0, 0, 80)])
    assert resolved("engine: fsdp", here)[0].settings.model == "gpt2"


def test_doctor_does_not_offer_a_download_that_cannot_use_the_card():
    (check,) = doctor.check_environment(ENVIRONMENTS["cai-latest"], machine(100, "12.8"))
    assert "no kernels" in check.detail and check.fix.endswith("among cai-cu128, nightly.")


def test_doctor_finds_a_driver_too_old_for_every_environment(monkeypatch):
    monkeypatch.setattr(doctor.nvml, "ask", lambda query: "520.61")
    check = next(doctor.check_gpus(machine(90, "11.8")))
    assert (check.state, check.fix) == ("problem", "Upgrade the driver.")


@pytest.mark.parametrize(
    ("gpus", "mib", "states"), [(2, 64, ["problem"]), (1, 64, ["note"]), (0, 64, []), (2, 1024, [])]
)
def test_doctor_warns_of_dockers_shared_memory(monkeypatch, tmp_path, gpus, mib, states):
    monkeypatch.setattr(doctor, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(doctor.shutil, "disk_usage", lambda path: SimpleNamespace(free=mib * 2**20))
    checks = doctor.check_shared_memory(machine(80, "12.4", gpus))
    assert [check.state for check in checks if "--shm-size" in check.fix] == states


def test_a_clash_of_libraries_is_blamed_on_the_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/cuda/lib64")
    monkeypatch.setattr(install, "is_ready", lambda environment: True)
    monkeypatch.setattr(doctor, "ask_worker", lambda python: Health([], error=CLASH))
    (check,) = doctor.check_environment(ENVIRONMENTS["cai-latest"], machine(80, "12.2"))
    assert "unset LD_LIBRARY_PATH" in check.fix
    (tmp_path / "python").write_text(f"#!/bin/sh\necho '{CLASH}'\n")
    (tmp_path / "python").chmod(0o755)
    with pytest.raises(SetupFailed, match="unset LD_LIBRARY_PATH"):
        _ = WarmWorker(tmp_path / "python", ON_CUDA, [], tmp_path).stack


def test_libraries_come_from_the_shim_then_the_environment_then_the_system(monkeypatch, tmp_path):
    own = tmp_path / "lib/python3.11/site-packages/nvidia/nvjitlink/lib"
    own.mkdir(parents=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/cuda/lib64")
    monkeypatch.setattr("virtual_gpu.native.build._compiled", lambda python, cache: "/shim")
    monkeypatch.setenv("VGPU_FAST_PATH", "0")
    for card, first in ((None, ""), (CARDS["h200"], "/shim:")):
        found = variables.worker_variables(tmp_path / "bin" / "python", ON_CUDA, tmp_path, card)
        assert found["LD_LIBRARY_PATH"] == f"{first}{own}:/cuda/lib64"


def system_library(folder, monkeypatch, name, source):
    (folder / "versions").write_text(f"{name} {{ global: *; }};")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-Wl,--version-script=versions", "-o", name]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))


@pytest.mark.all
@pytest.mark.parametrize("env", ENVIRONMENTS)
def test_each_torch_is_the_declared_build_and_starts_beside_an_old_cuda(python_of, monkeypatch, tmp_path, env):
    python = python_of(env)
    system_library(tmp_path, monkeypatch, "libnvJitLink.so.12", "int __nvJitLinkCreate_12_0(void) { return 0; }")
    health = doctor.ask_worker(python)
    assert health.error is None
    assert Build(int(health.cuda.partition(".")[0]), tuple(health.architectures)) in ENVIRONMENTS[env].builds


@pytest.mark.all
def test_a_driver_that_is_too_old_makes_a_case_unsupported(real_python, monkeypatch, tmp_path):
    old = "int cuInit(int flags) { return 0; } int cuDriverGetVersion(int *version) { *version = 11040; return 0; }"
    system_library(tmp_path, monkeypatch, "libcuda.so.1", old)
    code = """if True:
        import torch, types, shardbench.worker.loop.rank as rank
        from shardbench.worker.failures import classify
        torch.cuda.is_available = lambda: True  # as NVML answers
        try:
            rank._take_device(types.SimpleNamespace(threads=1, device="cuda"))
        except Exception as error:
            print(classify(error))"""
    variables.link_package(tmp_path)
    given = os.environ | {"PYTHONPATH": str(tmp_path), "LOCAL_RANK": "0"}
    said = subprocess.run([real_python, "-c", code], env=given, capture_output=True, text=True).stdout
    assert "'status': 'unsupported'" in said and "too old (found version 11040)" in said
