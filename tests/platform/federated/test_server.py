from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn.functional import cross_entropy

import manyarms
from manyarms.federated.data import load_federation
from manyarms.federated.settings import FederationData
from manyarms.federated.user_code import UserCode
from manyarms_models.federated.aggregation import ServerOptimizer
from tests.support import FEDEX, crash, reproducible, rows_of

EVERYTHING = FEDEX | {
    "fedex": {"psn": True, "gamma": 0.5},
    "server": {"lr": 0.9, "momentum": 0.5, "decay": 0.9, "noise": 0.01},
    "evaluation": {"every": 2, "finetune": True, "patience": 5},
    "availability": {"drop_out": 0.2, "deadline": 1.5},
    "data": FEDEX["data"] | {"unseen_clients": 2},
}
SCALED = """
import numpy as np

def clients():
    '''Larger inputs need a shorter step. Each client has a slope of its own.'''
    xs = [np.random.normal(size=(1000, 2)) * (1.6 if client % 2 else 1) for client in range(8)]
    return [(x, x[:, 0] / x.std() * (-1) ** (client // 2)) for client, x in enumerate(xs)]
"""


def test_the_server_is_torchs_sgd_on_the_mean_change_and_averages_buffers():
    rng = np.random.default_rng(0)
    server = ServerOptimizer(np.zeros(4), 3, lr=2, momentum=0.9, decay=0.5, decay_every=2)
    weights = torch.zeros(3, dtype=torch.float64)
    optimiser = torch.optim.SGD([weights], lr=2, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 2, 0.5)
    updates = rng.normal(size=(5, 4))
    for round_index, update in enumerate(updates):
        server.step(update, round_index)
        weights.grad = torch.tensor(-update[:3])
        optimiser.step()
        schedule.step()
    assert_allclose(server.weights, [*weights, updates[:, 3].sum()])


@pytest.mark.parametrize("name", ["adam", "yogi", "adagrad"])
def test_the_adaptive_servers_are_reddis_algorithm_2(name):
    def new():
        return ServerOptimizer(np.zeros(2), 1, optimizer=name, lr=0.3, beta1=0.7, tau=0.01)

    state = new().get_state()
    x = m = 0
    v = 0.01**2
    deltas = [0.5, -0.02, 0.001, 2.0]
    for round_index, delta in enumerate(deltas):
        server = new()
        server.set_state(state)  # its state carries all that it needs
        server.step(np.array([delta, delta]), round_index)
        state = server.get_state()
        m = 0.7 * m + 0.3 * delta
        v = {
            "adagrad": v + delta**2,
            "yogi": v - 0.01 * delta**2 * np.sign(v - delta**2),
            "adam": 0.99 * v + 0.01 * delta**2,
        }[name]
        x += 0.3 * m / (v**0.5 + 0.01)
    assert_allclose(state["weights"], [x, sum(deltas)])


@pytest.mark.parametrize("server", ["sgd", "adam", "yogi", "adagrad"])
def test_each_optimiser_learns_at_its_default_rate(run, server):
    plain = {key: value for key, value in FEDEX.items() if key != "space"}
    overrides = {"rounds": 30, "train": {"optimizer": "adam", "clip": 1.0}, "server.optimizer": server}
    assert run(plain, overrides)["test_accuracy"] > 0.75


def test_the_schedule_scales_the_rate_that_the_policy_chose(run):
    once = FEDEX | {"rounds": 1}
    warming = run(once, {"space": {"lr": [0.4]}, "train.schedule": {"warmup": 3}})
    assert warming["test_loss"] == run(once, {"space": {"lr": [0.1]}})["test_loss"]


def test_noise_reaches_the_trainable_weights_that_clients_receive(run):
    for deviation in (0, 0.5):  # clients that do not train send back what they received
        run(FEDEX, {"space": {"lr": [0]}, "rounds": 1, "server.noise": deviation})
    quiet, noisy = (torch.load(f"run-{n}/model.safetensors")["0.weight"] for n in (0, 1))
    assert (noisy - quiet).std() == pytest.approx(0.5, rel=0.1)


