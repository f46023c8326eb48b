import statistics
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import manyarms
from manyarms import InputError
from manyarms.core.source import Source
from manyarms.core.threads import limited_threads
from manyarms.federated.clients import Capacity, require_room
from manyarms.federated.data import load_federation
from manyarms.federated.job import FedExJob
from manyarms.federated.settings import FederationData, FedExSettings
from manyarms.federated.user_code import UserCode
from tests.support import FEDEX, FIXTURES, ROOT, needs_cuda, outside_data, rows_of

MODELS = """
from torch import nn

def normalised(features, outputs, width=8):
    hidden = nn.Linear(features, width), nn.BatchNorm1d(width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))

def no_arguments():
    return nn.LazyLinear(10)

def with_defaults(width=5, depth=1, *, outputs):
    assert (width, depth) == (5, 1)
    return nn.Linear(64, outputs)

def other_names(inputs, classes):
    return nn.Linear(inputs, classes)

def masked(features, outputs):
    model = nn.Linear(features, outputs)
    model.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(3))
    return model

def wrong_width():
    return nn.Linear(3, 10)

def too_narrow(features, outputs):
    return nn.Linear(features, 3)
"""


@pytest.fixture(autouse=True)
def _models(_in_a_scratch_folder):
    Path("nets.py").write_text(MODELS)


def write_sites(sizes):
    rng = np.random.default_rng(0)
    lines = [
        f"site{n},{x},{1000 + 50 * x + rng.normal()}\n"
        for n, size in enumerate(sizes)
        for x in rng.normal(size=size)
    ]
    Path("t.csv").write_text("site,x,y\n" + "".join(lines))
    return {"table": "t.csv", "target": "y", "client": "site"}


def test_the_defaults_reach_093_and_never_fall_under_085():
    def accuracy(seed):
        source = Source.of(ROOT / "experiments/fedex.yaml").overridden({"seed": seed, "workers": 0})
        job = FedExJob(source.settings(FedExSettings))
        job.start(None)
        while not job.finished:
            job.step()
        return job.result()["test_accuracy"]

    with limited_threads(1):
        accuracies = [accuracy(seed) for seed in range(10)]
    assert statistics.mean(accuracies) >= 0.93
    assert min(accuracies) >= 0.85


def test_the_guard_saves_the_average_and_can_be_turned_off(run):
    wild = {
        "space": {"lr": [0.1, 0.2, 0.3, 0.4, 0.5, 300]},
        "rounds": 8,
        "clients_per_round": 10,
        "model.hidden": [32],
    }
    guarded = run(FEDEX, wild)
    unguarded = run(FEDEX, wild | {"norm_guard": False})
    assert guarded["dropped_updates"] > 0 == unguarded["dropped_updates"]
    assert guarded["test_accuracy"] > 0.7 > 0.4 > unguarded["test_accuracy"]


def test_the_guard_lets_a_large_honest_client_through(run):
    rng = np.random.default_rng(0)
    sites = [0] * 3000 + list(range(1, 10)) * 20
    x = rng.normal(size=(len(sites), 20))
    table = (
        pd.DataFrame(x).add_prefix("x").assign(site=sites, y=(x @ rng.normal(size=(20, 5))).argmax(axis=1))
    )
    table.to_csv("t.csv", index=False)
    lopsided = {"data": {"table": "t.csv", "label": "y", "client": "site"}, "clients_per_round": 10}
    assert run(FEDEX | lopsided | {"space": {"lr": [0.03]}})["test_accuracy"] > 0.85


def test_clients_that_overflow_are_counted_and_left_out_even_without_the_guard(run):
    result = run(FEDEX, {"space": {"lr": [0.1, 1e30]}, "norm_guard": False, "rounds": 10})
    assert result["diverged_updates"] == sum(row["diverged"] for row in rows_of(result)) > 0
    assert result["best_config"] == {"lr": 0.1}
    assert result["test_loss"] < 2.3


