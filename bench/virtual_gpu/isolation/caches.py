"""Where libraries keep their caches."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Caches(NamedTuple):
    downloads: list[Path]
    datasets: list[Path]
    others: list[Path]  # compiled kernels, fonts and the like, which change no result


def find_caches(variables: Mapping[str, str]) -> Caches:
    home = Path(variables.get("HOME") or Path.home()).resolve()

    def named(names: str, default: Path) -> Path:
        value = next(filter(None, map(variables.get, names.split())), str(default))
        return Path(re.sub(r"^~(?=/|$)", lambda _: str(home), value)).resolve()

    def only_caches(*folders: Path) -> list[Path]:
        """Leave out a folder that holds the user's own work too, as with HF_HUB_CACHE=."""
        return [f for f in folders if not any(own.is_relative_to(f) for own in (home, Path.cwd(), Path("/tmp")))]

    base = named("XDG_CACHE_HOME", home / ".cache")
    hugging_face = named("HF_HOME", base / "huggingface")
    hub, xet = (
        named("HF_HUB_CACHE HUGGINGFACE_HUB_CACHE", hugging_face / "hub"),
        named("HF_XET_CACHE", hugging_face / "xet"),
    )
    others = only_caches(
        xet,
        hub / ".locks",
        *(hugging_face / name for name in ("modules", "assets", "metrics", "evaluate")),
        *(base / name for name in ("torch/kernels", "matplotlib", "fontconfig", "wandb", "pip")),
        *(home / name for name in (".triton", ".nv", ".config/matplotlib")),
        named("TORCH_EXTENSIONS_DIR", base / "torch_extensions"),
        named("TRITON_CACHE_DIR", home / ".triton"),
        named("TORCHINDUCTOR_CACHE_DIR", base / "torch/inductor"),
    )
    downloads = only_caches(hub, xet, named("TORCH_HOME", base / "torch") / "hub")
    return Caches(downloads, only_caches(named("HF_DATASETS_CACHE", hugging_face / "datasets")), others)
