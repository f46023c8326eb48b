"""Clients' data as researchers keep it: folders, LEAF, dict rows, several inputs, sequences and loaders."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal
from torch.utils import data as torch_data

import manyarms
from manyarms import InputError
from manyarms.federated.data import load_federation
from manyarms.federated.data.datasets import read_examples
from manyarms.federated.data.settings import FederationData
from manyarms.federated.export import traceable_model
from manyarms.federated.user_code import UserCode
from tests.support import folder_of

JOB = {"job": "fedex", "workers": 0, "rounds": 12, "train": {"lr": 0.5}}
OWN = """
import numpy as np, torch
from torch import nn

def clients(form):
    def client():
        a, b = torch.randn(2, 60, 3)
        y = (b[:, 0] > a[:, 0]).long()
        rows = list(zip(a, b, y))
        return {
            "flat": rows,
            "columns": (a, b, y),
            "nested columns": ((a, b), y),
            "nested": [((a, b), y) for a, b, y in rows],
            "dicts": [{"text": "hi", "b": b, "id": 7, "a": a, "Label": y} for a, b, y in rows],
            "dict inputs": [({"b": b, "a": a}, y) for a, b, y in rows],
            "dict of columns": {"b": b, "a": a, "y": y},
        }[form]
    return [client() for _ in range(3)]

class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, a, b):
        return self.a(a) + self.b(b)

class Packed(Two):
    def forward(self, inputs):
        return super().forward(**inputs) if isinstance(inputs, dict) else super().forward(*inputs)

def sequences(per_position):
    def row():
        tokens = np.random.randint(3, size=np.random.randint(1, 9))
        return tokens, tokens if per_position else tokens[-1]
    return [[row() for _ in range(60)] for _ in range(3)]

class Last(nn.Embedding):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, tokens, lengths, mask, padding_mask):
        assert tokens.shape[1] == lengths.max() and (mask.sum(dim=1) == lengths).all()
        assert (mask != padding_mask).all() and not tokens[padding_mask].any()
        return super().forward(tokens[torch.arange(len(tokens)), lengths - 1])

class Stacked(nn.LSTM):
    def __init__(self):
        super().__init__(1, 3, num_layers=2, batch_first=True)

    def forward(self, x):
        return super().forward(x[..., None].float())[0]
