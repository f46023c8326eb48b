"""`TorchModelV2` models whose outputs are a linear bandit's scores."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import Tensor, nn

from manyarms_models.linear import BanditShape, OnlineLinearRegression


class LinearModel(TorchModelV2, nn.Module):
    """Scores every arm from `regression`. It has no parameters: `partial_fit` does the learning.

    The options `alpha`, `lambda_` and `seed` are those of `OnlineLinearRegression`. They may be keyword
    arguments, or stand in `model_config` or in its `custom_model_config`.
    """

    parametric: ClassVar[bool]
    samples_theta: ClassVar[bool] = False
    uses_ucb: ClassVar[bool] = False

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        num_outputs: int | None,
        model_config: dict[str, Any],
        name: str,
        **options: Any,
    ) -> None:
        self.shape = BanditShape.of(getattr(obs_space, "original_space", obs_space), action_space)
        if self.shape.parametric != self.parametric:
            family = "Parametric" if self.shape.parametric else "Discrete"
            raise ValueError(f"{type(self).__name__} cannot read {obs_space}; use a {family}LinearModel.")
        TorchModelV2.__init__(self, obs_space, action_space, self.shape.arms, model_config, name)
        nn.Module.__init__(self)
        known = ("alpha", "lambda_", "seed")
        inherited = {key: model_config[key] for key in known if key in model_config}
        options = inherited | (model_config.get("custom_model_config") or {}) | options
        if unknown := options.keys() - known:
            raise ValueError(f"Unknown model option(s) {sorted(unknown)}; there are {', '.join(known)}.")
        arms = None if self.parametric else self.shape.arms
        self.regression = OnlineLinearRegression(self.shape.features, arms=arms, **options)
        self._observation: Any = None

    def forward(
        self, input_dict: Mapping[str, Any], state: list[Any], seq_lens: Any
    ) -> tuple[Tensor, list[Any]]:
        return self.predict(input_dict["obs"], self.samples_theta, self.uses_ucb), state

    def predict(self, x: Any, sample_theta: bool = False, use_ucb: bool = False) -> Tensor:
        """Scores shaped (batch, arms) for a batch of observations, with a θ drawn for each if asked."""
        features = self._features(x)
        scores = self.regression(features, sample_theta)
        if use_ucb:
            scores += self.regression.get_ucbs(features)
        self._observation = x
        return scores

    def value_function(self) -> Tensor:
        """The best arm's expected reward, for each row of the latest batch."""
        return self.regression(self._features(self.current_obs())).amax(dim=-1)

    def current_obs(self) -> Any:
        """The latest batch of observations."""
        if self._observation is None:
            raise ValueError("The model has seen no observation yet; call it first.")
        return self._observation

    def partial_fit(self, x: Any, y: ArrayLike, arm: ArrayLike) -> None:
        """Learn a batch of observations, with the reward `y` that each one's `arm` earned."""
        raise NotImplementedError

    def _features(self, x: Any) -> Any:
        features = self.shape.features_of(x) if isinstance(x, Mapping) else x
        features = features if isinstance(features, Tensor) else np.asarray(features)
        row = (self.shape.arms, self.shape.features) if self.parametric else (self.shape.features,)
        if tuple(features.shape) == row:
            return features[None]
        if tuple(features.shape[1:]) != row:
            raise ValueError(f"x has shape {tuple(features.shape)}; it must be a batch of {row}.")
        return features


class DiscreteLinearModel(LinearModel):
    """One regression an arm, for a 1-D `Box` observation. Scores are the expected rewards."""

    parametric = False

    def partial_fit(self, x: Any, y: ArrayLike, arm: ArrayLike) -> None:
        self.regression.partial_fit(self._features(x), y, arm)


class DiscreteLinearModelUCB(DiscreteLinearModel):
    """Scores are xᵀθ + α σ(x)."""

    uses_ucb = True


class DiscreteLinearModelThompsonSampling(DiscreteLinearModel):
    """Scores are drawn from N(xᵀθ, α²σ(x)²), afresh for each row."""

    samples_theta = True


class ParametricLinearModel(LinearModel):
    """One regression for all candidates, for a `Dict` of `item` and optionally `user`.

    Scores are the expected rewards. With `user`, a candidate's features are its `cross_features`.
    """

    parametric = True

    def partial_fit(self, x: Any, y: ArrayLike, arm: ArrayLike) -> None:
        features = self._features(x)
        played = np.atleast_1d(arm.cpu() if isinstance(arm, torch.Tensor) else arm)
        known = played.dtype.kind in "iu" and ((played >= 0) & (played < self.shape.arms)).all()
        if not known or played.shape != (len(features),):
            raise ValueError(f"arm is {arm!r}; give each row's candidate, from 0 to {self.shape.arms - 1}.")
        self.regression.partial_fit(features[np.arange(len(played)), played.astype(np.int64)], y)


class ParametricLinearModelUCB(ParametricLinearModel):
    """Scores are xᵀθ + α σ(x)."""

    uses_ucb = True


class ParametricLinearModelThompsonSampling(ParametricLinearModel):
    """One θ drawn from N(θ, α²A⁻¹) scores all the candidates of a row."""

    samples_theta = True
