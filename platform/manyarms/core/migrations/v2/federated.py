"""Version 2 of federated policies and runs."""

from collections.abc import Callable

from manyarms_models.state import State


def _pins(settings: State) -> State:
    return {"data.encoding_version": settings.get("data.encoding_version", 1)}


FILES: dict[str, Callable[[State], State]] = {}
JOBS: dict[str, Callable[[State, State], State]] = {}
PINS: dict[str, Callable[[State], State]] = {"fedex": _pins}
