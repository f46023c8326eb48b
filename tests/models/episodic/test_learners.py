import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import manyarms
from manyarms import EpisodicBandit, NeuralDictionarySet
from manyarms_models.episodic import Encoder, EpisodicPolicy, Exploration, NeuralEpisodicControl, Transition

UNBOUNDED = np.full(2, -np.inf), np.full(2, np.inf)


def trained(steps, bounds=UNBOUNDED, actions=1, capacity=1000, neighbours=1, merge=False, **changes):
    memories = NeuralDictionarySet(actions, capacity, 4, merge=merge, merge_rate=0, seed=0)
    policy = EpisodicPolicy(Encoder([2, 16, 4]), memories, neighbours, 1e-3)
    exploration = Exploration(warmup=len(steps), epsilon=0, decay_steps=0)
    nec = NeuralEpisodicControl(policy, bounds, exploration, **{"gamma": 0.5, "lr": 0} | changes)
    for each in steps:
        assert not any(map(len, memories))
        nec.observe(each)
    return nec


def step(place, reward, after=0, *, action=0, terminated=False, truncated=False):
    here, there = (np.resize(np.float32(point), 2) for point in (place, after))
    return Transition(here, action, reward, there, terminated, truncated)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [(True, False, 1), (False, True, 1 + 0.5 * 8), (True, True, 1)]
)
def test_a_time_out_bootstraps_and_an_end_does_not(terminated, truncated, expected):
    nec = trained(
        [step(9, 8, terminated=True), step(1, 1, after=9, terminated=terminated, truncated=truncated)]
    )
    assert nec.policy.q_values([1, 1]) == pytest.approx([expected], abs=0.01)


def test_backups_reach_the_optimal_values_of_a_table_from_random_play():
    rng = np.random.default_rng(0)
    following = rng.integers(6, size=(6, 2))
    rewards = rng.normal(size=(6, 2))
    optimal = np.zeros((6, 2))
    for _ in range(100):
        optimal = rewards + 0.8 * optimal.max(axis=1)[following]
    pairs = zip(rng.integers(6, size=200), rng.integers(2, size=200), strict=True)
    steps = [step(s, rewards[s, a], following[s, a], action=a, truncated=True) for s, a in pairs]
    policy = trained(steps, actions=2, merge=True, gamma=0.8).policy
    states = np.tile(np.arange(6.0)[:, None], 2)
    assert_allclose(policy.q_values(states), optimal, atol=0.01)
    assert_array_equal(policy.act(states), optimal.argmax(axis=1))


@pytest.mark.parametrize(("horizon", "expected"), [(1, 0.5 * 8), (2, 0.5 * 4), (10**9, 0)])
def test_the_horizon_weighs_what_followed_against_the_best_action(horizon, expected):
    steps = [step(0, 0, after=5), step(5, 0, terminated=True), step(5, 8, action=1, terminated=True)]
    nec = trained(steps, actions=2, horizon=horizon)
    assert nec._returns[0] == pytest.approx(expected, abs=1e-6)


def test_a_full_memory_drops_the_oldest_steps():
    nec = trained([step(place, place, terminated=True) for place in range(10)], capacity=4)
    assert nec.policy.q_values([[0, 0], [9, 9]]).ravel() == pytest.approx([6, 9], abs=1e-3)


def test_until_a_reward_differs_it_heads_for_unvisited_states():
    def walk(reward_for_staying):
        staying = [step(0.001 * n, reward_for_staying, 0.001 * n, truncated=True) for n in range(20)]
        leaving = [step(0.001 * n, -1, after=5, action=1, truncated=True) for n in range(20)]
        nec = trained(staying + leaving, actions=2, neighbours=3)
        return {nec.explore(np.full(2, 0.01, np.float32)) for _ in range(20)}

    assert (walk(-1), walk(0)) == ({1}, {0})


def test_the_scale_is_a_believable_range_or_else_the_deviation():
    steps = [step(place, 1, terminated=True) for place in [[0, 0], [1, 6]] * 2]
    nec = trained(steps, bounds=(np.array([-4, -3e38]), np.array([4, 3e38])))
    assert_allclose(nec.policy.encoder.scale, [1, 3])


@pytest.mark.filterwarnings("error")
def test_a_constant_is_not_scaled_up_by_its_rounding():
    steps = [step(place, 1, terminated=True) for place in ([3, 7], [np.nextafter(np.float32(3), 4), 7])]
    nec = trained(steps, bounds=(np.full(2, np.finfo(float).min), np.full(2, np.finfo(float).max)))
    assert_allclose(nec.policy.encoder.scale, [3, 1], rtol=1e-6)


def test_the_encoder_learns_which_feature_predicts_the_return():
    places = np.random.default_rng(0).normal(size=(150, 2))
    steps = [step(place, place[0], terminated=True) for place in places]
    encoder = trained(steps, neighbours=10, lr=0.01, every=1)._encoder
    origin, relevant, irrelevant = encoder(np.float32([[0, 0], [1, 0], [0, 1]]))
    assert (relevant - origin).norm() > 2 * (irrelevant - origin).norm()


