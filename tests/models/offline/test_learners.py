from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import huber, log_softmax

import manyarms
from manyarms import BehaviourCloning, DiscreteBCQ, DiscreteCQL, OfflinePolicy, Transitions
from manyarms.core.threads import limited_threads
from manyarms_models.offline import IQL, LearnerAdapter
from manyarms_models.offline._learner import restored, stored
from manyarms_models.offline._transitions import Batches
from tests.offline import CELLS, LENGTH, corridor_log
from tests.support import needs_cuda

LEARNERS = [BehaviourCloning, DiscreteCQL, DiscreteBCQ]
SMALL = {"hidden": [16], "lr": 0.02, "seed": 0}


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """On a busy machine, threads that wait for each other cost far more than these networks."""
    with limited_threads(1):
        yield


def trained(learner, log, updates):
    batches = Batches(log, np.arange(len(log)), 128, seed=0)
    for number in range(updates):
        learner.update(batches[number])
    return learner


def random_batch(rows=50):
    rng = np.random.default_rng(1)
    seen, following = rng.normal(size=(2, rows, 3)).astype(np.float32)
    ending = rng.integers(3, size=rows)
    rewards = rng.normal(size=rows).astype(np.float32)
    return Transitions(seen, rng.integers(4, size=rows), rewards, following, ending == 1, ending == 2)


def linear(state, prefix, x):
    return x @ state[f"{prefix}0.weight"].numpy().T + state[f"{prefix}0.bias"].numpy()


@pytest.mark.parametrize("kind", [DiscreteCQL, DiscreteBCQ])
def test_the_losses_are_those_of_the_papers(kind):
    batch = random_batch()
    rows = np.arange(50)
    own = {"alpha": 0.7} if kind is DiscreteCQL else {"threshold": 0.6}
    learner = trained(kind(4, 3, hidden=[], lr=0.1, gamma=0.9, reward_scale=2, seed=0, **own), batch, 3)
    networks = learner.state_dict()["networks"]
    target = learner.state_dict()["target"]
    q, next_q = (linear(networks, "q.", x) for x in (batch.observations, batch.next_observations))
    if kind is DiscreteCQL:
        extra = 0.7 * -log_softmax(q, axis=1)[rows, batch.actions].mean()
    else:
        logits = linear(networks, "behaviour.", batch.observations)
        extra = -log_softmax(logits, axis=1)[rows, batch.actions].mean() + 0.01 * np.mean(logits**2)
        chances = np.exp(linear(networks, "behaviour.", batch.next_observations))
        next_q[chances / chances.max(axis=1, keepdims=True) < 0.6] = -np.inf
    assert learner.act(batch.next_observations).tolist() == next_q.argmax(axis=1).tolist()
    future = linear(target, "", batch.next_observations)[rows, next_q.argmax(axis=1)]
    # A time-out bootstraps, and a terminal does not.
    td = huber(
        1, q[rows, batch.actions] - 2 * batch.rewards - 0.9 * np.where(batch.terminals, 0, future)
    ).mean()

    losses = learner.update(batch)
    assert (losses["td"], losses["loss"]) == pytest.approx((td, td + extra), rel=1e-5)


def test_iql_s_losses_are_those_of_the_paper():
    batch = replace(
        random_batch(), actions=np.random.default_rng(2).uniform(0, 4, (50, 2)).astype(np.float32)
    )
    options = {
        "expectile": 0.8,
        "temperature": 2,
        "gamma": 0.9,
        "tau": 0.25,
        "hidden": [],
        "lr": 0.1,
        "seed": 0,
    }
    learner = IQL([[0, 0], [4, 4]], 3, **options)
    learner.prepare(batch)
    state = restored(stored(trained(learner, batch, 3).state_dict()))
    networks = state["networks"]
    actions = batch.actions / 2 - 1
    pairs = np.hstack([batch.observations, actions])
    target_q = np.minimum(*(linear(state["targets"], f"{critic}.", pairs) for critic in (0, 1)))[:, 0]
    value, next_value = (
        linear(networks, "value.", x)[:, 0] for x in (batch.observations, batch.next_observations)
    )
    advantage = target_q - value
    td_target = batch.rewards / batch.rewards.std() + 0.9 * ~batch.terminals * next_value
    means = linear(networks, "actor.", batch.observations)
    expected = {
        "td": np.mean([(linear(networks, f"{q}.", pairs)[:, 0] - td_target) ** 2 for q in ("q1", "q2")]),
        "value": np.mean(np.abs(0.8 - (advantage < 0)) * advantage**2),
        "actor": np.mean(np.exp(2 * advantage).clip(max=100)[:, None] * (means - actions) ** 2),
    }
    assert learner.act(batch.observations) == pytest.approx((2 * means + 2).clip(0, 4), abs=1e-5)
    assert learner.update(batch) == pytest.approx(expected | {"loss": sum(expected.values())}, rel=1e-4)
    after = learner.state_dict()
    moved = 0.75 * state["targets"]["1.0.weight"] + 0.25 * after["networks"]["q2.0.weight"]
    assert torch.allclose(after["targets"]["1.0.weight"], moved)


