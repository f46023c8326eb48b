import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from manyarms.envs import LinearBanditEnv, WheelBanditEnv
from manyarms_models.bandits.auto import AutoBandit
from manyarms_models.bandits.linear import DiscreteBandit


def rings(steps, seed=0):
    """Three arms, each of which pays 1 in a ring. No straight line divides them."""
    x = np.random.default_rng(seed).uniform(-1, 1, (steps, 2))
    return x, np.eye(3)[np.digitize(np.hypot(*x.T), [0.6, 0.95])]


def mistakes(chosen, rewards):
    return np.mean(chosen != rewards.argmax(axis=1))


def trained(steps=300, **options):
    bandit = AutoBandit(["a", "b", "c"], 2, seed=0, **options)
    bandit.simulate(*rings(steps))
    return bandit


def regret(bandit, env, steps, seed):
    env.reset(seed=seed)
    rollout = env.rollout(steps)
    return rollout.outcomes(bandit.simulate(rollout.observations, rollout.rewards))[1].sum()


def size(state):
    if isinstance(state, dict | list):
        return sum(map(size, state.values() if isinstance(state, dict) else state))
    return getattr(state, "nbytes", 0)


@pytest.mark.parametrize("batch", [1, 50])
def test_it_learns_what_no_line_can(batch):
    x, rewards = rings(1500)
    assert mistakes(AutoBandit(3, 2, seed=0).simulate(x, rewards, batch=batch)[1000:], rewards[1000:]) < 0.12


def test_units_and_offsets_change_next_to_nothing():
    x, rewards = rings(800)
    plain = AutoBandit(3, 2, seed=0).simulate(x, rewards)
    for features, earned in [(x * [1e-9, 1e9], rewards * 1e-6), (x + 1e6, 30 * rewards - 1e6)]:
        assert np.mean(AutoBandit(3, 2, seed=0).simulate(features, earned) == plain) > 0.97


def test_rewards_may_come_late_and_in_any_order():
    x, rewards = rings(1500)
    bandit = AutoBandit(3, 2, seed=0)
    rng = np.random.default_rng(1)
    chosen, waiting = [], []
    for step, context in enumerate(x):
        chosen.append(bandit.choose(context))
        waiting.append(step)
        if len(waiting) > 40:
            old = waiting.pop(rng.integers(len(waiting)))
            bandit.learn(x[old], chosen[old], rewards[old, chosen[old]])
    assert mistakes(np.array(chosen[1000:]), rewards[1000:]) < 0.12


def test_what_it_learns_does_not_depend_on_what_it_was_asked_or_on_batches():
    x, rewards = rings(200)
    online, batched = AutoBandit(5, 2, seed=0), AutoBandit(5, 2, seed=0)
    rewards = np.column_stack([rewards, np.zeros((200, 2))])
    chosen = online.simulate(x, rewards)
    batched.learn(x, chosen, rewards[np.arange(200), chosen])
    assert_equal(batched.get_posterior(), online.get_posterior())


def test_asking_changes_nothing():
    bandit = AutoBandit(8, 2, seed=0)
    x, rewards = rings(100)
    bandit.learn(x, np.arange(100) % 8, rewards[:, 0])
    before = bandit.get_state()
    assert_equal(bandit.probabilities(x[:3]), [bandit.probabilities(context) for context in x[:3]])
    assert_equal(
        bandit.probabilities(x[2], [0, 5]), AutoBandit.from_state(before).probabilities(x[2], [0, 5])
    )
    bandit.expected_rewards(x)
    assert_equal(bandit.get_state(), before)


@pytest.mark.parametrize("steps", [0, 2, 12, 300])
def test_every_allowed_arm_has_the_chance_that_probabilities_states(steps):
    bandit = trained(steps)
    for allowed in (None, ["a", "c"]):
        stated = bandit.probabilities([0.6, 0.1], allowed)
        assert_equal(stated > 0, [True, allowed is None, True])
        assert stated.sum() == pytest.approx(1)
        firsts = bandit.rank(np.tile([0.6, 0.1], (1500, 1)), allowed=allowed)[:, 0]
        assert_allclose([np.mean(firsts == arm) for arm in bandit.arms], stated, atol=0.04)


def test_a_ranking_goes_on_by_expected_reward():
    bandit = AutoBandit(4, 1, seed=0)
    bandit.learn(np.ones((200, 1)), np.arange(200) % 4, np.tile([10, 40, 20, 30], 50))
    assert bandit.rank([1.0]) == [1, 3, 2, 0]
    assert_allclose(bandit.expected_rewards([1.0]), [10, 40, 20, 30], atol=0.5)


def test_the_allowed_arms_are_told_apart_however_many_better_ones_are_not_allowed():
    x, rewards = rings(900)
    arms = np.arange(900) % 3
    bandit = AutoBandit(8, 2, seed=0)
    bandit.learn(x, arms, rewards[np.arange(900), arms])
    bandit.learn(x[:100], 3 + np.arange(100) % 5, np.ones(100))
    x, rewards = rings(200, seed=1)
    assert mistakes(bandit.choose(x, allowed=[0, 1, 2]), rewards) < 0.15


def test_one_outlying_context_does_not_upset_the_others():
    bandit = trained(600)
    x, _ = rings(50, seed=1)
    before = bandit._model.stacker.noise
    bandit.learn([1e6, -1e6], "c", 0.0)
    assert bandit._model.stacker.noise < 1.1 * before
    assert np.abs(bandit.expected_rewards(x) - 0.5).max() < 1


