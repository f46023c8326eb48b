"""Contexts and items that hold free text or embeddings."""

import json

import numpy as np
import pandas as pd
import pytest

import manyarms
from manyarms import DiscreteBandit, InputError, LiveBandit
from tests.platform.bandits.evaluate.support import UNIFORM, assert_same

TOPICS = {"a": "my card was declined at", "b": "please refund the order from"}
GREEDY = {"kind": "greedy"}


def requests(rows=1200):
    """The right arm can be told from the sentence, or from the embedding. No sentence occurs twice."""
    rng = np.random.default_rng(0)
    right, arms = rng.choice([*TOPICS], (2, rows))
    vectors = rng.normal(size=(rows, 24)) + 2 * (right == "a")[:, None]
    return pd.DataFrame(
        {
            "prompt": [f"{TOPICS[topic]} shop {row}" for row, topic in enumerate(right)],
            "embedding": vectors.round(3).tolist(),
            "arm": arms,
            "reward": 1.0 * (arms == right),
            "propensity": 0.5,
        }
    )


@pytest.mark.parametrize("field", ["prompt", "embedding"])
def test_a_policy_is_fitted_on_either_from_any_table_and_judged_on_a_later_log(field):
    log = requests()
    log.loc[0, field] = None
    result = manyarms.evaluate(log[:1050], GREEDY, context=[field])
    assert result["estimate"]["low"] > 0.9
    assert TOPICS[result.policy.choose({field: log[field][1100]})] in log.prompt[1100]
    later = manyarms.evaluate(log[1050:], result.policy)
    assert (later["verdict"], later["rows"]) == ("better", 150)
    log[:1050].to_parquet("log.parquet")
    log[:1050].to_csv("log.csv")
    log[:1050].to_json("log.jsonl", orient="records", lines=True)
    for file in ("log.parquet", "log.csv", "log.jsonl"):
        assert_same(manyarms.evaluate(file, GREEDY, context=[field]), result)


def test_a_store_gives_what_a_table_of_its_rows_does():
    log = requests(450)
    contexts = log[["prompt", "embedding"]]
    with LiveBandit("store", DiscreteBandit([*TOPICS], contexts, kind="random", seed=0)) as live:
        for row, context in enumerate(contexts.to_dict("records")):
            decision = live.decide(context)
            reward = float(TOPICS[decision.arm] in context["prompt"])
            live.reward(decision.id, reward)
            log.loc[row, ["arm", "reward"]] = decision.arm, reward
    result = manyarms.evaluate("store", GREEDY)
    assert result["verdict"] == "better"
    assert_same(result, manyarms.evaluate(log, GREEDY, context=list(contexts)))


def test_a_context_too_wide_for_the_reward_model_still_narrows_the_interval(monkeypatch):
    monkeypatch.setattr("manyarms_models.estimators.reward_model._MAX_ENTRIES", 1000)
    log = requests()
    plain, wide = (
        manyarms.evaluate(log, UNIFORM, context=fields)["estimate"] for fields in ([], ["embedding"])
    )
    assert wide["low"] < 0.5 < wide["high"] < wide["low"] + 0.7 * (plain["high"] - plain["low"])


@pytest.mark.parametrize("wrong", [[1.0, 2.0], "words", [np.inf] * 24])
def test_a_vector_unlike_the_others_is_named_by_its_row(wrong):
    log = requests(50)
    log["embedding"] = [json.dumps(wrong if row == 40 else each) for row, each in enumerate(log.embedding)]
    with pytest.raises(InputError, match="row 41: embedding must be a list of 24 finite numbers"):
        manyarms.evaluate(log, UNIFORM, context=["embedding"])


def test_a_ranker_learns_from_titles_and_takes_vectors():
    rng = np.random.default_rng(0)
    titles = [f"{'warm wool' if item % 2 else 'thin silk'} scarf number {item}" for item in range(60)]
    pd.DataFrame({"id": range(60), "title": titles, "look": [[0.5, 0.1]] * 60}).to_parquet("items")
    log = requests(600).assign(arm=rng.integers(60, size=600), propensity=1 / 60)
    log["reward"] = log.arm % 2
    ranker = manyarms.evaluate(
        log, {"kind": "items", "bits": 14}, items="items", context=["embedding"]
    ).policy
    new = [{"id": "x", "title": "warm wool hat"}, {"id": "y", "title": "thin silk hat"}]
    wool, silk = ranker.expected_rewards({"embedding": log.embedding[0]}, new)
    assert wool > silk + 0.1
