from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import manyarms
from manyarms import InputError
from manyarms.federated.data import load_federation
from manyarms.federated.data.settings import FederationData
from manyarms.federated.data.tables import _partition, _shards
from manyarms.federated.user_code import UserCode
from tests.support import ROOT, outside_data, reproducible

OWN = """
import random, numpy as np, torch
from torch import nn

def arrays(n=40):
    x = np.random.normal(size=(n, 3))
    return x, x[:, 0] + x[:, 1]

class Pairs(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        x = torch.randn(3)
        return x, float(x[0] + x[1])

def mixed():
    tensors = torch.utils.data.TensorDataset(*map(torch.tensor, arrays()))
    return {"a": arrays(), "b": Pairs(), "c": tensors, "d": {"train": arrays(10), "test": arrays(7)}}

def faulty(fault):
    x, y = arrays()
    return [arrays(), {
        "width": (x[:, :2], y), "length": (x, y[1:]), "nan": (x, np.where(np.arange(40) == 7, np.nan, y)),
        "text": (x, ["a"] * 40), "empty": (x[:0], y[:0]), "part": {"train": (x, y), "val": (x, y)},
        "ragged": [(x[0], 1.0), (x[:2], 1.0)],
    }[fault]]

def two_members(features):
    return nn.ModuleDict({"one": nn.Linear(features, 1), "two": nn.Linear(features, 1)})

def two_stages(features):
    return nn.ModuleDict({"body": nn.Linear(features, 4), "head": nn.Linear(4, 1)})

def staged_loss(model, x, y):
    return (model["head"](model["body"](x))[:, 0] - y).square().mean()

class Awkward(nn.Linear):
    def __init__(self, features, outputs):
        super().__init__(features, outputs)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) + 1e-3 * (self.calls + random.random() + np.random.rand())

    def get_extra_state(self):
        return {"version": 1}

def loaders():
    sets = [torch.utils.data.TensorDataset(*map(torch.tensor, arrays())) for _ in range(2)]
    return [torch.utils.data.DataLoader(each, batch_size=8) for each in sets]

def padded():
    x = np.random.randint(3, size=(40, 4))
    return [(x, np.where(np.arange(4) < 2, x, -100))] * 2

def embedding():
    return nn.Embedding(3, 3)

def penalised(model, x, y):
    output = model(x.requires_grad_())[:, 0]
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return (output - y).square().mean() + 1e-4 * slope.square().mean()

def unreduced(output, y):
    return output - y
"""
MIXED = {
    "job": "fedex",
    "workers": 0,
    "data": {"factory": "own:mixed"},
    "rounds": 25,
    "model": {"kind": "linear"},
}


@pytest.fixture(autouse=True)
def _own_module(_in_a_scratch_folder):
    Path("own.py").write_text(OWN)


def load(**data):
    return load_federation(FederationData(**data), 0, UserCode(Path.cwd()))


@given(rows=st.integers(41, 300), clients=st.integers(1, 40), dirichlet=st.none() | st.floats(0.001, 100))
def test_every_row_goes_to_one_place_and_every_client_trains(rows, clients, dirichlet):
    data = FederationData(builtin="digits", clients=clients, dirichlet=dirichlet)
    rng = np.random.default_rng(0)
    owners = _partition(np.arange(rows) % 3, data, rng)
    shards = _shards(owners, data, 0, rng)
    assert sorted(np.concatenate([part for shard in shards for part in shard])) == list(range(rows))
    assert len(shards) == clients
    assert all(len(shard.training) for shard in shards)
    assert all((owners[part] == client).all() for client, shard in enumerate(shards) for part in shard)


def test_a_small_dirichlet_gives_each_client_few_classes():
    def purity(dirichlet):
        rows = load(builtin="digits", clients=10, dirichlet=dirichlet)
        labels = [rows.rows.y[rows.split.shard(client).training] for client in range(10)]
        return np.mean([np.bincount(own).max() / len(own) for own in labels])

    assert purity(0.05) > 0.45 > 0.2 > purity(None)


def test_only_the_training_rows_of_seen_clients_set_the_scale():
    Path("t.csv").write_text("x,y\n" + "".join(f"{n**3},{n}\n" for n in range(60)))
    rows = load(table="t.csv", target="y", clients=4, unseen_clients=1)
    training = np.concatenate([rows.split.shard(client).training for client in rows.roster.seen])
    assert len(training) < 45
    assert_allclose(
        [rows.rows.x[training].mean(), rows.rows.x[training].std(), rows.rows.y[training].mean()],
        [0, 1, 0],
        atol=1e-6,
    )


