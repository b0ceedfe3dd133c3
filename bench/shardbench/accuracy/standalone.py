"""What `selfcheck` and `calibrate` share so that they can start in a Python that has torch and no network.

The controller's libraries are used where they are installed. All else here needs the standard library alone.
"""

import importlib.util
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from shardbench.schema.calibration import GpuFacts
from shardbench.schema.common_settings import VIRTUAL
from shardbench.schema.declare import AUTO
from shardbench.schema.errors import BadInput, SetupFailed, check_among
from shardbench.schema.settings import Settings
from virtual_gpu.costs.cards import Card, matching_card, nearest_card, virtual_cards

_CONTROLLER_LIBRARIES = ("yaml", "pydantic", "rich", "filelock", "psutil", "uv")


def has(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))


def known_cards() -> dict[str, Card]:
    """The GPU models, with the user's cards.yaml if the libraries that read it are installed."""
    if not has("yaml", "pydantic"):
        return virtual_cards()
    from shardbench.config.cards import all_cards

    return all_cards()


def stand_in_for(device: str, cards: dict[str, Card]) -> Card | None:
    """The virtual GPU that takes the real one's place, or None for `cuda`."""
    check_among("device", device, ["cuda", *(VIRTUAL + name for name in cards)])
    return cards.get(device.removeprefix(VIRTUAL))


def card_name(cards: dict[str, Card], gpu: GpuFacts) -> str:
    return matching_card(cards, gpu.name) or nearest_card(cards, gpu.architecture, gpu.multiprocessors, gpu.memory_mib)


def python_to_use(device: str, env: str = AUTO, without_a_gpu: str | None = None) -> Path:
    """The running Python if it has torch, and otherwise one of our environments. `env` may name either kind.

    `without_a_gpu` is the virtual device to choose an environment for, if this machine has no GPU.
    """
    if "/" in env or (env != AUTO and not has(*_CONTROLLER_LIBRARIES)):
        path = Path(shutil.which(env) or env).absolute()
        return path / "bin" / "python" if path.is_dir() else path
    if env == AUTO and (has("torch") or not has(*_CONTROLLER_LIBRARIES)):
        return Path(sys.executable)
    from shardbench.config.environments import with_environments
    from shardbench.envs.install import python_for
    from shardbench.envs.machine import survey
    from shardbench.report.console import make_console
    from shardbench.schema.environments import ENVIRONMENTS

    check_among("env", env, [AUTO, *ENVIRONMENTS])
    if device == "cuda" and not (machine := survey()).gpus:
        if not without_a_gpu:
            problem = "; ".join(machine.gpu_faults) or "this machine shows no GPU"
            raise BadInput(f"{problem}. To try this without one, give --device virtual:a100-80gb.")
        device = without_a_gpu
    (settings,) = with_environments([Settings.from_flat({"device": device, "engine": "gemini", "env": env})], survey())
    return python_for(settings.env, make_console(stderr=True))


def exit_status(work: Callable[[], bool]) -> int:
    """Do a command's work, which returns whether it succeeded, and explain any error."""
    try:
        return int(not work())
    except (BadInput, SetupFailed, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt:
        return 130
