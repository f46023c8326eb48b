import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_equal
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2

from manyarms import DiscreteBandit
from manyarms_models import rllib

CONTEXT = Box(-9, 9, (4,))
ITEMS = Dict({"item": Box(-9, 9, (3, 4)), "user": Box(-9, 9, (2,))})
NAMES = [
    f"{family}LinearModel{rule}"
    for family in ("Discrete", "Parametric")
    for rule in ("", "UCB", "ThompsonSampling")
]


def build(name, **options):
    space = CONTEXT if name.startswith("Discrete") else ITEMS
    return getattr(rllib, name)(space, Discrete(3), 3, {}, name, seed=0, **options)


def observe(name, rows):
    generator = torch.Generator().manual_seed(rows)
    if name.startswith("Discrete"):
        return torch.randn(rows, 4, generator=generator)
    return {
        "item": torch.randn(rows, 3, 4, generator=generator),
        "user": torch.randn(rows, 2, generator=generator),
    }


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_gets_scores_and_values_and_is_left_unchanged(name):
    model = build(name)
    observations = observe(name, 7)
    assert isinstance(model, TorchModelV2)
    model.partial_fit(observations, torch.arange(7.0), torch.arange(7) % 3)
    scores, state = model({"obs": observations})
    assert (scores.shape, scores.dtype, state) == ((7, 3), torch.float64, [])
    assert model.current_obs() is observations
    assert_allclose(model.value_function(), model.predict(observations).max(dim=1).values)
    torch.testing.assert_close(observations, observe(name, 7), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["DiscreteLinearModelUCB", "ParametricLinearModelUCB"])
def test_the_bonus_is_alpha_sigma(name):
    model = build(name, alpha=4.0, lambda_=9.0)
    observations = observe(name, 5)
    length = torch.as_tensor(model.shape.features_of(observations)).double().norm(dim=-1)
    assert_allclose(model({"obs": observations})[0], (4 * length / 3).reshape(5, -1).expand(5, 3))


@pytest.mark.parametrize(
    "name", ["DiscreteLinearModelThompsonSampling", "ParametricLinearModelThompsonSampling"]
)
def test_thompson_draws_for_each_row_and_narrows_as_it_learns(name):
    model = build(name)
    one = observe(name, 1)
    same = (
        one.expand(2000, 4)
        if torch.is_tensor(one)
        else {k: v.expand(2000, *v.shape[1:]) for k, v in one.items()}
    )
    assert model({"obs": same})[0][:, 0].std() > 0.5
    model.partial_fit(same, np.ones(2000), np.zeros(2000, int))
    assert model({"obs": same})[0][:, 0].std() == pytest.approx(1 / np.sqrt(2000), rel=0.1)


def test_the_user_changes_the_ranking():
    model = build("ParametricLinearModel")
    observations = observe("Parametric", 600)
    truth = observations["item"][:, :, 0] * observations["user"][:, :1]
    arms = torch.arange(600) % 3
    model.partial_fit(observations, truth[torch.arange(600), arms], arms)
    assert (model({"obs": observations})[0].argmax(dim=1) == truth.argmax(dim=1)).float().mean() > 0.97


def test_it_learns_the_native_posterior_bit_for_bit():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 4))
    arms = rng.integers(3, size=50)
    rewards = rng.normal(size=50)
    model = build("DiscreteLinearModelUCB")
    native = DiscreteBandit(3, 4)
    model.partial_fit(torch.tensor(x), torch.tensor(rewards), torch.tensor(arms))
    native.learn(x, arms, rewards)
    assert_equal(model.regression.get_arrays(), native.regression.get_arrays())


@pytest.mark.parametrize("name", ["DiscreteLinearModelUCB", "ParametricLinearModelUCB"])
@pytest.mark.parametrize(("reward", "arm"), [(float("nan"), 0), (1.0, -1), (1.0, 3)])
def test_bad_feedback_changes_nothing(name, reward, arm):
    model = build(name)
    with pytest.raises(ValueError, match="reward|arm"):
        model.partial_fit(observe(name, 2), [0.0, reward], [0, arm])
    assert model.regression.counts.sum() == 0


def test_bad_options_and_spaces_are_refused():
    with pytest.raises(ValueError, match="ridge"):
        build("DiscreteLinearModel", lambda_=0)
    with pytest.raises(ValueError, match="alhpa"):
        build("DiscreteLinearModel", alhpa=1)
    with pytest.raises(ValueError, match="use a ParametricLinearModel"):
        rllib.DiscreteLinearModel(ITEMS, Discrete(3), 3, {}, "model")
