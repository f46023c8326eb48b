"""What the models of both API stacks share: from observations to scores, actions and rows to learn."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from manyarms_models.bandits.exploration import best_of_each, top_of_each
from manyarms_models.bandits.linear import OnlineLinearRegression
from manyarms_models.checks import as_floats
from manyarms_models.linear import BanditShape

OPTIONS = ("alpha", "lambda_", "seed")


class LinearScoring:
    """A mixin for a torch module that scores every arm from a regression.

    Attributes:
        shape: The problem's size.
        regression: One regression for each arm, or one for all candidates.
        kind: How it decides: `greedy`, `ucb` or `thompson`.
    """

    shape: BanditShape
    regression: OnlineLinearRegression
    kind = "greedy"

    def predict(self, x: Any, sample_theta: bool = False, use_ucb: bool = False) -> Tensor:
        """Score every arm or candidate.

        Args:
            x: An observation, or a batch of them.
            sample_theta: Draw a θ for each observation.
            use_ucb: Add the exploration bonus α σ(x).

        Returns:
            Scores shaped (batch, arms).

        Raises:
            ValueError: If `x` does not fit the observation space, or is not finite.
        """
        features = self._features(x)
        scores = self.regression(features, sample_theta)
        if use_ucb:
            scores += self.regression.get_ucbs(features)
        return scores

    def best_actions(self, scores: Tensor) -> np.ndarray:
        """Turn scores into actions. Ties are broken at random.

        Args:
            scores: Shaped (batch, arms).

        Returns:
            For each row its best arm; or with `MultiDiscrete` actions, its best slate or combination.
        """
        values = scores.cpu().numpy()
        if self.shape.slate:
            return top_of_each(values, self.shape.slate, self.regression.rng)
        best = best_of_each(values, self.regression.rng)
        sizes = self.shape.action_sizes
        return np.column_stack(np.unravel_index(best, sizes)) if sizes else best

    def partial_fit(self, x: Any, y: ArrayLike, arm: ArrayLike) -> None:
        """Learn the rewards of actions. A slate's reward is modelled as the sum of its candidates' rewards.

        Args:
            x: An observation, or a batch of them.
            y: The reward for each observation.
            arm: The action for each observation, as the environment took it.

        Raises:
            ValueError: If an argument does not fit, or is not finite. Nothing is learnt then.
        """
        features = self._features(x)
        sizes = self.shape.action_sizes
        if self.shape.parametric:
            played = self._checked_actions(arm, len(features))
            rows = features[np.arange(len(features))[:, None], played]
            self.regression.partial_fit(as_floats("x", rows).sum(axis=1), y)
        elif sizes:
            played = self._checked_actions(arm, len(features))
            self.regression.partial_fit(features, y, np.ravel_multi_index(tuple(played.T), sizes))
        else:
            self.regression.partial_fit(features, y, arm)

    def _exploring_scores(self, x: Any) -> Tensor:
        return self.predict(x, self.kind == "thompson", self.kind == "ucb")

    def _build_regression(self, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - OPTIONS:
            raise ValueError(f"Unknown model option(s) {sorted(unknown)}; there are {', '.join(OPTIONS)}.")
        arms = None if self.shape.parametric else self.shape.arms
        self.regression = OnlineLinearRegression(self.shape.features, arms=arms, **options)

    def _features(self, x: Any) -> Any:
        features = self.shape.features_of(x) if isinstance(x, Mapping) else x
        features = features if isinstance(features, Tensor) else np.asarray(features)
        row = (self.shape.arms, self.shape.features) if self.shape.parametric else (self.shape.features,)
        if tuple(features.shape) == row:
            return features[None]
        if tuple(features.shape[1:]) != row:
            raise ValueError(f"x has shape {tuple(features.shape)}; it must be a batch of {row}.")
        return features

    def _checked_actions(self, arm: ArrayLike, rows: int) -> np.ndarray:
        """Check the played actions, and return them shaped (rows, numbers in an action)."""
        played = np.asarray(arm.cpu() if isinstance(arm, Tensor) else arm)
        action = (len(self.shape.action_sizes),) if self.shape.action_sizes else ()
        sizes = self.shape.action_sizes or (self.shape.arms,)
        fits = played.shape == (rows, *action) or (rows == 1 and played.shape == action)
        if not fits or played.dtype.kind not in "iu" or not ((played >= 0) & (played < sizes)).all():
            wanted = f"action, below {list(sizes)}" if action else f"candidate, from 0 to {sizes[0] - 1}"
            raise ValueError(f"arm is {arm!r}; give each row's {wanted}.")
        return played.reshape(rows, len(sizes)).astype(np.int64)
