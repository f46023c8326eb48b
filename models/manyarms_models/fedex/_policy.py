"""The FedEx policy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from manyarms_models import checks
from manyarms_models.fedex._feedback import Feedback
from manyarms_models.fedex._schedules import SCHEDULES, Schedule, step_size
from manyarms_models.fedex._space import SearchSpace
from manyarms_models.state import State

FirstBaseline = Literal["round", "zero"]

_SMALLEST_PROBABILITY = 1e-100
_ROUNDING = 1e-14


@dataclass(frozen=True)
class Draw:
    """One client's configuration, with the index and the probability of each factor's choice."""

    arms: tuple[int, ...]
    config: dict[str, Any]
    probabilities: tuple[float, ...]


class FedExPolicy:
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
        cutoff: Learning stops for good once the entropy, in nats, falls under this.
        first_baseline: The baseline while there is no past: the `round`'s own mean, or `zero`.
        seed: Seeds the draws.
    """

    def __init__(
        self,
        space: Mapping[str, Any],
        *,
        sched: Schedule = "aggressive",
        eta0: float | None = None,
        gamma: float = 0.0,
        diff: bool = False,
        cutoff: float = 0.0,
        first_baseline: FirstBaseline = "round",
        seed: int | None = 0,
    ) -> None:
        checks.one_of("sched", sched, SCHEDULES)
        checks.one_of("first_baseline", first_baseline, get_args(FirstBaseline))
        if diff not in (True, False):
            raise ValueError(f"diff is {diff!r}; it must be True or False.")
        self.space = SearchSpace(space)
        self.sched = sched
        self.eta0 = None if eta0 is None or checks.number("eta0", eta0, at_most=1e50) <= 0 else float(eta0)
        self.gamma = checks.number("gamma", gamma, at_least=0, at_most=1)
        self.diff = bool(diff)
        self.cutoff = checks.number("cutoff", cutoff, at_least=0)
        self.first_baseline = first_baseline
        self.seed = checks.seed_or_entropy(seed)

        self.stopped = False
        self.diverged = 0
        """How many reports held a loss that was NaN or infinite."""
        self._logits = [np.full(size, -math.log(size)) for size in self.space.sizes]
        self._accumulators = [0.0] * len(self._logits)
        self._theta_sums = [np.zeros(size) for size in self.space.sizes]
        self._baseline_sum = self._baseline_weight = 0.0
        self._unkeyed_draws = 0
        self._traces: dict[str, list[float]] = {"entropy": [], "mle": [], "global": [], "refine": []}
        self._record_certainty()

    @property
    def rounds(self) -> int:
        return len(self._traces["global"])

    @property
    def theta(self) -> list[np.ndarray]:
        """The probability of each choice, one array a factor."""
        return [np.exp(logits) for logits in self._logits]

    @property
    def entropy(self) -> float:
        """The entropy of the draws in nats: 0 from the round after the policy has stopped."""
        return self._traces["entropy"][-1]

    @property
    def mle(self) -> float:
        """The probability of the likeliest configuration."""
        return self._traces["mle"][-1]

    @property
    def best_config(self) -> dict[str, Any]:
        """The likeliest configuration."""
        return self.space.config(self._likeliest())

    @property
    def usual_config(self) -> dict[str, Any]:
        """The likeliest configuration on average over the rounds. `aggressive` never shrinks its steps, so
        `best_config` can still swing in the last rounds, and this is the steadier summary."""
        return self.space.config([int(total.argmax()) for total in self._theta_sums])

    @property
    def traces(self) -> dict[str, list[float]]:
        """`global` and `refine`, the mean losses before and after training, with one entry a round; and
        `entropy` and `mle`, which begin with the initial policy and so are one entry longer."""
        return {name: list(trace) for name, trace in self._traces.items()}

    def sample(self, client: int | None = None) -> Draw:
        """Draw a configuration. With `client`, it depends only on the seed, the round and that number."""
        key = (
            (0, self._unkeyed_draws)
            if client is None
            else (1, checks.whole_number("client", client, at_least=0))
        )
        if self.stopped:
            return Draw(self._likeliest(), self.best_config, (1.0,) * len(self._logits))
        self._unkeyed_draws += client is None
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self.rounds, *key)))
        thetas = self.theta
        arms = tuple(int(rng.choice(len(theta), p=theta)) for theta in thetas)
        probabilities = tuple(float(theta[arm]) for theta, arm in zip(thetas, arms, strict=True))
        return Draw(arms, self.space.config(arms), probabilities)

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
        """
        feedback = Feedback.checked(self.space.sizes, arms, before, after, counts, probabilities)
        global_loss, refine_loss = feedback.mean(feedback.before), feedback.mean(feedback.after)
        mean_score = refine_loss - global_loss if self.diff else refine_loss
        if not self.stopped and len(feedback.counts):
            self._descend(feedback, self._baseline(mean_score))
        if not math.isnan(mean_score):
            self._baseline_sum = self.gamma * self._baseline_sum + mean_score
            self._baseline_weight = self.gamma * self._baseline_weight + 1
        self.diverged += int((~feedback.healthy).sum())
        self._unkeyed_draws = 0
        self._theta_sums = [total + theta for total, theta in zip(self._theta_sums, self.theta, strict=True)]
        self._traces["global"].append(global_loss)
        self._traces["refine"].append(refine_loss)
        self._record_certainty()
        self.stopped = self.stopped or self.entropy < self.cutoff

    def get_state(self) -> State:
        """Everything that `from_state` needs to go on with identical draws."""
        options = ("sched", "eta0", "gamma", "diff", "cutoff", "first_baseline", "seed")
        return {
            "space": self.space.definition,
            "options": {name: getattr(self, name) for name in options},
            "logits": [logits.copy() for logits in self._logits],
            "theta_sums": [total.copy() for total in self._theta_sums],
            "accumulators": list(self._accumulators),
            "baseline": [self._baseline_sum, self._baseline_weight],
            "stopped": self.stopped,
            "diverged": self.diverged,
            "unkeyed_draws": self._unkeyed_draws,
            "traces": {name: np.array(trace) for name, trace in self._traces.items()},
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        policy = cls(state["space"], **state["options"])
        sizes = tuple(len(logits) for logits in state["logits"])
        if sizes != policy.space.sizes:
            raise ValueError(
                f"The stored policy has {sizes} choices, but its space has {policy.space.sizes}."
            )
        policy._logits = [np.array(logits) for logits in state["logits"]]
        policy._theta_sums = [np.array(total) for total in state["theta_sums"]]
        policy._accumulators = list(state["accumulators"])
        policy._baseline_sum, policy._baseline_weight = state["baseline"]
        policy.stopped, policy.diverged = state["stopped"], state["diverged"]
        policy._unkeyed_draws = state["unkeyed_draws"]
        policy._traces = {name: trace.tolist() for name, trace in state["traces"].items()}
        return policy

    def _baseline(self, mean_score: float) -> float:
        if self._baseline_weight:
            return self._baseline_sum / self._baseline_weight
        return mean_score if self.first_baseline == "round" and not math.isnan(mean_score) else 0.0

    def _descend(self, feedback: Feedback, baseline: float) -> None:
        weights = feedback.counts / feedback.counts.sum()
        advantages = self._advantages(feedback, baseline)
        for factor, theta in enumerate(self.theta):
            drawn = feedback.arms[:, factor]
            chance = theta[drawn] if feedback.probabilities is None else feedback.probabilities[:, factor]
            importance = weights / np.maximum(chance, _SMALLEST_PROBABILITY)
            gradient = np.bincount(drawn, importance * advantages, len(theta))
            # Two schedules divide by the gradient's size, and would make a full step of mere rounding.
            magnitude = np.bincount(drawn, importance * (np.abs(advantages) + abs(baseline)), len(theta))
            gradient[np.abs(gradient) <= _ROUNDING * magnitude] = 0.0
            eta, self._accumulators[factor] = step_size(
                self.sched, self.eta0, gradient, self._accumulators[factor]
            )
            self._logits[factor] = log_softmax(self._logits[factor] - eta * gradient)

    def _advantages(self, feedback: Feedback, baseline: float) -> np.ndarray:
        """Each client's score less the baseline. One that diverged does worse than every other."""
        healthy = feedback.healthy
        scores = feedback.after[healthy] - feedback.before[healthy] if self.diff else feedback.after[healthy]
        spread = np.abs(scores - baseline).max(initial=0.0)
        # The penalty follows the losses' own scale, so that their unit still does not matter.
        penalty = 2 * spread if spread > _ROUNDING * abs(baseline) else abs(baseline) or 1.0
        advantages = np.full(len(healthy), penalty)
        advantages[healthy] = scores - baseline
        return advantages

    def _likeliest(self) -> tuple[int, ...]:
        return tuple(int(logits.argmax()) for logits in self._logits)

    def _record_certainty(self) -> None:
        # Factors are independent, so neither figure needs the joint grid.
        entropy = sum(float(np.exp(logits) @ -logits) for logits in self._logits)
        mle = math.exp(sum(logits.max() for logits in self._logits))
        self._traces["entropy"].append(0.0 if self.stopped else entropy)
        self._traces["mle"].append(1.0 if self.stopped else mle)
