"""A private run's noise has no seed, so these tests allow a chance of about one in a million to fail."""

import json
import math
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import ray
import torch
from opacus.accountants import PRVAccountant
from scipy import stats
from torch import nn

import manyarms
from manyarms import InputError
from manyarms.federated.export import traceable_model
from manyarms_models.federated.privacy import PrivateAggregator
from tests.support import FEDEX, before_each_step, crash

PLANTED = 300
CELL = ["client", "column", "value", "weight"]
BUDGET = {"epsilon": 1, "delta": 1e-5}
PRIVATE = {key: value for key, value in FEDEX.items() if key != "space"} | {"privacy": BUDGET, "rounds": 3}


def audited_epsilon(**keys):
    """Plant clients that each push one weight as hard as they can, and try to tell which weights have one."""
    model = nn.Linear(2 * PLANTED, 1, bias=False)
    nn.init.zeros_(model.weight)
    clients = [(row.repeat(10, 1), torch.full((10,), 1e3)) for row in torch.eye(2 * PLANTED)[:PLANTED]]
    run = manyarms.federate(model, clients, rounds=3, privacy=BUDGET, progress=False, **keys)
    present, absent = run.model.weight.detach().view(2, PLANTED)
    threshold = (present.mean() + absent.mean()) / 2
    hits, alarms = int((present > threshold).sum()), int((absent > threshold).sum())
    least_hit_rate = stats.binomtest(hits, PLANTED).proportion_ci(1 - 1e-6).low
    most_alarm_rate = stats.binomtest(alarms, PLANTED).proportion_ci(1 - 1e-6).high
    return math.log(max(least_hit_rate - BUDGET["delta"], 1e-9) / most_alarm_rate)


@pytest.mark.parametrize("keys", [{}, {"train": {"lr": 0.1}}], ids=["auto", "fedex"])
def test_a_planted_client_cannot_be_found_unless_the_noise_is_too_low(keys):
    assert audited_epsilon(**keys) < BUDGET["epsilon"]
    with mock.patch("manyarms.federated.privacy.noise_multiplier", return_value=(0.1, 1.0)):
        assert audited_epsilon(**keys) > BUDGET["epsilon"]


@pytest.mark.filterwarnings("ignore:There are too few clients")
@pytest.mark.parametrize("is_table", [False, True])
def test_another_accountant_confirms_the_budget_for_every_sample_that_was_drawn(run, is_table):
    data = survey(12) if is_table else PRIVATE["data"]
    with mock.patch.object(
        PrivateAggregator, "sample", autospec=True, side_effect=PrivateAggregator.sample
    ) as sample:
        privacy = run(PRIVATE | {"data": data})["privacy"]
    assert sample.call_count == (11 if is_table else 5)
    aggregator = sample.call_args.args[0]
    # A client adds a clipped update and three votes from -1 to 1, and their precisions add up.
    noise = (privacy["noise_multiplier"] ** -2 + 3 * (4 * aggregator.vote_error) ** -2) ** -0.5
    accountant = PRVAccountant()
    accountant.history = [(noise, 4 / 12, sample.call_count)]
    assert 0.7 < accountant.get_epsilon(1e-5) <= privacy["epsilon"] <= 1


def test_the_seed_does_not_give_the_noise_and_exact_figures_are_marked(run, tmp_path):
    first, second = run(PRIVATE), run(PRIVATE)
    assert first["test_loss"] != second["test_loss"]
    assert {"test_accuracy", "best_model", "client_spread"} <= set(first["privacy"]["not_covered"])
    assert first["privacy"]["covered"] == ["model.safetensors", "encoding.json", "policy.safetensors"]
    assert not (tmp_path / "run-0/best_model.safetensors").exists()
    policy = manyarms.load("run-0/policy.safetensors")
    assert all(map(math.isnan, policy.fedex.traces["global"]))


