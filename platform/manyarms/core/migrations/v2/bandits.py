"""Version 2 of bandits and of bandit runs."""

import math
from collections.abc import Callable

import numpy as np

from manyarms_models.state import State


def upgrade_bandit(state: State) -> State:
    """Return version 2 of any bandit's state. Stores and evaluations hold such states too."""
    arguments = state["arguments"]
    posterior = _posterior(state.get("posterior") or state["knowledge"], arguments.get("forgetting", 1))
    upgraded = {"arguments": arguments, "rng": state["rng"], "seed": 0, "posterior": posterior}
    if "features" in arguments:
        return upgraded | {"columns": state.get("columns"), "recipe": state.get("encoding")}
    return upgraded | {"arguments": arguments | {"text": False, "revenue": False}}


def _posterior(old: State, forgetting: float) -> State:
    if "ridges" in old:
        return _auto(old, forgetting)
    if "reward_sums" in old:  # each arm's own sums were not kept, so each gets its share
        shares = old["counts"] / max(old["counts"].sum(), 1)
        return old | {"reward_sums": np.outer([1, *shares], old["reward_sums"])}
    if "table" in old:
        return old | {"moments": np.pad(old["moments"], ((0, 0), (0, 1))), "first_rewards": [1.0] * 8}
    if "memory" in old:
        zeros = dict.fromkeys(("origin", "total", "mean", "scatter", "lowest", "highest", "early_mean"), 0.0)
        return old | {"rewards": zeros | {"levels": [], "arms": np.zeros((0, 6))}}
    return old


def _auto(old: State, forgetting: float) -> State:
    ridges = old.pop("ridges")
    rewards = old["rewards"]
    pulls = ridges["gram"][:, 0]
    totals = ridges["moment"][:, 0]
    squares = totals**2 / np.maximum(pulls, 1e-300)  # each arm's own variance was not kept
    arms = np.column_stack([pulls, totals, squares, np.zeros((len(pulls), 2)), pulls])
    horizon = 1 / (1 - forgetting) if forgetting < 1 else math.inf
    return old | {
        "blocks": None,
        "capacity": int(max(64, min(8192, 2**21 // (ridges["moment"].shape[1] - 1), 4 * horizon))),
        "linear": ridges,
        "rewards": rewards | {"early_mean": rewards["mean"], "arms": arms},
    }


def _job(state: State, settings: State) -> State:
    posterior = _posterior(state["posterior"], settings.get("policy.forgetting", 1))
    return state | {"posterior": posterior, "totals": state["totals"] | {"cost": math.nan}}


def _pins(settings: State) -> State:
    kind = settings.get("policy.kind", "ucb")
    return {
        "data.encoding_version": settings.get("data.encoding_version", 1),
        "policy.kind": kind,
        "policy.alpha": settings.get("policy.alpha", 0.25),
    }


FILES: dict[str, Callable[[State], State]] = dict.fromkeys(
    ("AutoBandit", "DiscreteBandit", "EpisodicBandit", "ItemBandit", "ParametricBandit"), upgrade_bandit
)
JOBS: dict[str, Callable[[State, State], State]] = {"bandit": _job}
PINS: dict[str, Callable[[State], State]] = {"bandit": _pins}
