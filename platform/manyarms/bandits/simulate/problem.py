"""Turn the `data` block of a bandit job into the environments that the bandit plays."""

import functools
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from manyarms.bandits.simulate.settings import BanditSettings
from manyarms.core.imports import Reference
from manyarms.envs import TableBanditEnv
from manyarms.envs.making import Env, FlatEnv, first_observation, flattened, make_env
from manyarms.errors import SettingError, as_setting_error
from manyarms.tables.labelled import Labelled, digest
from manyarms.tables.tables import listed
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.base import Context, Policy
from manyarms_models.bandits.features import Encoding, Item
from manyarms_models.bandits.kinds import make_bandit
from manyarms_models.bandits.linear import runner_stream
from manyarms_models.linear import BanditShape

_MAX_ARMS = 1_000_000  # every metrics row names them all
_MAX_ENCODED_CELLS = 2**26  # a larger table is encoded a block at a time


@dataclass(frozen=True)
class Problem:
    """The environments to play, and how their observations become a policy's decisions.

    Attributes:
        settings: The experiment.
        build: Makes the environment of the worker with this index.
        shape: The size of an observation and of an action.
        rows: The number of a table's rows.
        encoding: How a table's columns become features.
        table: Its columns, if they are kept as they are. An observation is then a row's number.
        costs: Each arm's cost, if `data.costs` gives them.
    """

    settings: BanditSettings
    build: Callable[[int], Env]
    shape: BanditShape
    arms: list[Arm]
    fingerprint: str
    description: str
    rows: int | None = None
    encoding: Encoding | None = None
    table: pd.DataFrame | None = None
    costs: np.ndarray | None = None

    @classmethod
    def load(cls, settings: BanditSettings) -> "Problem":
        data = settings.data
        problem = _table(settings) if data.env is None else _environment(settings, data.env)
        return replace(problem, costs=_costs(data.costs, problem)) if data.costs else problem

    def seed(self, *key: int) -> int:
        """Derive a seed from the run's seed and `key`. Different keys give independent seeds."""
        return int(np.random.SeedSequence(self.settings.seed, spawn_key=(0, *key)).generate_state(1)[0])

    @property
    def width(self) -> int:
        """The number of features of an encoded context."""
        return self.encoding.width if self.encoding else self.shape.features

    def new_policy(self, worker: int | None = None) -> Policy:
        """Build an untrained policy for the worker with this index, or for the driver with `None`."""
        settings = self.settings
        arms = None if self.shape.parametric else self.arms
        device = settings.device_here().type if settings.device == "cuda" and worker is not None else "cpu"
        policy = _build(settings, arms, self.encoding or self.shape.features, device)
        stream = runner_stream(settings.seed, worker + 1 if settings.workers and worker is not None else 0)
        policy.rng.bit_generator.state = stream.bit_generator.state
        return policy

    def contexts_of(self, observations: Any) -> Any:
        """Convert a batch of observations to what a bandit's `simulate` takes."""
        if self.table is None:
            return self.shape.features_of(observations)
        return self.table.iloc[observations[:, 0].astype(int)]

    def decision_of(self, observation: Any) -> tuple[Context, list[Item] | None]:
        """Convert an observation to a context, and to its candidates if it brings any."""
        if self.table is not None:
            return dict(zip(self.table.columns, self._records[int(observation[0])], strict=True)), None
        features = np.array(self.shape.features_of(observation), float)  # the env may reuse its array
        if not self.shape.parametric:
            return features, None
        return {}, [{"id": row, "features": vector} for row, vector in enumerate(features)]

    @functools.cached_property
    def _records(self) -> np.ndarray:
        assert self.table is not None
        return self.table.to_numpy(object)


def _build(settings: BanditSettings, arms: list[Arm] | None, features: Any, device: str = "cpu") -> Policy:
    policy = settings.policy
    with as_setting_error("policy"):
        return make_bandit(policy.kind, arms, features, policy.options(), seed=settings.seed, device=device)


def _costs(given: dict[str, float], problem: Problem) -> np.ndarray:
    names = list(map(str, problem.arms))
    if problem.shape.parametric:
        raise SettingError("data.costs", "candidates have no names; give a `cost` in each step's info.")
    if given.keys() != set(names):
        raise SettingError("data.costs", f"it needs a cost for each arm, and for no other: {listed(names)}.")
    return np.array([given[name] for name in names])


def _table(settings: BanditSettings) -> Problem:
    data = settings.data
    labelled = Labelled.load(data, {"label": data.label})
    labels, arms = labelled.labels()
    encoded = labelled.encode(free_text=True)
    recipe = encoded.recipe + ([] if data.bias is False else [{"constant": 1}])
    # The policy is built first, so that one that is too wide is refused before the rows take their memory.
    encoding = _build(settings, arms, Encoding(recipe)).encoding
    table = None
    is_large = encoding and (encoding.free_texts or len(labels) * encoding.width > _MAX_ENCODED_CELLS)
    if encoding is None or (is_large and settings.engine == "native" and settings.data.encoding_version >= 3):
        table = encoded.columns
        contexts = np.arange(len(labels), dtype=float)[:, None]
        hashable = table.assign(
            **{name: table[name].map(np.ndarray.tobytes, "ignore") for name in encoded.encoding.vectors}
        )
        cells = pd.util.hash_pandas_object(hashable, index=False).to_numpy()
    else:
        cells = contexts = encoded.features
        if data.bias is not False:
            cells = contexts = np.column_stack([contexts, np.ones(len(labels))])

    def build(worker: int) -> Env:
        return TableBanditEnv(contexts, labels, shard=(worker, max(1, settings.workers)))

    name = Path(labelled.table.name).name
    size = f"{encoding.width:,} features" if encoding else f"{len(encoded.columns.columns):,} columns"
    description = f"{name}: {len(labels):,} rows, {size}, {len(arms):,} arms{encoded.remarks}"
    shape = BanditShape(len(arms), contexts.shape[1], False)
    fingerprint = digest(cells, labels, np.array(arms))
    encoding = encoding or Encoding(recipe)
    return Problem(settings, build, shape, arms, fingerprint, description, len(labels), encoding, table)


def _environment(settings: BanditSettings, name: str) -> Problem:
    reference = Reference("data.env", name, settings.folder)

    def build(_worker: int) -> Env:
        env = make_env(reference, settings.data.options, "data.options")
        has_candidates = isinstance(env.observation_space, spaces.Dict)
        if has_candidates and isinstance(env.action_space, spaces.MultiDiscrete):
            return env  # its actions are slates
        with as_setting_error("data.env"):
            return flattened(env)

    with closing(build(0)) as env:
        with as_setting_error("data.env"):
            shape = BanditShape.of(env.observation_space, env.action_space)
        if shape.arms > _MAX_ARMS:
            raise SettingError(
                "data.env", f"it has {shape.arms:,} actions; a job takes at most {_MAX_ARMS:,}."
            )
        first_observation(env, 0, "data.env")
        arms: list[Arm] = env.arms if isinstance(env, FlatEnv) else list(range(shape.arms))
    # raises if the policy does not suit the env
    _build(settings, None if shape.parametric else arms, shape.features)
    options_name = "candidates" if shape.parametric else "arms"
    description = f"{name}: {shape.features:,} features, {shape.arms:,} {options_name}"
    slates = f", slates of {shape.slate}" if shape.slate else ""
    return Problem(settings, build, shape, arms, repr(shape) + slates, description + slates)
