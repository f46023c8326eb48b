import csv
import io

import pytest
from scipy import stats

from manyarms.core.search import TuneSettings
from manyarms.tune.leaderboard import Outcome, as_csv, grid_result


def board(*trials, mode="max"):
    outcomes = [
        Outcome(f"{n:04d}", {}, varied, status, {"score": score}, {}, None, [])
        for n, (varied, score, status) in enumerate(trials, 1)
    ]
    return grid_result("bandit", TuneSettings(metric="score", mode=mode), outcomes)


def test_seeds_are_grouped_with_a_student_interval():
    scores = [0.2, 0.5, 0.9]
    seeds = [({"a": 1, "seed": seed}, score, "finished") for seed, score in enumerate(scores)]
    result = board(*seeds, ({"a": 2, "seed": 0}, 0.6, "finished"))
    alone, grouped = result["groups"]
    assert (alone["varied"], alone["low"], grouped["varied"]) == ({"a": 2}, None, {"a": 1})
    assert (grouped["low"], grouped["high"]) == pytest.approx(
        stats.ttest_1samp(scores, 0).confidence_interval()
    )


def test_neither_a_stopped_trial_nor_a_diverged_one_wins():
    result = board(
        ({"a": 1}, 0.1, "stopped"), ({"a": 2}, None, "finished"), ({"a": 3}, 7, "finished"), mode="min"
    )
    assert result["best"]["varied"] == result["groups"][0]["varied"] == {"a": 3}


def test_trials_that_diverged_are_marked():
    endings = [
        ("finished", {"score": 3, "ended_by": "epochs"}, None),
        ("finished", {"score": 2, "ended_by": "nan_loss"}, None),
        ("finished", {"score": None}, None),
        ("failed", None, "RunError: Training diverged at step 9"),
        ("failed", None, "in check_diverged\nKeyError: 3"),
    ]
    outcomes = [
        Outcome(str(seed), {}, {"seed": seed}, status, result, {}, error, [])
        for seed, (status, result, error) in enumerate(endings)
    ]
    result = grid_result("offline", TuneSettings(metric="score", mode="max"), outcomes)
    rows = csv.DictReader(io.StringIO(as_csv(result)))
    assert [row["diverged"] for row in rows] == ["", "yes", "yes", "yes", ""]
    assert result["groups"][0]["diverged"] == 3


def test_a_group_that_lost_seeds_ranks_below_a_whole_one():
    lucky = [({"a": 1, "seed": 0}, 9, "finished"), ({"a": 1, "seed": 1}, 0, "stopped")]
    result = board(*lucky, *(({"a": 2, "seed": seed}, 5, "finished") for seed in (0, 1)))
    assert [group["varied"] for group in result["groups"]] == [{"a": 2}, {"a": 1}]


def test_a_stopped_trial_leads_if_the_survivor_failed():
    assert board(({"a": 1}, None, "failed"), ({"a": 2}, 3, "stopped"))["best"]["varied"] == {"a": 2}


def test_cells_stay_text_in_a_spreadsheet():
    texts = ["=1+1", " @SUM(A1)", "+x", "-x", "plain"]
    result = board(*(({"a": text}, -1.5, "finished") for text in texts))
    rows = list(csv.DictReader(io.StringIO(as_csv(result))))
    assert [row["a"] for row in rows] == [f"'{text}" for text in texts[:-1]] + ["plain"]
    assert rows[0]["score"] == "-1.5"
