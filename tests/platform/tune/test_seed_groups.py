"""The decisions on groups of seeds, without Ray."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyarms.api import _plan
from manyarms.core.search import TuneSettings
from manyarms.core.source import Source
from manyarms.tune.leaderboard import STOPPED_FILE, trial_folder
from manyarms.tune.schedulers import GroupHalving, seed_groups
from tests.support import DIGITS

SEEDS = {"seed": {"grid_search": [0, 1]}}


def halving(scheduler, groups, seeds):
    return GroupHalving(
        TuneSettings(scheduler=scheduler), np.arange(groups * seeds).reshape(groups, -1).tolist()
    )


def rungs_passed(judge, scores, order):
    """Let the trials report in turn, each as far as it may go, until all have ended."""
    passed = dict.fromkeys(order, 0)
    for _, index in itertools.product(range(3), order):
        for rung, level in enumerate((1, 3)):
            judge.report(index, level, scores.flat[index])
            if not (goes_on := judge.goes_on(index, level)):
                break
            passed[index] = rung + 1
        if goes_on is not None:
            judge.retire(index)
    assert all(judge.goes_on(index, (1, 3, 9)[rung]) is not None for index, rung in passed.items())
    return np.array([passed[index] for index in sorted(order)]).reshape(scores.shape)


@given(order=st.permutations(range(27)), seed=st.integers(0, 99), scheduler=st.sampled_from(["asha", "sha"]))
def test_seeds_go_equally_far_and_the_best_mean_goes_all_the_way(order, seed, scheduler):
    scores = np.random.default_rng(seed).normal(size=(9, 3))
    passed = rungs_passed(halving(scheduler, 9, 3), scores, order)
    assert (passed == passed[:, :1]).all()
    by_mean = passed[np.argsort(-scores.mean(axis=1)), 0].tolist()
    assert by_mean[0] == 2
    if scheduler == "sha":
        assert by_mean == [2, 1, 1, 0, 0, 0, 0, 0, 0]


def test_asha_judges_a_mean_against_the_groups_before_it():
    scores = np.array([[0, 2], [9, 9], [99, -95], [8, 8]])
    assert rungs_passed(halving("asha", 4, 2), scores, range(8))[:, 0].tolist() == [2, 2, 0, 2]


@pytest.mark.parametrize("scheduler", ["asha", "sha"])
def test_a_lost_seed_holds_nobody_up_and_sinks_its_group(scheduler):
    judge = halving(scheduler, 2, 6)
    for index in range(7):
        judge.report(index, 1, index)
    assert judge.goes_on(6, 1) is None
    for index in range(7, 12):
        judge.retire(index)
    assert (judge.goes_on(0, 1), judge.goes_on(6, 1)) == (True, False)


def plan_of(changes):
    policy = {"alpha": {"grid_search": [1, 2, 3]}}
    return _plan(Source.of(DIGITS | {"steps": 9, "policy": policy, "tune": {"scheduler": "asha"}} | changes))


def test_only_a_grid_of_seeds_makes_groups():
    plan = plan_of(SEEDS)
    varied = [[tuple(plan.trials[i].point.varied.values()) for i in group] for group in seed_groups(plan)]
    assert varied == [[(alpha, 0), (alpha, 1)] for alpha in (1, 2, 3)]
    for seed in (0, {"grid_search": [4]}, {"randint": [0, 9]}):
        assert seed_groups(plan_of({"seed": seed})) == [[0], [1], [2]]


def test_a_resumed_grid_keeps_to_what_it_had_decided():
    plan = plan_of(SEEDS)
    kept, stopped, undecided = groups = seed_groups(plan)
    for group, steps in zip(groups, (2, 1, 1), strict=True):
        folder = trial_folder(Path(), plan.trials[group[0]])
        folder.path.mkdir(parents=True)
        folder.metrics.write_text("".join(json.dumps({"step": n + 1}) + "\n" for n in range(steps)))
        if group is stopped:
            (folder.path / STOPPED_FILE).write_text("0")
    judge = GroupHalving(plan.tune, groups)
    judge.recall(plan, Path())
    # In this order, a new grid would keep the first and stop the second.
    for index, score in zip([*stopped, *kept], [9, 9, 0, 0], strict=True):
        judge.report(index, 1, score)
    assert [judge.goes_on(group[1], 1) for group in (kept, stopped, undecided)] == [True, False, None]


def test_a_resumed_halving_keeps_a_tied_trial_if_the_others_were_stopped():
    plan = plan_of({"tune": {"scheduler": "sha"}})
    for trial in plan.trials[:2]:
        folder = trial_folder(Path(), trial)
        folder.path.mkdir(parents=True)
        folder.metrics.write_text('{"step": 1}\n')
        (folder.path / STOPPED_FILE).write_text("0")
    judge = GroupHalving(plan.tune, seed_groups(plan))
    judge.recall(plan, Path())
    for index in range(3):
        judge.report(index, 1, 0.5)
    assert [judge.goes_on(index, 1) for index in range(3)] == [False, False, True]


def test_a_trial_that_is_retried_after_a_resume_goes_on_if_it_is_the_best():
    plan = plan_of({"tune": {"scheduler": "sha"}})
    survivor = trial_folder(Path(), plan.trials[0])
    survivor.path.mkdir(parents=True)
    survivor.metrics.write_text("".join(f'{{"step": {step}}}\n' for step in (1, 10**6, 10**7)))
    judge = GroupHalving(plan.tune, seed_groups(plan))
    judge.recall(plan, Path())
    for index, score in enumerate([2, 1, 9]):
        judge.report(index, 1, score)
    assert [judge.goes_on(index, 1) for index in range(3)] == [True, False, True]
