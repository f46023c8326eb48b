import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from sklearn.datasets import load_digits

import manyarms
from manyarms import DiscreteBandit, InputError, LiveBandit, ParametricBandit, api
from manyarms.bandits.evaluate.job import EvaluateJob
from tests.platform.bandits.evaluate.support import (
    UNIFORM,
    assert_same,
    clicks,
    evaluate,
    experiment,
    finished,
    value,
)
from tests.reading import read_page
from tests.support import ROOT, crash, folder_of, outside_data, reproducible

CONTEXT = ["age", "device"]


@pytest.mark.parametrize(
    ("log", "target", "ips", "snips", "size"),
    [
        ("bts", UNIFORM, 0.0030086263, 0.0031894232, 656),
        (
            "bts",
            {"kind": "fixed", "probabilities": {k: (k + 1) / 595 for k in range(34)}},
            0.0027878212,
            0.0029733561,
            507,
        ),
        ("random", UNIFORM, 0.0046, 0.0046, 10_000),
        ("random", {"kind": "constant", "arm": 0}, 0.0136, 0.0147058824, 272),
    ],
)
def test_it_matches_open_bandit_pipeline(log, target, ips, snips, size):
    path = outside_data(f"logs/obd_{log}_men.csv.gz")
    result = evaluate(target, path, arm="item_id", reward="click", propensity="propensity_score", context=[])
    assert [value(result), value(result, "snips")] == pytest.approx([ips, snips], abs=1e-9, rel=0)
    assert round(result["effective_sample_size"]) == size


@pytest.mark.parametrize("clip", [None, 2])
@pytest.mark.parametrize(
    ("target", "chances", "verdict"),
    [
        (UNIFORM, dict.fromkeys("abc", 1 / 3), "worse"),
        ({"kind": "constant", "arm": "b"}, {"b": 1}, "better"),
        (
            {"kind": "fixed", "probabilities": {"c": 0.2, "a": 0.5, "b": 0.3}},
            {"c": 0.2, "a": 0.5, "b": 0.3},
            "undecided",
        ),
    ],
)
def test_fixed_targets_follow_the_formulas_and_get_a_verdict_in_words(target, chances, verdict, clip):
    log = clicks()
    result = evaluate(target, settings={"clip": clip})
    w = (log.arm.map(chances).fillna(0) / log.propensity).clip(upper=clip)
    assert [value(result), value(result, "snips")] == pytest.approx(
        [(w * log.reward).mean(), w @ log.reward / w.sum()]
    )
    assert result["effective_sample_size"] == pytest.approx(w.sum() ** 2 / (w @ w))
    assert result["held_out"]["estimates"]["ips"]["value"] == pytest.approx((w * log.reward)[-450:].mean())
    if clip and target["kind"] == "constant":
        verdict = "undecided"
        assert result["warnings"].pop().startswith("Clipping takes away 40%")
    assert (result["verdict"], result["warnings"]) == (verdict, [])
    words = verdict.replace("undecided", "cannot be told apart" if result["supported"] else "cannot support")
    assert words in EvaluateJob.reporter.summary(result)["Verdict"]


def test_intervals_cover_the_truth_of_a_labelled_table(monkeypatch):
    monkeypatch.setattr("manyarms.bandits.evaluate.scoring._STEPS", 1)
    images, labels = load_digits(return_X_y=True)
    x = images[:, [26, 36, 43]] / 16
    teacher = DiscreteBandit(10, 3, kind="greedy", epsilon=0.2)
    teacher.learn(x.repeat(10, 0), np.tile(np.arange(10), len(x)), np.eye(10)[labels].ravel())
    manyarms.save(teacher, "target")
    truth = teacher.probabilities(x)[np.arange(len(x)), labels].mean()
    logging = 0.06 + 0.4 * np.eye(10)[images[:, 20].astype(int) % 10]
    covered = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        rows = rng.integers(len(x), size=1000)
        arms = rng.multinomial(1, logging[rows]).argmax(axis=1)
        outcome = {"arm": arms, "reward": arms == labels[rows], "propensity": logging[rows, arms]}
        pd.DataFrame(dict(zip("xyz", x[rows].T, strict=True)) | outcome).to_parquet("log")
        estimates = evaluate({"saved": "target"}, "log", context=list("xyz"))["estimates"]
        covered.append([estimates[name]["low"] <= truth <= estimates[name]["high"] for name in ("ips", "dr")])
    assert all(0.9 <= share < 1 for share in np.mean(covered, axis=0))


def test_a_reward_model_with_context_narrows_the_interval():
    log = clicks()
    log.assign(reward=(log.age - 40) * log.arm.map({"a": 1, "b": -1, "c": 0}) + log.reward).to_csv("log.csv")
    plain, informed = (evaluate(context=names)["estimates"]["dr"] for names in ([], CONTEXT))
    assert informed["high"] - informed["low"] < 0.2 * (plain["high"] - plain["low"])


