import subprocess
from pathlib import Path

import pytest

from shardbench.config.cards import card_of
from shardbench.envs.variables import worker_variables
from shardbench.schema.paths import cache_dir
from shardbench.schema.settings import Settings
from support.harness import ROOT, run_cli, run_script

A100 = "virtual:a100-80gb"
SQUARE_BYTES = 2 * 8192**2


@pytest.fixture(scope="module")
def facts(real_python, tmp_path_factory):
    decoys = tmp_path_factory.mktemp("driver")  # as on a machine with a GPU
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", "-o", decoys / name], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(decoys))
        variables = worker_variables(
            real_python, Settings(device=A100, alloc_conf="default"), ROOT / "bench", card_of(A100)
        )
    return run_script(real_python, "shim_facts.py", variables=variables)


def test_each_kind_of_work_costs_by_its_roofline(facts):
    padded = 2 * (8192**2 + 4096 * 108) * (8192 + 128)
    assert facts["product"]["COMPUTE"] == pytest.approx(padded / (0.869 * 0.928 * 312e12), rel=1e-4)
    assert facts["sum"]["MEMORY_TRAFFIC"] == pytest.approx(3 * SQUARE_BYTES / (0.8 * 2039e9))
    assert facts["upload"]["OFFLOAD"] == pytest.approx(SQUARE_BYTES / (0.8 * 32e9), rel=1e-3)


def test_torchs_attention_is_charged_as_causal_only_when_it_is(facts):
    per_key = 4 * (4 * 16 * 4096 * 64) / (0.77 * 0.88 * 0.869 * 312e12)
    assert [each["COMPUTE"] for each in facts["attention"]] == pytest.approx(
        [per_key * (n + 160) for n in (4096, 2048)]
    )


def test_streams_overlap_and_only_the_critical_path_is_counted(facts):
    assert facts["product"]["COMPUTE"] < facts["upload"]["OFFLOAD"]
    assert (facts["both"]["COMPUTE"], facts["both"]["OFFLOAD"]) == (0, pytest.approx(facts["upload"]["OFFLOAD"]))


def test_an_event_finishes_by_the_clock_and_polling_it_ends(facts):
    assert facts["done_at_once"] is False


def test_small_tensors_have_real_values_and_large_ones_read_as_unremarkable(facts):
    assert facts["values"] == [True, False, 7]
    assert facts["shaped_by_values"] == [[63, 1000]]
    assert facts["unknown_values"] == [False, True, 0]


def test_large_host_tensors_are_counted_and_not_written(facts):
    assert facts["host_bytes"] == 2 * 2**32 + SQUARE_BYTES
    assert facts["resident_bytes"] < 2**30


def test_an_unknown_call_fails_by_name(facts):
    assert (facts["known_so_far"], facts["unknown"]) == (None, [801, "cudaIpcGetEventHandle"])


def test_the_only_driver_loaded_is_the_shim(facts):
    (driver,) = facts["drivers"]
    assert Path(driver).is_relative_to((cache_dir() / "shim").resolve())


def test_with_no_compiler_the_case_is_unsupported_with_the_fix(real_python, tmp_path):
    variables = {"SHARDBENCH_CACHE": str(tmp_path / "cache"), "CC": "no-such-compiler"}
    run = run_cli(f"env={real_python}", f"device={A100}", "wandb.mode=disabled", out=tmp_path / "run", env=variables)
    assert run.code == 0
    assert {case["reason"] for case in run.summary["cases"]} == {
        "the virtual GPU needs a C compiler: install gcc or clang, or name one in CC"
    }
