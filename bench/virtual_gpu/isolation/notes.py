"""Says, once for each, which services were held back."""

import os
from collections.abc import Callable

TO_ALLOW = "only a measured run with write_files=true may reach it"

listeners: list[Callable[[str], None]] = []
_told: set[str] = set()


def tell(service: str) -> None:
    if service not in _told:
        _told.add(service)
        for listener in listeners:
            listener(service)


def tell_the_controller(service: str) -> None:
    """Add the service to the file that the controller reads when the command has ended."""
    if log := os.environ.get("VGPU_SERVICES_LOG"):
        with open(log, "a", encoding="utf-8") as file:  # noqa: PTH123 (pathlib is slow to import)
            print(service, file=file)