def test_every_format_gives_the_same_result():
    log = clicks(400).assign(arm=lambda log: log.arm.map({"a": 1, "b": 2, "c": 3}))
    log.to_csv("log.csv")
    log.to_parquet("parquet")
    labels = [f"{row.arm}:{-row.reward}:{row.propensity}" for row in log.itertuples()]
    Path("cb").write_text("".join(f"{label} | f\n" for label in labels))
    blocks = ("".join(f"{label * (label[0] == k)} | id={k}\n" for k in "123") for label in labels)
    Path("adf").write_text("\n".join(blocks))
    target = {"kind": "fixed", "probabilities": {1: 0.1, 2: 0.9}}
    results = [evaluate(target, name) for name in ("log.csv", "parquet", "cb")] + [
        evaluate(target, "adf", arm="id")
    ]
    for result in results:
        assert_same(result["estimates"], results[0]["estimates"])


def test_a_target_keeps_to_the_actions_that_each_decision_offered():
    Path("adf").write_text("0:-1:0.5 | a\n| b\n\n| a\n| b\n| c\n0:-3:0.125 | d\n")
    assert value(evaluate(UNIFORM, "adf")) == pytest.approx((1 + 3 * 2) / 2)
    assert value(evaluate({"kind": "constant", "arm": 3}, "adf")) == pytest.approx((1 + 3 * 8) / 2)


def test_a_saved_bandit_brings_its_fields_and_is_matched_by_its_arms_names():
    log = clicks()
    bandit = DiscreteBandit(["b", "a"], log[CONTEXT], kind="thompson")
    taught = log[log.arm != "c"][:60]
    bandit.learn(taught, taught.arm, taught.reward)
    manyarms.save(bandit, "saved")
    b, a = bandit.probabilities(log).T
    result = evaluate({"saved": "saved"})
    expected = np.select([log.arm == "a", log.arm == "b"], [a, b]) * log.reward / log.propensity
    assert (value(result), result["verdict"]) == (pytest.approx(expected.mean()), "better")


def test_a_fitted_policy_is_scored_on_each_row_before_it_learns_it_and_saved_with_all():
    log = clicks(200)
    job = finished(
        {"kind": "ucb", "ridge": 2, "forgetting": 0.99, "epsilon": 0.1, "batch": 1}, context=CONTEXT
    )
    bandit = DiscreteBandit([*"abc"], log[CONTEXT], ridge=2, forgetting=0.99, epsilon=0.1)
    terms = []
    for row in log.to_dict("records"):
        terms.append(bandit.probabilities(row)["abc".index(row["arm"])] * row["reward"] / row["propensity"])
        bandit.learn(row, row["arm"], row["reward"])
    assert value(job.result()) == pytest.approx(np.mean(terms[140:]))
    assert_allclose(job.artifacts()["policy.safetensors"].regression.theta, bandit.regression.theta)


def test_a_policy_that_only_memorised_noise_gains_nothing():
    rng = np.random.default_rng(0)
    log = pd.DataFrame(
        {"who": rng.integers(300, size=900), "arm": rng.integers(2, size=900), "propensity": 0.5}
    )
    log.assign(reward=rng.integers(2, size=900)).to_csv("log.csv")
    job = finished({"kind": "greedy", "batch": 100}, context="who", categorical="who")
    manyarms.save(job.artifacts()["policy.safetensors"], "saved")
    flattered = evaluate({"saved": "saved"})
    assert job.result()["gain"]["low"] < 0 < flattered["gain"]["value"]
    assert np.isnan(flattered["gain"]["low"])
    assert flattered["verdict"] == "undecided"
    assert "trained on these rows" in flattered["warnings"][0]


def test_no_held_out_reward_reaches_the_score_that_a_grid_ranks_by():
    log = clicks()
    before = evaluate({"kind": "thompson"}, context=CONTEXT)
    log.loc[1050:, "reward"] = 1 - log.reward
    log.to_csv("log.csv", index=False)
    after = evaluate({"kind": "thompson"}, context=CONTEXT)
    assert after["selection_reward"] == before["selection_reward"]
    assert abs(after["held_out_reward"] - before["held_out_reward"]) > 0.05


def test_replay_shows_what_exploring_is_worth():
    arms = np.r_[[0] * 100, np.random.default_rng(0).integers(2, size=900)]  # the worse arm is met first
    pd.DataFrame({"arm": arms, "reward": 0.5 + 0.5 * arms, "propensity": 0.5}).to_csv("log.csv")

    def score(alpha, replay):
        return evaluate({"kind": "ucb", "alpha": alpha, "replay": replay})["held_out_reward"]

    assert [score(0, True), score(1, True), score(0, False)] == pytest.approx([0.5, 1, 1], abs=0.02)


