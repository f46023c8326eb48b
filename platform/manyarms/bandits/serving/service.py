"""What the routes share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from fastapi import Request

from manyarms.bandits.live.bandit import LiveBandit
from manyarms.bandits.serving.metrics import Metrics

_R = TypeVar("_R")


@dataclass
class Service:
    """A store, and whose turn it is to use it.

    A ranking or a reward is quicker than a hand-over to a thread, so it runs in the event loop. Long work
    runs in a thread, and requests wait for their `turn` without blocking the loop.
    """

    live: LiveBandit
    path: Path
    metrics: Metrics = field(default_factory=Metrics)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def in_thread(self, work: Callable[..., _R], *arguments: object) -> _R:
        async with self.turn:
            return await asyncio.to_thread(work, *arguments)


def service_of(request: Request) -> Service:
    return request.app.state.service
