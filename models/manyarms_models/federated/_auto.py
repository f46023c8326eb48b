"""Federated training that tunes its own learning rate."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from manyarms_models import checks
from manyarms_models.federated._feedback import as_counts, as_numbers
from manyarms_models.federated._personal import PFedExPolicy, restore_policy
from manyarms_models.federated._policy import FedExPolicy
from manyarms_models.federated.averaging import AveragedModel
from manyarms_models.federated.lr_range import MAX_PROBES, RangeTest, range_test
from manyarms_models.federated.rate_tuner import Decision, Losses, RateTuner
from manyarms_models.state import State


class AutoFedPolicy:
    """Sets the clients' learning rate and the server's step within one run, and undoes rounds that diverge.

    Clients run plain SGD from the `live` model at the rate `lr`. The server moves that model with Nesterov
    momentum and keeps its running average, `averaged`, which is the result. Each round, clients report
    their validation loss with both. The rate goes up while the live model is the better one, and down once
    it is not. Weights are one flat vector.

    Args:
        rounds: How many rounds the run will have. The rate is lowered more readily towards the end.
        space: Other hyperparameters, for `fedex` to choose among in the same run; see `SearchSpace`.
        seed: Seeds the draws from `space`.

    Attributes:
        fedex: The policy over `space`, or `None`. Call its `sample` and `update` as in any other loop.

    Raises:
        ValueError: If `rounds` is not a whole number above 0, or `space` is malformed or sets `lr`.

    Example:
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

    def __init__(self, rounds: int, *, space: Mapping[str, Any] | None = None, seed: int | None = 0) -> None:
        self.total_rounds = checks.whole_number("rounds", rounds, at_least=1)
        self.fedex: FedExPolicy | PFedExPolicy | None = None
        if space is not None:
            self.fedex = FedExPolicy(space, seed=seed)
            if "lr" in self.fedex.space.names:
                raise ValueError("The space sets lr, which this policy tunes itself; remove it.")
        self._parts: tuple[RateTuner, AveragedModel] | None = None

    @property
    def started(self) -> bool:
        """Whether `start` has been called. A loaded policy that has goes straight on with `update`."""
        return self._parts is not None

    @property
    def rounds(self) -> int:
        """How many times `update` has been called."""
        return self._parts[0].rounds if self._parts else 0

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
        """Take the initial model, and find the first learning rate by a range test.

        Args:
            weights: The initial model.
            train: `train(weights, lr)` gives the mean change that a few clients make to `weights`. Use the
                same clients and batches in every call; three clients are enough.
            evaluate: `evaluate(weights)` gives the mean validation loss of one fixed cohort.
            buffers: A mask of the weights that no gradient trains, such as batch norm's statistics.
            max_probes: The most calls of `train`. With fewer than 11, the test covers fewer rates.

        Returns:
            The rates that were tried, and the one chosen.

        Raises:
            ValueError: If it has started already, a shape is wrong, or the initial loss is not finite.
        """
        if self.started:
            raise ValueError("This policy has started already. Go on with update, or make a new one.")
        initial = as_numbers("weights", weights).copy()
        trainable = np.ones(initial.shape, bool) if buffers is None else ~np.asarray(buffers, bool)
        if initial.ndim != 1 or trainable.shape != initial.shape or not trainable.any():
            raise ValueError("weights must be one flat vector, and buffers a mask of only part of it.")
        test = range_test(
            initial,
            trainable,
            lambda start, lr: _as_update(train(start.copy(), lr), initial),
            lambda candidate: evaluate(candidate.copy()),
            checks.whole_number("max_probes", max_probes, at_least=0),
        )
        self._parts = (
            RateTuner.after(test, self.total_rounds),
            AveragedModel.of(initial, trainable, self.total_rounds),
        )
        return test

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
            update: The clients' mean change to the live weights, or `None` if none trained. One that is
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
        losses = Losses(
            as_numbers("live", live, rows.shape),
            as_numbers("averaged", averaged, rows.shape),
            np.full(rows.shape, np.nan) if trained is None else as_numbers("trained", trained, rows.shape),
            rows,
        )
        decision = tuner.decide(losses, model.density(change))
        model.apply(decision.action, change)
        return decision

    def get_state(self) -> State:
        """Take a snapshot.

        Returns:
            Everything that `from_state` needs to go on exactly, the weights included.
        """
        tuner, model = map(vars, self._parts) if self._parts else (None, None)
        fedex = self.fedex and self.fedex.get_state()
        return copy.deepcopy({"rounds": self.total_rounds, "tuner": tuner, "model": model, "fedex": fedex})

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Rebuild a policy.

        Args:
            state: What `get_state` gave.

        Returns:
            A policy that goes on as that one would.
        """
        policy = cls(state["rounds"])
        policy.fedex = state["fedex"] and restore_policy(state["fedex"])
        if state["tuner"] is not None:
            policy._parts = (RateTuner(**state["tuner"]), AveragedModel(**copy.deepcopy(state["model"])))
        return policy

    def _running(self) -> tuple[RateTuner, AveragedModel]:
        if self._parts is None:
            raise ValueError("This policy has no model yet. Call start first.")
        return self._parts


def _as_update(update: ArrayLike, weights: np.ndarray) -> np.ndarray:
    array = as_numbers("update", update)
    if array.shape != weights.shape:
        raise ValueError(f"The update has shape {array.shape}, but the weights have {weights.shape}.")
    return array