@pytest.mark.parametrize(
    ("change", "target", "data", "warning"),
    [
        (lambda log: log.assign(propensity=1), UNIFORM, {}, "deterministic: 100% of rows"),
        (lambda log: log, {"kind": "constant", "arm": "z"}, {}, "never shown in the log: z. They get 100"),
        (lambda log: log, UNIFORM, {"arms": [*"abcd"]}, "never shown in the log: d. They get 25"),
        (lambda log: log[:100], {"kind": "constant", "arm": "c"}, {}, "effective sample is tiny"),
        (lambda log: log[:1], {"kind": "ucb"}, {"context": []}, "effective sample is tiny"),
        (lambda log: log.assign(reward=log.index % 400 == 0), UNIFORM, {}, "Rewards are too rare"),
        (lambda log: log.assign(propensity=log.propensity / 2), UNIFORM, {}, "propensities are wrong"),
    ],
)
def test_a_log_that_cannot_support_an_answer_gives_none(change, target, data, warning):
    change(clicks()).to_csv("log.csv")
    result = evaluate(target, **data)
    summary = EvaluateJob.reporter.summary(result)
    assert result["verdict"] == "undecided"
    assert "cannot support" in summary["Verdict"]
    assert any(warning in line for line in summary.values())


@pytest.mark.parametrize(("other", "arms"), [("2", 2), ("2.5", 3)])
def test_1_and_1_point_0_are_one_arm_only_among_whole_numbers(other, arms):
    Path("log.csv").write_text(f"arm,reward,propensity\n1,1,0.5\n1.0,1,0.5\n{other},0,0.5\n")
    assert f"{arms} arms" in evaluate()["data"]


def test_arms_that_look_alike_are_pointed_out():
    clicks().replace({"arm": {"c": "A"}}).to_csv("log.csv")
    assert evaluate()["warnings"] == ["These count as different arms, though they look alike: A, a."]


def test_a_run_with_nothing_to_estimate_still_has_a_report(run):
    clicks(1)
    result = run(experiment({"kind": "constant", "arm": "z"}))
    assert result["estimates"]["snips"] == {"value": None, "low": None, "high": None}
    assert api.summary(result)["SNIPS"] == "unknown"
    answer = read_page(folder_of(result) / "report.html").answer
    assert answer.startswith("Believe no estimate from this log. Arms never shown in the log: z.")


def test_the_page_says_which_estimate_to_believe(run):
    clicks()
    result = run(experiment([UNIFORM, {"kind": "constant", "arm": "b"}]))
    page = read_page(folder_of(result) / "report.html")
    assert page.answer.startswith("Of 2 targets, b has the highest estimate, and it is better than")
    assert f"the one to believe, it earns {result['estimate']['value']:.4g} (95%" in page.answer
    assert list(page.charts)[:2] == ["Targets", "Estimates"]
    assert EvaluateJob.reporter.result_figures(result)[1].highlighted == ("Doubly robust",)


def test_a_comparison_groups_seeds_and_keeps_targets_apart(run):
    clicks(300)
    plans = [experiment(settings={"seed": 1}), experiment(), experiment({"kind": "constant", "arm": "b"})]
    groups = manyarms.compare([folder_of(run(plan)) for plan in plans])["groups"]
    assert [len(group["runs"]) for group in groups] == [2, 1]


def test_a_resumed_run_is_an_unbroken_one(run):
    clicks(300)
    plan = experiment({"kind": "thompson", "replay": True, "forgetting": 0.99}, context=CONTEXT)
    resumed = manyarms.resume(crash(plan, "out"), progress=False)
    assert reproducible(resumed) == reproducible(run(plan))


def test_a_store_is_read_with_what_each_decision_allowed_while_it_goes_on_growing(monkeypatch):
    monkeypatch.setattr("manyarms.bandits.live.log._BATCH", 70)
    terms = []
    with LiveBandit("store", DiscreteBandit([1, "b", "c"], {"age": [0, 9]}, epsilon=0.5, seed=0)) as live:
        waiting = live.decide({"age": 1})
        for step in range(300):
            if step == 150:
                live.remove_arm("c")
                live.add_arm("d")
            allowed = [1, "b"] if step % 3 else None
            decision = live.decide({"age": step % 10, "land": [None, "de"][step % 2]}, allowed)
            live.reward(decision.id, step % 7)
            terms.append(step % 7 / (2 if allowed else 3) / decision.propensity)
        live.add_arm("new")
        policy = finished({"kind": "ucb"}, "store", context=["age", "land"]).artifacts()["policy.safetensors"]
        folder = crash(experiment(log="store"), "out")
        live.reward(waiting.id, 1000)
        result = manyarms.resume(folder, progress=False)
    assert value(result) == pytest.approx(np.mean(terms))
    assert "1 decision(s) still wait" in result["warnings"][-1]
    assert set(policy.arms) == {1, "b", "d", "new"}
    assert policy.encoding.recipe[1] == {"column": "land", "categories": ["", "de"]}


