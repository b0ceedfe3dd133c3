"""Prints, as JSON, whether this environment can use the GPUs and compile kernels. `--compile` also compiles them."""

import importlib.util
import sys

import torch

from shardbench.schema.engines import ENGINES
from shardbench.schema.facts import Health
from shardbench.schema.json_files import to_json
from shardbench.worker import adam_kernels, features


def _compile_all() -> str | None:
    from shardbench.worker.loop.engines import engine_class

    if not torch.cuda.is_available():
        adam_kernels.build_for_ampere()
    engines = {entry.package: name for name, entry in ENGINES.items() if entry.package != "torch"}
    installed = [engine_class(name) for package, name in engines.items() if importlib.util.find_spec(package)]
    failures = (engine.load_kernels(on_host) for engine in installed for on_host in (False, True))
    return next(filter(None, failures), None)


if __name__ == "__main__":
    obstacle = _compile_all() if "--compile" in sys.argv else adam_kernels.obstacle()
    cuda_error = None
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cuda_error = " ".join(str(error).split())
    print(to_json(Health(features.stack({}).architectures, torch.version.cuda, cuda_error, obstacle)))
