"""Federated training that tunes its own optimiser, learning rate and server step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from manyarms_models import checks
from manyarms_models.federated.aggregation import mean_loss
from manyarms_models.federated.fedex import FedExPolicy, as_counts, as_numbers
from manyarms_models.federated.pfedex import PFedExPolicy, restore_policy
from manyarms_models.federated.range_test import MAX_PROBES, RangeTest, range_test
from manyarms_models.settings import Configured, checked_settings
from manyarms_models.state import State, Stateful

Action = Literal["average", "step", "roll_back", "restart"]

_MOMENTUM = 0.8
_VOTE_STEP = 0.2  # in ln lr, as are the next three
_ROLL_BACK_STEP = 0.35
_RESTART_STEP = 1.2
_CEILING_STEP = 0.05
_MAX_GROWTH = 100
_VOTE_TOLERANCE = 0.08
_LOCAL_TOLERANCE = 0.5
_DIVERGENCE_RATIO = 3
_FLOOR_MARGIN = 0.05
_CONVERGED = 1e-5
_DEAD_SHARE = 0.1
_COLLAPSE_SHARE = 0.2
_COLLAPSE_DEVIATIONS = 4
_DENSITY_SMOOTHING = 0.2
_ROLL_BACKS_BEFORE_RESTART = 2
_AVERAGING_RATE = 0.2
_AVERAGED_SPANS = 10
_LONG_RUN = 25  # rounds


class Decision(NamedTuple):
    """What the tuner decided from one round's losses.

    Attributes:
        vote: 1 if the rate was raised, -1 if it was lowered, and 0 if there was nothing to compare.
        action: `average` folds the live model into the average and then applies the update; `step` only
            applies it. `roll_back` discards it and returns to the average, and `restart` returns to the
            initial model.
    """

    vote: int
    action: Action


class AutoFedPolicy(Configured):
    """Chooses the clients' optimiser and learning rate within one run, and undoes rounds that diverge.

    Clients train from the `live` model with `optimizer` at the rate `lr`. The server moves that model with
    Nesterov momentum and keeps its running average, `averaged`, which is the result. Each round, clients
    report their validation loss with both models. While the live model is better, training is limited by slow
    progress, so the rate goes up. Otherwise training is limited by noise, so the rate goes down. Weights are
    one flat vector.

    Args:
        rounds: How many rounds the run will have. The rate is lowered more readily towards the end.
        space: Other hyperparameters, for `fedex` to choose among in the same run; see `SearchSpace`.
        optimizers: The optimisers that your clients can run, in order of preference. Any but `sgd` is taken
            to be adaptive like Adam, with steps about as long as the rate.
        seed: Seeds the draws from `space`.

    Attributes:
        fedex: The policy over `space`, or `None`. Call its `sample` and `update` as in any other loop.
        optimizer: The optimiser that the clients should run. It is also set during each call of `start`'s
            `train`.

    Raises:
        ValueError: If `rounds` is not a whole number above 0, or `space` is malformed or sets `lr`.

    Examples:
        >>> optima = np.array([[1.0, 2.0], [3.0, 2.0]])  # two clients, each with a quadratic loss
        >>> def losses(weights):
        ...     return np.square(weights - optima).sum(axis=1)
        >>> def train(weights, lr):
        ...     return np.mean(-lr * 2 * (weights - optima), axis=0)
        >>> policy = AutoFedPolicy(rounds=50)
        >>> test = policy.start(np.zeros(2), train, lambda weights: losses(weights).mean())
        >>> for _ in range(50):
        ...     update = train(policy.live, policy.lr)
        ...     decision = policy.update(update, losses(policy.live), losses(policy.averaged), counts=[1, 1])
        >>> policy.averaged.round(1)
        array([2., 2.])
    """

    stored = ("optimizer", "_tuner", "_model", "fedex")
    optimizers: list[str]
    space: dict[str, Any] | None

    @checked_settings
    def __init__(
        self,
        rounds: int,
        *,
        space: Any = None,
        optimizers: Annotated[list[str], Field(min_length=1)] = ["sgd"],  # noqa: B006 (it is copied)
        seed: int | None = 0,
    ) -> None:
        self.total_rounds = checks.whole_number("rounds", rounds, at_least=1)
        self.optimizer = optimizers[0]
        self.fedex: FedExPolicy | PFedExPolicy | None = None
        if space is not None:
            self.fedex = FedExPolicy(space, seed=seed)
            self.space = self.fedex.space.definition
            if "lr" in self.fedex.space.names:
                raise ValueError("The space sets lr, which this policy tunes itself; remove it.")
        self._tuner: _RateTuner | None = None
        self._model: _AveragedModel | None = None

    @property
    def started(self) -> bool:
        """Whether `start` has been called. A policy that was saved after `start` continues with `update`."""
        return self._tuner is not None

    @property
    def rounds(self) -> int:
        """How many times `update` has been called."""
        return self._tuner.rounds if self._tuner else 0

    @property
    def lr(self) -> float:
        """The learning rate for the next round's clients."""
        return self._running()[0].lr

    @property
    def live(self) -> np.ndarray:
        """A copy of the weights that the next round's clients train from."""
        return self._running()[1].live.copy()

    @property
    def averaged(self) -> np.ndarray:
        """A copy of the running average of the live weights: the model to evaluate and to keep."""
        return self._running()[1].averaged.copy()

    def start(
        self,
        weights: ArrayLike,
        train: Callable[[np.ndarray, float], ArrayLike],
        evaluate: Callable[[np.ndarray], float],
        *,
        buffers: ArrayLike | None = None,
        max_probes: int = MAX_PROBES,
    ) -> RangeTest:
        """Take the initial model, and find the optimiser and the first learning rate by a range test.

        Args:
            weights: The initial model.
            train: `train(weights, lr)` gives the mean change that a few clients make to `weights` with this
                policy's `optimizer`. Use the same clients and batches in every call; three are enough.
            evaluate: `evaluate(weights)` gives the mean validation loss of one fixed cohort.
            buffers: A mask of the weights that no gradient trains, such as batch norm's statistics.
            max_probes: The most calls of `train`.

        Returns:
            What was tried, and what was chosen.

        Raises:
            ValueError: If it has started already, a shape is wrong, or the initial loss is not finite.
        """
        initial, trainable = self._checked_start(weights, buffers)

        def train_with(optimizer: str, lr: float) -> np.ndarray:
            self.optimizer = optimizer
            return _as_update(train(initial.copy(), lr), initial)

        probes = checks.whole_number("max_probes", max_probes, at_least=0)
        test = range_test(
            initial, trainable, train_with, lambda x: evaluate(x.copy()), self.optimizers, probes
        )
        self.start_with(initial, test, buffers=buffers)
        return test

    def start_with(self, weights: ArrayLike, test: RangeTest, *, buffers: ArrayLike | None = None) -> None:
        """Set the initial model, with an optimiser and a learning rate found without `start`'s range test.

        Args:
            weights: The initial model.
            test: The optimiser and the learning rate to start with.
            buffers: A mask of the weights that no gradient trains.

        Raises:
            ValueError: If it has started already, or a shape is wrong.
        """
        initial, trainable = self._checked_start(weights, buffers)
        self.optimizer = test.optimizer
        first = (test.lr, test.initial_loss, test.density)
        self._tuner = _RateTuner(self.total_rounds, *first, test.lr, _MAX_GROWTH * test.lr, *first[1:])
        self._model = _AveragedModel(initial, initial, initial, np.zeros_like(initial), trainable)

    def update(
        self,
        update: ArrayLike | None,
        live: ArrayLike,
        averaged: ArrayLike,
        counts: ArrayLike,
        trained: ArrayLike | None = None,
    ) -> Decision:
        """Learn from one round, and move both models.

        The live model enters the average only once clients have measured it. So after the last round, call
        this once more with their losses and no update.

        Args:
            update: The clients' mean change to the live weights, or `None` if none trained. An update that is
                not finite rolls the round back.
            live: Each client's validation loss with the live model, before training. It may be negative.
            averaged: The same with the averaged model.
            counts: Each client's number of validation rows. A client with none is ignored.
            trained: Each client's validation loss after training. With it, a rate that is too high is
                noticed sooner.

        Returns:
            The vote on the rate, and what became of the update.

        Raises:
            ValueError: If the policy has not started, or a shape is wrong. Nothing changes.
        """
        tuner, model = self._running()
        change = None if update is None else _as_update(update, model.live)
        rows = as_counts(counts)
        losses = [
            as_numbers(name, each, rows.shape) for name, each in {"live": live, "averaged": averaged}.items()
        ]
        losses.append(
            np.full(rows.shape, np.nan) if trained is None else as_numbers("trained", trained, rows.shape)
        )
        decision = tuner.decide(losses[0], losses[1], losses[2], rows, model.density(change))
        self.apply(decision, change)
        return decision

    def apply(self, decision: Decision, update: np.ndarray | None) -> None:
        """Apply a decision that was made outside `update`, such as by a differentially private vote.

        Args:
            decision: The vote on the rate, and what to do with the update.
            update: The clients' mean change to the live weights, or `None`.
        """
        tuner, model = self._running()
        # The average forgets the first rounds quickly, and later spans a tenth of a long run.
        # With time to spare, SGD does better if the average lags at first, since its rate then climbs longer.
        highest = _AVERAGING_RATE if self.optimizer == "sgd" and self.total_rounds >= _LONG_RUN else 1.0
        lowest = min(_AVERAGING_RATE, _AVERAGED_SPANS / self.total_rounds)
        rate = min(highest, max(lowest, 3 / (tuner.rounds + 1)))
        model.apply(decision.action, update, rate)
        tuner.apply(decision)

    def arguments(self) -> State:
        """List the constructor's arguments.

        Returns:
            JSON values, by keyword.
        """
        return super().arguments() | {"rounds": self.total_rounds}

    def set_state(self, state: State) -> None:
        """Replace what has been learnt, the weights included.

        Args:
            state: What `get_state` returned.
        """
        self.optimizer = state["optimizer"]
        self.fedex = state["fedex"] and restore_policy(state["fedex"])
        self._tuner = state["tuner"] and _RateTuner(**state["tuner"])
        self._model = state["model"] and _AveragedModel(**{k: v.copy() for k, v in state["model"].items()})

    def _checked_start(self, weights: ArrayLike, buffers: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
        if self.started:
            raise ValueError("This policy has started already. Go on with update, or make a new one.")
        initial = as_numbers("weights", weights).copy()
        trainable = np.ones(initial.shape, bool) if buffers is None else ~np.asarray(buffers, bool)
        if initial.ndim != 1 or trainable.shape != initial.shape or not trainable.any():
            raise ValueError(
                "weights must be one flat vector, and buffers a same-length mask that is not all True."
            )
        return initial, trainable

    def _running(self) -> "tuple[_RateTuner, _AveragedModel]":
        if self._tuner is None or self._model is None:
            raise ValueError("This policy has no model yet. Call start first.")
        return self._tuner, self._model


@dataclass
class _AveragedModel(Stateful):
    """Nesterov momentum on the clients' mean update, and a running average of the result."""

    stored = ("initial", "live", "averaged", "velocity", "trainable")
    initial: np.ndarray
    live: np.ndarray
    averaged: np.ndarray
    velocity: np.ndarray
    trainable: np.ndarray
    """A mask of the trainable weights.

    The rest are buffers, which take the plain update, since momentum could make a variance negative.
    """

    def density(self, update: np.ndarray | None) -> float | None:
        """Return the share of the trainable weights that an update changes, or NaN if it is not finite."""
        if update is None:
            return None
        return float(np.mean(update[self.trainable] != 0)) if np.isfinite(update).all() else math.nan

    def apply(self, action: Action, update: np.ndarray | None, averaging_rate: float) -> None:
        if action == "restart":
            self.averaged = self.initial
        if action in ("restart", "roll_back"):
            self.live = self.averaged
            self.velocity = np.zeros_like(self.live)
            return
        if action == "average":
            gap = np.zeros_like(self.live)
            # Masks among the buffers hold −∞, and −∞ minus −∞ is NaN.
            np.subtract(self.live, self.averaged, out=gap, where=self.live != self.averaged)
            self.averaged = self.averaged + averaging_rate * gap
        if update is not None:
            self.velocity = _MOMENTUM * self.velocity + update * self.trainable
            self.live = self.live + update + _MOMENTUM * self.velocity


@dataclass
class _RateTuner(Stateful):
    """Adjusts the learning rate, and detects a model that diverges or whose units die."""

    total_rounds: int
    initial_lr: float
    initial_loss: float
    initial_density: float
    lr: float
    ceiling: float
    lowest_loss: float
    density: float
    """A running mean of the share of the trainable weights that accepted updates change."""
    density_deviation: float | None = None
    """The running mean absolute deviation of `density`. It is large with sparse gradients."""
    rounds: int = 0
    roll_backs_in_a_row: int = 0
    stored = tuple(__annotations__)

    def decide(
        self,
        live: np.ndarray,
        averaged: np.ndarray,
        trained: np.ndarray,
        counts: np.ndarray,
        density: float | None,
    ) -> Decision:
        """Decide on a round from its clients' losses and its update's density, `None` if it has no update."""
        counted = (counts > 0) & np.isfinite(averaged)
        reported = np.concatenate([averaged[counted], trained[counted]])
        self.lowest_loss = float(reported.min(initial=self.lowest_loss, where=np.isfinite(reported)))
        live_loss, averaged_loss = (mean_loss(losses, counts, counted) for losses in (live, averaged))
        vote = 0
        action: Action = "step"
        if self.rounds and counted.any():
            scale = averaged_loss - self._floor()
            tolerance = _VOTE_TOLERANCE * max(0, 1 - self.rounds / self.total_rounds)
            # The average lags, so the live model can lead it even when local training has become unstable.
            trained_loss = mean_loss(trained, counts, counted & np.isfinite(trained))
            is_unstable = trained_loss - averaged_loss > _LOCAL_TOLERANCE * scale
            vote = 1 if live_loss - averaged_loss < tolerance * scale and not is_unstable else -1
            action = (
                "average" if live_loss - averaged_loss <= (_DIVERGENCE_RATIO - 1) * scale else "roll_back"
            )
        if density is not None:
            action = self._check_health(density, live_loss, averaged_loss) or action
        if density and action in ("average", "step"):
            self._track(density)
        return Decision(vote, action)

    def apply(self, decision: Decision) -> None:
        vote, action = decision
        self.ceiling = min(self.ceiling * math.exp(_CEILING_STEP), _MAX_GROWTH * self.initial_lr)
        self.lr = min(self.ceiling, self.lr * math.exp(_VOTE_STEP * vote))
        if action in ("roll_back", "restart"):
            self.lr *= math.exp(-_RESTART_STEP if action == "restart" else -_ROLL_BACK_STEP)
            self.ceiling = self.lr  # so that the rate does not climb straight back to where it diverged
        self.roll_backs_in_a_row = self.roll_backs_in_a_row + 1 if action == "roll_back" else 0
        self.rounds += 1

    def _floor(self) -> float:
        """Return the level that losses are measured from: 0, unless they are negative or stay far above 0."""
        progress = self.initial_loss - self.lowest_loss
        if self.lowest_loss < 0:
            return self.lowest_loss - _FLOOR_MARGIN * progress
        return max(0.0, self.lowest_loss - progress) if progress > 0 else 0.0

    def _check_health(self, density: float, live: float, averaged: float) -> Action | None:
        """Detect dead units, which pass no gradient and so make updates sparse. Return the remedy, if any."""
        if math.isnan(density):
            return "roll_back"
        is_fitted = averaged - self.lowest_loss <= _CONVERGED * (self.initial_loss - self.lowest_loss)
        if is_fitted or density == 0:  # there is no gradient to pass
            return None
        if density < _DEAD_SHARE * self.initial_density:
            # If the averaged model is dead too, only a restart helps, and only while enough rounds are left.
            is_hopeless = self.roll_backs_in_a_row >= _ROLL_BACKS_BEFORE_RESTART
            return "restart" if is_hopeless and 3 * self.rounds <= 2 * self.total_rounds else "roll_back"
        usual_drop = max(_COLLAPSE_SHARE * self.density, _COLLAPSE_DEVIATIONS * (self.density_deviation or 0))
        return "roll_back" if self.density - density > usual_drop and live > averaged else None

    def _track(self, density: float) -> None:
        deviation = abs(density - self.density)
        if self.density_deviation is None:  # the range test trained fewer clients, so begin afresh
            self.density = density
            self.density_deviation = deviation / 2
        else:
            self.density += _DENSITY_SMOOTHING * (density - self.density)
            self.density_deviation += _DENSITY_SMOOTHING * (deviation - self.density_deviation)


def _as_update(update: ArrayLike, weights: np.ndarray) -> np.ndarray:
    array = as_numbers("update", update)
    if array.shape != weights.shape:
        raise ValueError(f"The update has shape {array.shape}, but the weights have {weights.shape}.")
    return array