def test_stored_values_learn_only_with_a_rate():
    steps = [
        step(place, place[0], terminated=True) for place in np.random.default_rng(0).normal(size=(50, 2))
    ]
    fixed, same, learnt = (trained(steps, neighbours=5, memory_lr=rate).policy for rate in (0, 0, 0.3))
    assert_array_equal(fixed.advantages(), same.advantages())
    assert not np.allclose(fixed.advantages(), learnt.advantages())


@pytest.mark.parametrize("hidden", [[], [8], [6, 12]])
def test_a_new_encoder_keeps_distances(hidden):
    observations = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
    keys = Encoder([3, *hidden, 16])(observations)
    torch.testing.assert_close(torch.pdist(keys), torch.pdist(torch.tensor(observations)))


def test_acting_changes_nothing_and_never_takes_an_untried_action():
    steps = [
        step(place, -action - 1, action=action, terminated=True) for action in (0, 1) for place in (0, 1)
    ]
    policy = trained(steps, actions=3).policy
    before = policy.get_state()
    generator = torch.get_rng_state()
    assert (policy.act([0, 0]), policy.q_values([0, 0])[2]) == (0, -np.inf)
    assert_equal(EpisodicPolicy.from_state(before).get_state(), policy.get_state())
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_bandits_choices_follow_its_formula():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 2))
    arms = rng.integers(3, size=80)
    rewards = rng.random(80)
    bandit = EpisodicBandit(3, 2, alpha=0.7, ridge=0.3, neighbours=9)
    bandit.learn(x, arms, rewards)
    asked = rng.normal(size=(300, 2))
    expected = []
    for context in asked:
        squared = np.square(x - context).sum(axis=1)
        reach = np.sort(squared)[8]
        weights = np.exp(-8 * squared / reach) * (squared <= reach)
        pulls = np.bincount(arms, weights) + 0.3
        sums = np.bincount(arms, weights * rewards)
        expected.append(np.argmax(sums / pulls + 0.7 * reach / x.var(axis=0).sum() / np.sqrt(pulls)))
    assert_array_equal(bandit.choose(asked), expected)


def test_a_context_that_always_repeats_gathers_all_its_evidence():
    rng = np.random.default_rng(0)
    bandit = EpisodicBandit(["a", "b", "c"], {}, alpha=2, neighbours=2, seed=0)
    chosen = []
    for _ in range(500):
        chosen.append(bandit.choose({}))
        bandit.learn({}, chosen[-1], rng.random() < {"a": 0.3, "b": 0.7, "c": 0.3}[chosen[-1]])
    assert chosen[-200:].count("b") > 170


def test_a_full_bandit_forgets_the_oldest_contexts_and_loads_as_it_was():
    bandit = EpisodicBandit(["old", "new"], 1, alpha=0, neighbours=3, capacity=10, epsilon=0.2, seed=0)
    bandit.learn(np.arange(10)[:, None], ["old"] * 10, np.full(10, 100))
    bandit.learn(np.arange(10)[:, None] + 0.5, ["new"] * 10, np.ones(10))
    manyarms.save(bandit, "bandit.safetensors")
    chosen = bandit.choose(np.ones((1000, 1)))
    assert np.mean(chosen == "old") == pytest.approx(0.1, abs=0.03)
    assert_array_equal(manyarms.load("bandit.safetensors").choose(np.ones((1000, 1))), chosen)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.learn([[0, 0], [1, 1]], ["a", "z"], [1, 1]), "Unknown arm 'z'"),
        (lambda b: b.learn([[0, 0], [1, 1]], ["a", "b"], [1, np.nan]), r"reward\[1\] is nan"),
        (lambda b: b.choose([0, 0, 0]), r"x has shape \(3,\)"),
        (
            lambda b: EpisodicBandit(2, 2, capacity=10),
            "capacity is 10; it must be a whole number, 50 or more",
        ),
        (lambda b: EpisodicBandit(10**12, 2), "arms × capacity"),
    ],
)
def test_a_bad_call_to_the_bandit_changes_nothing(call, message):
    bandit = EpisodicBandit(["a", "b"], 2, seed=0)
    before = bandit.get_state()
    with pytest.raises(ValueError, match=message):
        call(bandit)
    assert_equal(bandit.get_state(), before)


def test_new_arms_seldom_copy_the_totals_and_start_from_nothing():
    bandit = EpisodicBandit(2, features=1, neighbours=2, capacity=8)
    bandit.learn([[0.0], [1.0]], [0, 1], [1.0, 1.0])
    copies = 0
    for arm in range(2, 40):
        before = bandit._totals
        bandit.add_arm(arm)
        copies += not np.shares_memory(before, bandit._totals)
        assert bandit.pulls.tolist() == [1] * arm + [0]
        bandit.learn([[arm % 2.0]], [arm], [1.0])
    assert copies <= 5

    bandit.remove_arm(39)
    for each in (pickle.loads(pickle.dumps(bandit)), bandit):
        each.add_arm("new")
        assert each.pulls.tolist() == [1] * 39 + [0]
