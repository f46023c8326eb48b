from pathlib import Path

import pytest

import manyarms
from manyarms import InputError
from manyarms.core.search import points, tune_settings
from manyarms.core.source import Source
from tests.support import DIGITS


def varied(experiment):
    source = Source.of(experiment)
    tune = tune_settings(source, {"reward": "max"})
    return [point.varied for point in points(source, tune, tune.samples or 1)]


def test_a_grid_is_every_combination_and_may_hold_whole_blocks():
    found = varied(
        {"a": {"grid_search": [1, 2]}, "b": {"grid_search": [{"c": {"grid_search": [3, 4]}}, [5]]}}
    )
    expected = [{"a": a, "b": b} for a in (1, 2) for b in ({"c": 3}, {"c": 4}, [5])]
    assert sorted(found, key=str) == sorted(expected, key=str)


def test_samples_keep_to_their_ranges_and_follow_the_seed():
    ranges = {"u": {"uniform": [2, 3]}, "l": {"loguniform": [1e-4, 1]}, "i": {"randint": [0, 3]}}
    experiment = ranges | {"c": {"choice": ["x", "y"]}, "tune": {"samples": 200}}
    found = varied(experiment)
    assert all(2 <= point["u"] <= 3 for point in found)
    assert 80 < sum(point["l"] < 1e-2 for point in found) < 120
    assert {(point["i"], point["c"]) for point in found} == {(i, c) for i in range(3) for c in "xy"}
    assert found == varied(experiment) != varied(experiment | {"seed": 1})


def test_every_seed_gets_the_same_samples():
    found = varied({"seed": {"grid_search": [0, 1]}, "x": {"uniform": [0, 1]}, "tune": {"samples": 3}})
    assert (len(found), len({point["x"] for point in found})) == (6, 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"policy.alpha": {"grid_search": [1, -1]}}, "(?s)policy.alpha is -1.*trial with policy.alpha=-1"),
        ({"policy.alhpa": {"uniform": [0, 1]}}, "Did you mean alpha"),
        ({"policy.alpha": {"grid_search": []}}, "one or more values"),
        ({"policy.alpha": {"loguniform": [0, 1]}}, "both above 0"),
        ({"policy.alpha": {"uniform": [2, 1]}}, "low under high"),
        ({"batch": {"randint": [1, 2.5]}}, "both whole"),
        ({"seed": {"grid_search": [0, 1]}, "tune.metric": "mean_rewrd"}, "Did you mean mean_reward"),
        ({"seed": {"grid_search": [0, 1]}, "tune.schedular": "asha"}, "Did you mean scheduler"),
        ({"seed": {"grid_search": [0, 1]}, "tune.samples": 2}, "would repeat it"),
        ({"seed": {"grid_search": [0]}, "policy": {"eval": "1"}}, "only key is eval"),
        ({name: {"grid_search": list(range(1, 200))} for name in ("seed", "batch")}, "39,601 trials"),
    ],
)
def test_a_bad_search_is_refused_before_any_trial_starts(run, overrides, message):
    with pytest.raises(InputError, match=message):
        run(DIGITS, overrides)
    assert not Path("run-0").exists()


def test_check_counts_the_trials():
    assert manyarms.check(DIGITS | {"seed": {"grid_search": [0, 1, 2]}}).data.startswith("3 trial")
