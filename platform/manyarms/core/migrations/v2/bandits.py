"""Version 2 of bandits and of bandit runs."""

from collections.abc import Callable

from manyarms_models.state import State


def _pins(settings: State) -> State:
    return {"data.encoding_version": settings.get("data.encoding_version", 1)}


def upgrade_bandit(state: State) -> State:
    """Return version 2 of any bandit's state. Stores and evaluations hold such states too."""
    posterior = state.get("posterior") or state["knowledge"]
    upgraded = {"arguments": state["arguments"], "rng": state["rng"], "posterior": posterior}
    if "features" in state["arguments"]:
        upgraded |= {"columns": state.get("columns"), "recipe": state.get("encoding")}
    return upgraded


FILES: dict[str, Callable[[State], State]] = dict.fromkeys(
    ("AutoBandit", "DiscreteBandit", "EpisodicBandit", "ItemBandit", "ParametricBandit"), upgrade_bandit
)
JOBS: dict[str, Callable[[State, State], State]] = {}
PINS: dict[str, Callable[[State], State]] = {"bandit": _pins}
