import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from psycopg.conninfo import conninfo_to_dict

import manyarms
from manyarms import DiscreteBandit, InputError, LiveBandit
from manyarms.bandits.evaluate.job import EvaluateJob
from manyarms.bandits.live.units import find_unit
from tests.platform.bandits.evaluate.support import assert_same, clicks, evaluate, experiment, finished, value
from tests.support import crash

ALWAYS_B = {"kind": "constant", "arm": "b"}


def clicks_only(monkeypatch, window):
    """A decision a second for 1,000 seconds, of which every fifth gets a click. Nothing else is reported."""
    clock = SimpleNamespace(now=0, time=lambda: clock.now)
    monkeypatch.setattr("time.time", clock.time)
    with LiveBandit("store", DiscreteBandit([*"ab"], {}, kind="random", seed=0), window=window) as live:
        for clock.now in range(1000):
            decision = live.decide({})
            if clock.now % 5 == 4:
                live.reward(decision.id, 1)


def test_clicks_that_came_before_the_defaults_are_neither_learnt_nor_scored(monkeypatch):
    clicks_only(monkeypatch, window=400)
    job = finished({"kind": "ucb"}, "store")
    for result, rows in ((evaluate(ALWAYS_B, "store"), 600), (job.result(), 180)):
        assert (result["rows"], result["logging_policy"]["value"]) == (rows, pytest.approx(0.2))
        assert result["supported"]
    assert job.artifacts()["policy.safetensors"].regression.counts.sum() == 600


def test_a_store_that_holds_only_clicks_so_far_gives_no_verdict(monkeypatch):
    clicks_only(monkeypatch, window=3600)
    result = evaluate(ALWAYS_B, "store")
    assert not result["supported"]
    assert result["warnings"][0].startswith("Some of the earliest decisions have no reward yet")
    assert math.isnan(result["gain"]["low"])
    assert "no reward yet" in EvaluateJob.reporter.winner_summary(result)["Warning 1"]
    with pytest.raises(InputError, match=r"land is not in data\.context"):
        evaluate({"kind": "ucb"}, "store", categorical=["land"])


def test_with_an_endless_window_only_the_rows_before_the_first_gap_count(store):
    with LiveBandit(store, DiscreteBandit([*"ab"], {}, kind="random", seed=0), window=math.inf) as live:
        decisions = [live.decide({}) for _ in range(400)]
        for number, decision in enumerate(decisions):
            if number != 150:
                live.reward(decision.id, float(decision.arm == "b"))
        early = manyarms.evaluate(store, ALWAYS_B)
        live.reward(decisions[150].id, 0)
        assert (early["rows"], manyarms.evaluate(store, ALWAYS_B)["rows"]) == (150, 400)
    assert f"249 row(s) after the first of them, decision {decisions[150].id}," in early["warnings"][0]


def test_a_named_bandit_is_read_by_address_and_the_password_is_kept_nowhere(postgres, monkeypatch, capfd):
    password = conninfo_to_dict(postgres)["password"]
    with LiveBandit(postgres, DiscreteBandit([*"ab"], {}, kind="random", seed=0), name="home") as live:
        for _ in range(200):
            decision = live.decide({})
            live.reward(decision.id, float(decision.arm == "b"))
    plan = experiment(ALWAYS_B, postgres, bandit="home")
    result = manyarms.run(plan, out="run")
    assert (result["verdict"], result["rows"]) == ("better", 200)
    said = [manyarms.check(plan)]
    for wrong, message in (
        (experiment(ALWAYS_B, postgres), r"data\.bandit: .* Its bandits are \['home'\]"),
        (experiment(ALWAYS_B, [postgres]), "without a list"),
        (experiment(ALWAYS_B, postgres, format="table"), "always a store"),
        (experiment(ALWAYS_B, postgres.replace(":", "+psycopg:", 1)), "holds a secret"),
        (experiment(ALWAYS_B, {"grid_search": [postgres]}), "manyarms copy"),
        (plan | {"seed": {"grid_search": [1, 2]}}, "manyarms copy"),
    ):
        with pytest.raises(InputError, match=message) as refusal:
            manyarms.run(wrong, out="refused")
        said.append(refusal.value)
    killed = crash(plan, "killed")
    monkeypatch.setenv("PGPASSWORD", password)
    assert_same(manyarms.resume(killed, progress=False), result)
    files = [file.read_bytes() for file in Path().rglob("*") if file.is_file()]
    assert password not in str([said, files, capfd.readouterr()])


