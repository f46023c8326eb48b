"""Asking for configurations and telling how they did."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, get_args

import numpy as np

from manyarms_models import checks
from manyarms_models.knobs._engines import BanditEngine, Engine, History
from manyarms_models.knobs._knobs import Knob, described
from manyarms_models.knobs._space import Config, KnobSpace, Point, SpaceExhausted
from manyarms_models.knobs._surrogate import Surrogate, gaussian_ranks
from manyarms_models.state import State

Goal = Literal["minimize", "maximize"]
EngineName = Literal["bandit", "ppo", "ppo_direct", "random"]


class KnobTuner:
    """Suggests configurations, never the same one twice, and learns from how they did.

    Args:
        knobs: By name, a list of values, `Options` or a `Range`.
        goal: `minimize` or `maximize`.
        engine: `bandit`; `ppo`, trained on a surrogate; `ppo_direct`, trained on the trials; or `random`.
        constraints: Conditions that every configuration meets, such as `"workers * buffer <= 4096"`.
        only_if: By knob, the condition under which it matters. Otherwise it is left out of the configuration.
        random_starts: The trials that are random before the engine takes over.
        seed: Seeds the suggestions.
    """

    def __init__(
        self,
        knobs: Mapping[str, Knob | Iterable[Any]],
        *,
        goal: Goal = "minimize",
        engine: EngineName = "bandit",
        constraints: Sequence[str] = (),
        only_if: Mapping[str, str] | None = None,
        random_starts: int = 10,
        seed: int | None = 0,
    ) -> None:
        self.space = KnobSpace(knobs, constraints, only_if)
        self.goal = checks.one_of("goal", goal, get_args(Goal))
        self.engine = checks.one_of("engine", engine, get_args(EngineName))
        self.random_starts = checks.whole_number("random_starts", random_starts, at_least=0)
        self.seed = checks.seed_or_entropy(seed)
        self._engine = _engine_type(engine)(self.space, self.seed)
        self._sign = 1 if goal == "minimize" else -1
        self._told: list[Point] = []
        self._costs: list[float] = []
        self._pending: list[Point] = []
        self._asked = 0

    @property
    def trials(self) -> list[tuple[Config, float | None]]:
        """What has been told, in order. A failed trial has `None`."""
        values = [None if math.isnan(cost) else self._sign * cost for cost in self._costs]
        return list(zip(map(self.space.config, self._told), values, strict=True))

    @property
    def best_config(self) -> Config | None:
        """That of the best single trial, which noise flatters. `None` until one has succeeded."""
        return None if self.best_value is None else self.space.config(self._told[np.nanargmin(self._costs)])

    @property
    def best_value(self) -> float | None:
        best = min((cost for cost in self._costs if not math.isnan(cost)), default=None)
        return None if best is None else self._sign * best

    def ask(self) -> Config:
        """The next configuration to try. Several may be pending. At the end, raises `SpaceExhausted`."""
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self._asked,)))
        taken = {*self._told, *self._pending}
        history = self._history()
        informed = len(self._told) >= max(2, self.random_starts)
        engine = self._engine
        ranked = engine.candidates(history, rng) if informed else engine.openings(self.random_starts)
        for candidate in itertools.chain(ranked, self.space.anything(rng)):
            if tuple(candidate) in taken:
                continue
            config = self.space.config(candidate)
            if self.space.allows(config) and (point := self.space.point(config)) not in taken:
                self._pending.append(point)
                self._asked += 1
                return config
        raise SpaceExhausted(f"After {len(taken):,} configuration(s), no other allowed one could be found.")

    def tell(self, config: Mapping[str, Any], value: float | None) -> None:
        """Report a trial: any configuration in the space, asked for or not. `None` is a failure."""
        point = self.space.point(config)
        cost = math.nan if value is None else self._sign * checks.number("value (None for a failure)", value)
        if point in self._pending:
            self._pending.remove(point)
        self._told.append(point)
        self._costs.append(cost)

    def importance(self) -> dict[str, float]:
        """Each knob's share of the variation in the trials' ranks, as a model of them estimates it."""
        history = self._history()
        surrogate = Surrogate(self.space)
        if len(history.costs) < 2:
            return dict.fromkeys(self.space.names, 0.0)
        surrogate.fit(history.points, gaussian_ranks(history.costs), history.pending[:0], steps=60)
        return dict(
            zip(self.space.names, surrogate.importance(np.random.default_rng(0)).tolist(), strict=True)
        )

    def get_state(self) -> State:
        """Everything that `from_state` needs to go on with identical suggestions."""
        options = {name: getattr(self, name) for name in ("goal", "engine", "random_starts", "seed")}
        progress = {
            "history": self._history()._asdict(),
            "asked": self._asked,
            "learnt": self._engine.get_state(),
        }
        return {"space": self.space.describe(), "options": options} | progress

    @classmethod
    def from_state(cls, state: State) -> Self:
        knobs = {name: described(description) for name, description in state["space"]["knobs"].items()}
        tuner = cls(**state["space"] | {"knobs": knobs}, **state["options"])
        history = History(**state["history"])
        tuner._told, tuner._pending = (
            list(map(tuple, rows.tolist())) for rows in (history.points, history.pending)
        )
        tuner._costs = history.costs.tolist()
        tuner._asked = state["asked"]
        tuner._engine.set_state(state["learnt"])
        return tuner

    def _history(self) -> History:
        told, pending = (
            np.array(rows, float).reshape(-1, len(self.space.names)) for rows in (self._told, self._pending)
        )
        return History(told, np.array(self._costs), pending)


def _engine_type(name: str) -> type[Engine]:
    if name.startswith("ppo"):
        from manyarms_models.knobs._ppo import DirectPPO, SurrogatePPO  # they load Gymnasium

        return SurrogatePPO if name == "ppo" else DirectPPO
    return BanditEngine if name == "bandit" else Engine