def test_a_factory_may_give_arrays_datasets_or_its_own_split():
    rows = load(factory="own:mixed")
    assert rows.names == ["a", "b", "c", "d"]
    assert [list(map(len, rows.split.shard(client))) for client in (0, 1, 2, 3)] == [[26, 6, 8]] * 3 + [
        [8, 2, 7]
    ]
    assert sorted(rows.split.order) == list(range(137))
    assert_allclose(rows.rows.y, rows.rows.x[:, 0] + rows.rows.x[:, 1], atol=1e-6)
    assert rows.fingerprint == load(factory="own:mixed").fingerprint


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("width", r"client_2 has float32 inputs of shape \(2,\)"),
        ("length", "40 inputs and 39 targets"),
        ("nan", "client_2, example 7: its target is not finite"),
        ("text", "not numbers"),
        ("empty", "client_2 has no rows"),
        ("part", "a part named val"),
        ("ragged", "only the first axis may vary"),
    ],
)
def test_a_faulty_dataset_is_named(fault, message):
    with pytest.raises(InputError, match=message):
        load(factory="own:faulty", options={"fault": fault})


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "linear", "loss": "torch.nn:SmoothL1Loss"},
        {"kind": "linear", "loss": "torch.nn.functional:mse_loss"},
        {"kind": "linear", "loss": "own:penalised"},
        {"factory": "own:two_members"},
        {"factory": "own:two_stages", "loss": "own:staged_loss"},
    ],
    ids=str,
)
def test_own_losses_and_several_models(run, model):
    assert run(MIXED, {"model": model})["test_loss"] < 0.01


def test_no_random_draw_or_scratch_buffer_passes_from_one_client_to_the_next(run):
    awkward = MIXED | {"model": {"factory": "own:Awkward"}, "rounds": 3}
    assert run(awkward)["test_loss"] == run(awkward, {"evaluation.finetune": True})["test_loss"]


def test_a_loader_gives_its_rows_not_its_batches():
    assert load(factory="own:loaders").rows.x.shape == (80, 3)


def test_padding_counts_in_neither_loss_nor_accuracy(run):
    experiment = MIXED | {"data": {"factory": "own:padded"}, "model": {"factory": "own:embedding"}}
    assert run(experiment, {"train.lr": 1})["test_accuracy"] == 1


def test_a_loss_must_be_one_number():
    with pytest.raises(InputError, match="model.loss: it must give the batch's mean"):
        manyarms.check(MIXED, overrides={"model.loss": "own:unreduced"})


def test_the_worked_example_trains_a_cnn_and_its_batch_norm(run):
    result = run(ROOT / "experiments/fedex_cnn.yaml", {"workers": 0, "rounds": 8})
    assert result["test_accuracy"] > 0.8
    weights = torch.load("run-0/model.safetensors")
    assert all((tensor > 0).all() for name, tensor in weights.items() if name.endswith(("_var", "_tracked")))
    assert any((tensor != 1).all() for name, tensor in weights.items() if name.endswith("running_var"))


PLAY = "A title\n\n" + "Ann:\nabcabc\nabc\n\nBOB.\ncbacba\n\nCy:\nhi\n\n" * 60


@pytest.mark.parametrize("content", [PLAY.encode(), PLAY.replace("\n", " \r\n").encode("utf-16")])
def test_a_play_has_a_client_for_each_speaker_split_by_position(content):
    Path("p.txt").write_bytes(content)
    rows = load(play="p.txt", window=10, min_characters=300)
    assert (rows.names, rows.encoding) == (["Ann", "BOB"], {"alphabet": "\nabc"})
    assert "1 paragraph(s) without a speaker" in rows.description
    own = np.concatenate(rows.split.shard(1))
    said = "cbacba\n" * 60
    assert ["".join("\nabc"[c] for c in part[own].flat) for part in (rows.rows.x, rows.rows.y)] == [
        said[:410],
        said[1:411],
    ]


def test_an_lstm_learns_a_play(run):
    Path("p.txt").write_text(PLAY)
    data = {"play": "p.txt", "window": 10, "min_characters": 300}
    experiment = {"job": "fedex", "workers": 0, "data": data, "rounds": 30, "model": {"hidden": [16]}}
    experiment["space"] = {"lr": [0.5, 1], "dropout": [0, 0.1], "batch_size": [8]}
    result = run(experiment)
    assert result["test_accuracy"] > 0.7  # from the last character alone, about half can be told
    assert reproducible(result) == reproducible(run(experiment))


@pytest.mark.parametrize(
    ("text", "message"), [("just prose\n", "found no speech"), (PLAY, "the most is 660")]
)
def test_a_text_with_no_clients_is_refused(text, message):
    Path("p.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        load(play="p.txt")


def test_shakespeare_has_99_speakers():
    assert load(play=outside_data("federated/tinyshakespeare.txt")).roster.clients == 99
