"""The routes for those who run the service: its health and figures, and under /admin its data and model."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from manyarms.bandits.live.totals import Status
from manyarms.bandits.serving.guard import LimitedRoute, limited_stream
from manyarms.bandits.serving.schemas import EraseRequest
from manyarms.bandits.serving.service import service_of
from manyarms.core.saved import load, save
from manyarms.errors import InputError, RunError

MAX_MODEL_BYTES = 2**30

router = APIRouter(route_class=LimitedRoute, tags=["Operations"])

_A_FILE = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


async def _scratch_folder(request: Request) -> AsyncIterator[Path]:
    """Beside the store, which is where there is room. It lasts until the answer has been sent."""
    store = service_of(request).path
    with tempfile.TemporaryDirectory(prefix=f".{store.name}.scratch-", dir=store.parent) as folder:
        yield Path(folder)


Scratch = Annotated[Path, Depends(_scratch_folder)]


@router.get("/healthz", openapi_extra={"security": []})
async def health() -> dict[str, str]:
    """Say that the process answers. This route alone needs no key."""
    return {"status": "ok"}


@router.get("/status")
async def status(request: Request) -> Status:
    """The store's counts, and the lift over the baseline."""
    service = service_of(request)
    async with service.turn:
        return service.live.status()


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Requests, their times and the status, for Prometheus."""
    known = None
    with suppress(OSError):  # a full disk is when the other figures matter most
        known = await status(request)
    return Response(service_of(request).metrics.text(known), media_type=CONTENT_TYPE_LATEST)


@router.get("/admin/backup", response_class=FileResponse, responses={200: _A_FILE})
async def backup(request: Request, scratch: Scratch) -> FileResponse:
    """Download the store as it stands. Ranking goes on meanwhile."""
    service = service_of(request)
    try:
        await asyncio.to_thread(service.live.backup, scratch / "backup")
    except InputError as error:  # the path is ours, so the disk is at fault
        raise RunError(str(error)) from None
    return FileResponse(scratch / "backup", filename=service.path.name, media_type="application/octet-stream")


@router.get("/admin/model", response_class=FileResponse, responses={200: _A_FILE})
async def read_model(request: Request, scratch: Scratch) -> FileResponse:
    """Download the bandit, as `manyarms.save` writes it."""
    service = service_of(request)
    await asyncio.to_thread(save, await service.in_thread(service.live.snapshot), scratch / "model")
    return FileResponse(
        scratch / "model", filename="policy.safetensors", media_type="application/octet-stream"
    )


@router.put("/admin/model", status_code=204, openapi_extra={"requestBody": _A_FILE})
async def replace_model(request: Request, scratch: Scratch) -> Response:
    """Go on with the bandit in the body, a file of `manyarms.save` or of an evaluation."""
    path = scratch / "model"
    with path.open("wb") as file:
        async for chunk in limited_stream(request, MAX_MODEL_BYTES):
            file.write(chunk)
    try:
        bandit = await asyncio.to_thread(load, path)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        reason = str(error).replace(f"{path}: ", "")
        raise ValueError(
            f"The body is no saved bandit: {reason} With curl, send it by --upload-file."
        ) from None
    service = service_of(request)
    await service.in_thread(service.live.switch, bandit)
    return Response(status_code=204)


@router.post("/admin/erase")
async def erase(body: EraseRequest, request: Request) -> dict[str, Any]:
    """Remove a value from the store's files, with the events that hold it. Other requests wait."""
    service = service_of(request)
    events = await service.in_thread(service.live.erase, body.field, body.value)
    if body.refit:
        await service.in_thread(service.live.refit)
    return {"events": events}
