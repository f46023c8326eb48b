from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from manyarms.federated.hyperparameters import Hyperparameters
from manyarms.federated.settings import FedExSettings
from manyarms.federated.training.fastest import fastest_trainer
from manyarms.federated.training.looped import LoopedTrainer
from manyarms.federated.training.models import load_for_training
from manyarms.federated.training.stacked import PerceptronTrainer
from manyarms.federated.training.tasks import Task
from manyarms_models.seeding import CPU

NETS = """
import random, numpy as np, torch
from torch import nn

def images():
    return [(np.random.normal(size=(100, 1, 8, 8)), np.random.randint(3, size=100)) for _ in range(3)]

def pairs():
    return [(*np.random.normal(size=(2, 100, 4)), np.random.normal(size=100)) for _ in range(3)]

def tokens():
    x = np.random.randint(1, 5, size=(300, 6))
    return [(x, np.where((x == 4) & (np.arange(6) > 0), -100, x))]

def cnn(middle="Identity", width=4):
    layer = {"BatchNorm2d": nn.BatchNorm2d(width), "Dropout": nn.Dropout(0.2)}.get(middle)
    layer = layer or globals().get(middle, nn.Identity)()
    return nn.Sequential(nn.Conv2d(1, width, 3), layer, nn.ReLU(), nn.Flatten(), nn.Linear(36 * width, 3))

class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.head = nn.Linear(4, 1)
        self.unused = nn.Parameter(torch.ones(()))
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x, gate):
        return self.head(self.frozen(x) * gate.sigmoid() * self.scale)

def tied():
    model = nn.Sequential(nn.Embedding(5, 8), nn.LayerNorm(8), nn.Linear(8, 5))
    model[2].weight = model[0].weight
    return model

def weighted():
    return nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.2]), label_smoothing=0.1)

def root(output, y):
    return (output - y).square().mean().sqrt()

class Wide(nn.Module):
    def __init__(self, top=None):
        super().__init__()
        self.first, self.second, self.top = nn.Linear(64, 1100), nn.Linear(1100, 3), top

    def forward(self, x):
        hidden = torch.relu(self.first(x.view(x.size(0), -1)))
        return self.second(hidden if self.top is None else hidden.clamp(max=self.top))

class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(dim=0) if self.training else x

class Noisy(nn.Module):
    def forward(self, x):
        return x + 1e-9 * torch.randn_like(x)

class RarelyFlipped(nn.Module):
    def forward(self, x):
        return x.flip(3) if random.random() < 1e-9 else x

class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        return x
"""


def trainers(data, model, loss=None, **options):
    Path("nets.py").write_text(NETS)
    own = {"factory": f"nets:{model}", "options": options, "loss": loss and f"nets:{loss}"}
    settings, federation = load_for_training(
        FedExSettings(job="fedex", data={"factory": f"nets:{data}"}, model=own)
    )
    looped = LoopedTrainer(settings, federation, CPU)
    fastest = fastest_trainer(looped, federation, CPU)
    return looped, None if fastest is looped else fastest


@pytest.mark.parametrize(
    ("data", "model", "loss", "options"),
    [
        ("images", "cnn", None, {}),
        ("images", "cnn", "weighted", {"middle": "Dropout"}),
        ("pairs", "Gated", None, {}),
        ("pairs", "Gated", "root", {}),
        ("tokens", "tied", None, {}),
        ("images", "Wide", None, {}),
    ],
)
def test_stacked_modules_train_as_they_would_one_by_one(monkeypatch, data, model, loss, options):
    looped, stacked = trainers(data, model, loss, **options)
    stacked.receive(looped.weights.read())
    rng = np.random.default_rng(0)
    choices = {
        "lr": [0.01, 0.05],
        "epochs": [1, 2],
        "batch_size": [5, 7, 16],
        "momentum": [0, 0.9],
        "weight_decay": [0, 0.1],
        "mu": [0, 0.5],
        "clip": [0.5, 100],
        "dropout": [0, 0, 0.3] if options else [0],
    }
    tasks = []
    for _ in range(14):
        rows = rng.permutation(300)
        chosen = Hyperparameters(**{name: rng.choice(values).item() for name, values in choices.items()})
        tasks.append(
            Task.draw(rows[: rng.integers(1, 30)], (rows[50 : 50 + rng.choice([0, 3, 20])],), chosen, rng)
        )

    expected = looped.train(tasks)
    fallbacks = []
    train = looped.train
    monkeypatch.setattr(looped, "train", lambda some: fallbacks.extend(some) or train(some))
    for one, many in zip(expected, stacked.train(tasks), strict=True):
        torch.testing.assert_close(many.update, one.update, atol=1e-5, rtol=1e-4)
        assert_allclose(
            [many.before.loss, many.after[0].loss], [one.before.loss, one.after[0].loss], rtol=1e-4
        )
    assert len(fallbacks) == (sum(task.hyperparameters.dropout > 0 for task in tasks) if options else 0)
    rows = [task.eval_rows[0] for task in tasks]
    assert_allclose([s.loss for s in stacked.score(rows)], [s.loss for s in looped.score(rows)], rtol=1e-4)


@pytest.mark.parametrize(
    "middle", ["BatchNorm2d", "Centred", "Noisy", "RarelyFlipped", "Branching", "Counting"]
)
def test_a_module_that_stacking_would_change_is_looped(middle):
    assert trainers("images", "cnn", middle=middle)[1] is None


def test_a_large_module_is_looped():
    assert trainers("images", "cnn", width=1000)[1] is None


def test_only_a_true_perceptron_takes_the_built_in_ones_path():
    assert isinstance(trainers("images", "Wide")[1]._stacked, PerceptronTrainer)
    assert trainers("images", "Wide", top=1e9)[1] is None
