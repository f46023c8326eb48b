"""Every bandit is a `Policy`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from manyarms_models import AutoBandit, DiscreteBandit, EpisodicBandit, ItemBandit, ParametricBandit

EXAMPLES = {"x": [-1.0, 1.0]}
CANDIDATES = [{"id": str(id), "features": np.eye(3)[id].tolist()} for id in range(3)]
POLICIES = {
    "ucb": lambda: DiscreteBandit(3, EXAMPLES, epsilon=0.1, seed=0),
    "thompson": lambda: DiscreteBandit(3, EXAMPLES, kind="thompson", seed=0),
    "forgetful": lambda: DiscreteBandit(3, EXAMPLES, forgetting=0.99, seed=0),
    "episodic": lambda: EpisodicBandit(3, EXAMPLES, capacity=500, seed=0),
    "parametric": lambda: ParametricBandit(3, seed=0),
    "auto": lambda: AutoBandit(3, EXAMPLES, seed=0),
    "items": lambda: ItemBandit(seed=0),
}


@pytest.fixture(params=POLICIES)
def policy(request):
    return POLICIES[request.param]()


def decisions(count=300):
    """Candidate 1 is clicked most."""
    rng = np.random.default_rng(0)
    chosen = rng.integers(3, size=count)
    clicks = (rng.random(count) < np.array([0.1, 0.8, 0.3])[chosen]).astype(float)
    return [{"x": x} for x in rng.uniform(-1, 1, count).tolist()], chosen, clicks


def update(policy, contexts, chosen, clicks):
    for context, index, click in zip(contexts, chosen, clicks, strict=True):
        policy.update(context, CANDIDATES[index], click)


def test_it_learns_the_best_candidate_and_respects_a_mask(policy):
    contexts, chosen, clicks = decisions()
    update(policy, contexts, chosen, clicks)
    scores = policy.score(policy.check_context({"x": 0.2}), CANDIDATES[::-1])
    assert scores.probabilities().argmax() == scores.preferences().argmax() == 1
    rest = scores.probabilities(np.array([True, False, True]))
    assert rest[1] == 0
    assert rest.sum() == pytest.approx(1)
    in_order = policy.score({"x": 0.2}, CANDIDATES)
    assert_allclose(in_order.probabilities()[::-1], scores.probabilities())
    assert_allclose(in_order.expected_rewards()[::-1], scores.expected_rewards())


def test_a_revised_zero_counts_as_the_click_would_have(policy):
    contexts, chosen, clicks = decisions()
    told_at_once = policy.copy()
    update(told_at_once, contexts, chosen, clicks)
    for first in range(0, len(contexts), 20):
        block = range(first, first + 20)
        for step in block:
            policy.update(contexts[step], CANDIDATES[chosen[step]], 0.0)
        for step in filter(clicks.__getitem__, block):
            policy.revise(contexts[step], CANDIDATES[chosen[step]], 0.0, 1.0, age=block[-1] - step)
    revised, expected = (
        np.array([each.score(context, CANDIDATES).expected_rewards() for context in contexts])
        for each in (policy, told_at_once)
    )
    if policy.kind in ("auto", "items"):  # these are not linear in the rewards
        assert_allclose(np.diff(revised.mean(axis=0)), np.diff(expected.mean(axis=0)), atol=0.06)
    else:
        assert_allclose(revised, expected, atol=1e-9)


def test_a_blank_copy_has_learnt_nothing_and_warming_up_changes_nothing(policy):
    untrained = policy.get_state()
    contexts, chosen, clicks = decisions(30)
    update(policy, contexts, chosen, clicks)
    trained = policy.get_state()
    policy.warm_up()
    assert_equal(policy.get_state(), trained)
    assert_equal(policy.blank().get_state(), untrained)


def test_it_counts_its_rewards_and_a_pickle_keeps_them(policy):
    contexts, chosen, clicks = decisions(30)
    assert policy.learnt == 0
    update(policy, contexts, chosen, clicks)
    policy.revise(contexts[0], CANDIDATES[chosen[0]], clicks[0], 2.0)
    again = pickle.loads(pickle.dumps(policy))
    assert again.learnt == 30
    assert_equal(again.get_state(), policy.get_state())


def test_a_new_item_bandit_is_small_enough_for_ray_to_pass_by_value():
    assert len(pickle.dumps(ItemBandit())) < 10_000


def test_a_forgotten_category_is_in_no_state_and_reads_as_unseen():
    bandit = DiscreteBandit(2, {"user": ["ann-smith", "bob"]}, seed=0)
    bandit.forget_category("user", "ann-smith")
    assert "ann-smith" not in repr(bandit.get_state())
    assert_equal(bandit.encode({"user": "ann-smith"}), bandit.encode({"user": "stranger"}))
    assert bandit.encode({"user": "bob"}).tolist() == [0, 1, 1]


def test_a_candidate_that_does_not_fit_is_refused(policy):
    before = policy.get_state()
    with pytest.raises(ValueError, match="item"):
        policy.update({"x": 0.0}, {"id": 1.5}, 1.0)
    assert_equal(policy.get_state(), before)
