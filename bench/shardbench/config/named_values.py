"""Values that name something: a model, a file, an environment. A path becomes absolute."""

import os
import re
from pathlib import Path

from shardbench.config.cards import all_cards
from shardbench.schema.common_settings import VIRTUAL
from shardbench.schema.environments import CONDA_PREFIX, ENVIRONMENTS
from shardbench.schema.errors import BadInput, nearest
from shardbench.schema.facts import ALLOCATOR_OPTIONS
from shardbench.schema.presets import AUTO_PRESETS, PRESETS

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ALLOCATOR_VALUES = {
    "expandable_segments": ("true|false", "True or False"),
    "max_split_size_mb": (r"2[1-9]|[3-9]\d|[1-9]\d{2,}", "a whole number above 20"),
    "garbage_collection_threshold": (r"0?\.\d*[1-9]\d*", "between 0 and 1"),
    "backend": ("native", "native, the only one that keeps the counters"),
}


def _existing(text: str, base: Path) -> Path | None:
    """Find a path beside the config, or else in the working folder. Links are kept, as a venv's Python is one."""
    try:
        paths = [Path(os.path.normpath(start / Path(text).expanduser())) for start in (base, Path.cwd())]
        return next((path for path in paths if path.exists()), None)
    except (OSError, RuntimeError):  # too long a name, or an unknown user's home
        return None


def _folder_or_hub_id(text: str, base: Path) -> str | None:
    folder = _existing(text, base)
    if folder and folder.is_dir():
        return str(folder)
    return text if _HUB_ID.fullmatch(text) else None


def _model(text: str, base: Path) -> str:
    names = [*PRESETS, *AUTO_PRESETS]
    if text.lower() in names:
        return text.lower()
    found = _folder_or_hub_id(text, base)
    if found is None:
        hint = f"Did you mean '{nearest(text, names)}'? A model on the hub needs its owner, as in OWNER/{text}."
        raise BadInput(f"model '{text}' is not a preset or a folder. {hint}")
    if Path(found).is_absolute() and not (Path(found) / "config.json").is_file():
        raise BadInput(f"the model folder {found} has no config.json.")
    return found


def _tokenizer(text: str, base: Path) -> str:
    found = "bytes" if text.lower() == "bytes" else _folder_or_hub_id(text, base)
    if found is None:
        raise BadInput(f"tokenizer '{text}' is not a folder or a hub id (owner/name). Did you mean 'bytes'?")
    return found


def _data(text: str, base: Path) -> str:
    if text.lower() == "synthetic":
        return "synthetic"
    path = _existing(text, base)
    if path is None or not path.is_file():
        folder = _existing(str(Path(text).parent), base)
        beside = [str(Path(text).parent / file.name) for file in folder.glob("*.*") if file.is_file()] if folder else []
        raise BadInput(f"there is no data file '{text}'. Did you mean '{nearest(text, ['synthetic', *beside])}'?")
    return str(path)


def _encoding(text: str, base: Path) -> str:
    try:
        "".encode(text)
    except (LookupError, ValueError) as error:
        raise BadInput(f"there is no encoding '{text}'. Use one of Python's names, as in cp1251 or gbk.") from error
    return text.lower()


def _device(text: str, base: Path) -> str:
    if text.lower() in ("cuda", "cpu"):
        return text.lower()
    names = ["auto", "cuda", "cpu", *(VIRTUAL + name for name in all_cards())]
    if text.lower() not in names:
        hint = f"Did you mean '{nearest(text, names)}'? Choices: {', '.join(names)}."
        raise BadInput(f"device cannot be '{text}'. {hint}")
    return text.lower()


def _env(text: str, base: Path) -> str:
    if text.lower() in ENVIRONMENTS:
        return text.lower()
    if text.startswith(CONDA_PREFIX) and text != CONDA_PREFIX:
        return text
    path = _existing(text, base) if os.sep in text else None
    if path and path.is_dir():
        path = path / "bin" / "python"
    if path and path.is_file() and os.access(path, os.X_OK):
        return str(path)
    names = ["auto", *ENVIRONMENTS]
    raise BadInput(
        f"env '{text}' is not an environment, conda:NAME or a Python. Did you mean '{nearest(text, names)}'?"
    )


def _alloc_conf(text: str, base: Path) -> str:
    if text.lower() == "default":
        return "default"
    conf = text.replace("+", ",").replace(" ", "")
    for option in re.sub(r"\[.*?\]", "list", conf).split(","):
        name, _, value = option.partition(":")
        if name not in ALLOCATOR_OPTIONS:
            guess = nearest(name, ["default", *ALLOCATOR_OPTIONS])
            raise BadInput(f"alloc_conf has no option '{name}'. Did you mean '{guess}'?")
        if not value:
            raise BadInput(f"alloc_conf's {name} needs a value, as in expandable_segments:True.")
        pattern, wanted = _ALLOCATOR_VALUES.get(name, (".*", ""))
        if not re.fullmatch(pattern, value, re.IGNORECASE):
            raise BadInput(f"alloc_conf's {name} must be {wanted}, not '{value}'.")
    # torch accepts only these two spellings.
    return re.sub(r"(?i):(true|false)\b", lambda word: f":{word[1].capitalize()}", conf)


# Each is named after its key.
RESOLVERS = {each.__name__[1:]: each for each in (_model, _tokenizer, _data, _encoding, _device, _env, _alloc_conf)}
