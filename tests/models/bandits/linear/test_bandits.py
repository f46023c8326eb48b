import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from numpy.testing import assert_equal
from scipy.stats import norm

from manyarms import DiscreteBandit, ParametricBandit
from manyarms_models.bandits.linear import KINDS
from manyarms_models.linear import cross_features
from tests.support import needs_cuda

NAN = float("nan")
INF = float("inf")


def upper_bounds(x, precision, moment, alpha):
    inverse = np.linalg.inv(precision)
    return x @ inverse @ moment + alpha * np.sqrt(np.einsum("...i,ij,...j", x, inverse, x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(("kind", "alpha"), [("ucb", 0.7), ("greedy", 0.0)])
def test_discrete_choices_are_the_textbook_ones(kind, alpha, device):
    rng = np.random.default_rng(0)
    bandit = DiscreteBandit(4, 5, kind=kind, alpha=0.7, ridge=2.0, seed=0, device=device)
    precisions = np.stack([2 * np.eye(5)] * 4)
    moments = np.zeros((4, 5))
    for x in rng.normal(size=(200, 5)):
        scores = np.array([upper_bounds(x, *arm, alpha) for arm in zip(precisions, moments, strict=True)])
        arm = bandit.choose(x)
        reward = rng.normal()
        assert scores[[arm, *bandit.choose(x[None].repeat(2, 0))]] == pytest.approx(scores.max())
        bandit.learn(x, arm, reward)
        precisions[arm] += np.outer(x, x)
        moments[arm] += reward * x


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_parametric_ucb_has_a_bonus_of_exactly_alpha_sigma(device):
    rng = np.random.default_rng(0)
    bandit = ParametricBandit(4, alpha=2.0, device=device)
    precision = np.eye(4)
    moment = np.zeros(4)
    for items in rng.normal(size=(150, 9, 4)):
        row = bandit.choose(items)
        reward = rng.normal()
        assert row == upper_bounds(items, precision, moment, 2.0).argmax() == bandit.choose(items[None])[0]
        bandit.learn(items[row], reward)
        precision += np.outer(items[row], items[row])
        moment += reward * items[row]


@pytest.mark.parametrize("scale", [1e-24, 1.0, 1e4, 1e40])
@pytest.mark.parametrize("gap", [1e-10, 1e-6, 1.0])
def test_a_large_batch_gets_the_float64_winner_however_narrow_its_lead(scale, gap):
    rng = np.random.default_rng(0)
    bandit = DiscreteBandit(6, 9, alpha=0.25, ridge=min(1e50, max(1e-50, scale**2 / 100)))
    x = scale * rng.normal(size=(40, 9))
    for arm in range(6):
        bandit.learn(x * (1 + gap * rng.normal(size=x.shape)), [arm] * 40, np.zeros(40))
    probes = scale * rng.normal(size=(300, 9))
    assert_equal(bandit.choose(probes), bandit.regression.get_ucbs(probes).argmax(dim=1).numpy())


def test_thompson_chooses_as_often_as_the_posterior_says():
    discrete = DiscreteBandit(2, 1, kind="thompson", alpha=0.5, seed=0)
    discrete.learn(np.ones((3, 1)), [0, 0, 0], [0.4, 0.4, 0.4])
    parametric = ParametricBandit(2, kind="thompson", alpha=0.5, seed=0)
    parametric.learn([[1, 0]] * 3, [0.4] * 3)
    chance = norm.cdf(0.3 / (0.5 * np.sqrt(1 / 4 + 1)))
    assert (discrete.choose(np.ones((20_000, 1))) == 0).mean() == pytest.approx(chance, abs=0.01)
    assert np.mean([discrete.choose([1]) == 0 for _ in range(5000)]) == pytest.approx(chance, abs=0.02)
    assert (parametric.choose(np.tile(np.eye(2), (20_000, 1, 1))) == 0).mean() == pytest.approx(
        chance, abs=0.01
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_bandit_favours_no_arm(kind):
    counts = Counter(DiscreteBandit(["a", "b", "c"], 2, kind=kind, seed=0).choose(np.ones((3000, 2))))
    assert sorted(counts) == ["a", "b", "c"]
    assert min(counts.values()) > 900


@pytest.mark.parametrize("kind", KINDS)
def test_all_but_random_learn_in_batches(kind):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(6, 5))
    bandit = DiscreteBandit(5, 6, kind=kind, seed=0)
    for x in rng.normal(size=(20, 100, 6)):
        arms = bandit.choose(x)
        bandit.learn(x, arms, (x @ theta)[np.arange(100), arms])
    right = (arms == (x @ theta).argmax(axis=1)).mean()
    assert right < 0.35 if kind == "random" else right > 0.9


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        np.float32,
        np.int64,
        torch.tensor,
        lambda x: np.repeat(x, 2)[::2],
        lambda x: x.astype(">f8"),
    ],
)
def test_any_array_like_will_do(form):
    bandit = DiscreteBandit(2, 2, kind="greedy", alpha=0)
    bandit.learn(form(np.array([1.0, 2.0])), np.int32(1), np.float32(6))
    assert bandit.regression.theta[1].tolist() == pytest.approx([1, 2])
    assert bandit.choose(form(np.array([1.0, 2.0]))) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.learn([1, 2], "a", NAN), "reward is nan"),
        (lambda b: b.learn([1, 2], "a", INF), "reward is inf"),
        (lambda b: b.learn([1, 2], "a", "1"), "real numbers"),
        (lambda b: b.learn([1, 2], "a", None), "reward is nan"),
        (lambda b: b.learn([1, NAN], "a", 1), r"x\[1\] is nan"),
        (lambda b: b.learn([1, 1e200], "a", 1), "within"),
        (lambda b: b.learn([1, 2, 3], "a", 1), "2 features"),
        (lambda b: b.learn([1, 2], "c", 1), "Unknown arm 'c'"),
        (lambda b: b.learn([1, 2], -1, 1), "Unknown arm -1"),
        (lambda b: b.learn([1, 2], ["a"], 1), "Unknown arm"),
        (lambda b: b.learn(np.eye(2), ["a", "c"], [1, 1]), "Unknown arm 'c'"),
        (lambda b: b.learn(np.eye(2), ["a", "b"], [1, NAN]), r"reward\[1\] is nan"),
        (lambda b: b.learn(np.eye(2), "ab", [1, 1]), "one for each"),
        (lambda b: b.learn(np.eye(2), ["a", "b"], 1), "one for each"),
        (lambda b: b.choose([[1, 2], [3, -INF]]), r"x\[1, 1\] is -inf"),
        (lambda b: b.choose([[1, 2], [3]]), "equal length"),
        (lambda b: b.choose(np.ones((1, 1, 2))), "1-D or 2-D"),
        (lambda b: b.choose([1j, 2]), "real numbers"),
        (lambda b: b.choose(3.0), "1-D or 2-D"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    bandit = DiscreteBandit(["a", "b"], 2, kind="thompson", seed=0)
    before = bandit.get_state()
    with pytest.raises(ValueError, match=message):
        call(bandit)
    assert_equal(bandit.get_state(), before)


@pytest.mark.parametrize(
    "call",
    [
        lambda b: b.choose(np.ones((0, 2))),
        lambda b: b.choose([1, 2]),
        lambda b: b.choose([[1, NAN]]),
        lambda b: b.learn([1, 2], INF),
        lambda b: b.learn(np.eye(2), [1]),
    ],
)
def test_bad_input_leaves_a_parametric_bandit_alone(call):
    bandit = ParametricBandit(2, kind="thompson", seed=0)
    before = bandit.get_state()
    with pytest.raises(ValueError, match="items|reward"):
        call(bandit)
    assert_equal(bandit.get_state(), before)


@pytest.mark.parametrize(
    "arguments",
    [
        {"arms": []},
        {"arms": ["a", "a"]},
        {"arms": "ab"},
        {"arms": [0.5]},
        {"arms": 2.0},
        {"ridge": 0},
        {"kind": "UCB"},
    ],
)
def test_bad_constructor_arguments(arguments):
    with pytest.raises(ValueError, match="arm|ridge|kind"):
        DiscreteBandit(**{"arms": 2, "features": 3} | arguments)


def test_an_empty_batch_is_no_work():
    bandit = DiscreteBandit(3, 2)
    bandit.learn(np.ones((0, 2)), [], [])
    assert len(bandit.choose(np.ones((0, 2)))) == bandit.regression.counts.sum() == 0


def test_cross_features():
    assert cross_features([[1, 2], [3, 4]], [10]).tolist() == [[1, 2, 10, 10, 20], [3, 4, 10, 30, 40]]


def test_the_learners_work_where_ray_is_not_installed():
    program = """
import sys
sys.modules["ray"] = None
from manyarms_models.federated import FedExPolicy
from manyarms_models.bandits.linear import DiscreteBandit
print(DiscreteBandit(["only"], 2).choose([1.0, 2.0]), FedExPolicy({"lr": [0.1]}).sample().config)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "only {'lr': 0.1}\n"


@pytest.mark.parametrize("alpha", [0.0, 0.25, 30.0])
@pytest.mark.parametrize("features", [1, 2, 7, 16])
def test_the_chosen_candidate_has_the_highest_bound_of_all(features, alpha):
    rng = np.random.default_rng(features)
    bandit = ParametricBandit(features, alpha=alpha, ridge=0.1, seed=0)
    scales = 10 ** rng.uniform(-1, 1, features)
    hidden = rng.normal(size=features)
    gram = 0.1 * np.eye(features)
    moment = np.zeros(features)
    for _ in range(200):
        items = rng.normal(size=(30, features)) * scales
        inverse = np.linalg.inv(gram)
        bounds = items @ inverse @ moment + alpha * np.sqrt(((items @ inverse) * items).sum(axis=1))
        x = items[row := bandit.choose(items)]
        assert bounds[row] == pytest.approx(bounds.max(), rel=1e-8)
        bandit.learn(x, reward := x @ hidden + rng.normal())
        gram = gram + np.outer(x, x)
        moment = moment + reward * x
    assert {bandit.choose(items[[row, row]]) for _ in range(40)} == {0, 1}


@pytest.mark.parametrize("offset", [0, -3, 100])
@pytest.mark.parametrize(("alpha", "scale"), [("auto", 0.1), ("auto", 3), (0.25, 0.1), (2, 3)])
def test_the_search_that_skips_arms_finds_the_best_of_all_bounds(alpha, scale, offset):
    rng = np.random.default_rng(0)
    bandit = DiscreteBandit(30, 6, alpha=alpha, seed=0)
    theta = rng.normal(size=(6, 30))
    for x in scale * rng.normal(size=(12, 100, 6)):
        x[:, -1] = 1
        chances = bandit.probabilities(x)  # which scores every arm
        arms = bandit.choose(x)
        assert chances[np.arange(100), arms].all()
        assert chances[np.arange(100), [bandit.choose(row) for row in x]].all()
        bandit.learn(x, arms, offset + (x @ theta)[np.arange(100), arms])
