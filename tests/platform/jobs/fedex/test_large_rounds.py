"""What keeps a large round off the head: draws in the workers."""

from pathlib import Path

import numpy as np
import pytest

from manyarms import FedExPolicy, PFedExPolicy
from manyarms.jobs.fedex.clients import ClientPool
from manyarms.jobs.fedex.data import load_federation
from manyarms.jobs.fedex.settings import FedExSettings
from manyarms_models.fedex.sampling import ArmSampler
from tests.support import FEDEX

SPACE = {"epochs": [1, 2, 5], "batch_size": [2, 64]}


@pytest.mark.parametrize("cutoff", [0, 10])
@pytest.mark.parametrize("is_personal", [False, True])
def test_each_client_draws_what_the_policy_would_give_it(is_personal, cutoff):
    options = {"seed": 2**70, "cutoff": cutoff}
    policy = PFedExPolicy(SPACE, 300, lr=0.1, **options) if is_personal else FedExPolicy(SPACE, **options)
    senders = {"clients": [0, 1]} if is_personal else {}
    policy.update([(0, 1), (1, 2)], before=[1, 1], after=[0.4, 0.5], counts=[5, 5], **senders)
    clients = np.random.default_rng(0).choice(300, 200, replace=False)
    expected = [list(policy.sample(client).arms) for client in clients]
    shares = ArmSampler.of(policy, clients).split(7)
    assert np.concatenate([share.draw() for share in shares]).tolist() == expected
    assert policy.stopped or len(set(map(tuple, expected))) > 2


def test_a_large_cohorts_assignments_know_how_long_each_client_trains():
    settings = FedExSettings(**FEDEX | {"space": SPACE, "data": {"builtin": "digits", "clients": 200}})
    federation = load_federation(settings.data, 0, Path())
    policy = FedExPolicy(SPACE)
    assignments = ClientPool(settings, federation, None).draw(ArmSampler.of(policy, np.arange(200)))
    for client, steps in zip(range(200), assignments.steps, strict=True):
        config = policy.sample(client).config
        assert steps == config["epochs"] * len(
            federation.split.shard(client).training[:: config["batch_size"]]
        )
