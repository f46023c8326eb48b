"""The linear bandits as offline learners."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from manyarms_models.bandits.linear import DiscreteBandit, ParametricBandit
from manyarms_models.offline._policy import OfflinePolicy
from manyarms_models.offline._transitions import Transitions

LinearLearner = DiscreteBandit | ParametricBandit


def require_one_step(log: Transitions) -> None:
    """Check that every decision in a log stands alone.

    Args:
        log: The log.

    Raises:
        ValueError: If a row is not terminal.
    """
    for row in np.flatnonzero(~log.terminals)[:1]:
        raise ValueError(
            f"a bandit learns from one-step logs, but transition {row} is not terminal. "
            "Make every row terminal, or use CQL."
        )


class BanditLearner:
    """Trains a bandit on the first `rows` rows that it is given, which are one pass over the log.

    Learning a row twice would make the bandit overconfident. An action is an index into a `DiscreteBandit`'s
    arms. For a `ParametricBandit`, an observation is every candidate's features, concatenated, and an action
    is the index of a candidate.

    Args:
        bandit: It is trained in place.
        log: The log, which must fit it.
        rows: The length of one pass.

    Raises:
        ValueError: If a row is not terminal, or the log does not fit the bandit.
    """

    def __init__(self, bandit: LinearLearner, log: Transitions, rows: int) -> None:
        require_one_step(log)
        if bandit.encoding is not None:
            raise ValueError("the bandit was built from example contexts. Give it their length as features.")
        self.bandit = bandit
        self._rows_left = rows
        if isinstance(bandit, DiscreteBandit):
            self.actions = len(bandit.arms)
            self.features = bandit.features
        else:
            self.actions = max(1, log.observations.shape[1] // bandit.features)
            self.features = self.actions * bandit.features
            if self.features != log.observations.shape[1] or log.actions.max() >= self.actions:
                raise ValueError(
                    f"observations has {log.observations.shape[1]} values, and actions go up to "
                    f"{log.actions.max()}. Each candidate needs the bandit's {bandit.features} features."
                )
        self.prepare(log)

    def prepare(self, log: Transitions) -> None:
        """Note which arms the training rows show. The policy takes no arm of which nothing is known.

        Args:
            log: The training rows.
        """
        self._logged = np.bincount(log.actions, minlength=self.actions) > 0

    def update(self, batch: Transitions) -> dict[str, float]:
        """Update the bandit with the rows of a batch that it has not yet seen.

        Args:
            batch: The next rows.

        Returns:
            As `loss`, the squared error of the rewards that it expected beforehand.
        """
        bandit = self.bandit
        x = batch.observations
        rows = np.arange(len(batch))
        new = slice(self._rows_left)
        if isinstance(bandit, DiscreteBandit):
            expected = (self._weights()[batch.actions] * x).sum(axis=1)
            if self._rows_left:
                bandit.learn(x[new], [bandit.arms[arm] for arm in batch.actions[new]], batch.rewards[new])
        else:
            played = x.reshape(len(batch), self.actions, -1)[rows, batch.actions]
            expected = played @ self._weights()[0]
            if self._rows_left:
                bandit.learn(played[new], batch.rewards[new])
        self._rows_left = max(0, self._rows_left - len(batch))
        return {"loss": float(np.square(expected - batch.rewards).mean())}

    def act(self, observations: ArrayLike) -> Any:
        """Choose actions with the current greedy policy.

        Args:
            observations: One observation, or a batch.

        Returns:
            An action, or an array of them.
        """
        return self.policy().act(observations)

    def policy(self) -> OfflinePolicy:
        """Copy the greedy policy as it stands.

        Returns:
            A policy that takes the arm with the highest expected reward, and never explores.
        """
        weights = self._weights()
        allowed = None
        if isinstance(self.bandit, ParametricBandit):
            weights = np.kron(np.eye(self.actions), weights)
        elif not (known := self._logged | weights.any(axis=1)).all():
            allowed = known  # an arm that was never seen expects 0, which beats any cost
        layer = [weights.copy(), np.zeros(self.actions)]
        return OfflinePolicy([layer], np.zeros(self.features), np.ones(self.features), allowed=allowed)

    def state_dict(self) -> dict[str, Any]:
        """Return everything that training changes.

        Returns:
            The posterior, and how much of the pass is left.
        """
        return {"posterior": self.bandit.regression.get_arrays(), "rows_left": self._rows_left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from another learner's state.

        Args:
            state: What its `state_dict` gave.
        """
        self.bandit.regression.set_arrays(state["posterior"])
        self._rows_left = state["rows_left"]

    def _weights(self) -> np.ndarray:
        return self.bandit.regression.theta.numpy(force=True).reshape(-1, self.bandit.features)
