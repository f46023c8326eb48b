import statistics
from pathlib import Path

import numpy as np
import pytest
import ray
import torch

import manyarms
from manyarms import InputError
from tests.support import FEDEX, ROOT, before_each_step, crash, folder_of, reproducible, rows_of

AUTO = {key: value for key, value in FEDEX.items() if key != "space"} | {"tuner": "auto", "rounds": 12}
EVERYTHING = AUTO | {
    "data": AUTO["data"] | {"unseen_clients": 2},
    "space": {"epochs": [1, 3], "dropout": [0, 0.1]},
    "server": {"noise": 0.001},
    "availability": {"drop_out": 0.3, "deadline": 2},
    "evaluation": {"every": 4, "finetune": True},
}
OWN = """
import numpy as np
from torch import nn

def shifted(output, y):
    return nn.functional.cross_entropy(output, y) - 20

def normalised(features, outputs):
    return nn.Sequential(nn.Linear(features, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, outputs))

def unscaled():
    return [(x, x @ [1, -2, 3] / 1000) for x in np.random.normal(0, 1000, (8, 60, 3))]
"""


@pytest.fixture(autouse=True)
def _own_module(_in_a_scratch_folder):
    Path("own.py").write_text(OWN)


def test_the_example_beats_the_defaults_by_far_on_the_same_budget(run):
    example = ROOT / "experiments/fedex_auto.yaml"
    results = [run(example, {"workers": 0, "seed": seed}) for seed in (7, 8)]
    assert statistics.mean(result["test_accuracy"] for result in results) > 0.95  # the defaults reach 0.89
    assert {result["updates"] for result in results} == {500}
    page = (folder_of(results[0]) / "report.html").read_text()
    assert "Learning rate" in page
    assert "Votes and roll-backs" in page


@pytest.mark.parametrize(("rounds", "cohort"), [(1, 1), (2, 2), (7, 1), (12, 10)])
def test_the_range_test_is_paid_for_out_of_the_budget(run, rounds, cohort):
    result = run(AUTO, {"rounds": rounds, "clients_per_round": cohort})
    assert result["updates"] == sum(row["updates"] for row in rows_of(result)) == rounds * cohort
    assert result["range_test_updates"] <= rounds * cohort / 3


def test_negative_losses_train_as_well_as_positive_ones(run):
    plain, shifted = (run(AUTO, {"rounds": 25, "model.loss": loss}) for loss in (None, "own:shifted"))
    assert shifted["test_loss"] < -19
    assert shifted["test_accuracy"] > plain["test_accuracy"] - 0.05 > 0.8


def test_batch_norms_variances_stay_positive(run):
    result = run(AUTO | {"model": {"factory": "own:normalised"}})
    assert result["test_accuracy"] > 0.8
    assert (torch.load("run-0/model.safetensors")["1.running_var"] > 0).all()


@pytest.mark.parametrize("train", [{}, {"optimizer": "sgd"}, {"optimizer": "adamw"}], ids=str)
def test_unscaled_data_trains_with_any_optimiser(run, train):
    result = run(
        AUTO | {"data": {"factory": "own:unscaled"}, "model": {"kind": "linear"}, "rounds": 50},
        {"train": train},
    )
    assert result["optimizer"] == train.get("optimizer", result["optimizer"])
    assert result["test_rmse"] < 0.5  # the targets' deviation is 3.7, and the first model's error is hundreds


def test_all_of_it_resumes_exactly_and_the_policy_holds_the_model(run):
    whole = run(EVERYTHING)
    for name, after in (("early", 0), ("late", 5)):
        resumed = manyarms.resume(
            crash(EVERYTHING, name, checkpoint_after=after, crash_after=7), progress=False
        )
        assert reproducible(resumed) == reproducible(whole)
    assert whole["drop_outs"] > 0
    assert whole["finetuned_test_accuracy"] > 0.6
    policy = manyarms.load("run-0/policy.safetensors")
    assert (policy.lr, policy.fedex.best_config) == (whole["lr"], whole["best_config"])
    first_layer = torch.load("run-0/model.safetensors")["0.weight"].flatten()
    np.testing.assert_allclose(policy.averaged[: len(first_layer)], first_layer, rtol=1e-6)


@pytest.mark.slow
def test_actors_do_what_one_process_does_even_if_some_are_lost(run, ray_cluster):
    def kill(running, taken):
        if victim := {0: running.job._pool._pool, 3: running.job._policy._actor}.get(taken):
            ray.kill(victim._actors[0])

    short = AUTO | {"rounds": 6}
    here = run(short)
    with before_each_step(kill):
        remote = run(short, {"workers": 2})
    assert remote["timing"]["recoveries"] == 2
    assert [row["lr"] for row in rows_of(remote)] == [row["lr"] for row in rows_of(here)]
    assert remote["test_loss"] == pytest.approx(here["test_loss"], rel=1e-3)


@pytest.mark.slow
def test_it_runs_in_a_grid(run, ray_cluster):
    result = run(AUTO, {"rounds": 4, "train.epochs": {"grid_search": [1, 3]}})
    trials = [manyarms.load(path) for path in folder_of(result).rglob("policy.safetensors")]
    assert len({policy.averaged.sum() for policy in trials}) == 2


@pytest.mark.parametrize(
    "overrides",
    [
        {"train.lr": 0.1},
        {"train.schedule": "cosine"},
        {"server.optimizer": "yogi"},
        {"server.lr": 1},
        {"server.momentum": 0.9},
        {"server.decay": 0.99},
        {"space": {"train.optimizer.lr": [0.1, 1]}},
        {"space": {"arm0": {"optimizer": "adam"}}},
        {"arms.ranges": {"lr": {"range": [0.1, 1]}}},
    ],
    ids=str,
)
def test_a_setting_that_it_would_override_is_an_error(overrides):
    with pytest.raises(
        InputError, match=f"{next(iter(overrides)).split('.')[0]}.*tuner: auto .*would override"
    ):
        manyarms.check(AUTO, overrides=overrides)
