"""Routes for operators: health checks and metrics, and under /admin the data and the model."""

import asyncio
import shutil
import tempfile
from contextlib import ExitStack, suppress
from glob import escape
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import Field
from starlette.background import BackgroundTask
from starlette.responses import FileResponse, Response

from manyarms.bandits.live.decision_log import DEFAULT_NAME, snapshot_bytes
from manyarms.bandits.live.status import Status
from manyarms.bandits.serving.routing import Body, Number, Request, Routes
from manyarms.bandits.serving.service import ServedBandit
from manyarms.core.saved import stored_class
from manyarms.core.state_file import parse_state
from manyarms.errors import InputError, RunError, Unavailable

MAX_MODEL_BYTES = 2**30

routes = Routes()

_FILE = "application/octet-stream"


class Health(Body):
    status: str


class EraseRequest(Body):
    field: str = Field(description="A dotted path in contexts or items, such as user.id, or `unit`.")
    value: str | int | Number
    refit: bool = Field(False, description="Also drop all that the bandits know beyond their logs.")


class Erased(Body):
    events: int
    older_knowledge: str | None = Field(None, description="Present if a bandit may still know of the value.")


@routes.add("GET /healthz", Health, key=None)
async def health(request: Request) -> Any:
    """Report that the process is alive (a liveness probe)."""
    return {"status": "ok"}


@routes.add("GET /readyz", Health, key=None)
async def ready(request: Request) -> Any:
    """Say that the bandits are loaded and compiled, the store works, and the server is not stopping."""
    if request.service.draining or any(bandit.failure for bandit in request.service.bandits.values()):
        raise Unavailable("This replica is stopping, or cannot use its store.")
    return {"status": "ready"}


@routes.add("GET /status", Status)
async def status(request: Request) -> Status:
    """Give the status of the bandit `default`."""
    bandit = await request.service.bandit()
    return await bandit.read_status()


@routes.add("GET /metrics", "text/plain")
async def metrics(request: Request) -> Response:
    """Give the requests' times and each bandit's status, for Prometheus."""
    statuses = {}
    for name, bandit in list(request.service.bandits.items()):
        with suppress(OSError):  # the other figures matter most while the database is away
            statuses[name] = await bandit.read_status()
    return Response(request.service.metrics.text(statuses), media_type=CONTENT_TYPE_LATEST)


@routes.add("GET /admin/backup", _FILE, key="admin")
async def backup(request: Request) -> Response:
    """Download the whole store, as an SQLite file."""
    bandit = await request.service.bandit()
    store = request.service.file
    # The store's own disk is the likeliest to have room. When it is full, the data must still get out.
    for parent in filter(None, [store and store.parent, tempfile.gettempdir(), "/dev/shm"]):
        with suppress(OSError, InputError), ExitStack() as stack:
            folder = tempfile.mkdtemp(prefix=_scratch_prefix(store), dir=parent)
            stack.callback(shutil.rmtree, folder)
            await asyncio.to_thread(bandit.backup, copy := Path(folder, "backup"))
            name = store.name if store else "store.sqlite"
            return FileResponse(
                copy, filename=name, media_type=_FILE, background=BackgroundTask(stack.pop_all().close)
            )
    raise RunError(
        "The backup failed: the database is away, or no disk has room. Set TMPDIR to one that has."
    )


@routes.add("GET /admin/model", _FILE, key="admin")
async def read_model(request: Request) -> Response:
    """Download a bandit, as `manyarms.save` writes it. `?bandit=NAME` says which."""
    bandit = await _chosen(request)
    content = await asyncio.to_thread(lambda: snapshot_bytes(bandit.snapshot()))
    return Response(
        content,
        headers={"Content-Disposition": 'attachment; filename="policy.safetensors"'},
        media_type=_FILE,
    )


@routes.add("PUT /admin/model", status=204, key="admin")
async def replace_model(request: Request) -> None:
    """Replace the bandit with the one in the body: a file from `manyarms.save` or from an evaluation."""
    bandit = await _chosen(request)
    content = b"".join([chunk async for chunk in request.chunks(MAX_MODEL_BYTES)])
    try:
        kind, state = await asyncio.to_thread(parse_state, content, "The body")
        successor = await asyncio.to_thread(stored_class(kind, "The body").from_state, state)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        reason = str(error).removeprefix("The body: ")
        raise ValueError(
            f"The body is no saved bandit: {reason} With curl, send it by --upload-file."
        ) from None
    await asyncio.to_thread(bandit.switch, successor)


@routes.add("POST /admin/erase", Erased, key="admin")
async def erase(request: Request, body: EraseRequest) -> Any:
    """Delete the events that hold a value, and what was learnt from them, in every bandit of the store."""
    reply: dict[str, Any] = {"events": 0}
    names = await asyncio.to_thread(request.service.names)
    for bandit in [await request.service.bandit(name) for name in names]:
        erasure = await asyncio.to_thread(bandit.erase, body.field, body.value)
        reply["events"] += erasure
        if erasure.older_knowledge and body.refit:
            await asyncio.to_thread(bandit.refit)
        elif erasure.older_knowledge:
            reply["older_knowledge"] = (
                "What a bandit came with, or learnt from expired events, may still include this user. "
                "Erase with refit: true to drop all of that."
            )
    return reply


def remove_scratch(store: Path) -> None:
    """Delete the temporary folders that killed backups have left beside a store."""
    for folder in store.parent.glob(f"{escape(_scratch_prefix(store))}*"):
        shutil.rmtree(folder)


def _scratch_prefix(store: Path | None) -> str:
    return f".{store.name if store else 'manyarms'}.scratch-"


async def _chosen(request: Request) -> ServedBandit:
    return await request.service.bandit(request.parameter("bandit") or DEFAULT_NAME)
