import copy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.stats import trim_mean
from torch.nn.functional import cross_entropy

from manyarms.federated.clients import ClientPool
from manyarms.federated.data import load_federation
from manyarms.federated.hyperparameters import Hyperparameters, RateSchedule
from manyarms.federated.settings import FedExSettings
from manyarms.federated.training import stacked
from manyarms.federated.training.looped import LoopedTrainer
from manyarms.federated.training.stacked import PerceptronTrainer
from manyarms.federated.training.tasks import Task
from manyarms.federated.user_code import UserCode
from manyarms.federated.worker import Assignments
from manyarms_models.federated.aggregation import Reports, robust_average
from manyarms_models.seeding import CPU
from tests.support import FEDEX, needs_cuda

SETTINGS = FedExSettings(**FEDEX)
SOME_ROWS = (np.arange(100, 120),)


@pytest.fixture(scope="module")
def federation():
    return load_federation(SETTINGS.data, 0, UserCode(Path.cwd()))


@pytest.fixture
def trainer(federation):
    return LoopedTrainer(SETTINGS, federation, CPU)


def tensors(federation, rows):
    return torch.tensor(federation.rows.x[rows]), torch.tensor(federation.rows.y[rows])


def task(rows, eval_rows=SOME_ROWS, **chosen):
    return Task.draw(rows, eval_rows, Hyperparameters(**chosen), np.random.default_rng(0))


@pytest.mark.parametrize(
    ("length", "sizes"),
    [
        ({}, [10, 10, 5]),
        ({"epochs": 2}, [10, 10, 5] * 2),
        ({"steps": 4}, [10, 10, 5, 10]),
        ({"steps": 2, "batch_or_epoch": "epoch"}, [10, 10, 5] * 2),
    ],
)
def test_local_training_is_torchs_sgd_on_the_proximal_loss(federation, trainer, length, sizes):
    reference = copy.deepcopy(trainer.model)
    work = task(np.arange(25), lr=0.2, momentum=0.8, weight_decay=0.05, mu=0.7, batch_size=10, **length)
    batches = [batch[batch >= 0] for batch in work.batches]
    assert list(map(len, batches)) == sizes
    assert sorted(np.concatenate(batches[:3])) == list(range(25))

    start = torch.nn.utils.parameters_to_vector(reference.parameters()).detach()
    optimiser = torch.optim.SGD(reference.parameters(), lr=0.2, momentum=0.8, weight_decay=0.05)
    for batch in batches:
        x, y = tensors(federation, batch)
        drift = torch.nn.utils.parameters_to_vector(reference.parameters()) - start
        optimiser.zero_grad()
        (cross_entropy(reference(x), y) + 0.7 / 2 * drift.square().sum()).backward()
        optimiser.step()
    expected = torch.nn.utils.parameters_to_vector(reference.parameters()) - start
    torch.testing.assert_close(trainer.train([work])[0].update, expected)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_each_optimiser_with_clipping_is_torchs(federation, trainer, name):
    reference = copy.deepcopy(trainer.model)
    own = {"momentum": 0.5} if name == "SGD" else {"beta1": 0.8, "beta2": 0.9}
    work = task(np.arange(50), optimizer=name.lower(), lr=0.02, weight_decay=0.3, clip=0.4, epochs=2, **own)
    options = own if name == "SGD" else {"betas": (0.8, 0.9)}
    optimiser = getattr(torch.optim, name)(reference.parameters(), lr=0.02, weight_decay=0.3, **options)
    start = torch.nn.utils.parameters_to_vector(reference.parameters()).detach()
    norms = []
    for batch in work.batches:
        x, y = tensors(federation, batch[batch >= 0])
        optimiser.zero_grad()
        cross_entropy(reference(x), y).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.4))
        optimiser.step()
    assert max(norms) > 0.4
    expected = torch.nn.utils.parameters_to_vector(reference.parameters()) - start
    torch.testing.assert_close(trainer.train([work])[0].update, expected)