def test_q_learners_improve_on_a_log_that_mostly_gives_up_while_cloning_copies_it():
    log = corridor_log(onward=0.45, episodes=600)
    q_learners = [
        DiscreteCQL(2, 4, alpha=0.1, target_sync=10, **SMALL),
        DiscreteBCQ(2, 4, target_sync=10, **SMALL),
    ]
    for learner in q_learners:
        assert trained(learner, log, 150).act(CELLS).tolist() == [1] * LENGTH
    assert trained(BehaviourCloning(2, 4, **SMALL), corridor_log(onward=0.3), 50).act(CELLS[0]) == 0


def test_standardised_observations_may_have_any_units():
    log = corridor_log(50)
    moved = replace(
        log, observations=log.observations * 1e4 + 5e4, next_observations=log.next_observations * 1e4 + 5e4
    )
    losses = [
        trained(DiscreteCQL(2, each.observations, **SMALL), each, 5).update(each) for each in (log, moved)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("kind", LEARNERS)
def test_a_stored_learner_goes_on_exactly_and_a_saved_policy_acts_the_same(kind):
    batch = random_batch()
    sync = {} if kind is BehaviourCloning else {"target_sync": 4}
    first = trained(kind(4, batch.observations, seed=1, **sync), batch, 6)
    second = kind(4, 3, seed=2, **sync)
    LearnerAdapter(second).set_state(LearnerAdapter(first).get_state())
    policy = first.policy()
    before = policy.act(batch.observations).tolist()
    manyarms.save(policy, "policy")
    assert [first.update(batch) for _ in range(20)] == [second.update(batch) for _ in range(20)]
    assert policy.act(batch.observations).tolist() == before != first.act(batch.observations).tolist()
    loaded = manyarms.load("policy")
    assert isinstance(loaded, OfflinePolicy)
    assert [loaded.act(row.tolist()) for row in batch.observations] == before


@needs_cuda
@pytest.mark.parametrize("kind", LEARNERS)
def test_a_gpu_gives_the_losses_of_the_cpu(kind):
    batch = random_batch()
    here, there = (trained(kind(4, 3, seed=0, device=device), batch, 5) for device in ("cpu", "cuda"))
    assert there.update(batch) == pytest.approx(here.update(batch), rel=1e-3)
    LearnerAdapter(here).set_state(LearnerAdapter(there).get_state())
    assert here.act(batch.observations).tolist() == there.act(batch.observations).tolist()


def normalised(inputs, outputs):
    return torch.nn.Sequential(torch.nn.BatchNorm1d(inputs), torch.nn.Linear(inputs, outputs))


@needs_cuda
@pytest.mark.parametrize(("kind", "network"), [(IQL, None), (IQL, normalised), (BehaviourCloning, None)])
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_continuous_learner_goes_on_alike_on_the_other_device(kind, network, devices):
    batch = random_batch()
    batch = replace(batch, actions=batch.observations[:, :2].copy())
    first, second = (
        kind(batch.actions, 3, hidden=[4], network=network, seed=seed, device=device)
        for seed, device in enumerate(devices)
    )
    first.update(batch)
    LearnerAdapter(second).set_state(LearnerAdapter(first).get_state())
    for _ in range(2):
        assert second.update(batch) == pytest.approx(first.update(batch), rel=1e-3)
    assert second.act(batch.observations) == pytest.approx(first.act(batch.observations), abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"actions": 0}, "actions is 0"),
        ({"features": [[1.0, np.nan]]}, "finite observations"),
        ({"hidden": 64}, "valid list"),
        ({"hidden": [10**6, 10**6]}, "weights, over"),
        ({"actions": [[0.0], [1.0]]}, "use IQL or BehaviourCloning"),
        ({"network": torch.nn.Linear(3, 2)}, "a class or function that makes"),
        ({"network": lambda *_: torch.nn.Linear(9, 2)}, r"must map \(rows, 3\)"),
        ({"lr": 0}, "lr is 0"),
        ({"gamma": 1.5}, "gamma is 1.5"),
        ({"alpha": -1}, "alpha is -1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        DiscreteCQL(**{"actions": 2, "features": 3} | arguments)


@pytest.mark.parametrize("observation", [[1, 2], [1, 2, np.nan], ["a", "b", "c"], np.zeros((2, 2, 3))])
def test_a_policy_refuses_what_is_no_observation(observation):
    with pytest.raises(ValueError, match="observations"):
        BehaviourCloning(2, 3).policy().act(observation)


def test_a_state_dict_keeps_its_types_and_refuses_objects():
    state = {0: (torch.ones(2, dtype=torch.bfloat16), torch.tensor(3)), "list": [np.arange(2), None, "x"]}
    assert repr(restored(stored(state))) == repr(state)
    with pytest.raises(ValueError, match="holds a Generator. Nothing is pickled"):
        stored({"rng": np.random.default_rng()})


def test_batches_are_whole_shuffled_passes_whatever_was_drawn_before():
    log = replace(random_batch(10), actions=np.arange(10))
    batches = Batches(log, np.arange(3, 10), 4, seed=5)
    passes = np.concatenate([batches[number].actions for number in range(7)]).reshape(4, 7)
    assert (np.sort(passes) == np.arange(3, 10)).all()
    assert len({tuple(order) for order in passes}) == 4
    assert Batches(log, np.arange(3, 10), 4, seed=5)[5].actions.tolist() == passes.ravel()[20:24].tolist()