"""


@pytest.fixture(autouse=True)
def _own_module(_in_a_scratch_folder):
    Path("own.py").write_text(OWN)
    Path("d").mkdir()


def load(**data):
    return load_federation(FederationData(**data), 0, UserCode(Path.cwd()))


@pytest.mark.parametrize(
    ("form", "model"),
    [
        *((form, "Two") for form in ("flat", "nested columns", "nested", "dicts", "dict of columns")),
        ("columns", "Packed"),
        ("dict inputs", "Packed"),
        ("dict inputs", None),
    ],
)
def test_several_inputs_reach_the_model(run, form, model):
    data = {"factory": "own:clients", "options": {"form": form}}
    result = run(JOB, {"data": data, "model": {"factory": f"own:{model}"} if model else {"kind": "linear"}})
    assert result["test_accuracy"] > 0.85
    exported = traceable_model(folder_of(result))
    assert exported.module(*exported.example.values()).shape == (2, 2)


@pytest.mark.parametrize(
    ("per_position", "model"), [(False, {"factory": "own:Last"}), (False, None), (True, None)]
)
def test_sequences_of_unequal_length(run, per_position, model):
    data = {"factory": "own:sequences", "options": {"per_position": per_position}}
    assert (
        run(JOB | {"data": data} | ({"model": model} if model else {}), {"train.lr": 2})["test_accuracy"] == 1
    )
    with pytest.raises(InputError, match="differ in length. Use lstm"):
        manyarms.check(JOB | {"data": data, "model": {"kind": "mlp"}})


def test_dropout_reaches_an_lstms_own_rate(run):
    data = {"factory": "own:sequences", "options": {"per_position": True}}
    experiment = JOB | {"data": data, "model": {"factory": "own:Stacked"}, "rounds": 1}
    losses = [run(experiment, {"train.dropout": rate})["test_loss"] for rate in (None, 0, 0.5)]
    assert losses[0] == losses[1] != losses[2]


class Endless(torch_data.Sampler):
    def __iter__(self):
        while True:
            yield from (7, 2)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"shuffle": True, "batch_size": 4, "drop_last": True}, range(10)),
        ({"sampler": [4, 1, 1]}, [1, 4]),
        ({"sampler": torch_data.SubsetRandomSampler([5, 3])}, [5, 3]),
        ({"sampler": torch_data.WeightedRandomSampler([0, 1, 1e-9, 0], 1)}, [1, 2]),
        ({"sampler": torch_data.DistributedSampler(range(10), 2, 1, shuffle=False)}, range(1, 10, 2)),
        ({"sampler": Endless()}, [2, 7]),
        ({"batch_sampler": [[0, 9], [3]]}, [0, 3, 9]),
        ({"sampler": torch_data.BatchSampler([6, 7, 8], 2, True), "batch_size": None}, [6, 7, 8]),
    ],
)
def test_a_loader_holds_the_rows_that_its_sampler_can_pick(options, rows):
    loader = torch_data.DataLoader(torch_data.TensorDataset(torch.zeros(10, 2), torch.arange(10)), **options)
    assert read_examples(loader, FederationData(factory="own:none")).targets.tolist() == list(rows)


def test_a_folder_of_tables_is_one_table_with_a_client_column():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=90).round(2), "kind": rng.choice(["u", "v"], 90)})
    table = table.assign(y=rng.integers(2, size=90), site=np.repeat(list("abc"), 30))
    table.to_csv("all.csv", index=False)
    a, b, c = (rows.drop(columns="site") for _, rows in table.groupby("site"))
    a.to_csv("d/a.csv.gz", index=False)
    b[["y", "kind", "x"]].rename(columns=str.upper).to_csv("d/b.csv", index=False, sep=";", decimal=",")
    c.to_parquet("d/c.parquet", index=False)
    for other in ("README.txt", ".hidden.csv", "~$b.xlsx", "plot.png"):
        Path("d", other).write_text("no table")
    folder = load(folder="d", label="y")
    assert folder.fingerprint == load(table="all.csv", label="y", client="site").fingerprint

    Path("d/e.csv").write_text("x,kind,y\n1,u,0\n2,u,\n")
    with pytest.raises(InputError, match="row 3 of e.csv: y is empty"):
        load(folder="d", label="y")
    Path("d/e.csv").write_text("x,y\n1,0\n")
    with pytest.raises(InputError, match="e.csv has no column kind"):
        load(folder="d", label="y")


def test_a_folder_of_archives_may_bring_its_own_split():
    x = np.arange(40.0).reshape(20, 2)
    np.savez("d/a.npz", x=x, y=np.arange(20) % 2)
    np.savez_compressed(
        "d/b.npz", x_train=x[:10], y_train=np.zeros(10, int), test_x=x[10:13], test_y=[2, 2, 2]
    )
    folder = load(folder="d")
    assert (folder.names, folder.outputs) == (["a", "b"], 3)
    assert_equal(folder.rows.x[folder.split.shard(1).test], x[10:13])
    assert not load(folder="d", target="y").rows.classifies


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: None, "holds no CSV"),
        (lambda: np.savez("d/a.npz", x=np.array([{}]), y=[1]), "a.npz: this is no archive of plain arrays"),
        (lambda: Path("d/a.npz").write_text("x,y"), "a.npz: this is no archive of plain arrays"),
        (lambda: np.savez("d/a.npz", [[1]], [1]), "name the field to predict.*arr_0, arr_1"),
        (lambda: [Path("d", name).touch() for name in ("a.csv", "b.npz")], "mixes tables with archives"),
        (lambda: [Path("d", name).touch() for name in ("a.csv", "a.tsv")], "both client a"),
    ],
)
def test_a_faulty_folder_is_named(write, message):
    write()
    with pytest.raises(InputError, match=message):
        load(folder="d")


def write_leaf(path, **users):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rows = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    Path(path).write_text(json.dumps({"users": list(users), "num_samples": [], "user_data": rows}))


def test_leaf_keeps_its_split_and_users_held_out_whole_are_unseen():
    write_leaf("d/data/train/0.json", ann=([[0.5, 1]] * 10, [3.0] * 10), nobody=([], []))
    write_leaf("d/data/train/1.json", bob=([[1, 2]] * 5, [0] * 5))
    write_leaf("d/data/test/0.json", ann=([[9, 9]] * 2, [1, 1]), cy=([[0.1, 0.2]] * 10, [2] * 10))
    leaf = load(leaf="d")
    assert (leaf.names, leaf.outputs, leaf.roster.unseen.tolist()) == (["ann", "bob", "cy"], 4, [2])
    assert list(map(len, leaf.split.shard(0))) == [8, 2, 2]
    assert_allclose(leaf.rows.x[leaf.split.shard(0).test], 9)


@pytest.mark.parametrize("kind", ["shakespeare", "sent140", "sent140 with its split"])
def test_leafs_text_trains_an_lstm(run, kind):
    texts = ["abcab", "bcabc", "cabca"] * 20
    if kind == "shakespeare":
        rows = (texts, ["c", "a", "b"] * 20)
    else:
        split = ["training"] if kind.endswith("split") else []
        rows = (
            [["1", "Mon", "NO_QUERY", "ann", text[n % 4 :], *split] for n, text in enumerate(texts)],
            [1, 0, 0] * 20,
        )
    write_leaf("d/all.json", ann=rows, bob=rows)
    assert run(JOB, {"data": {"leaf": "d"}, "train.lr": 2})["test_accuracy"] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"user_data": {', "line 1: this is not valid JSON"),
        ("[1]", "this is no LEAF file"),
        ('{"user_data": {"ann": {"x": [[1]]}}}', "user ann must have the lists x and y"),
        ('{"user_data": {"ann": {"x": [[1]], "y": [1, 2]}}}', "1 inputs and 2 targets"),
        ('{"user_data": {"ann": {"x": ["1.jpg"], "y": [1]}}}', "name images.*data.factory"),
        ('{"user_data": {"ann": {"x": [["1", "2", "3", "4", "5"]], "y": [1]}}}', "holds text, not numbers"),
        ('{"user_data": {"ann": {"x": [[1, null]], "y": [1]}}}', "holds gaps"),
        ('{"user_data": {"ann": {"x": [[NaN]], "y": [1]}}}', "ann, example 0: its input is not finite"),
        ('{"user_data": {"ann": {"x": [[1]], "y": [null]}}}', "a number or one character"),
    ],
)
def test_a_faulty_leaf_file_is_named(content, message):
    Path("d/all.json").write_text(content)
    with pytest.raises(InputError, match=message):
        load(leaf="d")


@pytest.mark.slow
def test_a_grid_reads_a_folder(run, ray_cluster):
    for name in "ab":
        np.savez(f"d/{name}.npz", x=np.eye(2)[np.arange(40) % 2], y=np.arange(40) % 2)
    result = run(JOB, {"data": {"folder": "d"}, "train.lr": {"grid_search": [0, 1]}})
    assert len(list(folder_of(result).rglob("model.safetensors"))) >= 2


def write_table(path, label, rows=20, **more):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"x": np.arange(rows) / 7, "y": label} | more).to_csv(path, index=False)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "pattern",
    ["{}_{}.csv", "{1}-{0}.csv", "{}.{}.csv", "{}/{}.csv", "{1}/{0}.csv", "{}/{}/rows.csv", "{}/x_{}.csv"],
)
def test_a_clients_train_and_test_files_are_its_parts(pattern, lazy):
    for client in ("ann", "bob"):
        write_table("d/" + pattern.format(client, "train"), 0)
        write_table("d/" + pattern.format(client, "Test"), 1, rows=7)
    federation = load(folder="d", label="y", lazy=lazy)
    assert (federation.names, federation.roster.counts.tolist()) == (["ann", "bob"], [[16, 4, 7]] * 2)
    ((rows, split, _),) = federation.load(np.arange(2))
    assert [set(rows.y[part]) for part in split.pooled] == [{0}, {0}, {1}]


def test_a_subfolder_is_one_client_however_many_files_it_has():
    for path in ("north/may.csv", "north/june.csv", "south/data.csv"):
        write_table(f"d/{path}", [0, 1] * 10)
    federation = load(folder="d", label="y")
    assert (federation.names, federation.roster.counts.sum(axis=1).tolist()) == (["north", "south"], [40, 20])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train.csv", "test.csv"], "does not say of which"),
        (["a_train.csv", "b_test.csv"], "b has no file to train on"),
        (["summary.csv", "a/data.csv", "b/data.csv"], "both files, such as summary.csv, and subfolders"),
    ],
)
def test_a_folder_whose_clients_are_unclear_is_refused(files, message):
    for file in files:
        write_table(f"d/{file}", [0, 1] * 10)
    with pytest.raises(InputError, match=message):
        manyarms.check(JOB | {"data": {"folder": "d", "label": "y"}})


@pytest.mark.parametrize("lazy", [False, True])
def test_only_some_files_need_have_a_dropped_column_but_one_must(lazy):
    write_table("d/a.csv", [0, 1] * 10, notes="first")
    write_table("d/b.csv", [0, 1] * 10, remark="second")
    assert load(folder="d", label="y", drop=["notes", "Remark"], lazy=lazy).dimensions.features == 1
    with pytest.raises(InputError, match="no file has a column xx. Did you mean x"):
        load(folder="d", label="y", drop=["notes", "remark", "xx"], lazy=lazy)


@pytest.mark.parametrize("lazy", [False, True])
def test_true_and_one_are_the_same_in_any_file_and_other_spellings_are_refused(lazy):
    for name, values in {"a": [False, True], "b": [0, 1], "c": ["FALSE", "TRUE"], "e": [0.0, 1.0]}.items():
        write_table(f"d/{name}.csv", values * 10, flag=values * 10)
    pd.DataFrame({"x": [1.0] * 4, "y": [False, True] * 2, "flag": [False, True] * 2}).to_parquet(
        "d/f.parquet"
    )
    federation = load(folder="d", label="y", lazy=lazy)
    ((rows, _, _),) = federation.load(np.arange(5))
    assert (federation.outputs, rows.y.tolist()) == (2, [0, 1] * 42)
    assert_equal(rows.x[:, 1] > 0, rows.y)
    write_table("d/g.csv", ["no", "yes"] * 10, flag=1)
    with pytest.raises(InputError, match="y has both 'yes' and '1'"):
        load(folder="d", label="y", lazy=lazy)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("day", ["13/01/2024", "1/13/2024", "13.01.2024", "2024/01/13", "13-Jan-24", "45304"])
def test_files_that_write_dates_differently_are_refused(day, lazy):
    write_table("d/a.csv", [0, 1] * 10, day=["2024-01-13", "2024-01-14"] * 10)
    write_table("d/b.csv", [0, 1] * 10, day="2024-01-13")
    assert load(folder="d", label="y", lazy=lazy).dimensions.features == 3
    write_table("d/c.csv", [0, 1] * 5, rows=10, day=day)
    with pytest.raises(InputError, match=f"day has both '2024-01-13' and '{day}'"):
        load(folder="d", label="y", lazy=lazy)


@pytest.mark.parametrize("lazy", [False, True])
def test_categories_that_files_spell_differently_are_warned_of(lazy):
    write_table("d/a.csv", [0, 1] * 10, city="São Paulo")
    write_table("d/b.csv", [0, 1] * 10, city="São\xa0Paulo")
    with pytest.warns(UserWarning, match="city has both"):
        load(folder="d", label="y", lazy=lazy)


def test_an_accent_that_is_saved_apart_from_its_letter_is_the_same_character():
    found = []
    for accented in ("\u00e9", "e\u0301"):
        write_leaf("d/all.json", ann=([f"caf{accented}"] * 5, [accented] * 5))
        Path(f"{len(accented)}.txt").write_text(f"Ren{accented}:\ncaf{accented}\n\n" * 9, "utf-8")
        play = load(play=f"{len(accented)}.txt", window=4, min_characters=9)
        found.append((load(leaf="d").fingerprint, play.fingerprint))
    assert found[0] == found[1]
    assert (play.names, play.encoding["alphabet"]) == (["Ren\u00e9"], "\nacf\u00e9")
