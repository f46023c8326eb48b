"""What every bandit accepts as contexts."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse

from manyarms import DiscreteBandit, ParametricBandit
from manyarms_models.bandits.kinds import make_bandit

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(60, 3)), columns=list("abc"))
ARMS = RNG.integers(3, size=60)
REWARDS = FRAME.to_numpy()[np.arange(60), ARMS]

kinds = pytest.mark.parametrize("kind", ["auto", "ucb", "episodic"])


def trained(kind, x=FRAME):
    bandit = make_bandit(kind, 3, 3, {}, seed=0)
    bandit.learn(x, ARMS, REWARDS)
    return bandit


@kinds
def test_columns_are_matched_by_name_even_after_loading(kind):
    bandit = trained(kind)
    expected = bandit.expected_rewards(FRAME.to_numpy())
    loaded = type(bandit).from_state(bandit.get_state())
    assert_equal(loaded.expected_rewards(FRAME[list("cab")]), expected)
    assert_allclose(loaded.expected_rewards(FRAME[list("cab")].iloc[0]), expected[0])
    with pytest.raises(ValueError, match="unknown column 'z' and lacks 'b'"):
        loaded.expected_rewards(FRAME.rename(columns={"b": "z"}))


def test_candidates_columns_are_matched_by_name():
    bandit = ParametricBandit(3, ridge=1e-9)
    bandit.learn(FRAME, FRAME["a"])
    assert_allclose(bandit.expected_rewards(FRAME[list("cba")]), FRAME["a"], atol=1e-6)


def test_bandits_that_learnt_the_columns_in_another_order_do_not_merge():
    with pytest.raises(ValueError, match="different features"):
        trained("ucb").merge(trained("ucb", FRAME[list("cba")]))


@kinds
def test_a_sparse_matrix_is_a_batch(kind):
    x = sparse.csr_matrix(FRAME.to_numpy())
    assert_equal(trained(kind, x).expected_rewards(x), trained(kind).expected_rewards(FRAME))


@kinds
def test_a_bandit_that_ray_unpickled_read_only_goes_on_learning(kind):
    buffers = []
    data = pickle.dumps(bandit := trained(kind), protocol=5, buffer_callback=buffers.append)
    copy = pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])
    for each in (bandit, copy):
        each.learn(FRAME, ARMS, -REWARDS)
    assert_equal(copy.expected_rewards(FRAME), bandit.expected_rewards(FRAME))


@pytest.mark.parametrize("kind", ["auto", "ucb", "module"])
def test_adding_an_arm_allocates_no_more_beside_many_arms_than_beside_few(kind):
    def allocated(arms):
        bandit = make_bandit("auto" if kind == "auto" else "ucb", arms, 2, {}, seed=0)
        if kind == "module":
            assert bandit.regression.arms == arms
        bandit.add_arm("first")  # this one makes room
        peaks = []
        for arm in range(9):
            tracemalloc.start()
            bandit.add_arm(f"new {arm}")
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert bandit.arms[arms:] == ("first", *(f"new {arm}" for arm in range(9)))
        return np.median(peaks)

    assert allocated(5000) < 1.5 * allocated(20)


@pytest.mark.parametrize("module", [False, True])
def test_arms_keep_what_they_know_while_others_are_added(module):
    bandit = DiscreteBandit(1, 2, alpha=0.25)
    regression = module and bandit.regression
    for arm in range(1, 40):
        bandit.learn([1, 0], arm - 1, 2.0 * arm % 3)
        bandit.add_arm(arm)
    expected = [*(2.0 * np.arange(1, 40) % 3 / 2), 0]
    assert_allclose(regression.theta[:, 0] if module else bandit.expected_rewards([1, 0]), expected)
    assert_allclose(pickle.loads(pickle.dumps(bandit)).expected_rewards([1, 0]), expected)


def test_bandits_work_without_importing_torch_or_ray():
    code = (
        "import sys, manyarms, manyarms_models.bandits.auto\n"
        "for bandit in (manyarms.DiscreteBandit(2, 1), manyarms_models.bandits.auto.AutoBandit(2, 1)):\n"
        "    bandit.learn([1.0], bandit.choose([1.0]), 1.0)\n"
        "print({'torch', 'ray', 'sklearn'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
