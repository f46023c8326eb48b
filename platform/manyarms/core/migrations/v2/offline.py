"""Version 2 of offline policies and runs."""

from collections.abc import Callable

from manyarms_models.state import State


def _trainer_checkpoint(stored: State) -> State:
    """Convert the first release's `offline_trainer` checkpoint to the usual layout."""
    return {
        "settings": stored["defining"],
        "fingerprint": "",
        "state": stored["state"],
        "metrics": stored["mark"],
    }


def _run(state: State, _settings: State) -> State:
    return {key: value for key, value in state.items() if key != "cautious"}


FILES: dict[str, Callable[[State], State]] = {"offline_trainer checkpoint": _trainer_checkpoint}
JOBS: dict[str, Callable[[State, State], State]] = {"offline": _run}
PINS: dict[str, Callable[[State], State]] = {"offline": lambda _: {"data.infer_cuts": False}}
