"""Keeps a command from servers whose reads cannot be told from their writes, such as a database, mail or StatsD.

This file covers TCP and UDP from Python. overlay/connections.c covers compiled clients and Unix sockets, for which it
asks `judge`.
"""

import errno
import os
import re
import sys
from types import FrameType
from typing import Any

from virtual_gpu.hooks.registry import patch
from virtual_gpu.isolation.notes import tell, tell_the_controller
from virtual_gpu.isolation.servers import is_allowed_socket, is_this_machine, may_write_to

CHECKED = "VGPU_CONNECTIONS_CHECKED"
"""Set for a program whose arguments have shown that it only reads."""

_GO_BETWEENS = re.compile(r"(socket|ssl|asyncio|socks)(\.|$)")
_HTTP_CLIENTS = r"(pip\._vendor\.)?(http|urllib3|httpcore2?|anyio|aiohttp|aiohappyeyeballs)"  # see network.py
_LAUNCHERS = r"torch|accelerate|deepspeed|colossalai|lightning\w*"  # which test whether a port is free
_MAY_CONNECT = re.compile(rf"({_HTTP_CLIENTS}|{_LAUNCHERS})(\.|$)")


def _why_blocked(host: str, port: int) -> str:
    server = f"port {port} of {host}" if port else host
    reason = f"The connection to {server} was blocked, because it could change data there"
    return f"{reason}. To allow it, export VGPU_ALLOWED_HOSTS={host}"


def _is_for_a_trusted_client() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and ((module := frame.f_globals.get("__name__", "")) == __name__ or _GO_BETWEENS.match(module)):
        frame = frame.f_back
    if not frame or _MAY_CONNECT.match(module):
        return bool(frame)
    # Other clients subclass http.client's connection, and connect in a method of it or in a helper of that.
    of_http = getattr(sys.modules.get("http.client"), "HTTPConnection", ())
    return any(isinstance(each.f_locals.get("self"), of_http) for each in (frame, frame.f_back) if each)


@patch
def refuse_other_protocols() -> None:
    """Every client that is written in Python connects through one of these two methods. All versions."""
    socket: Any = sys.modules["socket"]
    own, own_ex = socket.socket.connect, socket.socket.connect_ex

    def is_blocked(connection: Any, address: Any) -> bool:
        is_tcp = connection.family in (socket.AF_INET, socket.AF_INET6) and connection.type == socket.SOCK_STREAM
        if not is_tcp or CHECKED in os.environ or _is_for_a_trusted_client():
            return False
        return not may_write_to(os.fsdecode(address[0]) or "localhost", address[1])

    def connect(connection: Any, address: Any) -> None:
        if is_blocked(connection, address):
            tell(os.fsdecode(address[0]))
            raise PermissionError(errno.EACCES, _why_blocked(*address[:2]))
        own(connection, address)

    def connect_ex(connection: Any, address: Any) -> Any:
        """Scripts use this to ask whether a local port is taken. They are told so, but are not connected."""
        if not is_blocked(connection, address):
            return own_ex(connection, address)
        return 0 if is_this_machine(os.fsdecode(address[0]) or "localhost") else errno.EACCES

    socket.socket.connect, socket.socket.connect_ex = connect, connect_ex


@patch
def drop_datagrams() -> None:
    """UDP promises no delivery, so a client takes no harm if its datagrams are dropped. All versions."""
    socket: Any = sys.modules["socket"]
    blocked: set[Any] = set()

    def is_guarded(connection: Any) -> bool:
        is_internet = connection.family in (socket.AF_INET, socket.AF_INET6)
        return is_internet and connection.type == socket.SOCK_DGRAM and CHECKED not in os.environ

    def is_blocked(connection: Any, address: Any) -> bool:
        if not is_guarded(connection):
            return False
        host, port, *_ = address or connection.getpeername()
        if (host, port) not in blocked and not may_write_to(os.fsdecode(host) or "localhost", port, "udp"):
            blocked.add((host, port))
            tell(os.fsdecode(host))
        return (host, port) in blocked

    def guard(name: str) -> None:
        own = getattr(socket.socket, name)

        def send(connection: Any, data: Any, *rest: Any) -> Any:
            if not is_blocked(connection, rest[-1] if rest and isinstance(rest[-1], tuple) else None):
                return own(connection, data, *rest)
            return sum(memoryview(part).nbytes for part in (data if name == "sendmsg" else [data]))

        setattr(socket.socket, name, send)

    own_connect = socket.socket.connect

    def connect(connection: Any, address: Any) -> None:
        """It succeeds, since scripts use it to learn their own address. But a write to its descriptor then fails."""
        own_connect(connection, address)
        if is_guarded(connection) and not may_write_to(connection.getpeername()[0], address[1], "udp"):
            connection.shutdown(socket.SHUT_WR)

    socket.socket.connect = connect
    for name in ("send", "sendall", "sendto", "sendmsg"):
        guard(name)


def judge(protocol: str, server: str, port: str) -> None:
    """Print `yes` if a compiled client may connect. `server` is an address, or the path of a Unix socket."""
    if is_allowed_socket(server) if protocol == "unix" else may_write_to(server, int(port), protocol):
        print("yes")
    else:
        tell_the_controller(server)
        print(f"{_why_blocked(server, int(port))}.", file=sys.stderr)