def test_a_policy_fitted_from_a_store_of_vectors_takes_the_same_vectors():
    with LiveBandit("store", DiscreteBandit(3, 12, kind="thompson", seed=0)) as live:
        for x in np.random.default_rng(0).normal(size=(60, 12)):
            live.reward(live.decide(x).id, x[11])
        manyarms.save(live.snapshot(), "saved")
    policy = finished({"kind": "ucb"}, "store").artifacts()["policy.safetensors"]
    assert_equal(policy.regression.get_arrays(), manyarms.load("saved").regression.get_arrays())
    assert evaluate({"saved": "saved"}, "store")["rows"] == 60


def test_a_policy_fitted_from_vowpal_wabbits_text_takes_its_features_as_a_dict():
    rng = np.random.default_rng(0)
    rows = zip(rng.integers(1, 3, 200), rng.integers(1, 3, 200), strict=True)
    Path("cb").write_text(
        "".join(f"{arm}:{-int(arm == likes)}:0.5 |u likes={likes}\n" for arm, likes in rows)
    )
    policy = finished({"kind": "greedy"}, "cb").artifacts()["policy.safetensors"]
    assert [policy.choose({f"u^likes={likes}": 1, "u^unseen": 1}) for likes in (1, 2)] == [1, 2]


def test_the_walk_through_in_the_docs():
    page = (ROOT / "docs" / "live.md").read_text().partition("## From a first decision to a better policy")[2]
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.partition("\n## ")[0], re.DOTALL):
        exec(code, names)
    assert names["result"]["verdict"] == "better"
    best = (0.8 + 0.435) / 2  # sport on phones, and news at the mean age
    assert value(names["result"], "dr") == pytest.approx(best, abs=0.08)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (experiment(arm="story"), "data.arm: .*has no column story"),
        (experiment(arm="reward"), "must be different columns"),
        (experiment(context=["reward"]), "was not known before the decision"),
        (experiment(context=["age", "age"]), "named twice"),
        (experiment(context=["nothing"]), "nothing has no value in any row"),
        (experiment(categorical=["age"]), "age is not in data.context"),
        (experiment(arms=["a", "b"]), r"row \d+: the arm c is not in data.arms"),
        (experiment(rewards=5), "format table does not take this"),
        (experiment(log="absent.csv"), "cannot be read"),
        (experiment(log="header.csv"), "has no rows"),
        (experiment(log="store"), "no decision in it has a reward yet"),
        (experiment({}), "exactly one of kind, saved"),
        (experiment({"kind": "constant"}), "target.arm: it is missing"),
        (experiment({"kind": "uniform", "alpha": 1}), "target.alpha: only a policy that is fitted"),
        (experiment({"kind": "fixed", "probabilities": {"a": 0.5}}), "add up to 0.5"),
        (experiment({"saved": "ranker"}, context=[]), "row 2: The item 'a' needs `features`"),
        (experiment({"kind": "ucb"}), "data.context: the target needs it.*age, device"),
        (experiment({"column": "age"}), "row 2: age is '..'; it must be the target's probability"),
        (experiment({"function": "absent:policy"}), "target.function: no module absent"),
        (experiment(unit="usr"), "data.unit: the log has no field usr"),
        (experiment(log="logs/*.csv"), "data.log: there is no file at"),
        (experiment(log=["log.csv", "l*.csv"]), "names .*log.csv twice"),
        (experiment(log="nostore://a/b"), "nostore://a/b cannot be listed"),
        (experiment(log="nostore://key:secret@a/b"), "the URI holds a secret"),
        (experiment({"saved": "vectors"}), "Name its 1 features"),
        (experiment({"saved": "vectors"}, context="device"), "row 2: device is .* must be a number"),
        (experiment({"saved": "vectors"}, context="gaps"), "row 3: the saved bandit needs every feature"),
        (experiment({"saved": "numbered"}), "the log has none of its arms"),
        (experiment({"saved": "numbered"}, context=[]), "the saved bandit needs age"),
    ],
)
def test_bad_input_is_named_before_anything_runs(plan, message):
    clicks(50).assign(nothing=None, gaps=[1, None] * 25).to_csv("log.csv")
    Path("header.csv").write_text("arm,reward,propensity\n")
    LiveBandit("store", DiscreteBandit(2, 1)).close()
    manyarms.save(ParametricBandit(1), "ranker")
    manyarms.save(DiscreteBandit([*"abc"], 1), "vectors")
    manyarms.save(DiscreteBandit(3, {"age": [1]}), "numbered")
    with pytest.raises(InputError, match=message):
        manyarms.run(plan, out="out", progress=False)
    assert not Path("out").exists()