@pytest.mark.parametrize(
    ("schedule", "scheduler", "options"),
    [
        ({"kind": "cosine", "final": 0.1}, "CosineAnnealingLR", {"T_max": 7, "eta_min": 0.1}),
        ({"kind": "linear"}, "LinearLR", {"start_factor": 1, "end_factor": 0, "total_iters": 7}),
        ({"kind": "step", "decay": 0.5, "every": 2}, "StepLR", {"step_size": 2, "gamma": 0.5}),
    ],
)
def test_each_schedule_is_torchs_after_a_linear_warm_up(schedule, scheduler, options):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1)
    reference = getattr(torch.optim.lr_scheduler, scheduler)(optimiser, **options)
    expected = [0.25, 0.5, 0.75]
    for _ in range(7):
        expected += reference.get_last_lr()
        optimiser.step()
        reference.step()
    assert_allclose([RateSchedule(warmup=3, **schedule).factor(index, 10) for index in range(10)], expected)


def test_dropout_changes_training_but_not_validation(trainer):
    ends = trainer.train([task(np.arange(40), dropout=dropout) for dropout in (None, 0.0, 0.5, 0.5)])
    assert ends[0].norm == ends[1].norm != ends[2].norm == ends[3].norm
    assert len({end.before for end in ends}) == 1


def unlike_tasks(rng, options):
    """Unequal shards, some with no rows to validate on, each with hyperparameters of its own."""
    choices = {"lr": [0.01, 0.05], "epochs": [1, 2, 3], "batch_size": [1, 5, 7, 16, 500]} | options
    tasks = []
    for _ in range(25):
        rows = rng.permutation(700)
        chosen = Hyperparameters(**{name: rng.choice(values).item() for name, values in choices.items()})
        eval_rows = rows[100 : 100 + rng.choice([0, 3, 20])], rows[200 : 200 + rng.choice([0, 9, 300])]
        tasks.append(Task.draw(rows[: rng.integers(1, 30)], eval_rows, chosen, rng))
    return tasks


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(
    ("hidden", "regresses", "options"),
    [
        ([], False, {}),
        ([16], True, {"weight_decay": [0, 0.1], "mu": [0, 0.5]}),
        (
            [16],
            False,
            {
                "optimizer": ["sgd", "adam", "adamw", "layerwise"],
                "weight_decay": [0.1, 0.2],
                "clip": [0.3, 9],
            },
        ),
        (
            [16, 8],
            False,
            {"momentum": [0, 0.9], "weight_decay": [0, 0.1], "mu": [0, 0.5], "dropout": [0, 0.3]},
        ),
    ],
)
def test_stacked_clients_train_as_they_would_one_by_one(monkeypatch, device, hidden, regresses, options):
    monkeypatch.setitem(stacked._STACK_SIZE, "cpu", 8000)  # so that a band splits into several stacks
    Path("t.csv").write_text("a,b,y\n" + "".join(f"{n % 7},{n % 11},{n % 7 - n % 3}\n" for n in range(700)))
    data = {"table": "t.csv", "target": "y"} if regresses else FEDEX["data"]
    settings = FedExSettings(**FEDEX | {"data": data, "model": {"hidden": hidden}})
    federation = load_federation(settings.data, 0, UserCode(Path.cwd()))
    looped = LoopedTrainer(settings, federation, CPU)
    together = PerceptronTrainer(
        [federation.dimensions.features, *hidden, federation.outputs], federation.rows, torch.device(device)
    )
    together.receive(looped.weights.read())

    def numbers(*scores):
        return [[score.rows, score.loss, score.correct] for score in scores if score.rows]

    tasks = unlike_tasks(np.random.default_rng(0), options)
    for one, many in zip(looped.train(tasks), together.train(tasks), strict=True):
        torch.testing.assert_close(
            many.update.cpu(), one.update, atol=1e-3 if "optimizer" in options else 1e-5, rtol=1e-4
        )
        assert many.norm == pytest.approx(one.norm, rel=1e-4)
        assert_allclose(numbers(many.before, *many.after), numbers(one.before, *one.after), rtol=1e-4)
    assert_allclose(
        *(numbers(*each.score([np.arange(700)], detailed=True)) for each in (together, looped)), rtol=1e-5
    )


