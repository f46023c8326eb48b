"""Version 2 of offline policies and runs."""

from collections.abc import Callable

from manyarms_models.state import State

FILES: dict[str, Callable[[State], State]] = {}
JOBS: dict[str, Callable[[State, State], State]] = {}
PINS: dict[str, Callable[[State], State]] = {}
