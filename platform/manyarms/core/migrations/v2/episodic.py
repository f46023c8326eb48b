"""Version 2 of episodic memories, policies and runs."""

from collections.abc import Callable

import numpy as np

from manyarms_models.state import State


def _memories(state: State) -> State:
    return state | {"arguments": {"actions": len(state["memories"])} | state["memories"][0]["arguments"]}


def _policy(state: State) -> State:
    """Upgrade a policy. Version 1 stored whole returns, which equal advantages over a baseline of zero."""
    baselines = [np.zeros(len(memory["values"])) for memory in state["memories"]["memories"]]
    return state | {"memories": _memories(state["memories"]), "baselines": baselines}


def _learner(state: State) -> State:
    """Upgrade a learner.

    Its replay buffer had no rewards or next observations, so each row becomes a terminal step whose reward is
    its return.
    """
    observations, actions, returns = state["replay"]["rows"]
    ended = np.ones(len(actions), bool)
    return {key: state[key] for key in ("steps", "rng", "unwritten")} | {
        "policy": _policy(state["policy"]),
        "encoder": state["policy"]["encoder"],
        "optimiser": {str(index): moments for index, moments in enumerate(state["optimiser"])},
        "replay": [observations, actions, returns, observations, ended, ~ended],
        "returns": returns.astype(float),
        "novelty": [],
    }


def _run(state: State, _settings: State) -> State:
    episode = state["training"]["episode"]
    episode["segments"] = episode.pop("sittings")
    return state | {
        "training": {"learner": _learner(state["training"]["learner"]), "episode": episode},
        "best": state["best"] | {"policy": _policy(state["best"]["policy"])},
    }


_DEFAULTS = {
    "memory.neighbours": 50,
    "memory.merge_rate": 0.1,
    "train.horizon": 100,
    "exploration.epsilon": 0.02,
}

FILES: dict[str, Callable[[State], State]] = {"NeuralDictionarySet": _memories, "EpisodicPolicy": _policy}
JOBS: dict[str, Callable[[State, State], State]] = {"episodic": _run}
PINS: dict[str, Callable[[State], State]] = {"episodic": lambda _: _DEFAULTS}
