"""Reading a Gymnasium environment's spaces as a bandit problem."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from manyarms_models.linear._inputs import cross_features


@dataclass(frozen=True)
class BanditShape:
    """How many arms and features an environment has, and whether its arms bring their own features."""

    arms: int
    features: int
    parametric: bool
    user_features: int = 0

    @classmethod
    def of(cls, observations: spaces.Space[Any], actions: spaces.Space[Any]) -> "BanditShape":
        """Raises `ValueError` for spaces that a linear bandit cannot play."""
        if not isinstance(actions, spaces.Discrete) or actions.start != 0:
            raise ValueError(f"The action space is {actions}; a bandit needs Discrete(arms), starting at 0.")
        arms = int(actions.n)
        if isinstance(observations, spaces.Box) and len(observations.shape) == 1:
            return cls(arms, observations.shape[0], parametric=False)
        parts = dict(observations.spaces) if isinstance(observations, spaces.Dict) else {}
        item = parts.pop("item", None)
        user = parts.pop("user", None)
        parts.pop("item_id", None)  # RLlib's recommender environments carry it; it is no feature
        if parts or not isinstance(item, spaces.Box) or not isinstance(user, spaces.Box | None):
            raise ValueError(
                f"The observation space is {observations}; a bandit needs a 1-D Box of features, or a Dict "
                "with a Box 'item' of shape (candidates, features) and optionally a Box 'user'."
            )
        if len(item.shape) != 2 or item.shape[0] != arms:
            raise ValueError(f"'item' has shape {item.shape}; it needs one row for each of {arms} actions.")
        users = 0 if user is None else math.prod(user.shape)
        return cls(arms, item.shape[1] + users + users * item.shape[1], True, users)

    def features_of(self, observation: Any) -> Any:
        """What the regression sees of one observation, or of a batch: a context, or a row a candidate."""
        if not self.parametric:
            return observation
        if not isinstance(observation, Mapping):
            raise ValueError("The observation must be a dict that holds 'item'.")
        item = observation["item"]
        if not self.user_features:
            return item
        user = observation["user"]
        user = user if hasattr(user, "reshape") else np.asarray(user)
        return cross_features(item, user.reshape(*np.shape(item)[:-2], self.user_features))
