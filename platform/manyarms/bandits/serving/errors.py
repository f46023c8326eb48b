"""Every failure as `{error: {code, message}}`."""

import logging
import sqlite3
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from manyarms.bandits.live.ids import UnknownEvent
from manyarms.errors import RunError

logger = logging.getLogger(__name__)

_MAX_MESSAGE = 500


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    code = "BadArgument" if status == 400 else HTTPStatus(status).phrase.title().replace(" ", "")
    text = message[:_MAX_MESSAGE].encode(errors="replace").decode()
    return JSONResponse({"error": {"code": code, "message": text}}, status, headers)


def add_error_handlers(app: FastAPI) -> None:
    for kind in (
        HTTPException,
        RequestValidationError,
        ValueError,
        OSError,
        RunError,
        sqlite3.OperationalError,
    ):
        app.add_exception_handler(kind, _explain)


async def _explain(_request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        return error_response(400, _validation_message(error.errors()[0]))
    if isinstance(error, ValueError):
        return error_response(404 if isinstance(error, UnknownEvent) else 400, str(error))
    logger.warning("The store cannot be used: %s", error)
    reason = getattr(error, "strerror", None) or error
    message = f"The store cannot be written just now: {reason}. Try again."
    return error_response(503, str(error) if type(error) is RunError else message, {"Retry-After": "1"})


def _validation_message(error: Mapping[str, Any]) -> str:
    place = ".".join(map(str, error["loc"][1:])) or "The body"
    limit = " That is the limit." if error["type"] in ("too_long", "string_too_long") else ""
    return f"{place}: {error['msg']}.{limit}"
