"""Federations that stay out of memory: they train as those in memory do, and load only what they play."""

import pickle
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import manyarms
from manyarms import InputError
from manyarms.federated.data import federation as federations
from manyarms.federated.data import folders, load_federation, tables
from manyarms.federated.data.settings import FederationData
from manyarms.federated.user_code import UserCode
from tests.support import before_each_step, crash, reproducible, rows_of

OWN = """
import numpy as np
from torch import nn

made = []

def client(client, form="classes", rows=None):
    made.append(client)
    x = np.random.normal(size=(rows or 12 + client % 7, 3))
    if form == "wide":
        return np.zeros((10, 2500), np.float32), np.arange(10) % 2
    if form == "two inputs":  # with class numbers as floats, of which only one client has the highest
        return {"a": x[:, :1], "b": x[:, 1:], "y": (x[:, 0] > 0) + 2.0 * (client == 7)}
    if form == "tokens":  # each client's are of one length, and only one has the highest
        tokens = np.random.randint(9 if client == 7 else 3, size=(len(x), 2 + client % 3))
        return {"x": tokens.astype(np.int8 if client else np.int16), "y": tokens[:, -1] % 2}
    return {"x": x, "y": x.sum(axis=1) if form == "targets" else (x[:, 0] > 0) + 2 * (client == 7)}

def unseeded(client):
    return np.random.default_rng().normal(size=(9, 2)), np.arange(9) % 2

def faulty(client):
    return np.full((9, 2 + (client == 5)), 1.0), np.arange(9) % 2

def network(features, outputs):
    return nn.Linear(features, outputs)

def mean_output(output, y):
    return output[range(len(y)), y].mean()
"""
JOB = {
    "job": "fedex",
    "tuner": "fedex",
    "workers": 0,
    "rounds": 4,
    "clients_per_round": 5,
    "evaluation": {"every": 4},
}
FACTORY = JOB | {"data": {"factory": "own:client", "clients": 40}}


@pytest.fixture(autouse=True)
def _own_module(_in_a_scratch_folder, monkeypatch):
    Path("own.py").write_text(OWN)
    Path("d").mkdir()
    monkeypatch.setattr(federations, "_CLIENTS_AT_ONCE", 3)
    monkeypatch.setattr(tables, "_FILES_AT_ONCE", 2)


def load(**data):
    return load_federation(FederationData(**data), 0, UserCode(Path.cwd()))


def write_archives(form):
    exec(OWN, own := {})
    np.random.seed(0)  # noqa: NPY002
    for client in range(10):
        np.savez(f"d/{client}.npz", **own["client"](client, form))


def figures(result):
    return {key: value for key, value in result.items() if isinstance(value, float)}


@pytest.mark.parametrize(
    ("form", "overrides"),
    [
        ("classes", {"tuner": "auto", "evaluation.metric": "own:mean_output"}),
        ("classes", {"model.factory": "own:network", "availability": {"drop_out": 0.3, "deadline": 1.5}}),
        ("targets", {"space": {"epochs": [1, 2]}, "fedex.psn": True}),
        ("two inputs", {"model.loss": "torch.nn:CrossEntropyLoss"}),
        ("tokens", {"model": {"kind": "lstm", "hidden": [4]}}),
    ],
)
def test_archives_train_the_same_on_the_disk_as_in_memory(run, form, overrides):
    write_archives(form)
    experiment = JOB | {"data": {"folder": "d", "unseen_clients": 2}}
    in_memory, on_disk = (
        run(experiment, overrides | {"evaluation.finetune": True, "data.lazy": flag})
        for flag in (False, True)
    )
    assert {"test_loss", "unseen_loss", "finetuned_test_loss"} <= figures(in_memory).keys()
    assert figures(on_disk) == pytest.approx(figures(in_memory), rel=1e-4)
    assert (on_disk["data"], on_disk["unseen_clients"]) == (in_memory["data"], in_memory["unseen_clients"])


def test_only_the_clients_that_play_are_made(run):
    made = []

    def note(_run, _taken):
        made.append(list(sys.modules["own"].made))
        sys.modules["own"].made.clear()

    with before_each_step(note):
        result = run(FACTORY)
    assert set(made[0]) == set(range(40))  # the survey
    assert [len(clients) for clients in made[1:]] == [5, 5, 5]
    assert "4 classes, 40 clients" in result["data"]