def test_batch_norms_statistics_stay_with_the_clients():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    clients = [(x + 100, x[:, 0]) for x in torch.randn(8, 20, 2)]
    run = manyarms.federate(model, clients, rounds=2, privacy=BUDGET, progress=False)
    assert run.model[0].running_mean.tolist() == [0, 0]


@pytest.mark.parametrize(
    "overrides",
    [
        {"space": {"epochs": [1, 2]}},
        {"aggregate": "median"},
        {"evaluation.patience": 2},
        {"availability.deadline": 2},
    ],
    ids=str,
)
def test_what_would_learn_from_exact_figures_is_refused(overrides):
    with pytest.raises(InputError, match="cannot go with privacy"):
        manyarms.check(PRIVATE, overrides=overrides)


def test_the_clipping_norm_finds_the_80th_percentile():
    aggregator = PrivateAggregator(noise=0.1, clients=1000, sampling_rate=1)
    norms = np.linspace(0, 50, 1000)
    for _ in range(200):
        aggregator.round(np.zeros(1), norms, np.zeros((1000, 2)))
    assert aggregator.clip == pytest.approx(40, rel=0.02)


class Recording(nn.Linear):
    """It starts its bias from the first batch, as ActNorm does, and keeps rows in a large queue."""

    def __init__(self):
        super().__init__(2, 1)
        self.register_buffer("is_set", torch.tensor(False))
        self.register_buffer("queue", torch.zeros(40_000, 2))

    def forward(self, x):
        if not self.is_set:
            self.bias.data.fill_(x.max())
            self.is_set.fill_(True)
        self.queue[: len(x)] = x
        return super().forward(x)


def test_what_a_forward_pass_records_of_a_client_is_not_released():
    clients = [(x, x[:, 0]) for x in torch.randn(200, 10, 2)]
    clients[0][0].fill_(1e6)
    run = manyarms.federate(
        Recording(), clients, rounds=1, privacy=BUDGET, train={"lr": 0.01}, progress=False
    )
    assert not run.model.queue.any()
    assert run.model.bias.abs() < 1e3


def test_a_delta_that_could_expose_a_client_is_warned_of():
    with pytest.warns(UserWarning, match="whole client"):
        manyarms.check(PRIVATE, overrides={"privacy.delta": 0.1})


