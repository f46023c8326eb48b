import numpy as np
import pytest
from scipy import stats

from manyarms import KnobTuner, Range
from manyarms_models.knobs import KnobSpace

SHARE = Range(0.0, 1.0)
SIZES = ["64M", "128M", "256M", "512M", "1G", "2G"]
TWELVE = "abcdefghijkl"
SWITCHES = [f"s{number}" for number in range(30)]


@pytest.mark.parametrize(
    ("knobs", "constraints"),
    [
        (dict.fromkeys(TWELVE, SHARE), [f"{' + '.join(TWELVE)} == 1"]),
        (dict.fromkeys(TWELVE, Range(0.0, 1.0, 0.01)), [f"{' + '.join(TWELVE)} == 1"]),
        (dict.fromkeys("abcdef", Range(1, 2**34)), ["a + b + c + d + e + f == '16G'"]),
        (dict.fromkeys("abcdef", Range(1, 10**9)), ["a + b + c + d + e + f < 500"]),
        (dict.fromkeys(TWELVE, SIZES), [f"{' + '.join(TWELVE)} == '2G'"]),
        ({"a": Range(0, 9999, 64), "b": Range(0, 9999), "c": Range(0, 9999, 256)}, ["2 * a + b == 8192 - c"]),
        (dict.fromkeys("abc", SHARE), ["3 * a + 7 * b == c / 3"]),
        (dict.fromkeys("abc", SHARE), ["a + b + c <= 1 and a + b + c >= 1"]),
        (dict.fromkeys("abcdef", SHARE), ["a + b + c == 1", "d + e + f == a", "b >= 2 * c", "a * b > 0.01"]),
        (dict.fromkeys(TWELVE, SHARE), [" < ".join(TWELVE)]),
        ({"a": SHARE, "b": SHARE, "c": [5], "d": SHARE}, ["a == 0.25", "a + b + c == 6"]),
        (dict.fromkeys("abc", SHARE), ["3 * a == 1 and b + c == 1"]),
        (dict.fromkeys("abc", Range(1, 10**6).with_options(["auto"])), ["a + b + c == 500000"]),
        (dict.fromkeys("abc", Range(0.1, 1.0).with_options([-1])), ["a + b + c == 1"]),
        (dict.fromkeys(SWITCHES, (0, 1)), [f"{' + '.join(SWITCHES)} == 2"]),
        (dict.fromkeys(SWITCHES, (True, False)), [f"{' + '.join(SWITCHES)} == 2"]),
        (dict.fromkeys("ab", Range(10**10, 10**10 + 9)), ["a < b"]),
    ],
)
def test_most_draws_meet_constraints_that_hardly_any_point_of_the_box_does(knobs, constraints):
    space = KnobSpace(knobs, constraints)
    rng = np.random.default_rng(0)
    for points in (space.random(100, rng), space.projected(space.at(rng.random((100, len(knobs)))), rng)):
        allowed = {tuple(point) for point in points if space.allows(space.config(point))}
        assert len(allowed) >= 10


def test_draws_are_uniform_on_a_simplex():
    space = KnobSpace(dict.fromkeys("abcde", SHARE), ["a + b + c + d + e == 1"])
    shares = space.random(1000, np.random.default_rng(0))
    assert np.abs(shares.sum(axis=1) - 1).max() < 1e-11
    assert stats.kstest(shares[:, 0], stats.beta(1, 4).cdf).pvalue > 0.01


def test_the_best_split_is_found():
    """The sum of w * sqrt(x) on the simplex is greatest at x = w^2 / |w|^2, where it is |w|."""
    weights = np.array([1, 2, 3, 4, 5])
    knobs = dict.fromkeys("abcde", SHARE)
    tuner = KnobTuner(knobs, goal="maximize", constraints=["a + b + c + d + e == 1"])
    for _ in range(35):
        config = tuner.ask()
        tuner.tell(config, weights @ np.sqrt(list(config.values())))
    assert tuner.best_value == pytest.approx(np.linalg.norm(weights), rel=0.005)


def test_a_constraint_does_not_bind_a_knob_while_its_other_knob_is_inactive():
    knobs = {"on": [0, 1], "a": SHARE, "b": SHARE}
    tuner = KnobTuner(knobs, constraints=["a + b <= 0.5"], only_if={"b": "on == 1"}, engine="random")
    assert max(tuner.ask()["a"] for _ in range(30)) > 0.5


def test_an_equation_is_met_wherever_its_conditional_knob_is_active():
    knobs = {"on": [0, 1]} | dict.fromkeys("abc", SHARE)
    tuner = KnobTuner(knobs, constraints=["a + b + c == 1"], only_if={"c": "on == 1"}, engine="random")
    sums = [sum(config.values()) - 1 for config in (tuner.ask() for _ in range(40)) if config["on"]]
    assert len(sums) >= 10
    assert sums == pytest.approx([1] * len(sums))


def test_a_constraint_that_nothing_meets_only_rules_out_its_knobs_being_active():
    knobs = {"on": [0, 1], "a": SHARE, "b": SHARE}
    tuner = KnobTuner(knobs, constraints=["a >= 2"], only_if={"a": "on == 1"})
    assert {tuner.ask()["on"] for _ in range(10)} == {0}


def test_a_special_value_is_drawn_where_only_it_meets_the_constraint():
    knobs = {"a": Range(5, 9).with_options([0, "auto"]), "b": SHARE}
    tuner = KnobTuner(knobs, constraints=["a + b <= 0.001"])
    assert {tuner.ask()["a"] for _ in range(10)} == {0}


def test_constraints_that_nothing_meets_are_refused():
    with pytest.raises(ValueError, match="meets all the constraints"):
        KnobTuner({"a": SHARE, "b": SHARE}, constraints=["a + b == 3"])
