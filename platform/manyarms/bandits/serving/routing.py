"""Routes: how one is declared, what it receives, and their OpenAPI schema."""

import asyncio
import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import parse_qs

import pydantic_core
from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator
from starlette.exceptions import HTTPException
from starlette.types import Receive

from manyarms import __version__
from manyarms.bandits.live.calls import MAX_ID_LENGTH
from manyarms.bandits.serving.keys import Access
from manyarms.bandits.serving.service import Service
from manyarms_models.bandits.features import MAX_DEPTH

MAX_BODY_BYTES = 2**21
MAX_PAUSE_SECONDS = 30
MAX_ITEMS = 1000

_MAX_KEYS = 64
_T = TypeVar("_T")
_Handler = TypeVar("_Handler", bound=Callable[..., Awaitable[Any]])

Id = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Many = Annotated[list[_T], Field(max_length=MAX_ITEMS, fail_fast=True)]
"""A list whose validation stops at the first error, so that rejecting it takes little memory."""


class Body(BaseModel):
    """A JSON object in a request or a reply."""

    @model_validator(mode="before")
    @classmethod
    def _with_known_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > _MAX_KEYS:
            raise ValueError(f"it has over {_MAX_KEYS} keys, the limit")
        return cls.read_keys(given) if isinstance(given, dict) else given

    @classmethod
    def read_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given


class Problem(Body):
    code: str
    message: str


class ErrorReply(Body):
    error: Problem


@dataclass(slots=True)
class Request:
    """What a handler gets besides its body and the parameters of its path."""

    service: Service
    headers: dict[bytes, bytes]
    query: bytes
    receive: Receive
    content: bytes = b""

    def parameter(self, name: str) -> str | None:
        """Return a parameter of the query string."""
        return parse_qs(self.query.decode("latin-1")).get(name, [None])[0]

    async def chunks(self, max_bytes: int) -> AsyncIterator[bytes]:
        """Yield the body. It is refused as soon as it is known to be too large, or when the client stalls."""
        size = 0
        more = True
        while more and max(size, int(self.headers.get(b"content-length", 0))) <= max_bytes:
            try:
                async with asyncio.timeout(MAX_PAUSE_SECONDS):
                    message = await self.receive()
            except TimeoutError:
                message = {}
            if message.get("type") != "http.request":
                raise HTTPException(408, f"The body paused for over {MAX_PAUSE_SECONDS} s, the limit.")
            size += len(message.get("body", b""))
            more = message.get("more_body", False)
            yield message.get("body", b"")
        if more or size > max_bytes:
            raise HTTPException(413, f"The body is over {max_bytes // 2**20:,} MiB, the limit.")

    async def parsed(self, model: type[Body]) -> Body:
        """Read the body as JSON, whatever its content type says, and validate it."""
        self.content = b"".join([chunk async for chunk in self.chunks(MAX_BODY_BYTES)])
        try:
            tree = pydantic_core.from_json(self.content.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            if "recursion" in str(error):
                raise ValueError(f"Features are nested more than {MAX_DEPTH} deep, the limit.") from None
            raise ValueError(f"The body is not JSON in UTF-8: {error}.") from None
        try:
            return model.model_validate(tree)
        except ValidationError as invalid:
            fault = invalid.errors(include_input=False)[0]
            place = ".".join(map(str, fault["loc"])) or "The body"
            limit = " That is the limit." if fault["type"] in ("too_long", "string_too_long") else ""
            raise ValueError(f"{place}: {fault['msg']}.{limit}") from None


class Route(NamedTuple):
    """A handler and how it is reached.

    Attributes:
        body: The model of its JSON body, which is the annotation of the handler's argument `body`.
        reply: The type of its JSON reply, or else the media type of what it sends.
        key: The key that it needs. `browser` is the API key, which a browser may also send as a password.
    """

    method: str
    path: str
    pattern: re.Pattern[str]
    handler: Callable[..., Awaitable[Any]]
    body: type[Body] | None
    reply: Any
    status: int
    key: Access | None


class Routes(list[Route]):
    """Some routes, in the order in which they are tried."""

    def add(
        self, line: str, reply: Any = None, status: int = 200, key: Access | None = "api"
    ) -> Callable[[_Handler], _Handler]:
        """Return a decorator that registers a handler for a route such as `POST /events/{id}/reward`.

        A path parameter may contain slashes.
        """
        method, path = line.split()
        pattern = re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>.+)", path), re.DOTALL)

        def declare(handler: _Handler) -> _Handler:
            body = inspect.get_annotations(handler).get("body")
            self.append(Route(method, path, pattern, handler, body, reply, status, key))
            return handler

        return declare


def openapi(routes: list[Route]) -> dict[str, Any]:
    """Describe routes in OpenAPI 3.1."""
    types = {ErrorReply, *(each for route in routes for each in (route.body, route.reply))}
    models = [(each, "validation", TypeAdapter(each)) for each in types if not isinstance(each, str | None)]
    schemas, definitions = TypeAdapter.json_schemas(models, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]

    def content(kind: Any) -> dict[str, Any]:
        if isinstance(kind, str | None):
            return {"content": {kind: {}}} if kind else {}
        return {"content": {"application/json": {"schema": schemas[kind, "validation"]}}}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation: dict[str, Any] = {
            "operationId": re.sub(r"\W+", "_", f"{route.method.lower()}{route.path}").strip("_"),
            "description": inspect.getdoc(route.handler),
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in route.pattern.groupindex
            ],
            "responses": {
                str(route.status): {"description": HTTPStatus(route.status).phrase} | content(route.reply),
                "default": {"description": "A refusal or a failure"} | content(ErrorReply),
            },
            "security": [{"bearer": []}, {"key": []}] if route.key else [],
        }
        if body := route.body or (route.method == "PUT" and "application/octet-stream"):
            operation["requestBody"] = {"required": True} | content(body)
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "key": {"type": "apiKey", "in": "header", "name": "Ocp-Apim-Subscription-Key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "manyarms", "version": __version__},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": keys},
    }