def survey(clients, **roles):
    """Write a table in which one client has a wild value, and a category that nobody else has."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"who": np.arange(clients).repeat(8)})
    table["year"] = rng.normal(2000, 10, len(table)).round(1)
    table["dose"] = np.where(rng.random(len(table)) < 0.1, np.nan, rng.normal(0, 1e-3, len(table)))
    table["city"] = rng.choice(["Oslo", "Rome"], len(table))
    table["y"] = ((table["year"] > 2000) ^ (table["city"] == "Rome")) * 100 + 5000
    table.loc[table["who"] == 3, ["year", "city"]] = [1e12, "Secret"]
    table.to_csv("t.csv", index=False)
    return {"table": "t.csv", "client": "who"} | (roles or {"label": "y"})


TABLE = {"job": "fedex", "workers": 0, "privacy": {"epsilon": 3, "delta": 1e-6}, "rounds": 20}


def test_a_tables_encoding_shows_the_crowd_and_nothing_of_one_client(run):
    result = run(TABLE | {"data": survey(2000), "evaluation": {"every": 20}})
    assert "encoding.json" in result["privacy"]["covered"]
    year, dose, city = json.loads(Path("run-0/encoding.json").read_text())["features"]
    assert year["mean"] == pytest.approx(2000, abs=10)
    assert 5 < year["scale"] < 50
    assert 5e-4 < dose["scale"] < 3e-3
    assert city["categories"] == ["Oslo", "Rome"]
    assert result["test_accuracy"] > 0.8
    exported = traceable_model(Path("run-0"))
    assert exported.metadata["features"] == ["year", "dose", "city=Oslo", "city=Rome"]
    far, further = exported.module(torch.tensor([[3e3, math.nan, 1, 0], [1e12, math.nan, 1, 0]]))
    torch.testing.assert_close(far, further)


def test_a_noisy_encoding_is_drawn_once_for_a_run_and_never_from_the_seed(run):
    experiment = TABLE | {"data": survey(2000, target="y"), "rounds": 6, "train": {"lr": 0.1}}
    folder = crash(experiment, "a")
    with mock.patch.object(PrivateAggregator, "histograms", side_effect=AssertionError):
        manyarms.resume(folder, progress=False)
    run(experiment, {"rounds": 1})
    first, second = (json.loads(Path(name, "encoding.json").read_text()) for name in (folder, "run-0"))
    assert first["target"] != second["target"]
    assert first["target"]["mean"] == pytest.approx(5050, abs=100)


def test_a_target_that_is_nearly_always_the_same_keeps_a_usable_scale(run):
    data = survey(2000, target="y")
    table = pd.read_csv("t.csv")
    table.assign(y=np.where(table.index % 50, 5, table.index % 4 + 1)).to_csv("t.csv", index=False)
    run(TABLE | {"data": data, "rounds": 1, "train": {"lr": 0.1}})
    assert 0.1 < json.loads(Path("run-0/encoding.json").read_text())["target"]["scale"] < 20


def test_with_few_clients_the_encoding_learns_nothing_and_says_so(run):
    table = pd.read_csv(survey(12)["table"])
    Path("d").mkdir()
    for who, rows in table.groupby("who"):
        rows.drop(columns="who").to_csv(f"d/{who}.csv", index=False)
    experiment = TABLE | {"data": {"folder": "d", "label": "y", "lazy": True}, "rounds": 1}
    with pytest.warns(UserWarning, match="too few clients to learn .* year, dose, city"):
        run(experiment)
    year, _, city = json.loads(Path("run-0/encoding.json").read_text())["features"]
    assert (year["mean"], year["missing"], year["scale"], city["categories"]) == (0, 0, 1, [])
    with pytest.raises(InputError, match="no category is common enough"):
        run(experiment, {"data.drop": ["year", "dose"]})


def test_one_client_moves_a_histogram_by_no_more_than_the_noise_allows_for():
    aggregator = PrivateAggregator(noise=1e-9, clients=11, sampling_rate=1)
    crowd = pd.DataFrame([(c, 0, v, 1.0) for c in range(10) for v in "ab"], columns=CELL)
    loud = pd.DataFrame([(10, 0, "a", 300.0), (10, 0, "b", 400.0), (10, 1, "own", 0.001)] * 2, columns=CELL)
    (without,) = aggregator.histograms(crowd, np.arange(10), 1, 1e-9).values()
    (with_it,) = aggregator.histograms(pd.concat([crowd, loud]), np.arange(11), 1, 1e-9).values()
    assert (with_it - without).tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.filterwarnings("ignore:There are too few clients")
@pytest.mark.parametrize("keys", [{}, {"train.lr": 0.1}], ids=["auto", "fedex"])
def test_a_sample_may_be_empty(run, keys):
    with mock.patch.object(PrivateAggregator, "sample", return_value=np.arange(0)):
        assert run(PRIVATE | {"data": survey(12, target="y")}, keys)["updates"] == 0


@pytest.mark.slow
def test_workers_get_the_noisy_encoding_and_keep_it_when_one_is_lost(run, ray_cluster):
    encodings = []

    def kill(running, taken):
        encodings.append(running.job.get_state()["encoding"])
        if taken == 2:
            ray.kill(running.job._pool._pool._actors[0])

    with before_each_step(kill):
        result = run(TABLE | {"data": survey(2000), "workers": 2, "rounds": 4, "train": {"lr": 0.1}})
    assert result["timing"]["recoveries"] == 1
    assert encodings == [json.loads(Path("run-0/encoding.json").read_text())] * 4
    assert result["federated_weights"] == (4 + 1) * 64 + (64 + 1) * 2  # the exact encoding has 5 features
