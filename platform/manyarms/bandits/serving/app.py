"""The application, and running it."""

import asyncio
import logging
import shutil
import signal
import socket
import sqlite3
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from glob import escape
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI

from manyarms import __version__
from manyarms.bandits.live.bandit import LiveBandit
from manyarms.bandits.serving import operations, personalizer
from manyarms.bandits.serving.errors import add_error_handlers
from manyarms.bandits.serving.guard import Guard
from manyarms.bandits.serving.keys import ADMIN_KEY, API_KEY, Keys
from manyarms.bandits.serving.schemas import ErrorResponse
from manyarms.bandits.serving.service import Service
from manyarms.errors import InputError
from manyarms_models.bandits.items import ItemBandit, position_probabilities

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPKEEP = 5
_SECONDS_TO_FINISH = 5


def serve(store: Path, host: str, port: int, options: Mapping[str, Any], say: Callable[[str], None]) -> None:
    """Serve a store until SIGTERM or Ctrl-C. A new one gets an `ItemBandit`.

    Args:
        store: The store's file.
        host: The address to listen on.
        port: The port, or 0 for a free one.
        options: Keyword arguments of `LiveBandit`.
        say: Is told the address and where the key is, once requests can come.
    """
    with _listen(host, port) as listener, _open(store, options) as live:
        for left in store.parent.glob(
            f".{escape(store.name)}.scratch-*"
        ):  # by a kill in the middle of a backup
            shutil.rmtree(left)
        keys = Keys.for_store(store)
        _compile_loops()
        server = uvicorn.Server(server_config(create_app(live, store, keys)))
        # uvicorn raises a signal again once it has stopped, which would end the process with the store open.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        name = f"[{host}]" if ":" in host else host
        say(f"Serving {store} at http://{name}:{listener.getsockname()[1]}")
        say(
            f"The key is in {keys.file or API_KEY}."
            + (f" Show it with: cat {keys.file}" if keys.file else "")
        )
        if keys.admin is None:
            say(f"The routes under /admin are off. Set {ADMIN_KEY} to turn them on.")
        server.run([listener])


def create_app(live: LiveBandit, path: Path, keys: Keys) -> FastAPI:
    """The ASGI application over the open store at `path`."""
    service = Service(live, path.resolve())

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        upkeep = asyncio.create_task(_keep_up(service))
        yield
        upkeep.cancel()

    app = FastAPI(
        title="manyarms",
        version=__version__,
        description="The routes also stand under `/personalizer` and `/personalizer/v1.0`.",
        lifespan=lifespan,
        docs_url=None,  # those pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": ErrorResponse}, 503: {"model": ErrorResponse}},
    )
    app.state.service = service
    app.include_router(personalizer.router)
    app.include_router(operations.router)
    app.add_middleware(Guard, keys=keys, metrics=service.metrics)
    add_error_handlers(app)
    schema = app.openapi()  # FastAPI keeps this dict, and serves it
    schema["components"]["securitySchemes"] = {
        "key": {"type": "apiKey", "in": "header", "name": "Ocp-Apim-Subscription-Key"},
        "bearer": {"type": "http", "scheme": "bearer"},
    }
    schema["security"] = [{"key": []}, {"bearer": []}]
    return app


def server_config(app: FastAPI) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=75,  # longer than a load balancer's, which then finds no connection closed
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )


async def _keep_up(service: Service) -> None:
    """Windows end and decisions expire when no request comes, too."""
    while True:
        await asyncio.sleep(_SECONDS_BETWEEN_UPKEEP)
        try:
            await service.in_thread(service.live.status)
        except (OSError, sqlite3.OperationalError) as error:
            logger.warning("The store cannot be used: %s", error)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another --host or --port."
        ) from None


def _open(store: Path, options: Mapping[str, Any]) -> LiveBandit:
    try:
        return LiveBandit(store, ItemBandit(), **options)
    except ValueError as error:
        raise InputError(str(error)) from None


def _compile_loops() -> None:
    """Spare the first requests the seconds that this takes."""
    bandit = ItemBandit(bits=8)
    items = [{"id": "a"}, {"id": "b"}]
    bandit.rank({}, items)
    bandit.learn({}, items[0], 0.0)
    position_probabilities(bandit.scores({}, items), 2, bandit.epsilon)
