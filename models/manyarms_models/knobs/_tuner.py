"""The ask-and-tell tuner, and its table of trials."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from manyarms_models import checks
from manyarms_models.knobs._engines import BanditEngine, Engine, History, log_chance_within
from manyarms_models.knobs._knobs import Knob, described
from manyarms_models.knobs._space import Config, KnobSpace, Point, SpaceExhausted
from manyarms_models.knobs._surrogate import Surrogate, gaussian_ranks, predicts_out_of_sample
from manyarms_models.settings import Configured, checked_settings
from manyarms_models.state import State, Stateful

Goal = Literal["minimize", "maximize"]
"""Whether lower or higher values are better."""

EngineName = Literal["bandit", "ppo", "ppo_direct", "random"]
"""The engines that `KnobTuner` offers."""

_FULL_FIT_STEPS = 40


class TrialTable:
    """The trials as read-only arrays, named as in `History`. Appending a trial takes constant time.

    Attributes:
        tried: The points of the *exact* trials, which were run in this space. The other rows are hints from
            another space.
        best: The row of the lowest cost among the exact trials within their bounds.
    """

    def __init__(self, knobs: int) -> None:
        widths = {"points": knobs, "costs": 1, "exact": 1, "excess": 0, "metrics": 0}
        self._buffers = {name: np.zeros((0, width)) for name, width in widths.items()}
        self._count = 0
        self.tried: set[Point] = set()
        self.best: int | None = None

    def __getitem__(self, name: str) -> np.ndarray:
        view = self._buffers[name][: self._count]
        view.flags.writeable = False
        return view[:, 0] if name in ("costs", "exact") else view

    def append(
        self, point: Point, cost: float, excess: Sequence[float], metrics: Sequence[float], exact: bool
    ) -> None:
        """Add a trial. If it lacks an excess or a metric that other trials have, that entry is NaN."""
        row = {"points": point, "costs": [cost], "exact": [exact], "excess": excess, "metrics": metrics}
        for name, values in row.items():
            buffer = self._buffers[name]
            more_rows = self._count + 1 if self._count == len(buffer) else 0
            more_columns = max(0, len(values) - buffer.shape[1])
            if more_rows or more_columns:
                buffer = np.pad(buffer, ((0, more_rows), (0, more_columns)), constant_values=np.nan)
                self._buffers[name] = buffer
            buffer[self._count, : len(values)] = values
        if exact:
            self.tried.add(point)
            lowest = np.inf if self.best is None else self["costs"][self.best]
            if cost < lowest and not any(each > 0 for each in excess):
                self.best = self._count
        self._count += 1


class KnobTuner(Configured):
    """An ask-and-tell tuner. It suggests configurations, never the same twice, and learns from results.

    Args:
        knobs: By name, a list of values, `Options` or a `Range`.
        goal: `minimize` or `maximize`.
        engine: `bandit`; `ppo`, trained on a surrogate; `ppo_direct`, trained on the trials; or `random`.
        constraints: Conditions that every configuration meets, such as `"workers * buffer <= 4096"`.
        only_if: For a knob's name, the condition under which that knob is active. An inactive knob is left
            out of the configuration.
        random_starts: The trials that are random before the engine takes over.
        seed: Seeds the suggestions.

    Raises:
        ValueError: If a knob has no values, or a condition cannot be read.

    Examples:
        >>> tuner = KnobTuner({"threads": [1, 2, 4, 8], "codec": ["gzip", "xz"]})
        >>> for _ in range(8):
        ...     config = tuner.ask()
        ...     tuner.tell(config, abs(config["threads"] - 4) + len(config["codec"]))
        >>> tuner.best_config
        {'threads': 4, 'codec': 'xz'}
    """

    stored = ("_asked", "_engine")

    @checked_settings
    def __init__(
        self,
        knobs: Mapping[str, Knob | Iterable[Any]],
        *,
        goal: Goal = "minimize",
        engine: EngineName = "bandit",
        constraints: str | Sequence[str] = (),
        only_if: Mapping[str, str] | None = None,
        random_starts: Annotated[int, Field(ge=0)] = 10,
        seed: int | None = 0,
    ) -> None:
        self.space = KnobSpace(knobs, constraints, only_if)
        self.engine = engine
        self.random_starts = random_starts
        self.seed = checks.seed_or_entropy(seed)
        self._engine = _engine_type(engine)(self.space, self.seed)
        self._sign = 1 if goal == "minimize" else -1
        self._table = TrialTable(len(self.space.knobs))
        self._pending: list[Point] = []
        self._asked = 0

    @property
    def trials(self) -> list[tuple[Config, float | None]]:
        """The configuration and the value of each reported trial, in order. A failure's value is `None`."""
        return [self._trial(row) for row in np.flatnonzero(self._table["exact"]).tolist()]

    @property
    def best_config(self) -> Config | None:
        """The best trial's configuration among those within their bounds, or `None` if there is none."""
        return None if self._table.best is None else self._trial(self._table.best)[0]

    @property
    def best_value(self) -> float | None:
        """The value of `best_config`."""
        return None if self._table.best is None else self._trial(self._table.best)[1]

    def ask(self) -> Config:
        """Suggest a configuration. Several may be pending at once.

        Returns:
            A value for each active knob.

        Raises:
            SpaceExhausted: If every allowed configuration has been asked for or told.
        """
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self._asked,)))
        history = self._history()
        informed = len(history.costs) >= max(2, self.random_starts)
        engine = self._engine
        ranked = engine.candidates(history, rng) if informed else engine.openings(self.random_starts)
        taken = self._table.tried
        pending = set(self._pending)
        for candidate in map(tuple, itertools.chain(ranked, self.space.anything(rng))):
            if candidate in taken or candidate in pending:
                continue
            config = self.space.config(candidate)
            if not self.space.allows(config):
                continue
            if (point := self.space.point(config)) not in taken and point not in pending:
                self._pending.append(point)
                self._asked += 1
                return config
        count = len(taken | pending)
        raise SpaceExhausted(f"After {count:,} configuration(s), no other allowed one could be found.")

    def tell(
        self,
        config: Mapping[str, Any],
        value: float | None,
        *,
        excess: Sequence[float] = (),
        metrics: Sequence[float] = (),
    ) -> None:
        """Report a trial.

        Args:
            config: Any configuration in the space, asked for or not.
            value: A number, or an array or tensor that holds one. `None`, NaN or infinity is a failure.
            excess: For each bound, how far the trial went past it, such as `latency - 50`; 0 or less meets
                it. The search then looks for the best value within all the bounds.
            metrics: Costs that trade off, lower being better. With two or more, some of the trials go to
                covering their Pareto front.

        Raises:
            ValueError: If the configuration is not in the space, or `value`, an excess or a metric is not a
                number.
        """
        point = self.space.point(config)
        self._table.append(point, *self._figures(value, excess, metrics), exact=True)
        if point in self._pending:
            self._pending.remove(point)

    def hint(
        self,
        config: Mapping[str, Any],
        value: float | None,
        *,
        excess: Sequence[float] = (),
        metrics: Sequence[float] = (),
    ) -> None:
        """Learn from a trial of a similar space, such as one with other ranges.

        The hint is not listed in `trials`, and its configuration may still be suggested. A trial that lies
        far outside a range, or has an option that is gone, is ignored.

        Args:
            config: The trial's configuration. Names that are not knobs here are left out.
            value: As for `tell`.
            excess: As for `tell`.
            metrics: As for `tell`.

        Raises:
            ValueError: If `value`, an excess or a metric is not a number.
        """
        figures = self._figures(value, excess, metrics)
        if (point := self.space.nearest(config)) is not None:
            self._table.append(point, *figures, exact=False)

    def chances_within_bounds(self, configs: Sequence[Mapping[str, Any]], repeats: int = 4) -> list[float]:
        """Estimate each configuration's probability of meeting the bounds, from every `excess` reported.

        Args:
            configs: Configurations in the space.
            repeats: How often each configuration would be measured, 2 or more.

        Returns:
            For each, the chance that those measurements would confirm every bound, by a t-test at 95%.

        Raises:
            ValueError: If a configuration is not in the space, or there are too few repeats.
        """
        checks.whole_number("repeats", repeats, at_least=2)
        history = self._history().best_first()
        points = self._rows(list(map(self.space.point, configs)))
        chances = np.ones(len(points))
        for excess in history.excess.T:
            log_chance = log_chance_within(
                Surrogate(self.space), history.points, excess, _FULL_FIT_STEPS, repeats
            )
            chances *= np.exp(log_chance(points))
        return chances.tolist()

    def importance(self) -> dict[str, float]:
        """Estimate which knobs matter, from a model of the trials' ranks.

        Returns:
            Each knob's share of the variation that the model predicts. All are 0 unless, in
            cross-validation, it predicts trials that it has not seen.
        """
        history = self._history().best_first()
        scores = gaussian_ranks(history.costs) if len(history.costs) else history.costs
        if not predicts_out_of_sample(self.space, history.points, scores):
            return dict.fromkeys(self.space.names, 0.0)
        surrogate = Surrogate(self.space)
        surrogate.fit(history.points, scores, history.pending[:0], _FULL_FIT_STEPS)
        shares = surrogate.importance(np.random.default_rng(0))
        return dict(zip(self.space.names, shares.tolist(), strict=True))

    def arguments(self) -> State:
        return super().arguments() | self.space.describe() | {"seed": self.seed}

    def get_state(self) -> State:
        return super().get_state() | {
            "history": self._history()._asdict() | {"exact": self._table["exact"] == 1}
        }

    def set_state(self, state: State) -> None:
        self.set_progress(state)
        self._table = TrialTable(len(self.space.knobs))
        columns = (
            state["history"][name].tolist() for name in ("points", "costs", "excess", "metrics", "exact")
        )
        for point, *figures in zip(*columns, strict=True):
            self._table.append(tuple(point), *figures)
        self._pending = list(map(tuple, state["history"]["pending"].tolist()))

    @classmethod
    def from_state(cls, state: State, **arguments: Any) -> Self:
        knobs = {name: described(description) for name, description in state["arguments"]["knobs"].items()}
        return super().from_state(state, knobs=knobs, **arguments)

    def get_progress(self) -> State:
        """Return the state without the trials, for a caller that stores the trials itself."""
        return Stateful.get_state(self)

    def set_progress(self, progress: State) -> None:
        """Continue from another tuner's progress. This tuner must also be told the same trials.

        Args:
            progress: What that tuner's `get_progress` gave.
        """
        super().set_state(progress)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": self._engine.get_state()}  # RLlib's policy does not pickle

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._engine = _engine_type(self.engine)(self.space, self.seed)
        self._engine.set_state(state["_engine"])

    def _figures(
        self, value: Any, excess: Sequence[float], metrics: Sequence[float]
    ) -> tuple[float, list[float], list[float]]:
        return (
            self._sign * _number("value", value),
            [_number("excess", each) for each in excess],
            [_number("metrics", each) for each in metrics],
        )

    def _trial(self, row: int) -> tuple[Config, float | None]:
        cost = float(self._table["costs"][row])
        return self.space.config(self._table["points"][row]), None if math.isnan(cost) else self._sign * cost

    def _rows(self, points: Sequence[Point]) -> np.ndarray:
        return np.array(points, float).reshape(-1, len(self.space.names))

    def _history(self) -> History:
        table = self._table
        return History(
            table["points"], table["costs"], self._rows(self._pending), table["excess"], table["metrics"]
        )


def _number(name: str, value: Any) -> float:
    """Convert to a float, with NaN for `None` and for what is not finite."""
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    if value is not None and (isinstance(value, bool | complex) or not isinstance(value, Number)):
        raise ValueError(f"{name} is {value!r}; it must be one number, or None for a failure.")
    number = math.nan if value is None else float(value)  # type: ignore[arg-type]
    return number if math.isfinite(number) else math.nan


def _engine_type(name: str) -> type[Engine]:
    if name.startswith("ppo"):
        from manyarms_models.knobs._env import DirectPPO, SurrogatePPO  # they load Gymnasium

        return SurrogatePPO if name == "ppo" else DirectPPO
    return BanditEngine if name == "bandit" else Engine
