"""NVML's counters, against a mock of its binding."""

import os
from dataclasses import replace
from types import SimpleNamespace as Struct
from unittest.mock import create_autospec

import pynvml
import pytest

from shardbench.config import resolve
from shardbench.config.sweep import load_sweep
from shardbench.envs import machine
from shardbench.schema.errors import SetupFailed
from shardbench.worker import nvml
from shardbench.worker.record.gpu_monitor import GpuMonitor
from virtual_gpu.costs.cards import matching_card, virtual_cards


@pytest.fixture
def library(monkeypatch):
    mock = create_autospec(pynvml)  # so that a function the binding lacks, or a wrong call, fails
    mock.NVMLError = pynvml.NVMLError
    mock.configure_mock(**{name: code for name, code in vars(pynvml).items() if name.startswith("NVML_ERROR_")})
    mock.nvmlDeviceGetCount.return_value = 3
    mock.nvmlDeviceGetHandleByIndex.side_effect = lambda index: f"card{index}"
    mock.nvmlDeviceGetUUID.side_effect = lambda card: f"GPU-{card}-uuid"
    mock.nvmlDeviceGetMemoryInfo.return_value = Struct(total=100, free=60, used=40)
    mock.nvmlSystemGetCudaDriverVersion.return_value = 12080
    mock.nvmlDeviceIsMigDeviceHandle.side_effect = lambda card: card.startswith("slice")
    mock.nvmlDeviceGetMaxMigDeviceCount.return_value = 0
    monkeypatch.setattr(nvml, "pynvml", mock)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return mock


@pytest.mark.parametrize(
    ("listed", "expected"),
    [("2,0", ["card2", "card0"]), ("GPU-card1", ["card1"]), ("0,-1,1", ["card0"]), ("7", []), ("", [])],
)
def test_only_the_cards_that_cuda_shows_are_counted(library, monkeypatch, listed, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert nvml.visible_cards() == expected


def test_the_survey_names_each_card(library):
    library.nvmlDeviceGetName.return_value = b"Tesla V100"
    library.nvmlDeviceGetCudaComputeCapability.return_value = (7, 0)
    assert machine.survey().gpus == [machine.Gpu("Tesla V100", 100, 60, 70)] * 3
    assert machine.survey().driver_cuda == "12.8"


def answering(answers, otherwise):
    def answer(*arguments):
        if arguments not in answers:
            raise pynvml.NVMLError(otherwise)
        return answers[arguments]

    return answer


@pytest.mark.parametrize("listed", [None, "0", "MIG-a,MIG-b"])
def test_a_mig_slice_gives_its_own_memory_and_its_cards_architecture(library, monkeypatch, listed):
    if listed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    slices, memory = {("card0", 2): "slice-a", ("card0", 3): "slice-b"}, Struct(total=20, free=19, used=1)
    library.nvmlDeviceGetMaxMigDeviceCount.return_value = 7
    library.nvmlDeviceGetMigDeviceHandleByIndex.side_effect = answering(slices, pynvml.NVML_ERROR_NOT_FOUND)
    library.nvmlDeviceGetHandleByUUID.side_effect = {"MIG-a": "slice-a", "MIG-b": "slice-b", "GPU-0": "card0"}.get
    library.nvmlDeviceGetMemoryInfo.side_effect = answering({("slice-a",): memory}, pynvml.NVML_ERROR_NO_PERMISSION)
    library.nvmlDeviceGetDeviceHandleFromMigDeviceHandle.return_value = "card0"
    capabilities = answering({("card0",): (10, 0)}, pynvml.NVML_ERROR_INVALID_ARGUMENT)
    library.nvmlDeviceGetCudaComputeCapability.side_effect = capabilities
    library.nvmlDeviceGetName.return_value = "B200 MIG 1g.23gb"
    assert machine.survey().gpus == [machine.Gpu("B200 MIG 1g.23gb", 20, 19, 100)]
    assert GpuMonitor(0, "GPU-0").read()["gpu/memory_used_bytes"] == 1


@pytest.mark.parametrize("own_pid", [os.getpid(), 999_999], ids=["own", "other"])
def test_counters_are_in_their_named_units_and_a_missing_one_is_null(library, own_pid):
    library.nvmlDeviceGetTotalEnergyConsumption.side_effect = [1000, 3500]
    library.nvmlDeviceGetPowerUsage.return_value = 250_000
    library.nvmlDeviceGetUtilizationRates.side_effect = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    library.nvmlDeviceGetComputeRunningProcesses.return_value = [Struct(pid=own_pid), Struct(pid=1)]
    mask = pynvml.nvmlClocksThrottleReasonSwPowerCap | pynvml.nvmlClocksThrottleReasonGpuIdle
    library.nvmlDeviceGetCurrentClocksThrottleReasons.return_value = mask
    probe = GpuMonitor(1, None)
    probe.before_step()
    values = probe.read()
    assert (values["gpu/energy_j"], values["gpu/power_w"], values["gpu/memory_used_bytes"]) == (2.5, 250, 40)
    assert (values["gpu/utilisation_percent"], values["gpu/other_processes"]) == (None, 1)
    assert values["throttle_reasons"] == ["power_cap"]
    library.nvmlDeviceGetTemperature.assert_called_with("card1", pynvml.NVML_TEMPERATURE_GPU)
    library.nvmlDeviceGetClockInfo.assert_called_with("card1", pynvml.NVML_CLOCK_SM)


def test_a_scripts_steps_have_energy_with_no_reading_between_them(library):
    library.nvmlDeviceGetTotalEnergyConsumption.side_effect = [1000, 3000, 7000]
    library.nvmlDeviceGetPowerUsage.return_value = library.nvmlDeviceGetCurrentClocksThrottleReasons.return_value = 0
    library.nvmlDeviceGetComputeRunningProcesses.return_value = []
    monitor = GpuMonitor(0, None)
    assert [monitor.read()["gpu/energy_j"] for _ in range(3)] == [None, 2, 4]


@pytest.mark.parametrize(("code", "faults"), [(pynvml.NVML_ERROR_GPU_IS_LOST, 1), (pynvml.NVML_ERROR_NO_PERMISSION, 0)])
def test_one_gpu_that_does_not_answer_leaves_the_others(library, code, faults):
    library.nvmlDeviceGetHandleByIndex.side_effect = answering({(0,): "card0", (2,): "card2"}, code)
    assert (nvml.visible_cards(), len(nvml.faults())) == (["card0", "card2"], faults)


def test_a_broken_driver_stops_a_run_that_would_fall_back_to_cpu(library):
    library.nvmlInit.side_effect = pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    with pytest.raises(SetupFailed, match="driver does not answer"):
        resolve.for_machine(load_sweep(None, []).cases, machine.survey())
    assert resolve.for_machine(load_sweep(None, ["device=cpu"]).cases, machine.survey())
    library.nvmlInit.side_effect = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert resolve.for_machine(load_sweep(None, []).cases, machine.survey())[0].settings.device == "cpu"


def test_a_mig_slice_is_not_taken_for_its_gpu():
    name, cards = "NVIDIA A100-SXM4-80GB MIG 3g.40gb", virtual_cards()
    assert (matching_card(cards, name), matching_card(cards, name.partition(" MIG")[0])) == (None, "a100-80gb")
    assert matching_card(cards | {"mine": replace(cards["a100-80gb"], matches="MIG 3g")}, name) == "mine"
