"""Version 2 of evaluations."""

from collections.abc import Callable

from manyarms.core.migrations.v2.bandits import upgrade_bandit
from manyarms_models.state import State


def _job(state: State, settings: State) -> State:
    return state | {"target": {name: upgrade_bandit(bandit) for name, bandit in state["target"].items()}}


FILES: dict[str, Callable[[State], State]] = {}
JOBS: dict[str, Callable[[State, State], State]] = {"evaluate": _job}
PINS: dict[str, Callable[[State], State]] = {}