def test_a_diverged_client_does_not_touch_the_rest_of_its_stack(federation, trainer):
    together = PerceptronTrainer([64, 16, 10], federation.rows, CPU)
    together.receive(trainer.weights.read())
    wild, tame = together.train([task(np.arange(90), lr=1e30), task(np.arange(40))])
    assert not np.isfinite(wild.norm)
    torch.testing.assert_close(tame.update, trainer.train([task(np.arange(40))])[0].update)


def test_a_round_reports_both_losses_and_averages_by_training_rows(federation, trainer):
    whole = {"lr": 0.5, "batch_size": 10_000}
    pool = ClientPool(SETTINGS.model_copy(update={"space": {"arm0": whole}}), federation, trainer)
    _, reports = pool.train(
        trainer.weights.read(), Assignments(np.array([1, 2, 3]), np.zeros((3, 1), int)), 0
    )

    shard = federation.split.shard(1)
    x, y = tensors(federation, shard.validation)
    (alone,) = trainer.train([task(shard.training, (shard.validation,), **whole)])
    assert reports.before[0] == pytest.approx(cross_entropy(trainer.model(x), y).item())
    assert (reports.after[0], reports.norm[0]) == pytest.approx(
        (alone.after[0].mean_loss(1), alone.norm), rel=1e-5
    )

    # With one full batch each, FedAvg is one gradient step on the pooled rows.
    for kept in ([1, 2, 3], [1, 3]):
        pooled = np.concatenate([federation.split.shard(client).training for client in kept])
        with mock.patch.object(pool._pool, "scatter_sum", wraps=pool._pool.scatter_sum) as exchange:
            mean = pool.weighted_sum(reports.shares(np.isin([1, 2, 3], kept)))
        assert exchange.called == (len(kept) < 3)
        assert_allclose(mean, trainer.train([task(pooled, **whole)])[0].update, atol=1e-6)


def guarded(factor, *clients):
    """Each client is (before, after, validation rows, training rows, norm)."""
    return Reports(*np.array(clients, float).T).guarded(factor).tolist()


def test_the_guard_drops_long_and_diverged_updates():
    clients = [(1, 1, 1, 1, norm) for norm in (0, 1, 1, 2, 10, 10.1, np.nan)] + [(1, np.inf, 1, 1, 1)]
    assert guarded(5, *clients) == [1] * 5 + [0] * 3
    assert guarded(0, *clients) == [1] * 6 + [0] * 2
    assert guarded(5, *clients[6:]) == [0, 0]


def test_the_guard_allows_for_many_rows_or_a_high_loss_only_if_training_helped():
    usual = [(1, 0.9, 5, 20, 1)] * 9
    large = [(1, 0.5, 50, 200, 50), (1, 0.5, 50, 200, 51), (1, 1.5, 50, 200, 6)]
    unlearnt = [(8, 1, 5, 20, 40), (8, 1, 5, 20, 41), (8, 9, 5, 20, 6)]
    unvalidated = (np.nan, np.nan, 0, 3, 20)
    assert guarded(5, *usual, *large, *unlearnt, unvalidated)[9:] == [1, 0, 0, 1, 0, 0, 0.25]


@pytest.mark.parametrize("clients", [1, 2, 5, 10])
def test_the_robust_averages_are_numpys_and_scipys(clients):
    updates = np.random.default_rng(0).standard_cauchy((clients, 7))
    assert_allclose(robust_average(updates, "median"), np.median(updates, axis=0))
    assert_allclose(robust_average(updates, "trimmed_mean"), trim_mean(updates, 0.2))


def test_a_layerwise_step_follows_each_tensors_gradient_at_the_length_of_the_rate(federation, trainer):
    x, y = tensors(federation, np.arange(16))
    gradients = torch.autograd.grad(cross_entropy(trainer.model(x), y), list(trainer.model.parameters()))
    expected = torch.cat([(-0.02 * each / each.square().mean().sqrt()).flatten() for each in gradients])
    torch.testing.assert_close(
        trainer.train([task(np.arange(16), optimizer="layerwise", lr=0.02)])[0].update, expected
    )