def test_neither_the_server_nor_a_worker_holds_the_rows(run):
    data = {"factory": "own:client", "clients": 300, "options": {"form": "wide"}}  # 30 MB
    experiment = JOB | {"data": data, "model": {"kind": "linear"}}
    run(experiment, {"data.clients": 5})  # imports
    tracemalloc.start()
    try:
        run(experiment)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12e6  # the report holds the chart library
    assert len(pickle.dumps(load(**data))) < 1e6


def test_it_resumes_exactly_but_not_on_other_rows(run):
    experiment = FACTORY | {"rounds": 6}
    assert reproducible(manyarms.resume(crash(experiment, "a"), progress=False)) == reproducible(
        run(experiment)
    )
    folder = crash(experiment, "b")
    Path("own.py").write_text(OWN.replace("made.append(client)", "np.random.random(int(client == 33))"))
    with pytest.raises(InputError, match="data"):
        manyarms.resume(folder, progress=False)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"factory": "own:network"}, "called with that one's number as client"),
        ({"factory": "own:unseeded"}, "different rows for client_1 when called again"),
        ({"factory": "own:faulty"}, r"client_6 has .*\(3,\).* but the first client has"),
        ({"factory": "own:client", "clients": 10**8}, "at most 10,000,000 clients"),
        ({"factory": "own:client", "lazy": True}, "only a folder takes it"),
    ],
)
def test_a_faulty_factory_is_refused_before_the_run(data, message):
    with pytest.raises(InputError, match=message):
        manyarms.check(JOB | {"data": {"clients": 8} | data})


def test_a_file_that_changes_or_is_not_there_is_named():
    write_archives("classes")
    federation = load(folder="d", lazy=True)
    np.savez("d/3.npz", x=np.zeros((5, 3)), y=np.zeros(5, int))
    with pytest.raises(InputError, match="3 has 5 rows, but had 15"):
        next(federation.load(np.array([3])))
    Path("d/3.npz").unlink()
    with pytest.raises(InputError, match="has no .*3.npz.*on every node"):
        next(federation.load(np.array([3])))