def test_regression_by_client_column_with_clients_too_small_to_validate(run):
    data = write_sites([60, 60, 60, 2, 1])
    result = run(
        FEDEX,
        {"data": data, "model": {"kind": "linear"}, "space": {"lr": [0.1, 0.2]}, "clients_per_round": 5},
    )
    assert (result["clients"], result["clients_without_validation"], result["test_accuracy"]) == (5, 2, None)
    assert {row["unvalidated"] for row in rows_of(result)} == {2}
    assert 0.5 < result["test_rmse"] < 2  # the noise, in the target's units
    assert result["test_loss"] == pytest.approx(result["test_rmse"] ** 2)


def test_the_parkinsons_patients(run):
    table = outside_data("federated/parkinsons_updrs.csv")
    data = {"table": table, "target": "total_UPDRS", "client": "subject#", "drop": ["motor_UPDRS"]}
    result = run(FEDEX, {"data": data, "space": {"lr": [0.003, 0.01]}, "clients_per_round": 21, "rounds": 20})
    assert result["clients"] == 42
    rows = load_federation(FederationData(**data), 0, UserCode(Path.cwd()))
    assert (
        result["test_rmse"] < rows.rows.y[rows.split.pooled.test].std() * rows.target_scale
    )  # the best constant's


def test_your_own_model_trains_and_loads_in_plain_torch(run):
    model = {"factory": "nets:normalised", "options": {"width": 24}}
    before = torch.get_rng_state()
    result = run(FEDEX, {"model": model, "space": {"batch_size": [1, 7]}, "train.lr": 0.03})
    assert torch.equal(torch.get_rng_state(), before)
    assert result["test_accuracy"] > 0.3
    net = __import__("nets").normalised(64, 10, width=24)
    net.load_state_dict(torch.load("run-0/model.safetensors"))
    assert net[1].running_mean.abs().sum() > 0
    assert manyarms.load("run-0/policy.safetensors").best_config == result["best_config"]


@pytest.mark.parametrize("name", ["no_arguments", "with_defaults", "other_names", "masked"])
def test_any_factory_of_a_linear_model_trains_as_the_built_in_one(run, name):
    own, built_in = (
        run(FEDEX | {"model": model, "space": {"lr": [0.3]}})
        for model in ({"factory": f"nets:{name}"}, {"kind": "linear"})
    )
    assert own["test_loss"] == pytest.approx(built_in["test_loss"], rel=1e-5)


@pytest.mark.parametrize(("name", "factors"), [("space_flat.yaml", 1), ("space_factored.yaml", 3)])
def test_a_space_may_be_a_file(run, name, factors):
    result = run(FEDEX, {"space": FIXTURES / "fedex" / name, "rounds": 2})
    assert len(rows_of(result)[0]["probabilities"]) == factors
    assert "train.optimizer.lr" in result["best_config"]


