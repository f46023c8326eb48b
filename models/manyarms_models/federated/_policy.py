"""The FedEx policy."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from manyarms_models import checks
from manyarms_models.federated._base import ROUNDING_ERROR, Draw, FirstBaseline, Policy
from manyarms_models.federated._feedback import Feedback
from manyarms_models.federated._schedules import SCHEDULES, Schedule, step_size
from manyarms_models.state import State

_MIN_PROBABILITY = 1e-100


class FedExPolicy(Policy):
    """A distribution over clients' hyperparameters, learnt from their validation losses (Khodak et al. 2021).

    Each factor keeps log-probabilities z. A round moves them by exponentiated gradient,
    z ← logsoftmax(z − η g), where g[i] = Σ w (s − λ) / θ[i] over the clients that drew choice i. Here s is
    a client's score (lower is better), w its share of the validation rows and λ the baseline.

    Args:
        space: A factored or a flat space; see `SearchSpace`.
        sched: The step-size schedule.
        eta0: The base step. `None`, 0 or less means √(2 ln k) for a factor of k choices.
        gamma: How much of the baseline's past each round keeps, from 0 to 1.
        diff: Score the change in loss, not the loss after training.
        ratio: Score the loss after training divided by the loss before.
        cutoff: Learning stops for good once the entropy, in nats, falls under this.
        first_baseline: The baseline while there is no past: the `round`'s own mean, or `zero`.
        seed: Seeds the draws.

    Raises:
        ValueError: If the space is malformed, or an option is out of range.

    Example:
        >>> policy = FedExPolicy({"lr": [0.01, 0.1, 1.0]})
        >>> for _ in range(20):
        ...     draws = [policy.sample(client) for client in range(10)]
        ...     after = [abs(draw.config["lr"] - 0.1) for draw in draws]  # the clients' validation losses
        ...     policy.update([draw.arms for draw in draws], before=[1] * 10, after=after, counts=[50] * 10)
        >>> policy.best_config
        {'lr': 0.1}
    """

    def __init__(
        self,
        space: Mapping[str, Any],
        *,
        sched: Schedule = "aggressive",
        eta0: float | None = None,
        gamma: float = 0.0,
        diff: bool = False,
        ratio: bool = False,
        cutoff: float = 0.0,
        first_baseline: FirstBaseline = "round",
        seed: int | None = 0,
    ) -> None:
        super().__init__(space, gamma, diff, ratio, cutoff, first_baseline, seed)
        checks.one_of("sched", sched, SCHEDULES)
        self.sched = sched
        self.eta0 = None if eta0 is None or checks.number("eta0", eta0, at_most=1e50) <= 0 else float(eta0)
        self._logits = [np.full(size, -math.log(size)) for size in self.space.sizes]
        self._accumulators = [0.0] * len(self._logits)
        self._unkeyed_draws = 0
        self._record_entropy()

    def sample(self, client: int | None = None) -> Draw:
        """Draw a configuration.

        Args:
            client: If given, the draw depends only on the seed, the round and this number.

        Returns:
            The configuration, with the arms to report back.

        Raises:
            ValueError: If `client` is not a whole number, 0 or more.
        """
        if client is not None:
            return self._draw(self._logits, (1, checks.whole_number("client", client, at_least=0)))
        self._unkeyed_draws += 1
        return self._draw(self._logits, (0, self._unkeyed_draws - 1))

    def update(
        self,
        arms: ArrayLike,
        before: ArrayLike,
        after: ArrayLike,
        counts: ArrayLike,
        probabilities: ArrayLike | None = None,
    ) -> None:
        """Learn from one round. A NaN or infinite loss penalises that client's choices and no more.

        Args:
            arms: Each client's `Draw.arms`.
            before: Each client's validation loss with the model it received.
            after: The same with the model it trained.
            counts: Each client's number of validation rows. A client with none is ignored.
            probabilities: Each client's `Draw.probabilities`, if they were drawn before an earlier update.

        Raises:
            ValueError: If the lengths differ, or an arm, a count or a probability is out of range.
        """
        self._learn(Feedback.validated(self.space.sizes, arms, before, after, counts, probabilities))
        self._unkeyed_draws = 0

    def get_state(self) -> State:
        """Take a snapshot.

        Returns:
            Everything that `from_state` needs to go on with identical draws.
        """
        state = super().get_state()
        return state | {
            "options": state["options"] | {"sched": self.sched, "eta0": self.eta0},
            "logits": [logits.copy() for logits in self._logits],
            "accumulators": list(self._accumulators),
            "unkeyed_draws": self._unkeyed_draws,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Rebuild a policy.

        Args:
            state: What `get_state` gave.

        Returns:
            A policy that goes on as that one would.

        Raises:
            ValueError: If the state does not fit its own space.
        """
        policy = cls(state["space"], **state["options"])
        sizes = tuple(len(logits) for logits in state["logits"])
        if sizes != policy.space.sizes:
            raise ValueError(
                f"The stored policy has {sizes} choices, but its space has {policy.space.sizes}."
            )
        policy._restore(state)
        policy._logits = [np.array(logits) for logits in state["logits"]]
        policy._accumulators = list(state["accumulators"])
        policy._unkeyed_draws = state["unkeyed_draws"]
        return policy

    def _gradient_step(self, feedback: Feedback, advantages: np.ndarray, baseline: float) -> None:
        weights = feedback.counts / feedback.counts.sum()
        for factor, theta in enumerate(self.theta):
            drawn = feedback.arms[:, factor]
            probability = (
                theta[drawn] if feedback.probabilities is None else feedback.probabilities[:, factor]
            )
            importance = weights / np.maximum(probability, _MIN_PROBABILITY)
            gradient = np.bincount(drawn, importance * advantages, len(theta))
            # Two schedules divide by the gradient's size, and would make a full step of mere rounding.
            magnitude = np.bincount(drawn, importance * (np.abs(advantages) + abs(baseline)), len(theta))
            gradient[np.abs(gradient) <= ROUNDING_ERROR * magnitude] = 0.0
            eta, self._accumulators[factor] = step_size(
                self.sched, self.eta0, gradient, self._accumulators[factor]
            )
            self._logits[factor] = log_softmax(self._logits[factor] - eta * gradient)
