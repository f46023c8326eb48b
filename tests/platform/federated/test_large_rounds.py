"""What keeps a large round off the head: draws in the workers, and sums added in a tree."""

from types import SimpleNamespace

import numpy as np
import pytest
import ray

from manyarms import FedExPolicy, PFedExPolicy
from manyarms.distributed import actors
from manyarms.errors import RunError, WorkerLost
from manyarms.federated import clients
from manyarms.federated.settings import FedExSettings
from manyarms.federated.worker import Assignments, Planner
from manyarms_models.federated.fedex import ArmSampler
from tests.support import FEDEX

SPACE = {"epochs": [1, 2, 5], "batch_size": [2, 64]}


@pytest.mark.parametrize("cutoff", [0, 10])
@pytest.mark.parametrize("is_personal", [False, True])
def test_each_client_draws_what_the_policy_would_give_it(is_personal, cutoff):
    options = {"seed": 2**70, "cutoff": cutoff}
    policy = PFedExPolicy(SPACE, 300, lr=0.1, **options) if is_personal else FedExPolicy(SPACE, **options)
    senders = {"clients": [0, 1]} if is_personal else {}
    policy.update([(0, 1), (1, 2)], before=[1, 1], after=[0.4, 0.5], counts=[5, 5], **senders)
    cohort = np.random.default_rng(0).choice(300, 200, replace=False)
    expected = [list(policy.sample(client).arms) for client in cohort]
    shares = [ArmSampler.of(policy, cohort)[start : start + 30] for start in range(0, 200, 30)]
    assert np.concatenate([share.draw() for share in shares]).tolist() == expected
    assert policy.stopped or len(set(map(tuple, expected))) > 2


@pytest.mark.parametrize("availability", [{"drop_out": 0.2}, {"deadline": 2}])
@pytest.mark.parametrize("options", [{"train.schedule": "cosine"}, {"tuner": "auto", "fedex.psn": True}])
def test_a_run_is_the_same_wherever_the_arms_are_drawn(run, monkeypatch, availability, options):
    experiment = FEDEX | {
        "space": SPACE | {"batch_size": [32, 64]},
        "rounds": 3,
        "availability": availability,
    }
    by_the_server = run(experiment, options)
    monkeypatch.setattr(clients, "_CLIENTS_PER_WORKER_TO_DRAW", 1)
    by_the_workers = run(experiment, options)
    assert by_the_server["drop_outs"] + by_the_server["stragglers"] > 0
    for key in ("test_loss", "entropy", "updates"):
        assert by_the_workers[key] == pytest.approx(by_the_server[key], rel=1e-5)


def test_the_planned_lengths_are_those_of_each_clients_own_configuration():
    space = SPACE | {"lr": [0.1, 1]}
    rng = np.random.default_rng(0)
    rows = rng.integers(1, 200, 50)
    planner = Planner(FedExSettings(**FEDEX | {"space": space}), rows)
    cohort = rng.permutation(50)
    assignments = Assignments(cohort, ArmSampler.of(FedExPolicy(space), cohort).draw())
    pairs = zip(planner.hyperparameters(assignments), rows[cohort], strict=True)
    expected = [(each.epochs * np.ceil(n / each.batch_size), min(n, each.batch_size)) for each, n in pairs]
    assert list(zip(*planner.lengths(assignments), strict=True)) == expected


@pytest.fixture
def relays(monkeypatch):
    """Replace Ray by calls in this process, and list each relayed call as the chain of its senders."""
    chains = []
    senders = []

    class Handle:
        def __init__(self, host):
            self.host = host
            self.build = SimpleNamespace(remote=host.build)
            self.call = SimpleNamespace(remote=host.call)
            self.relay = SimpleNamespace(remote=self.relayed)

        def relayed(self, *arguments):
            chains.append(tuple(senders))
            senders.append(id(self))
            answer = self.host.relay(*arguments)
            senders.pop()
            return answer

    def remote(host):
        return SimpleNamespace(options=lambda **_: SimpleNamespace(remote=lambda: Handle(host())))

    stand_ins = {"put": lambda value: value, "get": lambda value: value, "kill": id, "remote": remote}
    for name, function in (stand_ins | {"wait": lambda calls, **_: (calls, [])}).items():
        monkeypatch.setattr(ray, name, function)
    monkeypatch.setattr(actors, "install_bundle", id)
    return chains


def test_a_tree_of_any_size_reaches_each_actor_once_and_in_order(relays):
    for size in (*range(1, 160), 1000):
        pool = actors.ActorPool(int, size, {}, "Terms")
        given = list(range(size, 2 * size))
        assert pool.scatter(lambda *each: each, given, "z") == [(n, size + n, "z") for n in range(size)]
        relays.clear()
        assert pool.scatter_sum(lambda index, term: term << index, [1] * size) == 2**size - 1
        assert len(relays) == size
        assert max(map(relays.count, set(relays))) <= (16 if size <= 16 else 5)
        assert max(map(len, relays)) <= np.log(size) / np.log(5)


@pytest.mark.parametrize("keys", [{"personal": ["3"]}, {"aggregate": "median"}, {"norm_guard": 1.1}], ids=str)
def test_forty_workers_in_a_tree_train_as_one_process_does(run, relays, monkeypatch, keys):
    experiment = (
        FEDEX | keys | {"rounds": 2, "clients_per_round": 50, "space": SPACE | {"batch_size": [8, 64]}}
    )
    alone = run(experiment, {"data.clients": 60})
    monkeypatch.setattr(
        actors.ActorPool, "of_workers", lambda build, _, name: actors.ActorPool(build, 40, {}, name)
    )
    together = run(experiment, {"data.clients": 60})
    assert max(map(len, relays)) == 2
    for key in ("test_loss", "refine_loss", "entropy", "dropped_updates"):
        assert together[key] == pytest.approx(alone[key], rel=1e-4)


@pytest.mark.slow
def test_sums_are_added_in_a_fixed_tree_and_a_lost_actor_is_noticed(monkeypatch, ray_cluster):
    monkeypatch.setattr(actors, "_MAX_DIRECT_CALLS", 2)
    monkeypatch.setattr(actors, "_FAN_OUT", 2)
    pool = actors.ActorPool(float, 3, {"num_cpus": 0}, "Terms")
    try:
        # Only (a + b) + c keeps the last term.
        assert pool.scatter_sum(lambda index, term: term + 0 * index, [1e30, -1e30, 1.0]) == 1
        assert pool.scatter_sum(lambda index, term: np.full(50_000, term * index), [1, 10, 100])[-1] == 210
        assert pool.scatter(lambda *given: given, "abc", "z") == [(0, "a", "z"), (1, "b", "z"), (2, "c", "z")]
        with pytest.raises(RunError, match="ZeroDivisionError"):
            pool.scatter(lambda index, term: 1 / term, [1, 0, 1])
        ray.kill(pool._actors[1])
        with pytest.raises(WorkerLost):
            pool.scatter_sum(lambda index, term: term, [1, 2, 3])
    finally:
        pool.close()
