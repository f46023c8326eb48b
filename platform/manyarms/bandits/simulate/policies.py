"""Building the bandit that `policy` describes, and merging what its copies learn."""

from typing import Any, NamedTuple

import numpy as np

from manyarms.bandits.simulate.settings import BanditSettings
from manyarms.errors import SettingError
from manyarms_models.bandits import linear
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.kinds import make_bandit
from manyarms_models.bandits.vectors import Additive, VectorBandit


class Rows(NamedTuple):
    """The arguments of a batch's `learn`."""

    contexts: np.ndarray
    arms: np.ndarray
    rewards: np.ndarray


def new_bandit(
    settings: BanditSettings,
    shape: linear.BanditShape,
    *,
    worker: int | None = None,
    arms: list[Arm] | None = None,
) -> VectorBandit:
    """One that knows nothing yet: a worker's, or else the driver's. Arms are numbered unless named."""
    kind = settings.policy.kind
    options = settings.policy.options()
    device = settings.device_here().type if settings.device == "cuda" and worker is not None else "cpu"
    bandit: VectorBandit
    if not shape.parametric:
        bandit = make_bandit(
            kind, arms or shape.arms, shape.features, options, seed=settings.seed, device=device
        )
    elif kind in linear.KINDS:
        bandit = linear.ParametricBandit(
            shape.features, kind=kind, **options, seed=settings.seed, device=device
        )
    else:
        raise SettingError("policy.kind", f"{kind} needs fixed arms, and these are candidates. Use ucb.")
    stream = linear.runner_stream(settings.seed, worker + 1 if settings.workers and worker is not None else 0)
    bandit.rng.bit_generator.state = stream.bit_generator.state
    return bandit


def merge(bandit: Any, updates: list[Any]) -> None:
    """Learn once all that the workers have, each of which began with this bandit's knowledge.

    The first worker's update is its knowledge. The others' are too if it is additive, or else their rows.
    """
    if isinstance(bandit, Additive):
        bandit.merge_descendants(updates)
        return
    bandit.set_posterior(updates[0])
    for update in updates[1:]:
        for rows in update:
            bandit.learn(*rows)
