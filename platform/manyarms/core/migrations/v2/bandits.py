"""Version 2 of bandits and of bandit runs."""

from collections.abc import Callable

from manyarms_models.state import State


def _pins(settings: State) -> State:
    return {} if "data.encoding_version" in settings else {"data.encoding_version": 1}


FILES: dict[str, Callable[[State], State]] = {}
JOBS: dict[str, Callable[[State, State], State]] = {}
PINS: dict[str, Callable[[State], State]] = {"bandit": _pins}
