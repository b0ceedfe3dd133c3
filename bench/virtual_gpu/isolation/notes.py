"""Says, once for each, which services were held back."""

from collections.abc import Callable

TO_ALLOW = "only a measured run with write_files=true may reach it"

listeners: list[Callable[[str], None]] = []
_told: set[str] = set()


def tell(service: str) -> None:
    if service not in _told:
        _told.add(service)
        for listener in listeners:
            listener(service)
