"""Reading a Gymnasium environment's spaces as a bandit problem."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from manyarms_models.checks import as_floats


@dataclass(frozen=True)
class BanditShape:
    """The size of a bandit problem.

    Attributes:
        arms: The number of actions.
        features: The length of a context, or of a candidate's features.
        parametric: Whether the arms are candidates that bring their own features.
        user_features: The length of the `user` that is crossed with each candidate, or 0.
    """

    arms: int
    features: int
    parametric: bool
    user_features: int = 0

    @classmethod
    def of(cls, observations: spaces.Space[Any], actions: spaces.Space[Any]) -> "BanditShape":
        """Read an environment's spaces.

        Args:
            observations: A 1-D `Box`, or a `Dict` with `item` and optionally `user`.
            actions: `Discrete`, starting at 0.

        Returns:
            The problem's shape.

        Raises:
            ValueError: For any other space.
        """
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
        """Extract what the regression sees.

        Args:
            observation: One observation, or a batch.

        Returns:
            A context, or a row for each candidate.

        Raises:
            ValueError: If a parametric observation is no dict, or its parts do not fit each other.
        """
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


def cross_features(item: ArrayLike, user: ArrayLike) -> np.ndarray:
    """Join candidates and their user into the item's features, the user's, and every product of the two.

    Only the products let the user change the ranking, because the user's own features add the same amount to
    every candidate's score.

    Args:
        item: Shaped (..., candidates, i).
        user: Shaped (..., u).

    Returns:
        An array shaped (..., candidates, i + u + u·i).

    Raises:
        ValueError: If the shapes do not fit, or a value is not finite.
    """
    items = as_floats("item", item)
    users = as_floats("user", user)
    if items.ndim < 2 or users.ndim != items.ndim - 1 or users.shape[:-1] != items.shape[:-2]:
        raise ValueError(
            f"item has shape {items.shape} and user {users.shape}; "
            "they must be (..., candidates, item features) and (..., user features)."
        )
    users = np.broadcast_to(users[..., None, :], (*items.shape[:-1], users.shape[-1]))
    products = users[..., :, None] * items[..., None, :]
    width = users.shape[-1] * items.shape[-1]
    return np.concatenate([items, users, products.reshape(*items.shape[:-1], width)], axis=-1)
