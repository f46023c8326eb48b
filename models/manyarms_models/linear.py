"""Reading a Gymnasium environment's spaces as a bandit problem."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from manyarms_models.bandits.arms import count_combinations
from manyarms_models.checks import as_floats

_IGNORED = ("item_id", "response")  # RLlib's recommender environments have these keys, which are not features


@dataclass(frozen=True)
class BanditShape:
    """The size of a bandit problem.

    Attributes:
        arms: The number of actions, or of candidates.
        features: The length of a context, or of a candidate's features.
        parametric: Whether the arms are candidates that bring their own features.
        user_features: The length of the `user` that is crossed with each candidate, or 0.
        action_sizes: The `nvec` of `MultiDiscrete` actions. It is empty for `Discrete` ones.
    """

    arms: int
    features: int
    parametric: bool
    user_features: int = 0
    action_sizes: tuple[int, ...] = field(default=(), repr=False)  # stored runs are recognised by the repr

    @property
    def slate(self) -> int:
        """How many different candidates make one action, or 0 if an action is a single arm."""
        return len(self.action_sizes) if self.parametric else 0

    @classmethod
    def of(cls, observations: spaces.Space[Any], actions: spaces.Space[Any]) -> "BanditShape":
        """Read an environment's spaces.

        Args:
            observations: A 1-D `Box`, or a `Dict` with the candidates as `item` or `doc`, and optionally
                `user`. Each vector of `doc` gains a constant 1.
            actions: `Discrete` or `MultiDiscrete`, starting at 0. A `MultiDiscrete` is a slate if there are
                candidates, and otherwise an arm for each combination.

        Returns:
            The problem's shape.

        Raises:
            ValueError: For any other space.
        """
        sizes = _action_sizes(actions)
        choices = (int(actions.n),) if isinstance(actions, spaces.Discrete) else sizes
        if isinstance(observations, spaces.Box) and len(observations.shape) == 1:
            arms = count_combinations(sizes) if sizes else choices[0]
            return cls(arms, observations.shape[0], parametric=False, action_sizes=sizes)
        parts = dict(observations.spaces) if isinstance(observations, spaces.Dict) else {}
        items = _shape_of_candidates(parts.pop("item" if "item" in parts else "doc", None))
        user = parts.pop("user", None)
        if parts.keys() - _IGNORED or items is None or not isinstance(user, spaces.Box | None):
            raise ValueError(
                f"The observation space is {observations}; a bandit needs a 1-D Box of features, or a Dict "
                "with a Box 'item' of shape (candidates, features) and optionally a Box 'user'. In place of "
                "'item' it may have 'doc', a Dict of equal 1-D Boxes under the keys '0', '1' and so on."
            )
        if len(items) != 2 or set(choices) != {items[0]}:
            raise ValueError(
                f"'item' has shape {items}; it needs one row for each of {max(choices)} actions"
                + (f", in every slot of {actions}." if sizes else ".")
            )
        if len(sizes) > items[0]:
            raise ValueError(f"A slate of {len(sizes)} needs as many candidates, but there are {items[0]}.")
        users = 0 if user is None else math.prod(user.shape)
        return cls(items[0], items[1] + users + users * items[1], True, users, sizes)

    def batch_of(self, observations: Sequence[Any]) -> Any:
        """Stack single observations into a batch, keeping only the parts that the regression reads.

        Args:
            observations: As the environment gave them.

        Returns:
            An array of contexts, or a dict with the arrays `item` and `user`.
        """
        if not self.parametric:
            return np.array(observations)
        batch = {"item": np.array([self._candidates(each) for each in observations])}
        if self.user_features:
            batch["user"] = np.array([each["user"] for each in observations])
        return batch

    def features_of(self, observation: Any) -> Any:
        """Extract the regression's features from an observation.

        Args:
            observation: One observation, or a batch.

        Returns:
            A context, or a row for each candidate.

        Raises:
            ValueError: If a parametric observation is not a dict, or its parts do not fit each other.
        """
        if not self.parametric:
            return observation
        item = self._candidates(observation)
        if not self.user_features:
            return item
        user = observation["user"]
        user = user if hasattr(user, "reshape") else np.asarray(user)
        return cross_features(item, user.reshape(*np.shape(item)[:-2], self.user_features))

    def _candidates(self, observation: Any) -> Any:
        if not isinstance(observation, Mapping):
            raise ValueError("The observation must be a dict that holds 'item'.")
        if "item" in observation or "doc" not in observation:
            return observation["item"]
        documents = observation["doc"]  # Gymnasium sorts its keys as text, with "10" before "2"
        rows = np.stack([as_floats("doc", documents[str(row)]) for row in range(self.arms)], axis=-2)
        # These environments' rewards are far from 0 and their embeddings are not, so they need an intercept.
        return np.concatenate([rows, np.ones_like(rows[..., :1])], axis=-1)


def _action_sizes(actions: spaces.Space[Any]) -> tuple[int, ...]:
    if isinstance(actions, spaces.Discrete) and actions.start == 0:
        return ()
    if isinstance(actions, spaces.MultiDiscrete) and actions.nvec.ndim == 1 and not actions.start.any():
        return tuple(actions.nvec.tolist())
    raise ValueError(
        f"The action space is {actions}; a bandit needs Discrete(arms) or a 1-D MultiDiscrete, starting at 0."
    )


def _shape_of_candidates(space: spaces.Space[Any] | None) -> tuple[int, ...] | None:
    if isinstance(space, spaces.Box):
        return space.shape
    if not isinstance(space, spaces.Dict) or set(space.keys()) != set(map(str, range(len(space)))):
        return None
    shapes = {row.shape if isinstance(row, spaces.Box) else None for row in space.values()}
    shape = shapes.pop() if len(shapes) == 1 else None
    return (len(space), shape[0] + 1) if shape is not None and len(shape) == 1 else None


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
