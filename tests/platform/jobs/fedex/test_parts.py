import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch.nn.functional import cross_entropy

from manyarms.jobs.fedex.clients import ClientPool
from manyarms.jobs.fedex.federation import Federation, _deal, _split
from manyarms.jobs.fedex.guard import within_norm
from manyarms.jobs.fedex.hyperparameters import Hyperparameters
from manyarms.jobs.fedex.messages import Assignment, Report
from manyarms.jobs.fedex.settings import FederationData, FedExSettings
from manyarms.jobs.fedex.trainer import Trainer
from manyarms_models.fedex import Draw
from tests.support import FEDEX

SETTINGS = FedExSettings(**FEDEX)


@pytest.fixture(scope="module")
def federation():
    return Federation.load(SETTINGS.data, seed=0)


@pytest.fixture
def trainer(federation):
    return Trainer(SETTINGS, federation, torch.device("cpu"))


def tensors(federation, rows):
    return torch.tensor(federation.x[rows]), torch.tensor(federation.y[rows])


@pytest.mark.parametrize(("length", "batches"), [({"epochs": 2}, 6), ({"steps": 4}, 4), ({}, 3)])
def test_local_training_is_torchs_sgd_on_the_proximal_loss(federation, trainer, length, batches):
    rows, reference = np.arange(25), copy.deepcopy(trainer.model)
    chosen = Hyperparameters(lr=0.2, momentum=0.8, weight_decay=0.05, mu=0.7, batch_size=10, **length)
    trainer.train(rows, chosen, np.random.default_rng(0))

    rng, received = np.random.default_rng(0), copy.deepcopy(list(reference.parameters()))
    optimiser = torch.optim.SGD(reference.parameters(), lr=0.2, momentum=0.8, weight_decay=0.05)
    for batch in [part for _ in range(2) for part in np.split(rng.permutation(rows), [10, 20])][:batches]:
        x, y = tensors(federation, batch)
        drift = sum(
            (p - r.detach()).square().sum() for p, r in zip(reference.parameters(), received, strict=True)
        )
        optimiser.zero_grad()
        (cross_entropy(reference(x), y) + 0.7 / 2 * drift).backward()
        optimiser.step()
    torch.testing.assert_close(trainer.model.state_dict(), reference.state_dict())


def test_dropout_changes_training_but_not_validation(trainer):
    start, rows, ends = trainer.weights.read(), np.arange(40), []
    for dropout in (None, 0.0, 0.5):
        trainer.weights.write(start)
        trainer.train(rows, Hyperparameters(dropout=dropout), np.random.default_rng(0))
        ends.append(trainer.weights.read().tolist())
    assert ends[0] == ends[1] != ends[2]
    assert trainer.evaluate(rows) == trainer.evaluate(rows)


def test_a_round_reports_both_losses_and_averages_by_training_rows(federation, trainer):
    start = trainer.weights.read()
    draw = Draw((0,), {"lr": 0.5, "batch_size": 10_000}, (1.0,))
    pool = ClientPool(SETTINGS, federation, None)
    reports = pool.train(start, [Assignment(0, client, draw) for client in (3, 1, 2)])
    assert [report.assignment.client for report in reports] == [1, 2, 3]

    training, validation = federation.rows_of(1)
    x, y = tensors(federation, validation)
    assert reports[0].before == pytest.approx(cross_entropy(trainer.model(x), y).item())
    trainer.train(training, Hyperparameters(**draw.config), np.random.default_rng(0))
    assert reports[0].after == pytest.approx(cross_entropy(trainer.model(x), y).item(), rel=1e-5)
    assert reports[0].norm == pytest.approx(np.linalg.norm(trainer.weights.read() - start), rel=1e-5)

    # With one full batch each, FedAvg is one gradient step on the pooled rows.
    trainer.weights.write(start)
    pooled = np.concatenate([federation.rows_of(client)[0] for client in (1, 3)])
    trainer.train(pooled, Hyperparameters(**draw.config), np.random.default_rng(0))
    assert_allclose(start + pool.average(reports[::2]), trainer.weights.read(), atol=1e-6)


def test_the_guard_drops_long_and_diverged_updates():
    norms = [0.0, 1.0, 1.0, 2.0, 10.0, 10.1, float("nan")]
    reports = [Report(None, 1.0, 1.0, 1, 1, norm) for norm in norms] + [Report(None, 1.0, np.inf, 1, 1, 1.0)]
    assert within_norm(reports, 5) == reports[:5]
    assert within_norm(reports, 0) == reports[:6]
    assert within_norm(reports[6:], 5) == []


@given(rows=st.integers(41, 300), clients=st.integers(1, 40), dirichlet=st.none() | st.floats(0.001, 100))
def test_every_row_goes_to_one_place_and_every_client_trains(rows, clients, dirichlet):
    data, rng = (
        FederationData(builtin="digits", clients=clients, dirichlet=dirichlet),
        np.random.default_rng(0),
    )
    owners = _deal(np.arange(rows) % 3, True, data, rng)
    parts, test = _split(owners, data, rng)
    assert sorted(np.concatenate([*parts, test])) == list(range(rows))
    assert len(parts) == 2 * clients
    assert all(map(len, [*parts[::2], test]))
    assert all((owners[part] == index // 2).all() for index, part in enumerate(parts))


def test_a_small_dirichlet_gives_each_client_few_classes():
    def purity(dirichlet):
        split = Federation.load(FederationData(builtin="digits", clients=10, dirichlet=dirichlet), seed=0)
        labels = [split.y[split.rows_of(client)[0]] for client in range(10)]
        return np.mean([np.bincount(own).max() / len(own) for own in labels])

    assert purity(0.05) > 0.45 > 0.2 > purity(None)


def test_only_training_rows_set_the_scale():
    Path("t.csv").write_text("x,y\n" + "".join(f"{n**3},{n}\n" for n in range(60)))
    split = Federation.load(FederationData(table="t.csv", target="y", clients=3), seed=0)
    training = np.concatenate([split.rows_of(client)[0] for client in range(3)])
    assert_allclose(
        [split.x[training].mean(), split.x[training].std(), split.y[training].mean()], [0, 1, 0], atol=1e-6
    )