def test_weights_count_as_repeats():
    bandit = AutoBandit(1, 1, seed=0)
    bandit.learn(np.ones((300, 1)), [0] * 300, np.tile([0, 1, 1e6], 100), weight=np.tile([1, 3, 0], 100))
    assert bandit.expected_rewards([1.0]) == pytest.approx(0.75, abs=0.03)


def test_a_new_arm_is_tried_but_does_not_take_all_the_traffic():
    bandit = trained()
    known = bandit.expected_rewards([0.0, 0.0])
    bandit.remove_arm("b")
    bandit.add_arm("d")
    assert_allclose(bandit.expected_rewards([0.0, 0.0])[:2], known[[0, 2]])
    assert 0.3 < bandit.probabilities([0.0, 0.0])[2] < 0.7
    x, rewards = rings(600, seed=1)
    rewards = rewards[:, [0, 2, 1]]
    assert mistakes(bandit.simulate(x, rewards)[300:], rewards[300:]) < 0.2


def test_forgetting_follows_a_change():
    x, rewards = rings(2400)
    rewards[1500:] = np.roll(rewards[1500:], 1, axis=1)
    late = [
        mistakes(AutoBandit(3, 2, forgetting=factor, seed=0).simulate(x, rewards)[2000:], rewards[2000:])
        for factor in (0.997, 1)
    ]
    assert late[0] < min(0.25, late[1] / 2)


def test_memory_grows_with_an_arms_rows_and_then_stops(monkeypatch):
    monkeypatch.setattr("manyarms_models.bandits.auto._model._MAX_ROWS", 128)
    bandit = AutoBandit(50, 3, seed=0)
    rng = np.random.default_rng(0)
    sizes = [size(bandit.get_state())]
    for rows in (400, 1200):
        x = rng.normal(size=(rows, 3))
        bandit.learn(x, [0] * rows, np.sin(2 * x[:, 0]))
        sizes.append(size(bandit.get_state()))
    assert sizes[0] < 2000 * 50
    assert sizes[2] < 1.15 * sizes[1]
    assert np.corrcoef(bandit.expected_rewards(x[:100])[:, 0], np.sin(2 * x[:100, 0]))[0, 1] > 0.7


@pytest.mark.parametrize("forgetting", [1, 0.98, 1e-9])
@pytest.mark.filterwarnings("error")
def test_extreme_input_keeps_everything_finite_and_resumes_exactly(forgetting):
    rng = np.random.default_rng(0)
    wild = rng.choice([0, 1, -1, 1e-200, 1e-30, 1e30, -1e30], (300, 5))
    weights = rng.choice([0, 1e-300, 1e-40, 1, 1, 1e50], 300)
    bandit = AutoBandit(3, 4, forgetting=forgetting, seed=0)
    for part in np.split(np.arange(300), 10):
        twin = AutoBandit.from_state(bandit.get_state())
        for each in (bandit, twin):
            each.learn(wild[part, :4], part % 3, wild[part, 4], weights[part])
        probabilities = bandit.probabilities(wild[:20, :4])
        assert_equal(twin.probabilities(wild[:20, :4]), probabilities)
        assert (probabilities > 0).all()
        assert_allclose(probabilities.sum(axis=1), 1)


def test_bad_input_is_refused_and_changes_nothing():
    bandit = trained(50)
    before = bandit.get_state()
    for bad in [([np.nan, 0], "a", 1), ([0, 0], "z", 1), ([[0, 0], [0, 1]], ["a", "a"], [1, 1e31])]:
        with pytest.raises(ValueError, match="must be finite|Unknown arm"):
            bandit.learn(*bad)
    assert_equal(bandit.get_state(), before)
    with pytest.raises(ValueError, match="Use fewer arms or features"):
        AutoBandit(10**9, 1)


def test_on_a_linear_problem_it_matches_linucb():
    auto = regret(AutoBandit(10, 8, seed=0), LinearBanditEnv(), 2000, 0)
    best = min(
        regret(DiscreteBandit(10, 8, alpha=a, seed=0), LinearBanditEnv(), 2000, 0) for a in (0.5, 1, 2)
    )
    assert auto < 1.3 * best


@pytest.mark.parametrize("noise", [0.01, 0])
def test_it_finds_a_rare_large_reward(noise):
    """Playing the safe arm for ever would lose about 14,000."""
    assert regret(AutoBandit(5, 3, seed=0), WheelBanditEnv(0.95, noise=noise), 3000, 0) < 8000


@pytest.mark.slow
def test_it_makes_far_fewer_mistakes_than_linucb_on_digits():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    order = np.random.default_rng(0).permutation(1797)
    x = np.column_stack([digits.data[order] / 16, np.ones(1797)])
    rewards = np.eye(10)[digits.target[order]]
    auto, ucb = (
        mistakes(kind(10, 65, seed=0).simulate(x, rewards), rewards) for kind in (AutoBandit, DiscreteBandit)
    )
    assert auto < 0.9 * ucb


def test_forgetting_does_not_keep_it_playing_arms_that_it_knows_are_bad():
    rng = np.random.default_rng(0)
    rewards = rng.normal([10, 0, 0, 0, 0], size=(1500, 5))
    chosen = AutoBandit(5, 2, forgetting=0.995, seed=0).simulate(rng.normal(size=(1500, 2)), rewards)
    assert np.mean(chosen[500:] != 0) < 0.1
