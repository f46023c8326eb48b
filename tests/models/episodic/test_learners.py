import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import manyarms
from manyarms import EpisodicBandit, NeuralDictionarySet
from manyarms_models.episodic import Encoder, EpisodicPolicy, NeuralEpisodicControl, Training, Transition
from manyarms_models.episodic._nec import n_step_returns

UNBOUNDED = np.full(2, -np.inf), np.full(2, np.inf)


def learner(bounds=UNBOUNDED, actions=1, capacity=50, neighbours=1, **changes):
    training = {
        "gamma": 0.5,
        "horizon": 2,
        "lr": 0.0,
        "memory_lr": 0.0,
        "batch_size": 32,
        "train_every": 1000,
        "replay_capacity": 1000,
        "warmup": 1,
        "epsilon": 0.0,
        "epsilon_steps": 0,
    }
    policy = EpisodicPolicy(
        Encoder([2, 16, 4]), NeuralDictionarySet(actions, capacity, 4, seed=0), neighbours, 1e-3
    )
    return NeuralEpisodicControl(policy, bounds, Training(**training | changes), seed=0)


def step(place, reward, after=0, *, action=0, terminated=False, truncated=False):
    here, there = (np.resize(np.float32(point), 2) for point in (place, after))
    return Transition(here, action, reward, there, terminated, truncated)


@pytest.mark.parametrize(("gamma", "horizon"), [(0.9, 1), (0.9, 3), (1.0, 7), (0.0, 2), (0.5, 10**30)])
def test_n_step_returns_match_the_recursion(gamma, horizon):
    rewards, values = np.random.default_rng(0).normal(size=(2, 8))

    def recursive(t, left):
        return values[t] if t == 7 or not left else rewards[t] + gamma * recursive(t + 1, left - 1)

    assert_allclose(
        n_step_returns(rewards[:7], values, gamma, horizon), [recursive(t, horizon) for t in range(7)]
    )


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [(True, False, 1), (False, True, 1 + 0.5 * 8), (True, True, 1)]
)
def test_a_time_out_bootstraps_and_an_end_does_not(terminated, truncated, expected):
    nec = learner()
    nec.observe(step(9, 8, terminated=True))
    nec.observe(step(1, 1, after=9, terminated=terminated, truncated=truncated))
    assert nec.policy.q_values([1, 1]) == pytest.approx([expected])


def test_an_endless_episode_is_written_as_it_goes_with_full_returns():
    nec = learner()
    nec.observe(step(0, 8, terminated=True))
    for place, reward in enumerate([1, 2, 4, 16], 1):
        nec.observe(step(place, reward, after=place + 1))
    assert_allclose(nec.policy.memories[0].values.detach()[:4], [8, 1 + 1 + 0.25 * 8, 2 + 2 + 0.25 * 8, 0])


def test_the_warmup_writes_nothing_and_fixes_the_scale_from_believable_bounds():
    nec = learner(bounds=(np.array([-4, -3e38]), np.array([4, 3e38])), warmup=4)
    for count, place in enumerate([[0, 0], [1, 6], [0, 0], [1, 6], [50, 50]]):
        assert len(nec.policy.memories[0]) == (count if count == 4 else 0)
        nec.observe(step(place, 1, terminated=True))
    assert_allclose(nec.policy.encoder.scale, [1, 3])


@pytest.mark.filterwarnings("error")
def test_a_constant_is_not_scaled_up_by_its_rounding():
    nec = learner(bounds=(np.full(2, np.finfo(float).min), np.full(2, np.finfo(float).max)), warmup=2)
    for place in ([3, 7], [np.nextafter(np.float32(3), 4), 7]):
        nec.observe(step(place, 1, terminated=True))
    assert_allclose(nec.policy.encoder.scale, [3, 1], rtol=1e-6)


def test_a_seldom_taken_action_does_not_stop_the_encoder_from_learning():
    nec = learner(actions=2, neighbours=5, warmup=20, lr=0.01, capacity=10)
    for number, place in enumerate(np.random.default_rng(0).normal(size=(20, 2))):
        nec.observe(step(place, place[0], action=int(number == 0), terminated=True))
    nec._train()
    assert nec.policy.encoder.weight0.grad.abs().max() > 1e-3


def test_memories_that_do_not_learn_are_not_written_by_a_gradient_step(monkeypatch):
    nec = learner(neighbours=2, lr=0.01)
    for place in range(3):
        nec.observe(step(place, place, terminated=True))
    written = []
    monkeypatch.setattr(nec.policy.memories[0], "_set_keys", lambda slots, keys: written.extend(slots))
    nec._train()
    assert not written  # faiss would count them as turnover, and train again


@pytest.mark.parametrize("rate", [{"lr": 0.01}, {"memory_lr": 0.3}])
def test_gradients_lower_the_error_on_the_replay(rate):
    places = np.random.default_rng(0).normal(size=(100, 2))
    nec = learner(capacity=12, neighbours=5, warmup=100, **rate)
    errors = []
    for place in places:
        nec.observe(step(place, place[0], terminated=True))
    for updates in (0, 40):
        for _ in range(updates):
            nec._train()
        errors.append(np.square(nec.policy.q_values(places)[:, 0] - places[:, 0]).mean())
    assert errors[1] < 0.6 * errors[0]


@pytest.mark.parametrize("hidden", [[], [8], [6, 12]])
def test_a_new_encoder_keeps_distances(hidden):
    observations = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
    keys = Encoder([3, *hidden, 16])(observations)
    torch.testing.assert_close(torch.pdist(keys), torch.pdist(torch.tensor(observations)))


def test_acting_leaves_the_order_of_eviction_and_exploring_uses_it():
    nec = learner(actions=3)
    for place, action in enumerate([0, 0, 1, 1]):
        nec.observe(step(place, -action - 1, action=action, terminated=True))
    before = nec.policy.get_state()
    generator = torch.get_rng_state()
    assert (nec.policy.act([0, 0]), nec.policy.q_values([0, 0]).tolist()) == (0, [-1, -2, -np.inf])
    assert_equal(EpisodicPolicy.from_state(before).get_state(), nec.policy.get_state())
    assert nec.explore(np.zeros(2, np.float32)) == 0
    assert nec.policy.memories[0].get_state()["order"].tolist() == [1, 0]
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