def test_a_space_file_is_read_safely_and_checked():
    def space(text):
        Path("s.yaml").write_text(text)
        return manyarms.check(FEDEX | {"space": "s.yaml"}).settings["space"]

    assert space("lr: [1e-3, 1e-2]\n") == {"lr": [0.001, 0.01]}
    with pytest.raises(InputError, match="s.yaml, line 2: armour.lr: clients have no such"):
        space("lr: [1]\narmour.lr: [1]\n")
    with pytest.raises(InputError, match="s.yaml, line 1: the tag"):
        space("lr: !!python/tuple [1, 2]\n")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"space.momentun": [0]}, "space.momentun: .* Did you mean momentum"),
        ({"space.lr": [0.1, -1]}, "space.lr: -1 cannot be used"),
        ({"space.lr": 0.1}, "list of one or more"),
        ({"space.epochs": [1.5]}, "1.5 cannot be used"),
        ({"space": {"epochs": [1], "steps": [1]}}, "sets the same thing"),
        ({"space": {"arm0": {"lr": 1, "train.optimizer.lr": 2}}}, "sets the same thing"),
        ({"clients_per_round": 13}, "there are 12 clients"),
        ({"data.clients": 5000}, "use fewer"),
        ({"data.validation_fraction": 1e-9}, "no client has enough rows"),
        ({"model": {"kind": "linear"}}, "dropout would do nothing"),
        ({"model": {"factory": "nets:too_narrow"}}, r"must give a tensor of shape \(2, 10\)"),
        (
            {"model": {"factory": "nets:normalised", "options": {"depth": 1}}},
            "unexpected keyword argument 'depth'",
        ),
        ({"model": {"factory": "nets:wrong_width"}}, r"fails on torch.float32 inputs of shape \(2, 64\)"),
        ({"model.kind": "lstm"}, "lstm goes with a play"),
        ({"space.lr": ["0.1"]}, "'0.1' cannot be used"),
        ({"train.lr": 0.5}, "train.lr: the space always sets this"),
        ({"data.unseen_clients": 12}, "there are 12 clients"),
        ({"data.unseen_clients": 9}, "there are 3 clients that train"),
        ({"evaluation.select_by": "finetuned_validation_loss"}, "needs finetune"),
        ({"perturb": {"arms": 3}}, "give some under train"),
        ({"norm_guard": 0.5}, "1 or more"),
        ({"train.optimizer": "adam"}, "space: adam takes no momentum"),
        ({"train.beta1": 0.5}, "sgd takes no beta1"),
        ({"server": {"optimizer": "yogi", "momentum": 0.9}}, "takes beta1 in its place"),
        ({"fedex": {"ratio": True, "diff": True}}, "choose one"),
        ({"arms.ranges": {"mu": [0, 1]}}, "remove one of the two"),
        ({"arms.ranges": {"lr": {"range": [0, 1], "log": True}}}, "must lie above 0"),
        ({"arms.ranges": {"lr": {"range": [1, 0]}}}, "low under high"),
        ({"arms.ranges": {"epochs": {"range": [1, 2.5]}}}, "arms.ranges.epochs: 2.5 cannot be used"),
        ({"arms.ranges": {"rate": [1]}}, "arms.ranges.rate: clients have no such"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        manyarms.check(FEDEX, overrides=overrides)


def test_arms_cover_their_ranges_evenly_within_one_run(run):
    ranges = {"lr": {"range": [1e-4, 1], "log": True}, "epochs": {"range": [1, 4]}, "batch_size": [8, 32]}
    experiment = {key: value for key, value in FEDEX.items() if key != "space"}
    experiment |= {"arms": {"count": 8, "ranges": ranges}, "fedex": {"ratio": True}, "rounds": 20}
    result = run(experiment)
    arms = pd.DataFrame(manyarms.load("run-0/policy.safetensors").space.definition.values())
    assert sorted(np.floor(2 * np.log10(arms["lr"]))) == list(range(-8, 0))
    assert sorted(arms["epochs"]) == [1, 1, 2, 2, 3, 3, 4, 4]
    assert sorted(arms["batch_size"]) == [8] * 4 + [32] * 4
    assert result["usual_config"]["lr"] > 0.01


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.hidden": [2000, 2000]}, "clients_per_round: 4 updates of 4,148,000 weights"),
        ({"model": {"factory": "nets:normalised", "options": {"width": 50_000}}}, "4 updates of"),
        ({"train.epochs": 100_000}, "Use fewer epochs"),
    ],
)
def test_a_round_that_cannot_fit_in_memory_is_refused(monkeypatch, overrides, message):
    monkeypatch.setattr(Capacity, "here", lambda: Capacity("small", 2**26, float("inf")))
    with pytest.raises(InputError, match=message):
        manyarms.check(FEDEX, overrides=overrides)


def test_workers_on_one_machine_share_its_memory():
    require_room([Capacity("a", 600, 600), Capacity("b", 600, 600)], 20, 10, 0)
    with pytest.raises(InputError, match="more machines"):
        require_room([Capacity("a", 600, 600)] * 2, 20, 10, 0)


@needs_cuda
def test_it_trains_on_a_gpu(run):
    on_cpu, on_gpu = (run(FEDEX, {"space": {"lr": [0.3]}, "device": device}) for device in ("cpu", "cuda"))
    assert on_gpu["test_loss"] == pytest.approx(on_cpu["test_loss"], rel=0.01)
