"""Running the application in one process, with uvicorn."""

import asyncio
import gc
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from manyarms.bandits.serving.app import create_app
from manyarms.bandits.serving.keys import ADMIN_KEY, API_KEY
from manyarms.bandits.serving.operations import remove_scratch
from manyarms.bandits.serving.routing import MAX_PAUSE_SECONDS
from manyarms.bandits.serving.service import Service
from manyarms.core.paths import without_password
from manyarms.errors import InputError

MAX_HEADER_BYTES = 2**16

_SECONDS_TO_DRAIN = 3
_SECONDS_TO_FINISH = 5


def serve(
    store: str,
    host: str,
    port: int,
    options: Mapping[str, Any],
    *,
    names: Sequence[str] = (),
    origins: Sequence[str] = (),
    say: Callable[[str], None] = print,
) -> None:
    """Serve a store until SIGTERM or Ctrl-C.

    Args:
        store: The store's path or address.
        host: The address to listen on.
        port: The port, or 0 for a free one.
        options: Keyword arguments of `LiveBandit`.
        names: Bandits to add to the store if it lacks them.
        origins: The web pages that may call from a browser.
        say: Is told the address and where the key is, once requests can come.
    """
    with _bound(host, port) as listener, closing(_opened(store, options, names)) as service:
        if service.file:
            remove_scratch(service.file)
        server = _Server(service, origins)
        # uvicorn raises a signal again once it has stopped, which would end the process with the store open.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        gc.freeze()  # the collector then skips the libraries' objects, whose scan would stall requests
        listener.listen(2048)
        name = f"[{host}]" if ":" in host else host
        say(f"Serving {without_password(store)} at http://{name}:{listener.getsockname()[1]}")
        file = service.keys.file
        say(f"The key is in {file}. Show it with: cat {file}" if file else f"The key is in {API_KEY}.")
        if not service.keys.admin:
            say(f"The routes under /admin are off. Set {ADMIN_KEY} to turn them on.")
        server.run([listener])


class _Server(uvicorn.Server):
    """A uvicorn server that drains on SIGTERM if it is a replica, so clients move to the others first."""

    def __init__(self, service: Service, origins: Sequence[str]) -> None:
        config = uvicorn.Config(
            create_app(service, origins),
            interface="asgi3",
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # outlasts a load balancer's, so it never reuses a closed connection
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        super().__init__(config)
        self._service = service
        self._drained = 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and self._service.file is None and not self._service.draining:
            self._service.draining = True
            self._drained = time.monotonic() + _SECONDS_TO_DRAIN
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or 0 < self._drained < time.monotonic()


class _Protocol(HttpToolsProtocol):
    """Uvicorn's HTTP protocol, with added limits on the size of headers and the time taken to send them."""

    _deadline: asyncio.TimerHandle | None = None
    _header_bytes = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def data_received(self, data: bytes) -> None:
        in_request = self.cycle is not None and not self.cycle.response_complete
        cycle = self.cycle
        super().data_received(data)
        if self.cycle is not cycle:
            self._stop_waiting()
        elif not in_request:  # these are headers, or a body that was refused
            self._await_headers()
            self._header_bytes += len(data) * (self.cycle is None or self.cycle.scope is not self.scope)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are over {MAX_HEADER_BYTES // 1024} KiB, the limit.")

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(MAX_PAUSE_SECONDS, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None
        self._header_bytes = 0


def _bound(host: str, port: int) -> socket.socket:
    """Bind the port without listening, so that connections are refused until the server is ready."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another --host or --port."
        ) from None
    return listener


def _opened(store: str, options: Mapping[str, Any], names: Sequence[str]) -> Service:
    try:
        return Service(store, options, names)
    except ValueError as error:
        raise InputError(str(error)) from None
