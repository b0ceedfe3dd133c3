"""One rule for every service that has no patch of its own: an HTTP request that writes to a server is not sent.

The client is told that it succeeded, because an error would be retried or would end the job.
"""

import io
import re
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from virtual_gpu.hooks.registry import patch
from virtual_gpu.isolation.notes import tell
from virtual_gpu.isolation.servers import may_write_to

# Requests that change nothing, although their method says otherwise. They are known by their path.
_READS = re.compile(
    r"/(token|GetToken)$|:generate(Access|Id)Token$"  # credentials
    r"|/api/validate-yaml$|/paths-info(/[^/]+)?$|/git-upload-pack$|/info/lfs/objects/batch$"  # downloads
    r"|/(completions|embeddings|generate|tokenize|v1/messages|v1/responses)/?$"  # a teacher's or a judge's answers
)
known_to_read = ContextVar("known_to_read", default=False)
"""Set around a call that its client names as a read, where the request would not show it."""


def blocked_host(method: str, url: str) -> str | None:
    """The host that this request would write to, or None if it may be sent."""
    parts = urlsplit(url)
    host, method = parts.hostname, method.upper()
    reads = method in ("GET", "HEAD", "OPTIONS", "PROPFIND") or (
        method in ("POST", "PUT", "PATCH") and _READS.search(parts.path)
    )
    if "/xet-write-token/" in parts.path:  # with that token, hf_xet uploads by a client of its own
        reads = False
    if reads or known_to_read.get() or not host:
        return None
    return None if may_write_to(host, parts.port or (443 if parts.scheme in ("https", "wss") else 80)) else host


def _status_in_place_of(method: str, url: str, headers: Iterable[Any] = ()) -> int | None:
    """A WebSocket begins as a GET that asks for an upgrade, and can then send anything."""
    is_upgrade = any(str(name).lower() == "upgrade" for name in headers)
    if not (host := blocked_host("UPGRADE" if is_upgrade else method, url)):
        return None
    tell(host)
    is_azure = ".core." in host  # whose client accepts only one status for each call
    return {"PUT": 201, "DELETE": 202}.get(method.upper(), 200) if is_azure else 200


def _headers(url: str) -> dict[str, str]:
    """An upload in parts sends them to the `Location` of its first reply."""
    return {"Content-Type": "application/json", "Content-Length": "2", "Connection": "close", "Location": url}


def _reply(status: int, url: str) -> bytes:
    headers = "".join(f"{name}: {value}\r\n" for name, value in _headers(url).items())
    return f"HTTP/1.1 {status} Blocked\r\n{headers}\r\n{{}}".encode()


class _NoSocket:
    """Discards a request, and has its reply."""

    def __init__(self, reply: bytes) -> None:
        self.makefile = lambda *args, **options: io.BytesIO(reply)
        self.sendall = self.settimeout = self.close = lambda *args: None


@patch
def skip_http_writes() -> None:
    """urllib, urllib3, requests and the clients built on them start each request with this method. All versions."""
    connections: Any = sys.modules["http.client"].HTTPConnection
    own = connections.putrequest

    def putrequest(connection: Any, method: str, url: str, *args: Any, **options: Any) -> None:
        host, port = connection.host, connection.port
        if connection._tunnel_host:
            host, port = connection._tunnel_host, connection._tunnel_port
        scheme = "https" if connection.default_port == 443 else "http"
        origin = f"{scheme}://[{host.strip('[]')}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        whole = url if re.match(r"https?://", url) else origin + url  # a proxy is given the whole
        if status := _status_in_place_of(method, whole):
            if connection.sock:
                connection.sock.close()
            connection.sock = _NoSocket(_reply(status, whole))
        own(connection, method, url, *args, **options)

    connections.putrequest = putrequest


def _skip_writes_of(httpx: Any) -> None:
    own, own_async = httpx.HTTPTransport.handle_request, httpx.AsyncHTTPTransport.handle_async_request

    def reply_in_place_of(request: Any) -> Any:
        status = _status_in_place_of(request.method, str(request.url), request.headers)
        return status and httpx.Response(status, headers=_headers(str(request.url)), stream=httpx.ByteStream(b"{}"))

    async def handle_async(transport: Any, request: Any) -> Any:
        return reply_in_place_of(request) or await own_async(transport, request)

    httpx.HTTPTransport.handle_request = lambda transport, request: (
        reply_in_place_of(request) or own(transport, request)
    )
    httpx.AsyncHTTPTransport.handle_async_request = handle_async


@patch
def skip_httpx_writes() -> None:
    """httpx does not use http.client. All versions."""
    _skip_writes_of(sys.modules["httpx"])


@patch
def skip_httpx2_writes() -> None:
    """Nor does its fork, which huggingface_hub 2 uses."""
    _skip_writes_of(sys.modules["httpx2"])


@patch
def skip_aiohttp_writes() -> None:
    """aiohttp 3 makes a response only from a connection, so a server is started for the one reply."""
    import asyncio

    sessions: Any = sys.modules["aiohttp"].ClientSession
    own = sessions._request

    async def request(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        url = str(session._build_url(str_or_url))
        if not (status := _status_in_place_of(method, url, dict(options.get("headers") or {}))):
            return await own(session, method, str_or_url, **options)

        async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            await reader.readuntil(b"\r\n\r\n")
            writer.write(_reply(status, url))
            writer.close()

        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server, sessions() as plain:
            response = await own(plain, "GET", f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            await response.read()
            return response

    sessions._request = request
