"""Logs of rankings, and targets that rank items."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import manyarms
from manyarms import InputError, ItemBandit, LiveBandit, ParametricBandit, RunError
from manyarms.bandits.evaluate.job import EvaluateJob
from manyarms.bandits.evaluate.verdict import Support, findings
from manyarms.core.source import Source
from manyarms_models.estimators.off_policy import Evidence
from tests.platform.bandits.evaluate.support import UNIFORM, clicks, evaluate, experiment, finished, value
from tests.support import ROOT, crash

ITEMS = [{"id": f"i{n}", "kind": f"k{n % 2}"} for n in range(4)]
FITTED = {"kind": "items", "bits": 12}
TABLES = {"arm": "item", "position": "position", "items": "items.csv", "propensity": "1/4"}
OBD = ROOT.parent / "shared" / "data" / "logs"


def chance(taste, index, slot):
    return (0.8 if index % 2 == taste else 0.2) * [1, 0.5][slot]


BEST = 0.6  # a slot, for a ranking of the two items that suit the visitor
RANDOM = 0.375


def tables(pages=700):
    rng = np.random.default_rng(0)
    rows = [
        (f"t{taste}", f"i{index}", slot + 1, int(rng.random() < chance(taste, index, slot)))
        for taste in rng.integers(2, size=pages)
        for slot, index in enumerate(rng.permutation(4)[:2])
    ]
    log = pd.DataFrame(rows, columns=["taste", "item", "position", "reward"])
    log.to_csv("log.csv", index=False)
    pd.DataFrame(ITEMS).to_csv("items.csv", index=False)
    return log


def store(slots, epsilon=1.0, rankings=700):
    rng = np.random.default_rng(0)
    with LiveBandit("store", ItemBandit(epsilon=epsilon, bits=12, seed=0)) as live:
        for taste in rng.integers(2, size=rankings):
            ranking = live.rank({"user": {"taste": f"t{taste}"}}, ITEMS, slots=slots)
            chances = [chance(taste, int(id[1]), slot) for slot, id in enumerate(ranking.items)]
            live.reward(ranking.id, dict(enumerate(rng.random(2) < chances)))
        live.rank({}, ITEMS, defer=True)


def covers(result, truth):
    return all(
        result["estimates"][name]["low"] < truth < result["estimates"][name]["high"] for name in ("ips", "dr")
    )


def test_a_table_with_positions_fits_a_ranker_that_knows_the_items_features():
    tables()
    job = finished(FITTED, context=["taste"], **TABLES)
    result = job.result()
    assert (result["verdict"], result["slot_estimator"]) == ("better", "item-position")
    assert covers(result, BEST * 0.95 + RANDOM * 0.05)
    assert "own item alone" in EvaluateJob.reporter.summary(result)["Slots"]
    policy = job.artifacts()["policy.safetensors"]
    new = [{"id": "new0", "kind": "k0"}, {"id": "new1", "kind": "k1"}]
    assert [policy.expected_rewards({"taste": taste}, new).argmax() for taste in ("t0", "t1")] == [0, 1]


@pytest.mark.parametrize(
    ("slots", "estimator", "rankings"),
    [(2, "item-position", 700), ([{"features": {"size": "big"}}, {}], "cascade", 2000)],
)
def test_a_store_of_rankings_judges_fitted_saved_and_uniform_targets(slots, estimator, rankings):
    store(slots, epsilon=0.8, rankings=rankings)
    job = finished({"kind": "items"}, "store")
    assert (job.result()["slot_estimator"], job.result()["verdict"]) == (estimator, "better")
    assert covers(job.result(), BEST * 0.95 + RANDOM * 0.05)
    assert covers(evaluate(UNIFORM, "store"), RANDOM)
    manyarms.save(job.artifacts()["policy.safetensors"], "saved")
    assert "trained on these rows" in evaluate({"saved": "saved"}, "store")["warnings"][0]


def test_only_cascade_intervals_allow_for_the_weight_that_a_log_lacks():
    weights = np.tile([0.0, 1.8], 200)
    rewards = np.repeat([0.0, 1.0], 200)
    half = np.full(400, 0.5)
    rows = Evidence.of(weights=weights, rewards=rewards, modelled_target=half, modelled_logged=half)
    plain, cascade = (
        findings(rows, Support(True, True, 0, [], False, 0, flag), 0.95) for flag in (False, True)
    )
    assert cascade["gain"]["low"] < plain["gain"]["low"] < plain["gain"]["high"] < cascade["gain"]["high"]
    assert cascade["logging_policy"] == plain["logging_policy"]


def test_a_baseline_share_biases_no_estimate_and_the_gain_is_over_the_bandits_own_rows():
    earns = dict(zip(("i0", "i1", "i2", "i3"), (0.5, 0.9, 0.1, 0.1), strict=True))
    with LiveBandit("store", ItemBandit(epsilon=0.3, bits=10, seed=0), baseline_share=0.5) as live:
        for _ in range(2000):
            ranking = live.rank({}, ITEMS)
            live.reward(ranking.id, earns[ranking.items[0]])
        own = live.status().lift.bandit
    result = evaluate(UNIFORM, "store")
    assert value(result, "dr") == pytest.approx(0.4, abs=0.005)
    assert (result["logging_policy"]["value"], result["gain"]["value"]) == pytest.approx(
        (own, 0.4 - own), abs=0.005
    )


def test_a_bandit_with_arms_is_fitted_from_rankings_by_their_ids():
    store(2)
    job = finished({"kind": "ucb"}, "store")
    assert job.artifacts()["policy.safetensors"].arms == ("i0", "i1", "i2", "i3")
    assert "target.kind: items" in job.result()["warnings"][-1]


def test_a_parametric_bandit_is_judged_on_its_stores_log():
    with LiveBandit("store", ParametricBandit(2, kind="random", seed=0)) as live:
        for _ in range(200):
            decision = live.decide(np.eye(2))
            live.reward(decision.id, decision.arm)
    second = ParametricBandit(2, kind="greedy", alpha=0)
    second.learn([0, 1], 1.0)
    manyarms.save(second, "saved")
    assert value(evaluate({"saved": "saved"}, "store"), "snips") == pytest.approx(1)


def test_slots_of_one_ranking_are_not_taken_for_independent():
    log = tables(300)
    log.assign(reward=np.repeat(log.reward[::2], 2).to_numpy()).to_csv("log.csv")
    twice = evaluate(**TABLES)["logging_policy"]
    pd.read_csv("log.csv")[::2].to_csv("log.csv")
    once = evaluate(**TABLES)["logging_policy"]
    assert twice == pytest.approx(once, abs=0.003)


def test_a_killed_fit_of_items_resumes_exactly(run):
    tables(100)
    plan = experiment(FITTED, context=["taste"], **TABLES)
    crash(plan, "killed")
    assert manyarms.resume("killed", progress=False)["estimates"] == run(plan)["estimates"]


def test_vowpal_wabbits_actions_are_told_apart_by_their_features():
    rng = np.random.default_rng(0)
    blocks = []
    for shown in rng.integers(3, size=600):
        colours = rng.permutation(["red", "green", "blue"])
        label = f"0:{-int(colours[shown] == 'red')}:0.333333 "
        blocks.append("".join(f"{label * int(at == shown)}|a colour:{c}\n" for at, c in enumerate(colours)))
    Path("log").write_text("\n".join(blocks))
    assert value(evaluate(FITTED, "log"), "dr") > 0.9


def test_a_wide_log_is_hashed_and_its_policy_takes_the_features_by_name():
    rng = np.random.default_rng(0)
    rows = enumerate(rng.integers(2, size=(1200, 2)))
    Path("log").write_text("".join(f"{a + 1}:{int(a != b)}:0.5 | rare{n} side{b}\n" for n, (a, b) in rows))
    job = finished({"kind": "greedy", "batch": 200}, "log")
    assert "hashed into" in job.description
    assert job.result()["verdict"] == "better"
    manyarms.save(job.artifacts()["policy.safetensors"], "saved")
    assert manyarms.load("saved").choose([{"side0": 1}, {"side1": 1}]).tolist() == [1, 2]
    assert value(evaluate({"saved": "saved"}, "log"), "snips") > -0.1


@pytest.mark.skipif(not OBD.is_dir(), reason="the Open Bandit Dataset's sample is not here")
def test_the_open_bandit_dataset_gives_the_plain_formulas_value():
    log = pd.read_csv(OBD / "obd_random_men.csv.gz")
    data = {"arm": "item_id", "reward": "click", "propensity": "propensity_score", "position": "position"}
    data["items"] = str(OBD / "obd_men_item_context.csv")
    result = evaluate({"kind": "constant", "arm": 0}, str(OBD / "obd_random_men.csv.gz"), **data)
    assert value(result) == pytest.approx((34 * log.click * (log.item_id == 0)).mean())


@pytest.mark.parametrize(
    ("items", "data", "message"),
    [
        ("id,size\ni0,1\ni1,1\ni2,1\n", {}, "the arm i3 is not in data.items"),
        ("id,size\ni0,1\ni1,1\ni1,2\n", {}, "row 4: id is 'i1'; an earlier row has that id"),
        ("sku,size\ni0,1\n", {}, "a column named item or id"),
        (None, {"propensity": 4}, "data.propensity: it is 4"),
        (None, {"position": "taste"}, "row 2: taste is 't.'; it must be a whole number"),
    ],
)
def test_bad_tables_are_named(items, data, message):
    tables(20)
    if items:
        Path("items.csv").write_text(items)
    with pytest.raises(InputError, match=message):
        manyarms.check(experiment(FITTED, context=[], **TABLES | data))


@pytest.mark.parametrize("target", [UNIFORM, FITTED])
def test_lookalike_values_in_the_context_are_remarked(target):
    log = clicks(60)
    log.assign(device=log.device.mask(log.index == 50, "Phone")).to_csv("log.csv")
    assert "'Phone', which count as different" in evaluate(target, context=["device"])["warnings"][-1]


@pytest.mark.parametrize("target", [{"kind": "ucb"}, FITTED])
def test_lookalike_features_of_a_sparse_log_are_remarked(target):
    Path("log").write_text(
        "".join(f"0:1:0.5 |a x\n|a y\n\nshared | device={d}\n" for d in ["phone", "Phone"] * 9)
    )
    assert "'device=phone'" in str(evaluate(target, "log")["warnings"])


def test_a_ranker_from_a_table_serves_codes_and_cells_as_it_learnt_them():
    log = tables(100)
    log.assign(code=log.taste.map({"t0": 7, "t1": 8})).to_csv("log.csv")
    policy = finished(FITTED, context=["code", "taste"], categorical=["code"], **TABLES).artifacts()[
        "policy.safetensors"
    ]
    learnt, served, other = (
        {"code": "7", "taste": "t0"},
        {"code": 7, "taste": " t0 "},
        {"code": 8, "taste": "t0"},
    )
    assert (
        policy.scores(learnt, ITEMS).tolist()
        == policy.scores(served, ITEMS).tolist()
        != policy.scores(other, ITEMS).tolist()
    )


def test_categorical_columns_are_found_whatever_their_letter_case():
    tables(60).replace({"taste": {"t0": 7, "t1": 8}}).to_csv("log.csv", index=False)
    pd.DataFrame(ITEMS).assign(Brand=[11, 12, 11, 13]).to_csv("items.csv", index=False)
    job = finished(FITTED, context=["taste"], categorical=["TASTE", "brand"], **TABLES)
    assert job.artifacts()["policy.safetensors"].categorical == ["Brand", "kind", "taste"]


@pytest.mark.parametrize("change", ["append", "rewrite", "rewrite longer", "spoil"])
def test_a_log_may_grow_between_passes_but_not_change(change):
    log = clicks(100)
    job = EvaluateJob(Source.of(experiment()).settings(EvaluateJob.settings_type))
    changed = {
        "append": pd.concat([log, log]),
        "rewrite": log.assign(reward=1 - log.reward),
        "rewrite longer": pd.concat([log[::-1], log]),
        "spoil": log.assign(propensity=0),
    }
    changed[change].to_csv("log.csv", index=False)
    with closing(job):
        if change == "append":
            job.start(None)
            while not job.finished:
                job.step()
            assert job.result()["logging_policy"]["value"] == pytest.approx(log.reward.mean())
        else:
            with pytest.raises(RunError, match="log changed"):
                job.start(None)
