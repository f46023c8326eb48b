import pytest

import manyarms
from manyarms import InputError
from manyarms.api import _plan
from manyarms.core.search import TuneSettings
from manyarms.core.source import Source
from manyarms.tune.leaderboard import stage_value
from manyarms.tune.plan import milestones, samples_within_budget
from tests.support import FEDEX_SEARCH


@pytest.mark.parametrize(
    ("total", "budget", "rungs"),
    [(800, 4000, [89, 177, 268, 800]), (50, 450, [11, 22, 35, 50]), (200, 2000, [50, 100, 150, 200])],
)
def test_the_rungs_are_the_papers(total, budget, rungs):
    halving = TuneSettings(budget=budget, scheduler="sha", rungs=3)
    assert (samples_within_budget(halving, total, "round"), milestones(halving, total)) == (27, rungs)
    assert (
        samples_within_budget(TuneSettings(budget=budget, scheduler="none"), total, "round")
        == budget // total
    )


def test_a_stages_score_is_a_discounted_mean_of_its_rows():
    rows = [{"round": 1, "loss": 100}, {"round": 2, "loss": 4}, {"round": 3, "loss": 1}, {"round": 4}]
    assert stage_value(rows, "round", "loss", (1, 3), discount=0.5) == 2
    assert stage_value(rows, "round", "loss", (1, 2)) == 4
    assert stage_value(rows, "round", "loss", (3, 4), discount=0.5) == 1


def test_a_large_federation_is_evaluated_in_time_for_the_first_rung():
    large = Source.of(FEDEX_SEARCH).overridden({"data.clients": 200, "data.dirichlet": None})
    assert _plan(large).trials[0].settings.evaluation.every == 1
    assert _plan(large.overridden({"tune.scheduler": "none"})).trials[0].settings.evaluation.every == 5


def test_arms_surround_each_trials_draw_and_one_arm_is_the_paired_control():
    with_arms, control = (
        _plan(Source.of(FEDEX_SEARCH).overridden({"perturb.arms": n})).trials for n in (5, 1)
    )
    for trial, plain in zip(with_arms, control, strict=True):
        first, *others = trial.settings.space.values()
        assert [first] == list(plain.settings.space.values())
        assert first == {name: trial.point.varied[f"train.{name}"] for name in ("lr", "epochs")}
        assert all(0.5 <= arm["lr"] / first["lr"] <= 2 for arm in others)
        assert (len(others), trial.settings.train.batch_size) == (4, 32)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tune.metric": "test_accuracy"}, "must not select on the test set"),
        ({"tune.metric": "finetuned_validation_loss"}, "needs evaluation.finetune"),
        ({"evaluation.every": 4}, "compared after 3 round"),
        ({"tune.budget": 11}, "needs 12 rounds or more"),
        ({"tune.budget": 100}, "cannot use so much; give about 22"),
        ({"tune.samples": 3}, "sets the samples itself"),
        ({"seed": {"grid_search": [0, 1]}}, "no range may be a grid"),
        ({"rounds": {"randint": [8, 12]}}, "same number of rounds"),
        ({"space": {"mu": [0]}}, "perturb makes each trial's space"),
        ({"train": {}}, "give some under train"),
        ({"perturb.eps": 2}, "perturb.eps is 2"),
    ],
)
def test_a_search_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        manyarms.check(FEDEX_SEARCH, overrides=overrides)