def test_a_grid_on_an_open_store_is_refused_before_it_starts():
    with LiveBandit("store", DiscreteBandit(2, {})) as live:
        live.reward(live.decide({}).id, 1)
        with pytest.raises(InputError, match=r"data\.log: store is open"):
            manyarms.run(experiment({"kind": {"grid_search": ["ucb", "greedy"]}}, "store"), out="out")


def test_rare_clicks_are_as_rare_when_they_are_the_only_rows_without_a_cost():
    clicks().assign(reward=lambda log: (log.index % 400 == 0) - 1).to_csv("log.csv")
    assert "Rewards are too rare" in evaluate()["warnings"][0]


def test_clipping_cannot_turn_a_worse_target_into_a_better_one():
    """Arm b is mostly shown to keen visitors, and is a little worse than a for everyone."""
    rng = np.random.default_rng(0)
    keen = rng.random(4000) < 0.5
    chance = np.where(keen, 0.9, 0.1)
    b = rng.random(4000) < chance
    log = {
        "arm": np.where(b, "b", "a"),
        "reward": keen - 0.2 * b,
        "propensity": np.where(b, chance, 1 - chance),
    }
    pd.DataFrame(log).to_csv("log.csv")
    clipped = evaluate(ALWAYS_B, settings={"clip": 2})
    assert clipped["gain"]["low"] > 0
    assert (evaluate(ALWAYS_B)["verdict"], clipped["verdict"]) == ("worse", "undecided")


def regions():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"region": rng.choice(["NA", "EU"], 200), "arm": rng.integers(2, size=200)})
    log = log.assign(reward=1 * (log.arm == (log.region == "NA")), propensity=0.5)
    log.assign(abroad=log.region.map({"NA": "true", "EU": "false"})).to_csv("log.csv")
    log.to_parquet("parquet")
    return log


@pytest.mark.parametrize("file", ["log.csv", "parquet"])
def test_a_saved_bandits_category_is_not_taken_for_a_gap(file):
    taught = regions()[:40]
    bandit = DiscreteBandit(2, {"region": ["NA", "EU"]}, kind="greedy")
    bandit.learn(taught, taught.arm, taught.reward - 2 * (taught.arm == 1) * (taught.region == "EU"))
    manyarms.save(bandit, "saved")
    assert value(evaluate({"saved": "saved"}, file), "snips") == pytest.approx(1)


@pytest.mark.parametrize(
    ("file", "field", "values"), [("log.csv", "abroad", [False, True]), ("parquet", "region", ["EU", "NA"])]
)
def test_a_fitted_policy_knows_the_values_that_an_application_gives(file, field, values):
    regions()
    policy = finished({"kind": "greedy"}, file, context=[field]).artifacts()["policy.safetensors"]
    means = policy.regression(policy.encoding.encode([{field: value} for value in values]))
    assert means.numpy() == pytest.approx(np.eye(2), abs=0.05)


@pytest.mark.parametrize(
    ("columns", "unit"),
    [
        (["account_id", "item_uid"], None),
        (["customer_id", "userId"], "userId"),
        (["uid", "visitor.id"], "uid"),
    ],
)
def test_an_evaluation_takes_the_same_field_for_the_user_as_a_live_bandit(columns, unit):
    log = clicks(200).assign(**dict.fromkeys(columns, range(200)))
    assert manyarms.evaluate(log, {"kind": "uniform"}).get("unit") == unit
    assert find_unit(None, dict.fromkeys(columns, 7), "salt")[1] == unit


@pytest.mark.parametrize("twin", ["B", "b.", "ｂ"])
def test_arms_that_look_alike_get_a_warning(twin):
    log = clicks(200).replace({"c": twin})
    assert "though they look alike" in manyarms.evaluate(log, ALWAYS_B)["warnings"][-1]


def test_long_numeric_user_ids_count_as_different_users():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"arm": rng.integers(2, size=600), "reward": rng.random(600)})
    short, long = (
        manyarms.evaluate(log.assign(user_id=first + log.index // 3), {"kind": "uniform"}, propensity=0.5)
        for first in (1, 2**62)
    )
    assert long["estimates"]["ips"] == pytest.approx(short["estimates"]["ips"], abs=1e-3)
