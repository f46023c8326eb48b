"""What keeps a large round off the head: draws in the workers, and sums added in a tree."""

import numpy as np
import pytest
import ray

from manyarms import FedExPolicy, PFedExPolicy
from manyarms.distributed import actors
from manyarms.errors import RunError, WorkerLost
from manyarms.federated import clients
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
