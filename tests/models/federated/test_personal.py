import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal

from manyarms_models.federated import FedExPolicy, PFedExPolicy
from manyarms_models.federated.space import neighbours
from tests.federatedscope import reference_network

SPACE = {"lr": [0.01, 0.1, 1.0], "epochs": [1, 2]}


def play(policy, loss_of, rounds, clients=8):
    """The mean loss of the last tenth of the rounds."""
    means = []
    for _ in range(rounds):
        draws = [policy.sample(client) for client in range(clients)]
        after = [loss_of(client, draw.config) for client, draw in enumerate(draws)]
        whose = {"clients": range(clients)} if isinstance(policy, PFedExPolicy) else {}
        policy.update([draw.arms for draw in draws], [1.0] * clients, after, [10] * clients, **whose)
        means.append(np.mean(after))
    return np.mean(means[-max(1, rounds // 10) :])


def test_it_follows_torchs_spectral_norm_and_adam():
    policy = PFedExPolicy(SPACE, 5, lr=0.05, first_baseline="zero")
    rng = np.random.default_rng(0)
    state = policy.get_state()
    network = reference_network(state).eval()
    codes = torch.tensor(state["codes"])
    baseline = 0.0
    adam = torch.optim.Adam(network.parameters(), lr=0.05, weight_decay=1e-5)
    for _ in range(15):
        thetas = network(codes)
        network.train()
        for ours, theirs in zip(policy.theta, thetas, strict=True):
            assert_allclose(ours, theirs.detach(), atol=1e-9)
        entropy = sum(torch.special.entr(theta).sum(dim=1) for theta in thetas).mean()
        assert policy.entropy == pytest.approx(entropy.item())

        clients = [4, 0, 2]
        after = rng.random(3)
        counts = rng.integers(1, 9, 3)
        arms = np.array([policy.sample(client).arms for client in clients])
        policy.update(arms, [1.0] * 3, after, counts, clients=clients)
        factor = torch.tensor(counts / counts.sum() * (after - baseline))
        adam.zero_grad()
        sum(
            factor @ theta[clients, arms[:, j]].clamp(1e-8, 1).log() for j, theta in enumerate(thetas)
        ).backward()
        adam.step()
        baseline = np.average(after, weights=counts)


@pytest.mark.parametrize("seed", range(3))
def test_it_beats_the_shared_policy_where_clients_differ(seed):
    noise = np.random.default_rng(seed)

    def loss_of(client, config):
        return float(config["lr"] != SPACE["lr"][client % 3]) + 0.1 * noise.normal()

    personal = PFedExPolicy(SPACE, 8, seed=seed)
    assert play(personal, loss_of, 300) < 0.3 < 0.55 < play(FedExPolicy(SPACE, seed=seed), loss_of, 300)
    assert sum(config["lr"] == SPACE["lr"][c % 3] for c, config in enumerate(personal.client_configs)) >= 6


def test_a_restored_policy_goes_on_exactly_with_its_optimiser():
    def loss_of(client, config):
        return np.nan if config["lr"] == 1 else config["lr"] * client

    policy = PFedExPolicy(SPACE, 8, gamma=0.5)
    play(policy, loss_of, 5)
    restored = PFedExPolicy.from_state(policy.get_state())
    for each in (policy, restored):
        play(each, loss_of, 25)
    assert_equal(restored.get_state(), policy.get_state())
    assert policy.diverged > 0
    assert policy.mean_theta[1][2] < 0.2


def test_past_the_cutoff_each_client_plays_its_likeliest():
    policy = PFedExPolicy(SPACE, 8, cutoff=10)
    play(policy, lambda client, config: config["lr"], 2)
    assert [policy.sample(client).config for client in range(8)] == policy.client_configs
    assert (policy.entropy, policy.mle) == (0, 1)


@pytest.mark.parametrize("clients", [[3], [-1], [0.5], [0, 1]])
def test_an_unknown_client_changes_nothing(clients):
    policy = PFedExPolicy(SPACE, 3)
    before = policy.get_state()
    with pytest.raises(ValueError, match="clients"):
        policy.update([[0, 0]], [1], [1], [1], clients=clients)
    with pytest.raises(ValueError, match="0 to 2"):
        policy.sample(3)
    assert_equal(policy.get_state(), before)


def test_neighbours_move_on_each_ranges_own_scale():
    centre = {"lr": 0.01, "momentum": 0.95, "epochs": 5, "batch": 32, "unit": "a"}
    ranges = {
        "lr": ("loguniform", [1e-4, 1]),
        "momentum": ("uniform", [0, 1]),
        "epochs": ("randint", [1, 6]),
        "batch": ("choice", [128, 8, 32, 16, 64]),
        "unit": ("choice", ["a", "b"]),
    }
    first, *others = neighbours(centre, ranges, 2000, 0.1, np.random.default_rng(0)).values()
    values = {name: [config[name] for config in others] for name in centre}
    assert first == centre
    assert_allclose(np.log10([min(values["lr"]), max(values["lr"])]), [-2.4, -1.6], atol=0.01)
    assert_allclose([min(values["momentum"]), max(values["momentum"])], [0.85, 1], atol=0.002)
    assert (set(values["epochs"]), set(values["batch"])) == ({4, 5}, {16, 32, 64})
    assert values["unit"].count("b") == pytest.approx(200, abs=50)