def test_a_large_folder_is_lazy_unless_told_otherwise(monkeypatch):
    write_archives("classes")
    assert load(folder="d").source is None
    for limit in ("_LAZY_FILES", "_LAZY_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(folders, limit, 10)
            assert load(folder="d").source is not None
            assert load(folder="d", lazy=False).source is None


def write_tables():
    """Later files bring a new category and a new class, and the first two leave `late` empty."""
    rng = np.random.default_rng(0)
    frames = []
    for client in range(6):
        x = rng.normal(10 * client, 2, 20).round(2)
        late = None if client < 2 else "yes"
        kind = rng.choice(["u", "v" if client < 4 else "a"], 20)
        frames.append(pd.DataFrame({"late": late, "x": x, "kind": kind, "y": 5 - client // 2, "z": -x}))
        style = {"sep": ";", "decimal": ","} if client == 3 else {}
        frames[-1].iloc[:, :: -1 if client == 4 else 1].to_csv(f"d/{client}.csv", index=False, **style)
    return frames


@pytest.mark.parametrize("roles", [{"label": "y", "drop": "z"}, {"target": "z", "drop": "y"}])
def test_tables_share_one_encoding_fitted_on_the_training_rows(roles):
    frames = write_tables()
    federation = load(folder="d", lazy=True, unseen_clients=1, **roles)
    late, x, kind = federation.encoding["features"]
    assert (late["categories"], kind["categories"]) == (["", "yes"], ["a", "u", "v"])
    training = []
    for client, table in enumerate(frames):
        ((part, split, _),) = federation.load(np.array([client]))
        one_hot = [table.kind == name for name in "auv"]
        expected = np.column_stack(
            [table.late.isna(), table.late.notna(), (table.x - x["mean"]) / x["scale"], *one_hot]
        )
        assert_allclose(part.x, expected, atol=1e-6)
        if "label" in roles:
            assert [federation.encoding["classes"][y] for y in part.y] == table.y.tolist()
        else:
            assert_allclose(part.y, -part.x[:, 2], atol=1e-6)
        training += table.x[split.pooled.training].tolist()
    assert len(training) == 5 * 13
    assert (x["mean"], x["scale"]) == pytest.approx((np.mean(training), np.std(training)))


def test_lazy_tables_train_and_their_faults_are_named(run):
    write_tables()
    experiment = JOB | {
        "train": {"epochs": 10, "lr": 0.3},
        "data": {"folder": "d", "lazy": True, "label": "y"},
    }
    assert run(experiment)["test_accuracy"] > 0.7  # of three classes
    Path("d/6.csv").write_text("late,x,kind,y,z\nyes,tall,u,3,0\n")
    with pytest.raises(InputError, match="row 2 of 6.csv: x is 'tall'; earlier files have numbers"):
        manyarms.check(experiment)
    Path("d/6.csv").write_text("late,x,kind,y,z,more\nyes,1,u,3,0,0\n")
    with pytest.raises(InputError, match="6.csv: it has a column more"):
        manyarms.check(experiment)


@pytest.mark.slow
def test_workers_make_and_draw_for_their_own_clients(run, ray_cluster):
    experiment = FACTORY | {"clients_per_round": 200, "space": {"lr": [0.01, 0.3], "epochs": [1, 2]}}
    here, remote = (run(experiment, {"data.clients": 300, "workers": workers}) for workers in (0, 2))
    assert figures(remote) == pytest.approx(figures(here), rel=1e-3)
    assert rows_of(remote)[0]["probabilities"]["lr"] == pytest.approx(rows_of(here)[0]["probabilities"]["lr"])


@pytest.mark.parametrize(
    ("usual", "last", "suffix", "classes"),
    [
        (["1.0", "2.0"], ["1.0", "2.5"], "csv", ["1.0", "2.0", "2.5"]),
        (["NA", "NA"], ["EU", "NA"], "csv", ["EU", "NA"]),
        (["2.0", "10.0"], ["2", "3"], "csv", [2, 3, 10]),
        ([1, 2], [1.0, 2.5], "parquet", ["1.0", "2.0", "2.5"]),
    ],
)
def test_a_label_means_the_same_whichever_clients_are_read_with_it(usual, last, suffix, classes):
    held = [usual] * 4 + [last]
    for client, labels in enumerate(held):
        frame = pd.DataFrame({"x": range(20), "y": labels * 10})
        getattr(frame, f"to_{suffix}")(f"d/{client}.{suffix}", index=False)
    in_memory, on_disk = (load(folder="d", label="y", lazy=flag) for flag in (False, True))
    assert on_disk.encoding["classes"] == in_memory.encoding["classes"] == classes
    alone = [on_disk.source.load([client])[0].y for client in range(5)]
    assert np.concatenate(alone).tolist() == np.asarray(in_memory.rows.y).tolist()


def test_a_gap_among_numbered_classes_is_named_by_its_row():
    for client, labels in enumerate([["1", "2"], ["1", "2"], ["1", "NA"]]):
        pd.DataFrame({"x": range(20), "y": labels * 10}).to_csv(f"d/{client}.csv", index=False)
    with pytest.raises(InputError, match="row 3 of 2.csv: y is 'NA'; every row needs one"):
        load(folder="d", label="y", lazy=True)


def test_tables_are_split_alike_whether_or_not_they_are_in_memory(run):
    rng = np.random.default_rng(0)
    for client in range(60):
        x = rng.normal(size=2 if client else 30).round(3)
        pd.DataFrame({"x": x, "y": (x > 0) * 1}).to_csv(f"d/{client}.csv", index=False)
    experiment = JOB | {"data": {"folder": "d", "label": "y"}}
    in_memory, on_disk = (run(experiment, {"data.lazy": flag}) for flag in (False, True))
    assert figures(on_disk) == pytest.approx(figures(in_memory), rel=1e-5)
    counts = load(folder="d", label="y", lazy=True).roster.counts
    assert counts[1:, 2].sum() == pytest.approx(0.2 * 2 * 59, abs=2)  # clients of two rows are tested too


def test_true_among_other_words_is_one_category_whichever_clients_are_read_with_it():
    for client in range(4):
        answers = ["true", "false" if client else "maybe"] * 10
        pd.DataFrame({"answer": answers, "y": [0, 1] * 10}).to_csv(f"d/{client}.csv", index=False)
    federation = load(folder="d", label="y", lazy=True)
    assert federation.encoding["features"][0]["categories"] == ["false", "maybe", "true"]
    assert federation.source.load([3])[0].x[:2].tolist() == [[0, 0, 1], [1, 0, 0]]