def test_patience_stops_the_run_and_plain_torch_loads_the_best_model(run):
    result = run(FEDEX, {"rounds": 200, "space": {"lr": [1]}, "evaluation": {"every": 2, "patience": 2}})
    losses = {row["round"]: row["validation_loss"] for row in rows_of(result) if "validation_loss" in row}
    best = min(losses, key=losses.get)
    assert list(losses) == list(range(2, best + 5, 2))
    assert (result["stopped_early"], result["rounds"], result["best_model"]["round"]) == (
        True,
        best + 4,
        best,
    )

    model = torch.nn.Sequential(
        torch.nn.Linear(64, 16), torch.nn.ReLU(), torch.nn.Dropout(0), torch.nn.Linear(16, 10)
    )
    model.load_state_dict(torch.load("run-0/best_model.safetensors"))
    data = load_federation(FederationData(**FEDEX["data"]), 0, UserCode(Path.cwd()))
    for name, rows in data.split.held_out.items():
        loss = cross_entropy(model(torch.tensor(data.rows.x[rows])), torch.tensor(data.rows.y[rows]))
        assert result["best_model"][f"{name}_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_fine_tuning_helps_skewed_clients_and_changes_no_training(run):
    skewed = FEDEX | {"data": EVERYTHING["data"] | {"dirichlet": 0.1}, "space": {"lr": [0.3, 0.2]}}
    plain = run(skewed)
    tuned = run(skewed, {"evaluation": {"finetune": True, "every": 4}})
    assert (tuned["test_loss"], tuned["unseen_loss"]) == (plain["test_loss"], plain["unseen_loss"])
    assert all(tuned[f"finetuned_{name}_loss"] < 0.7 * tuned[f"{name}_loss"] for name in ("test", "unseen"))


def test_a_client_whose_fine_tuning_diverges_keeps_the_global_model(run):
    result = run(
        FEDEX, {"space": {"lr": [1e30]}, "train.epochs": 3, "rounds": 1, "evaluation.finetune": True}
    )
    assert result["finetuned_diverged"] == 12
    assert result["finetuned_test_loss"] == pytest.approx(result["test_loss"])


def test_unseen_clients_have_no_effect_on_training(run):
    def with_targets(spoilt):
        lines = [f"{n % 5},{n},{1e6 if str(n % 5) in spoilt else n}\n" for n in range(200)]
        Path("t.csv").write_text("site,x,y\n" + "".join(lines))
        data = {"table": "t.csv", "target": "y", "client": "site", "unseen_clients": 1}
        return run(FEDEX | {"data": data, "space": {"lr": [0.01, 0.1]}})

    clean = with_targets([])
    spoilt = with_targets(clean["unseen_clients"])
    assert (spoilt["test_loss"], spoilt["entropy"]) == (clean["test_loss"], clean["entropy"])
    assert spoilt["unseen_rmse"] > 1e5 > clean["unseen_rmse"]


def test_the_round_goes_on_with_those_who_answer(run):
    result = run(FEDEX, {"rounds": 50, "availability": {"drop_out": 0.6, "deadline": 1.0}})
    rows = rows_of(result)
    assert {row["updates"] + row["drop_outs"] + row["stragglers"] for row in rows} == {4}
    assert (result["drop_outs"], result["stragglers"]) == pytest.approx((120, 40), abs=20)
    silent = [n for n, row in enumerate(rows) if n and not row["updates"]]
    assert silent
    assert all(rows[n]["test_loss"] == rows[n - 1]["test_loss"] for n in silent)
    assert result["test_loss"] < rows[0]["test_loss"]


def test_silent_rounds_cost_no_patience_and_blank_no_figure(run):
    result = run(FEDEX, {"rounds": 12, "availability.drop_out": 0.9, "evaluation.patience": 3})
    assert sum("refine_loss" not in row for row in rows_of(result)) > 5
    assert (result["rounds"], result["refine_loss"] > 0) == (12, True)


def test_pfedex_beats_the_shared_policy_on_unlike_clients(run):
    Path("scaled.py").write_text(SCALED)
    experiment = FEDEX | {
        "data": {"factory": "scaled:clients"},
        "model": {"kind": "linear"},
        "space": {"lr": [0.2, 0.5]},
        "train": {"steps": 1, "batch_size": 1000},
        "server": {"lr": 0},
        "rounds": 150,
        "clients_per_round": 8,
        "evaluation": {"every": 150, "finetune": True},
    }
    shared = run(experiment)
    personal = run(experiment, {"fedex": {"psn": True}})
    assert personal["finetuned_test_loss"] < 0.6 * shared["finetuned_test_loss"]
    assert (
        sum(personal["client_configs"][f"client_{n + 1}"] == {"lr": [0.5, 0.2][n % 2]} for n in range(8)) >= 6
    )
    assert personal["client_mean_rmse"] == pytest.approx(1, abs=0.2)


def test_all_of_it_resumes_exactly(run):
    resumed = manyarms.resume(crash(EVERYTHING, "out", checkpoint_after=3, crash_after=5), progress=False)
    assert reproducible(resumed) == reproducible(run(EVERYTHING))
    for name in ("policy", "model", "best_model"):
        assert Path(f"out/{name}.safetensors").read_bytes() == Path(f"run-0/{name}.safetensors").read_bytes()
    assert manyarms.load("out/policy.safetensors").rounds == 6
