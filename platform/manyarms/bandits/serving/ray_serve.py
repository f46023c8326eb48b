"""The application as a Ray Serve deployment. `cluster/serve.yaml` deploys it."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from manyarms.bandits.serving.app import create_app
from manyarms.bandits.serving.service import Service
from manyarms.core.paths import is_address
from manyarms.errors import InputError

STORE = "MANYARMS_STORE"
"""The variable with the store's address. Ray logs and shows its config, so a password cannot go there."""


@serve.deployment
@serve.ingress()
class Bandits:
    """One replica. Ray Serve sends it requests once its constructor has loaded and compiled the bandits."""

    def __init__(
        self, bandits: Sequence[str] = (), allow_origins: Sequence[str] = (), **options: Any
    ) -> None:
        if not is_address(store := os.environ.get(STORE, "")):
            raise InputError(
                f"Set {STORE} on every node to the postgresql:// address that the replicas share."
            )
        self._service = Service(store, options, bandits)
        self._origins = allow_origins

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return create_app(self._service, self._origins)

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            await asyncio.to_thread(self._service.close)


def application(arguments: dict[str, Any]) -> Any:
    """Build the application from `args`: `bandits`, `allow_origins` and `LiveBandit`'s settings."""
    return Bandits.bind(**arguments)  # type: ignore[attr-defined]
