"""What the bandit plays: the `data` block, as environments."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from manyarms.bandits.simulate.policies import new_bandit
from manyarms.bandits.simulate.resumable_env import EnvMaker
from manyarms.bandits.simulate.settings import BanditSettings
from manyarms.core.imports import Reference
from manyarms.envs import TableBanditEnv
from manyarms.envs.flattening import FlatEnv, flattened
from manyarms.envs.making import Env, first_observation, make_env
from manyarms.errors import SettingError, as_setting_error
from manyarms.tables.labelled import Labelled, digest
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.linear import BanditShape

_MAX_ARMS = 1_000_000  # every metrics row names them all


@dataclass(frozen=True)
class Problem:
    maker: Callable[[int, int, int], EnvMaker]
    """(run's seed, worker, workers) → how to make that worker's environment."""
    shape: BanditShape
    arms: list[Arm]
    fingerprint: str
    description: str
    rows: int | None = None
    encoding: list[dict[str, Any]] | None = None

    @classmethod
    def load(cls, settings: BanditSettings) -> "Problem":
        data = settings.data
        return _table(settings) if data.env is None else _environment(data.env, data.options, settings.folder)


def derived_seed(seed: int, *key: int) -> int:
    """A seed that is independent of the run's own, and of those with another key."""
    return int(np.random.SeedSequence(seed, spawn_key=(0, *key)).generate_state(1)[0])


def _table(settings: BanditSettings) -> Problem:
    data = settings.data
    labelled = Labelled.load(data, {"label": data.label})
    labels, arms = labelled.labels()
    encoded = labelled.encode()
    with as_setting_error("data"):  # refuse a bandit that is too wide before the rows take their memory
        new_bandit(settings, BanditShape(len(arms), encoded.encoding.width + (data.bias is not False), False))
    contexts = encoded.features
    recipe = encoded.recipe
    if data.bias is not False:
        contexts = np.column_stack([contexts, np.ones(len(labels))])
        recipe = [*recipe, {"constant": 1}]

    def make(seed: int, worker: int, workers: int) -> EnvMaker:
        build = partial(TableBanditEnv, contexts, labels, shard=(worker, workers))
        return EnvMaker(build, build_seed=derived_seed(seed), reset_seed=derived_seed(seed))

    rows, features = contexts.shape
    description = (
        f"{Path(labelled.table.name).name}: {rows:,} rows, {features:,} features, {len(arms):,} arms"
    )
    description += encoded.remarks
    fingerprint = digest(contexts, labels, np.array(arms))
    return Problem(
        make, BanditShape(len(arms), features, False), arms, fingerprint, description, rows, recipe
    )


def _environment(name: str, options: dict[str, Any], folder: Path) -> Problem:
    reference = Reference("data.env", name, folder)

    def build() -> Env:
        env = make_env(reference, options, "data.options")
        has_candidates = isinstance(env.observation_space, spaces.Dict)
        if has_candidates and isinstance(env.action_space, spaces.MultiDiscrete):
            return env  # its actions are slates
        with as_setting_error("data.env"):
            return flattened(env)

    def make(seed: int, worker: int, workers: int) -> EnvMaker:
        return EnvMaker(build, build_seed=derived_seed(seed), reset_seed=derived_seed(seed, worker))

    with closing(build()) as env:
        with as_setting_error("data.env"):
            shape = BanditShape.of(env.observation_space, env.action_space)
        if shape.arms > _MAX_ARMS:
            raise SettingError(
                "data.env", f"it has {shape.arms:,} actions; a job takes at most {_MAX_ARMS:,}."
            )
        first_observation(env, 0, "data.env")
        arms: list[Arm] = env.arms if isinstance(env, FlatEnv) else list(range(shape.arms))
    options_name = "candidates" if shape.parametric else "arms"
    description = f"{name}: {shape.features:,} features, {shape.arms:,} {options_name}"
    slates = f", slates of {shape.slate}" if shape.slate else ""
    return Problem(make, shape, arms, repr(shape) + slates, description + slates)
