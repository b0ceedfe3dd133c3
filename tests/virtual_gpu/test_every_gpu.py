"""Every GPU model, under every torch that has kernels for it."""

import os
import shutil

import pytest

from shardbench.schema.environments import ENVIRONMENTS
from shardbench.schema.facts import has_kernels
from shardbench.schema.paths import cache_dir
from support.harness import ROOT, TESTS, marked, run_script
from virtual_gpu.costs.cards import CARDS, virtual_cards
from virtual_gpu.native.build import shim_variables


@pytest.mark.parametrize("env", [marked(env) for env in (*ENVIRONMENTS, "examples")])
def test_kernels_that_choose_their_code_by_the_gpu_run_on_each(python_of, tmp_path, env):
    variables = os.environ | shim_variables(python_of(env), CARDS["h100-80gb"], cache_dir() / "shim")
    script = shutil.copy(TESTS / "virtual_gpu" / "scripts" / "every_gpu.py", tmp_path)  # as a user's, outside our tree
    failures = run_script(python_of(env), script, variables=variables | {"PYTHONPATH": str(ROOT / "bench")})
    assert {name: failed for name, failed in failures.items() if failed} == {}
    builds = ENVIRONMENTS.get(env, ENVIRONMENTS["nightly"]).builds
    for name, card in virtual_cards().items():
        if all(has_kernels(build.architectures, card.architecture) for build in builds):
            assert failures[name] is not None, f"{name} was not tried"
