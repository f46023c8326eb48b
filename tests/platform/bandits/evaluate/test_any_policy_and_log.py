"""`manyarms.evaluate`: logs in any form and number of pieces, and a user's own policies."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.fs
import pytest

import manyarms
from manyarms import DiscreteBandit, InputError, LiveBandit
from manyarms.bandits.evaluate import scoring
from tests.platform.bandits.evaluate.support import UNIFORM, assert_same, clicks, experiment
from tests.support import crash

CONTEXT = ["age", "device"]
ALWAYS_B = {"kind": "constant", "arm": "b"}
UCB = {"kind": "ucb", "epsilon": 0.1}


def by_device(contexts):
    return np.where((contexts["device"] == "phone").to_numpy()[:, None], [0.1, 0.8, 0.1], [0.8, 0.1, 0.1])


def with_chances(log):
    return log.assign(p_new=by_device(log)[np.arange(len(log)), log.arm.map("abc".index)])


def daily(log, write):
    Path("days").mkdir()
    Path("days/_SUCCESS").write_text("done")
    for day, rows in zip((2, 9, 10), np.array_split(np.arange(len(log)), 3), strict=True):
        write(log.iloc[rows], f"days/day{day}")


def written(name, write):
    write(name)
    return name


def as_csv(rows, name):
    rows.to_csv(name, index=False)


FORMS = {
    "pandas": lambda log: log.set_index("age"),
    "Polars": polars.from_pandas,
    "Arrow": pa.Table.from_pandas,
    "Parquet": lambda log: written("log", lambda name: log.to_parquet(name, row_group_size=100)),
    "JSON lines": lambda log: written("log", lambda name: log.to_json(name, orient="records", lines=True)),
    "gzip": lambda log: written("log.csv.gz", log.to_csv),
    "decimal commas": lambda log: written("log", lambda name: log.to_csv(name, sep=";", decimal=",")),
    "cells of many lines": lambda log: written("log", log.assign(note="one\n" * 9).to_csv),
    "folder": lambda log: daily(log, pd.DataFrame.to_parquet) or Path("days"),
    "pattern": lambda log: daily(log, as_csv) or "da*/day*",
    "list": lambda log: daily(log, as_csv) or ["days/day2", Path("days/day9"), "days/day1?"],
    "file URI": lambda log: Path("log.csv").resolve().as_uri(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_gives_the_same_result_however_it_is_cut(form, monkeypatch):
    log = clicks(900)
    targets = [UCB | {"replay": True}, by_device]
    expected = manyarms.evaluate("log.csv", targets, context=CONTEXT)
    monkeypatch.setattr("manyarms.bandits.evaluate.scan._MIN_PIECE_BYTES", 5000)
    found = manyarms.evaluate(FORMS[form](log), targets, context=CONTEXT)
    assert_same(found, expected)
    assert found.policy.regression.theta == pytest.approx(expected.policy.regression.theta)


@pytest.mark.parametrize("room", [0, 9000, "a full disk"])
def test_pieces_that_the_spool_cannot_keep_are_parsed_again(room, monkeypatch):
    log = clicks(900).assign(user_id=lambda log: log.index // 3)
    as_csv(log, "log.csv")
    monkeypatch.setattr("manyarms.bandits.evaluate.scan._MIN_PIECE_BYTES", 3000)
    if room == "a full disk":
        monkeypatch.setattr("tempfile.TemporaryFile", partial(open, "/dev/full", "r+b"))
    else:
        monkeypatch.setattr("manyarms.bandits.evaluate.pieces._MAX_SPOOL_BYTES", room)
    assert_same(*(manyarms.evaluate(each, ALWAYS_B, context=CONTEXT) for each in ("log.csv", log)))


def test_a_uri_is_opened_by_arrows_file_system(monkeypatch):
    log = clicks(300)
    daily(log, pd.DataFrame.to_parquet)
    bucket = pyarrow.fs.SubTreeFileSystem(str(Path.cwd()), pyarrow.fs.LocalFileSystem())
    monkeypatch.setattr("manyarms.bandits.logs.files._from_uri", lambda uri: (bucket, uri.partition("//")[2]))
    for uri in ("pretend://days", "pretend://days/day*", "pretend://log.csv"):
        assert_same(manyarms.evaluate(uri, ALWAYS_B), manyarms.evaluate(log, ALWAYS_B))


def test_the_folders_of_partitioned_parquet_are_columns():
    log = clicks(600).sort_values(["device", "arm"], kind="stable")
    log.to_parquet("parts", partition_cols=["device", "arm"], index=False)
    assert_same(*(manyarms.evaluate(each, by_device, context=CONTEXT) for each in ("parts", log)))


def test_a_fault_in_a_later_piece_is_named_by_its_row_in_the_file(monkeypatch):
    monkeypatch.setattr("manyarms.bandits.evaluate.scan._MIN_PIECE_BYTES", 2000)
    log = clicks(600)
    log.assign(propensity=log.propensity.mask(log.index == 500)).to_csv("log.csv", index=False)
    with pytest.raises(InputError, match="row 502: propensity is empty"):
        manyarms.evaluate("log.csv", UNIFORM)
    log.loc[600] = [log.age.sum(), "", "Total", log.reward.sum(), 0.5]
    log.to_csv("log.csv", index=False)
    with pytest.raises(InputError, match="row 602: this is a row of totals"):
        manyarms.evaluate("log.csv", UNIFORM)
    Path("cb").write_text("1:0:0.5 | a\n2:1:0.5 | b\n" * 300 + "| unlabelled\n" * 2)
    assert manyarms.evaluate("cb", UNIFORM)["warnings"][-1].endswith("cb, line 601.")


def test_a_column_a_function_and_a_bandit_are_valued_by_the_formula():
    log = with_chances(clicks())
    ips = (log.p_new * log.reward / log.propensity).mean()
    bandit = DiscreteBandit([*"cba"], log[["device"]], kind="greedy", alpha=0, epsilon=0.3)
    bandit.learn([{"device": "phone"}, {"device": "desk"}], ["b", "a"], [1, 1])

    def labelled(contexts):
        assert contexts.dtypes["age"] == np.int64
        return pd.DataFrame(by_device(contexts)[:, ::-1], columns=[*"cba"])

    Path("own.py").write_text(
        "def choose(contexts):\n    return ['ab'[d == 'phone'] for d in contexts.device]\n"
    )
    as_csv(log, "log.csv")
    for target in ({"column": "P_new"}, by_device, labelled, bandit):
        result = manyarms.evaluate("log.csv", target)
        assert (result["estimates"]["ips"]["value"], result["verdict"]) == (pytest.approx(ips), "better")
        assert result["estimate"]["low"] < 0.8 * 0.6475 + 0.1 * (0.2475 + 0.05) < result["estimate"]["high"]
    chosen = manyarms.run(experiment({"function": "own:choose"}), out="run", progress=False)
    assert chosen["estimates"]["snips"]["value"] == pytest.approx(
        np.average(log.reward, weights=(log.p_new == 0.8) / log.propensity)
    )


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda rows: np.ones((rows, 3)), r"row 1: the function <lambda> gave \[1. 1. 1.\]"),
        (lambda rows: np.tile([2, -1, 0], (rows, 1)), "probabilities must add up to 1"),
        (lambda rows: np.full((rows, 3), np.nan), "probabilities must add up to 1"),
        (lambda rows: np.full((rows, 2), 0.5), "each of the 3 arms"),
        (lambda rows: np.full(rows, 0.5), "each of the 3 arms"),
        (lambda rows: {"x": 0.5, "y": 0.5}, "the log has none of its arms"),
    ],
)
def test_a_function_that_gives_no_probabilities_is_refused(answer, message):
    with pytest.raises(InputError, match=message):
        manyarms.evaluate(clicks(50), lambda contexts: answer(len(contexts)))


def test_a_function_that_chooses_an_arm_which_the_log_lacks_gets_no_verdict():
    result = manyarms.evaluate(clicks(), lambda contexts: {"b": 0.9, "new": 0.1})
    assert not result["supported"]
    assert "They get 10.0% of the target's choices" in result["warnings"][0]


def test_several_targets_get_wider_intervals_and_a_paired_comparison(run):
    log = with_chances(clicks())
    result = manyarms.evaluate(
        log, {"new": {"column": "p_new"}, "same": by_device, "b": ALWAYS_B, "even": UNIFORM}
    )
    alone = manyarms.evaluate(log, ALWAYS_B, confidence=1 - 0.05 / 4)
    assert_same(result["targets"]["b"]["gain"], alone["gain"])
    twin = result["targets"]["new" if result["best"] == "same" else "same"]["lead_of_best"]
    assert twin["low"] < 0 < twin["high"] < result["targets"]["even"]["lead_of_best"]["low"]
    assert result["estimate"] == result["targets"][result["best"]]["estimate"]
    assert [line.split("  ")[0] for line in repr(result).splitlines()[:2]] == ["Verdict", "Estimate"]
    listed = experiment([UNIFORM, ALWAYS_B])
    assert_same(manyarms.resume(crash(listed, "killed"), progress=False), run(listed))


def test_intervals_hold_when_users_come_back():
    held = {None: 0, False: 0}
    for seed in range(40):
        rng = np.random.default_rng(seed)
        users = np.arange(60).repeat(20)
        arms = rng.integers(2, size=1200)
        log = pd.DataFrame({"User ID": users, "arm": arms, "reward": arms == rng.integers(2, size=60)[users]})
        for unit in held:
            result = manyarms.evaluate(log, {"kind": "constant", "arm": 1}, propensity=0.5, unit=unit)
            held[unit] += result["gain"]["low"] < 0 < result["gain"]["high"]
            assert result.get("unit") == ("User ID" if unit is None else None)
    assert held[False] < 24 < 35 <= held[None]


def test_a_log_without_propensities_starts_a_bandit_and_gives_no_verdict():
    log = clicks().drop(columns="propensity")
    result = manyarms.evaluate(log, UCB, context=CONTEXT, out="run")
    assert (result["verdict"], result["supported"], result["estimate"]["value"]) == ("undecided", False, None)
    for policy in (result.policy, manyarms.load("run/policy.safetensors")):
        assert policy.expected_rewards({"age": 40, "device": "phone"}) == pytest.approx(
            [0.4, 0.9, 0.05], abs=0.08
        )
    with pytest.raises(InputError, match="has no column propensity"):
        manyarms.evaluate(log, UNIFORM)


def test_a_run_on_objects_in_memory_says_why_it_cannot_resume():
    manyarms.evaluate(clicks(50), UNIFORM, out="run")
    Path("run/result.json").unlink()
    with pytest.raises(InputError, match="it was an object in memory"):
        manyarms.resume("run")


def test_the_targets_cost_is_estimated_from_the_logged_costs():
    log = clicks()
    log["price"] = log.arm.map({"a": 1.0, "b": 5.0, "c": 0.0}).mask(log.index % 7 == 0)
    result = manyarms.evaluate(log, ALWAYS_B, cost="price")
    assert (result["cost"]["value"], result["logged_cost"]) == pytest.approx((5, log.price.mean()))


def test_a_long_logs_reward_model_learns_a_sample_from_all_through_it(monkeypatch):
    log = clicks(6000).sort_values("arm", kind="stable")
    log["reward"] = log.age * log.arm.map({"a": 1, "b": -1, "c": 0}) + log.reward
    whole = manyarms.evaluate(log, UNIFORM, context=CONTEXT, holdout=0.01)["estimate"]
    monkeypatch.setattr(scoring, "_MIN_SAMPLE_ROWS", 0)
    sampled = manyarms.evaluate(log, UNIFORM, context=CONTEXT, holdout=0.01)["estimate"]
    assert sampled != whole
    assert sampled == pytest.approx(whole, abs=0.01)


@pytest.mark.parametrize("change", ["grown", "rolled", "trained by hand", "ranker"])
def test_a_saved_policy_is_scored_only_on_rows_that_it_was_not_trained_on(change):
    log = clicks(900)
    target = {"kind": "items", "bits": 10} if change == "ranker" else UCB
    policy = manyarms.evaluate(log[:600], target, context=CONTEXT).policy
    if change == "trained by hand":
        policy = DiscreteBandit([*"abc"], log[CONTEXT])
        policy.learn(log[:600], log.arm[:600], log.reward[:600])
    manyarms.save(policy, "saved")
    as_csv(log[250:] if change == "rolled" else log, "log.csv")
    result = manyarms.evaluate("log.csv", {"saved": "saved"}, context=CONTEXT)
    assert result["rows"] == 300
    assert "only later rows are scored" in str(result["warnings"])
    assert manyarms.evaluate(log[:620], policy, context=CONTEXT)["gain"]["low"] is None
    assert manyarms.evaluate(log[600:], policy, context=CONTEXT)["rows"] == 300


def test_a_stores_own_snapshot_is_scored_only_on_later_rows():
    with LiveBandit("store", manyarms.ItemBandit(bits=10, epsilon=0.5)) as live:
        for step in range(260):
            ranking = live.rank({}, [{"id": "a"}, {"id": "b"}])
            live.reward(ranking.id, float(step % 3 == 0))
            if step == 149:
                snapshot = live.snapshot()
    assert manyarms.evaluate("store", snapshot)["rows"] == pytest.approx(110, abs=2)


def test_an_event_that_survived_dropping_counts_for_those_that_did_not():
    event = {"_label_probability": 0.5, "_labelIndex": 0, "_multi": [{"a": 1}, {"b": 1}]}
    events = [event | {"_label_cost": -1}, event | {"_label_cost": 0, "pdrop": 0.75}] * 20
    Path("log").write_text("\n".join(map(json.dumps, events)))
    result = manyarms.evaluate("log", UNIFORM)
    assert (result["estimates"]["ips"]["value"], result["logging_policy"]["value"]) == pytest.approx(
        (0.2, 0.2)
    )


def test_a_chunk_of_a_log_whose_arms_come_and_go_names_only_its_own(monkeypatch):
    blocks = (f"0:-1:0.5 | story=s{n}\n| story=s{n + 1}\n" for n in range(500))
    Path("log").write_text("\n".join(blocks))
    widths = []
    original = scoring.Scorer._tally
    monkeypatch.setattr(scoring.Scorer, "_tally", lambda *a: widths.append(len(a[1].places)) or original(*a))
    assert manyarms.evaluate("log", UNIFORM, arm="story", out="run")["estimates"]["ips"][
        "value"
    ] == pytest.approx(1)
    assert max(widths) == 101


@pytest.mark.parametrize("column", ["arm", "reward"])
def test_the_order_of_the_rows_does_not_bias_the_estimate(column):
    log = clicks(6000, (0.4, 0.35, 0.25)).sort_values(column, kind="stable")
    for arm, truth in {"b": 0.5, "c": 0.05}.items():
        found = manyarms.evaluate(log, {"kind": "constant", "arm": arm}, confidence=0.999)["estimate"]
        assert found["low"] < truth < found["high"]


def test_targets_may_be_given_by_the_jobs_own_key():
    log = clicks(300)
    targets = {"own": by_device, "b": ALWAYS_B}
    assert manyarms.evaluate(log, targets=targets) == manyarms.evaluate(log, targets)
    for given in ({}, {"target": UNIFORM, "targets": targets}):
        with pytest.raises(InputError, match="either a target or targets"):
            manyarms.evaluate(log, **given)


@pytest.mark.parametrize("context", [None, ["day", "member"]])
def test_a_function_gets_the_numbers_and_truths_that_folders_are_named_by(context):
    log = clicks(300).assign(day=lambda log: log.index % 3, member=lambda log: log.age > 40)
    log.to_parquet("parts", partition_cols=["day", "member"])

    def on_second_day(contexts):
        return np.where(np.logical_and(contexts["day"] == 2, contexts["member"]), "a", "b")

    found, expected = (manyarms.evaluate(each, on_second_day, context=context) for each in ("parts", log))
    assert found["estimates"]["ips"] == pytest.approx(expected["estimates"]["ips"])


def test_a_function_gets_every_digit_of_a_long_id_in_a_text_file():
    log = clicks(600).assign(user_id=lambda log: 10**18 + log.index)
    as_csv(log, "log.csv")
    result = manyarms.evaluate("log.csv", lambda contexts: np.where(contexts["user_id"] % 2, "a", "b"))
    weights = (log.arm == np.where(log.index % 2, "a", "b")) / log.propensity
    assert result["estimates"]["ips"]["value"] == pytest.approx((weights * log.reward).mean())
    assert result["supported"]


@pytest.mark.parametrize("write", [as_csv, pd.DataFrame.to_parquet])
@pytest.mark.parametrize("rows", [0, 5])
def test_a_field_gets_its_type_from_the_first_file_that_gives_it_a_value(write, rows):
    log = clicks(300)
    log.loc[: rows - 1, "device"] = None
    Path("parts").mkdir()
    write(log[:rows], "parts/0")
    write(log[rows:], "parts/1")
    assert_same(*(manyarms.evaluate(each, ALWAYS_B, context=log.columns[:2]) for each in ("parts", log)))


def test_a_delta_table_is_refused_since_its_files_keep_deleted_rows():
    Path("table/_delta_log").mkdir(parents=True)
    Path("table/_delta_log/0.json").write_text("{}")
    clicks(30).to_parquet("table/part-0.parquet")
    with pytest.raises(InputError, match="is a Delta table"):
        manyarms.evaluate("table", UNIFORM)
