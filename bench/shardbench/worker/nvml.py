"""NVML queries for the controller and the workers. They create no CUDA context."""

import os
from typing import Any

try:
    import pynvml
except ImportError:  # a user's own environment need not have it
    pynvml = None


def ask(query: str, *arguments: Any) -> Any:
    """The answer to `nvml<query>`, or None where this GPU or driver has none."""
    try:
        answer = getattr(pynvml, f"nvml{query}")(*arguments)
    except pynvml.NVMLError:
        return None
    return answer.decode() if isinstance(answer, bytes) else answer


def is_slice(card: Any) -> bool:
    return bool(ask("DeviceIsMigDeviceHandle", card))


def visible_cards() -> list[Any]:
    """Handles of the GPUs that CUDA shows a process, in its order when `CUDA_DEVICE_ORDER` is `PCI_BUS_ID`.

    Where there are MIG slices it is the first of them alone, since NCCL cannot join a slice to anything.
    """
    cards = _listed_cards()
    return [part for card in cards for part in _slices(card)][:1] or cards


def _slices(card: Any) -> list[Any]:
    """A GPU's MIG slices. A container sees the whole GPU, but may ask only its own slices about their memory."""
    if is_slice(card):
        return [card]
    places = range(ask("DeviceGetMaxMigDeviceCount", card) or 0)
    return [part for place in places if (part := ask("DeviceGetMigDeviceHandleByIndex", card, place))]


def _cards_and_faults() -> tuple[list[Any], list[str]]:
    """The GPUs that answer, and what is wrong with any others. CUDA too leaves out a GPU that does not answer."""
    if pynvml is None:
        return [], []
    # These mean that there is no GPU for this process, and not that one is broken.
    absent = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_NO_PERMISSION
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return [], [] if error.value in absent else [f"NVIDIA's driver does not answer ({error})"]
    cards, broken = [], []
    for index in range(count):
        try:
            cards.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            broken += [] if error.value in absent else [f"GPU {index} does not answer ({error})"]
    return cards, broken


def faults() -> list[str]:
    """What is wrong with this machine's driver or GPUs, unless the user has hidden them all."""
    return [] if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else _cards_and_faults()[1]


def _listed_cards() -> list[Any]:
    cards, _ = _cards_and_faults()
    if not cards:
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return cards
    visible = []
    for name in map(str.strip, listed.split(",")):
        if name.isdecimal():
            matches = cards[int(name) : int(name) + 1]
        elif name.startswith("MIG-"):
            matches = [card] if (card := ask("DeviceGetHandleByUUID", name)) else []
        else:
            matches = [card for card in cards if name and (ask("DeviceGetUUID", card) or "").startswith(name)]
        if len(matches) != 1:
            break  # as CUDA does, at the first entry that names no card
        visible += matches
    return visible
