"""What FedEx adds to a search's trial: arms near the configuration that it drew, and timely evaluations."""

from dataclasses import replace

from manyarms.core.search import Point, TuneSettings
from manyarms.core.settings import Block
from manyarms.errors import SettingError
from manyarms.federated.settings import NO_RANGES, Perturbation
from manyarms.federated.streams import Stream
from manyarms_models.federated.space import neighbours

EVERY_ROUND = ("global_loss", "refine_loss", "entropy", "mle")
"""The objectives that need no evaluation."""


class _WithPerturbation(Block):
    perturb: Perturbation


def complete_trial(point: Point, tune: TuneSettings) -> Point:
    """Give the trial its own space, and evaluate it every round if a scheduler compares evaluations."""
    evaluation = point.source.values.get("evaluation") or {}
    compares_evaluations = tune.scheduler != "none" and tune.metric not in EVERY_ROUND
    if compares_evaluations and isinstance(evaluation, dict) and evaluation.get("every") is None:
        point = replace(point, source=point.source.overridden({"evaluation.every": 1}))
    return _with_neighbours(point, tune)


def _with_neighbours(point: Point, tune: TuneSettings) -> Point:
    """Put a flat `space` in place of `perturb`, so that the trial's settings can run alone."""
    values = dict(point.source.values)
    if (given := values.pop("perturb", None)) is None:
        return point
    perturb = replace(point.source, values={"perturb": given}).validated(_WithPerturbation).perturb
    ranges = {
        key.removeprefix("train."): each
        for key, each in point.ranges.items()
        if key.startswith("train.") and not key.startswith("train.schedule")
    }
    if not ranges:
        raise SettingError("perturb", NO_RANGES)
    for key in values.keys() & {"space", "arms"}:
        raise SettingError(key, "perturb makes each trial's space; remove one of the two.")
    if "test" in str(tune.metric):
        raise SettingError("tune.metric", "this search must not select on the test set. Use validation_loss.")
    rng = Stream.NEIGHBOURS.rng(tune.seed or 0, point.sample)
    values["space"] = neighbours(values["train"], ranges, perturb.arms, perturb.eps, rng)
    values["train"] = {name: value for name, value in values["train"].items() if name not in ranges}
    return replace(point, source=replace(point.source, values=values))
