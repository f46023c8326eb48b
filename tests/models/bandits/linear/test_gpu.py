"""What a GPU needs of the posterior, beyond the right numbers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from manyarms_models.bandits.linear import DiscreteBandit, ParametricBandit
from tests.pretend_cuda import pretend_gpu
from tests.support import lacks_cuda, needs_cuda

OPTIONS = pytest.mark.parametrize(
    "options",
    [{}, {"kind": "thompson", "alpha": "auto"}, {"kind": "thompson", "epsilon": 0.2, "forgetting": 0.99}],
    ids=["ucb", "auto", "floor"],
)
FAMILIES = pytest.mark.parametrize("parametric", [False, True])


def problem(parametric, steps, arms, **options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(steps, arms, 3) if parametric else (steps, 3))
    bandit = (
        ParametricBandit(3, seed=0, **options) if parametric else DiscreteBandit(arms, 3, seed=0, **options)
    )
    return bandit, x, rng.random((steps, arms))


@lacks_cuda
@OPTIONS
@FAMILIES
def test_a_batch_takes_a_few_transfers_whatever_its_rows_and_arms(parametric, options):
    def transfers(steps, arms):
        bandit, x, rewards = problem(parametric, steps, arms, device="cuda", **options)
        played = (x[:, 0],) if parametric else (x, np.arange(steps) % arms)
        for _ in range(12):  # the first rows are learnt in pieces, while their outliers are judged
            bandit.learn(*played, rewards[:, 0])
        found = []
        for call in (
            lambda: bandit.learn(*played, rewards[:, 0]),
            lambda: bandit.choose(x),
            lambda: bandit.probabilities(x),
            lambda: bandit.simulate(x, rewards, batch=steps),
        ):
            counts.clear()
            call()
            found.append(counts["uploads"] + counts["waits"])
        return found

    with pretend_gpu() as counts:
        few, many = transfers(3, 2), transfers(40, 12)
    assert few == many
    assert 0 < max(many) <= 15


@needs_cuda
@OPTIONS
@FAMILIES
def test_a_simulation_makes_the_choices_of_the_cpu(parametric, options):
    chosen = []
    for device in ("cpu", "cuda"):
        bandit, x, rewards = problem(parametric, 60, 4, device=device, **options)
        chosen.append(bandit.simulate(x, rewards, batch=16))
    assert_equal(*chosen)


@needs_cuda
@pytest.mark.parametrize("rows", [1, 50])
def test_equal_arms_share_the_probability_equally(rows):
    rng = np.random.default_rng(0)
    bandit = DiscreteBandit(23, 37, device="cuda")
    x = rng.normal(size=(rows, 37))
    assert_allclose(bandit.probabilities(x), 1 / 23)
    bandit.learn(np.tile(rng.normal(size=(5, 37)), (23, 1)), np.arange(23).repeat(5), np.ones(115))
    assert_allclose(bandit.probabilities(x), 1 / 23)


@needs_cuda
def test_equal_candidates_share_the_probability_equally():
    rng = np.random.default_rng(0)
    bandit = ParametricBandit(37, device="cuda")
    bandit.learn(rng.normal(size=(50, 37)), rng.random(50))
    for candidate in rng.normal(size=(10, 37)):
        assert_allclose(bandit.probabilities(np.tile(candidate, (23, 1))), 1 / 23)


@needs_cuda
@pytest.mark.parametrize("rows", [0, 1, 6])
def test_reversed_arrays_are_read_as_their_copies_are(rows):
    x = np.random.default_rng(0).normal(size=(rows, 2))[::-1]
    expected = []
    for device in ("cpu", "cuda"):
        bandit = DiscreteBandit(2, 2, alpha=0.25, device=device)
        bandit.learn(x, np.arange(rows)[::-1] % 2, x[:, 0])
        bandit.set_posterior({name: array[::-1] for name, array in bandit.get_posterior().items()})
        expected.append(bandit.expected_rewards(x))
    assert_allclose(*expected)
