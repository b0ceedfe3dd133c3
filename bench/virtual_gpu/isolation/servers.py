"""Tells the servers that a command may write to from all others: its own, and those that the user has allowed."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator
from pathlib import Path

OVERLAY_LIBRARY = "libvgpu-overlay.so"
_LISTENING = "0A"  # the state in /proc/net/tcp


@functools.cache
def _addresses(host: str) -> list[str]:
    try:
        return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def is_this_machine(host: str) -> bool:
    for address in _addresses(host):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 80))  # which sends nothing, and only chooses the address to send from
            return probe.getsockname()[0] in (address, "127.0.0.1", "::1", "::ffff:127.0.0.1")
    return False


def _listeners(port: int) -> frozenset[str]:
    """The sockets that listen on a port, named as a process's file descriptors name them."""
    rows = (line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:])
    return frozenset(f"socket:[{row[9]}]" for row in rows if row[3] == _LISTENING and row[1].endswith(f":{port:04X}"))


def _open_files(process: Path) -> Iterator[str]:
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # it has just been closed
            yield str(descriptor.readlink())


@functools.cache
def _is_held_by_the_command(sockets: frozenset[str]) -> bool:
    """The command's processes are known by the library that is preloaded into each."""
    for process in (path for path in Path("/proc").iterdir() if path.name.isdecimal()):
        with contextlib.suppress(OSError):  # it may have ended, or be another user's
            holds_one = not sockets.isdisjoint(_open_files(process))
            if holds_one and (process.name == str(os.getpid()) or OVERLAY_LIBRARY in (process / "maps").read_text()):
                return True
    return False


def is_allowed(host: str) -> bool:
    allowed = [name.strip() for name in os.environ.get("VGPU_ALLOWED_HOSTS", "").lower().split(",") if name.strip()]
    if "*" in allowed or host.lower() in allowed:
        return True
    address = "127.0.0.1" if host == "localhost" else host.removeprefix("::ffff:")
    is_an_address = ":" in address or address.replace(".", "").isdecimal()
    return is_an_address and any(address in _addresses(name) for name in allowed)


def may_write_to(host: str, port: int) -> bool:
    """A local port that nobody listens on counts too, so that a script can wait for its own server to start."""
    if is_allowed(host):
        return True
    if not is_this_machine(host):
        return False
    listeners = _listeners(port)
    return not listeners or _is_held_by_the_command(listeners)
