"""The ASGI application: it finds a request's route, checks its key, and turns failures into replies."""

import logging
import re
import time
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import pydantic_core
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from manyarms.bandits.live.calls import ReusedEventId, UnknownEvent
from manyarms.bandits.live.decision_log import UnknownBandit
from manyarms.bandits.serving import dashboard, native, operations, personalizer
from manyarms.bandits.serving.routing import Request, Route, Routes, openapi
from manyarms.bandits.serving.service import Service
from manyarms.errors import RunError

logger = logging.getLogger(__name__)

_CLIENT_PREFIX = re.compile(r"/personalizer(/v\d[^/]*)?(?=/)")
_MAX_MESSAGE = 500
_STATUSES: dict[type, int] = {UnknownEvent: 404, UnknownBandit: 404, ReusedEventId: 409}

routes = Routes([*native.routes, *personalizer.routes, *operations.routes, *dashboard.routes])


@routes.add("GET /openapi.json", "application/json")
async def schema(request: Request) -> Any:
    """Return the OpenAPI schema.

    The Personalizer routes are also served under `/personalizer` and `/personalizer/v1.0`.
    """
    return openapi(routes)


def create_app(service: Service, origins: Sequence[str] = ()) -> ASGIApp:
    """Build the ASGI application for a service. `origins` are the origins that CORS allows."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        while scope["type"] == "lifespan":
            event = (await receive())["type"]
            await send({"type": f"{event}.complete"})
            if event == "lifespan.shutdown":
                break
        if scope["type"] != "http":
            return
        began = time.perf_counter()
        request = Request(service, dict(scope["headers"]), scope["query_string"], receive)
        route, parameters = _find(scope)
        try:
            response = await _answer(request, route, parameters)
        except Exception as error:
            response = _explained(error)
        if service.draining:
            response.headers["Connection"] = "close"
        name = route.handler.__name__ if isinstance(route, Route) else "none"
        service.metrics.count(name, response.status_code, time.perf_counter() - began)
        await response(scope, receive, send)

    if not origins:
        return app
    return CORSMiddleware(app, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])


def _find(scope: Scope) -> tuple[Route | HTTPException, dict[str, Any]]:
    """Return a request's route and path parameters, or the 404 or 405 error in place of the route."""
    path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
    if prefix := _CLIENT_PREFIX.match(path):
        path = path[prefix.end() :]
    methods = []
    for route in routes:
        if match := route.pattern.fullmatch(path):
            if route.method == scope["method"] or (scope["method"] == "HEAD" and route.key is None):
                return route, match.groupdict()
            methods.append(route.method)
    if methods:
        return HTTPException(
            405, f"This route takes {' or '.join(methods)}.", {"Allow": ", ".join(methods)}
        ), {}
    return HTTPException(404, "There is no such route. GET /openapi.json lists them."), {}


async def _answer(request: Request, route: Route | HTTPException, parameters: dict[str, Any]) -> Response:
    key = route.key if isinstance(route, Route) else "api"
    if key:
        request.service.keys.check(request.headers, key)
    if not isinstance(route, Route):
        raise route
    if route.body:
        parameters["body"] = await request.parsed(route.body)
    reply = await route.handler(request, **parameters)
    if reply is None:
        return Response(status_code=route.status)
    return reply if isinstance(reply, Response) else _json(reply, route.status)


def _explained(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _refusal(error.status_code, error.detail, error.headers)
    if isinstance(error, ValueError):
        return _refusal(_STATUSES.get(type(error), 400), str(error))
    if isinstance(error, OSError | RunError):
        logger.info("%s", error)
        return _refusal(503, str(error), {"Retry-After": "1"})
    logger.error("A request failed.", exc_info=error)
    return _refusal(500, "The request failed. The server's log has the cause.")


def _refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    code = "BadArgument" if status == 400 else HTTPStatus(status).phrase.title().replace(" ", "")
    text = message[:_MAX_MESSAGE].encode(errors="replace").decode()
    return _json({"error": {"code": code, "message": text}}, status, headers)


def _json(content: Any, status: int, headers: Mapping[str, str] | None = None) -> Response:
    return Response(pydantic_core.to_json(content, inf_nan_mode="null"), status, headers, "application/json")
