"""`TorchModelV2` models whose outputs are a linear bandit's scores."""

from collections.abc import Mapping
from typing import Any, ClassVar

from gymnasium import spaces
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import Tensor, nn

from manyarms_models.linear import BanditShape
from manyarms_models.rllib._scoring import OPTIONS, LinearScoring


class LinearModel(LinearScoring, TorchModelV2, nn.Module):
    """Scores every arm from `regression`. It has no parameters: `partial_fit` does the learning."""

    parametric: ClassVar[bool]

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        num_outputs: int | None,
        model_config: dict[str, Any],
        name: str,
        **options: Any,
    ) -> None:
        """Build an untrained model.

        Args:
            obs_space: A 1-D `Box` for a discrete model. For a parametric one, a `Dict` with the candidates as
                `item` or `doc`, and optionally `user`.
            action_space: `Discrete`; or `MultiDiscrete`, which is an arm for each combination in a discrete
                model, and a slate in a parametric one.
            num_outputs: Is ignored: there is an output for each arm or candidate.
            model_config: RLlib's model config. It, or its `custom_model_config`, may hold the options too.
            name: The model's name.
            **options: `alpha`, `lambda_` and `seed`, as `OnlineLinearRegression` takes them.

        Raises:
            ValueError: If a space does not suit the model, or an option is unknown or out of range.
        """
        self.shape = BanditShape.of(getattr(obs_space, "original_space", obs_space), action_space)
        if self.shape.parametric != self.parametric:
            family = "Parametric" if self.shape.parametric else "Discrete"
            raise ValueError(f"{type(self).__name__} cannot read {obs_space}; use a {family}LinearModel.")
        TorchModelV2.__init__(self, obs_space, action_space, self.shape.arms, model_config, name)
        nn.Module.__init__(self)
        inherited = {key: model_config[key] for key in OPTIONS if key in model_config}
        self._build_regression(inherited | (model_config.get("custom_model_config") or {}) | options)
        self._observation: Any = None

    def forward(
        self, input_dict: Mapping[str, Any], state: list[Any], seq_lens: Any
    ) -> tuple[Tensor, list[Any]]:
        return self._exploring_scores(input_dict["obs"]), state

    def predict(self, x: Any, sample_theta: bool = False, use_ucb: bool = False) -> Tensor:
        scores = super().predict(x, sample_theta, use_ucb)
        self._observation = x
        return scores

    def value_function(self) -> Tensor:
        """Return the best arm's expected reward, for each row of the latest batch."""
        return self.regression(self._features(self.current_obs())).amax(dim=-1)

    def current_obs(self) -> Any:
        """Return the latest batch of observations."""
        if self._observation is None:
            raise ValueError("The model has seen no observation yet; call it first.")
        return self._observation


class DiscreteLinearModel(LinearModel):
    """One regression for each arm, for a 1-D `Box` observation. Scores are the expected rewards."""

    parametric = False


class DiscreteLinearModelUCB(DiscreteLinearModel):
    """Scores are xᵀθ + α σ(x)."""

    kind = "ucb"


class DiscreteLinearModelThompsonSampling(DiscreteLinearModel):
    """Scores are drawn from N(xᵀθ, α²σ(x)²), afresh for each row."""

    kind = "thompson"


class ParametricLinearModel(LinearModel):
    """One regression for all candidates, for a `Dict` of `item` or `doc`, and optionally `user`.

    Scores are the expected rewards. With `user`, a candidate's features are its `cross_features`.
    """

    parametric = True


class ParametricLinearModelUCB(ParametricLinearModel):
    """Scores are xᵀθ + α σ(x)."""

    kind = "ucb"


class ParametricLinearModelThompsonSampling(ParametricLinearModel):
    """One θ drawn from N(θ, α²A⁻¹) scores all the candidates of a row."""

    kind = "thompson"
