"""What every request passes before its route: the key, the limits on its body, and the metrics."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manyarms.bandits.serving.errors import error_response
from manyarms.bandits.serving.keys import ADMIN_KEY, Keys
from manyarms.bandits.serving.metrics import Metrics
from manyarms_models.bandits.features import MAX_DEPTH

MAX_BODY_BYTES = 2**21
MAX_PAUSE_SECONDS = 30

_CLIENT_PREFIX = re.compile(r"/personalizer(/v\d[^/]*)?(?=/)")


class Guard:
    """ASGI middleware. It takes off the prefixes of Microsoft's clients, checks the key, and counts."""

    def __init__(self, app: ASGIApp, keys: Keys, metrics: Metrics) -> None:
        self._app = app
        self._keys = keys
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began = time.perf_counter()
        if prefix := _CLIENT_PREFIX.match(scope["path"]):
            scope["path"] = scope["path"][prefix.end() :]
        headers = dict(scope["headers"])
        # Every body is JSON, whatever curl says that it is.
        scope["headers"] = [*(headers | {b"content-type": b"application/json"}).items()]

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "name", "none")
                self._metrics.count(route, message["status"], time.perf_counter() - began)
            await send(message)

        answer = self._refusal(scope["path"], headers) or self._app
        return await answer(scope, receive, counting)

    def _refusal(self, path: str, headers: dict[bytes, bytes]) -> Response | None:
        if path == "/healthz":
            return None
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        key = headers.get(b"ocp-apim-subscription-key") or (
            token.strip() if scheme.lower() == b"bearer" else b""
        )
        if not self._keys.opens_api(key):
            message = "Give the key in the header Ocp-Apim-Subscription-Key, or as a bearer token."
            return error_response(401, message, {"WWW-Authenticate": "Bearer"})
        if path.startswith("/admin") and self._keys.admin is None:
            return error_response(403, f"These routes are off. Start the service with {ADMIN_KEY} set.")
        if path.startswith("/admin") and not self._keys.opens_admin(key):
            return error_response(403, f"These routes need the key in {ADMIN_KEY}.")
        return None


async def limited_stream(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    """The body, refused as soon as it is known to be too large, or when the client stalls."""
    too_large = HTTPException(413, f"The body is over {max_bytes // 2**20:,} MiB, the limit.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    chunks = request.stream()
    size = 0
    while True:
        try:
            async with asyncio.timeout(MAX_PAUSE_SECONDS):
                chunk = await anext(chunks)
        except StopAsyncIteration:
            return
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"The body paused for over {MAX_PAUSE_SECONDS} s, the limit.") from None
        if (size := size + len(chunk)) > max_bytes:
            raise too_large
        yield chunk


class LimitedRoute(APIRoute):
    """A route whose JSON body is read within the limits."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def limited(request: Request) -> Response:
            return await handle(_LimitedRequest(request.scope, request.receive))

        return limited


class _LimitedRequest(Request):
    _content: bytes | None = None

    async def body(self) -> bytes:
        if self._content is None:
            self._content = b"".join([chunk async for chunk in limited_stream(self, MAX_BODY_BYTES)])
        return self._content

    async def json(self) -> Any:
        try:
            return pydantic_core.from_json(
                (await self.body()).removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False
            )
        except ValueError as error:
            if "recursion" in str(error):
                raise HTTPException(
                    400, f"Features are nested more than {MAX_DEPTH} deep, the limit."
                ) from None
            raise HTTPException(400, f"The body is not JSON in UTF-8: {error}.") from None
