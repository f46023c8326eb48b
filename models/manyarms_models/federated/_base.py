"""The base class of the shared and the personalised policy: draws, scores, the baseline and the traces."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from manyarms_models import checks
from manyarms_models.federated._feedback import Feedback
from manyarms_models.federated._space import SearchSpace
from manyarms_models.state import State

FirstBaseline = Literal["round", "zero"]

ROUNDING_ERROR = 1e-14
_MIN_DENOMINATOR = 1e-12


@dataclass(frozen=True)
class Draw:
    """One client's configuration for one round.

    Attributes:
        arms: The index of each factor's choice, to hand back to the policy's `update`.
        config: The hyperparameters, by name.
        probabilities: The probability that each of those choices had.
    """

    arms: tuple[int, ...]
    config: dict[str, Any]
    probabilities: tuple[float, ...]


class Policy(ABC):
    """A subclass keeps log-probabilities, and says how one round's advantages move them."""

    _logits: list[np.ndarray]
    """One array a factor: (choices,), or (clients, choices) if each client has its own."""
    ratio = False  # also for pickles from before the option

    def __init__(
        self,
        space: Mapping[str, Any],
        gamma: float,
        diff: bool,
        ratio: bool,
        cutoff: float,
        first_baseline: FirstBaseline,
        seed: int | None,
    ) -> None:
        checks.one_of("first_baseline", first_baseline, get_args(FirstBaseline))
        for name, flag in (("diff", diff), ("ratio", ratio)):
            if flag not in (True, False):
                raise ValueError(f"{name} is {flag!r}; it must be True or False.")
        if diff and ratio:
            raise ValueError("diff and ratio are two ways to score a client; choose one.")
        self.space = SearchSpace(space)
        self.gamma = checks.number("gamma", gamma, at_least=0, at_most=1)
        self.diff = bool(diff)
        self.ratio = bool(ratio)
        self.cutoff = checks.number("cutoff", cutoff, at_least=0)
        self.first_baseline = first_baseline
        self.seed = checks.seed_or_entropy(seed)

        self.stopped = False
        self.diverged = 0
        """How many reports held a loss that was NaN or infinite."""
        self._theta_sums = [np.zeros(size) for size in self.space.sizes]
        self._baseline_sum = self._baseline_weight = 0.0
        self._traces: dict[str, list[float]] = {"entropy": [], "mle": [], "global": [], "refine": []}

    @property
    def rounds(self) -> int:
        """How many times `update` has been called."""
        return len(self._traces["global"])

    @property
    def theta(self) -> list[np.ndarray]:
        """The probability of each choice, one array a factor. A personalised policy has a row a client."""
        return [np.exp(logits) for logits in self._logits]

    @property
    def mean_theta(self) -> list[np.ndarray]:
        """The probability of each choice, on average over the clients."""
        return [np.atleast_2d(theta).mean(axis=0) for theta in self.theta]

    @property
    def entropy(self) -> float:
        """The entropy of a client's draws in nats: 0 from the round after the policy has stopped."""
        return self._traces["entropy"][-1]

    @property
    def mle(self) -> float:
        """The probability of a client's likeliest configuration."""
        return self._traces["mle"][-1]

    @property
    def best_config(self) -> dict[str, Any]:
        """The likeliest configuration."""
        return self.space.config([int(theta.argmax()) for theta in self.mean_theta])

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

    def get_state(self) -> State:
        """Take a snapshot.

        Returns:
            Everything that `from_state` needs to go on with identical draws.
        """
        options = ("gamma", "diff", "ratio", "cutoff", "first_baseline", "seed")
        return {
            "space": self.space.definition,
            "options": {name: getattr(self, name) for name in options},
            "theta_sums": [total.copy() for total in self._theta_sums],
            "baseline": [self._baseline_sum, self._baseline_weight],
            "stopped": self.stopped,
            "diverged": self.diverged,
            "traces": {name: np.array(trace) for name, trace in self._traces.items()},
        }

    def _restore(self, state: State) -> None:
        self._theta_sums = [np.array(total) for total in state["theta_sums"]]
        self._baseline_sum, self._baseline_weight = state["baseline"]
        self.stopped = state["stopped"]
        self.diverged = state["diverged"]
        self._traces = {name: trace.tolist() for name, trace in state["traces"].items()}

    @abstractmethod
    def _gradient_step(self, feedback: Feedback, advantages: np.ndarray, baseline: float) -> None:
        """Move the log-probabilities away from the choices of clients with a positive advantage."""

    def _draw(self, logits: Sequence[np.ndarray], key: tuple[int, ...]) -> Draw:
        if self.stopped:
            arms = tuple(int(row.argmax()) for row in logits)
            return Draw(arms, self.space.config(arms), (1.0,) * len(arms))
        rng = draw_generator(self.seed, self.rounds, key)
        thetas = [np.exp(row) for row in logits]
        arms = tuple(int(choose(theta, np.array(rng.random()))) for theta in thetas)
        probabilities = tuple(float(theta[arm]) for theta, arm in zip(thetas, arms, strict=True))
        return Draw(arms, self.space.config(arms), probabilities)

    def _learn(self, feedback: Feedback) -> None:
        global_loss = feedback.mean(feedback.before)
        refine_loss = feedback.mean(feedback.after)
        scores = self._scores(feedback)
        mean_score = feedback.mean(scores)
        if not self.stopped and len(feedback.counts):
            baseline = self._baseline(mean_score)
            self._gradient_step(feedback, _advantages(scores, feedback.finite, baseline), baseline)
        if not math.isnan(mean_score):
            self._baseline_sum = self.gamma * self._baseline_sum + mean_score
            self._baseline_weight = self.gamma * self._baseline_weight + 1
        self.diverged += int((~feedback.finite).sum())
        self._theta_sums = [total + now for total, now in zip(self._theta_sums, self.mean_theta, strict=True)]
        self._traces["global"].append(global_loss)
        self._traces["refine"].append(refine_loss)
        self._record_entropy()
        self.stopped = self.stopped or self.entropy < self.cutoff

    def _baseline(self, mean_score: float) -> float:
        if self._baseline_weight:
            return self._baseline_sum / self._baseline_weight
        return mean_score if self.first_baseline == "round" and not math.isnan(mean_score) else 0.0

    def _scores(self, feedback: Feedback) -> np.ndarray:
        """Lower is better. Those of diverged clients mean nothing."""
        before = np.where(feedback.finite, feedback.before, 0)
        after = np.where(feedback.finite, feedback.after, 0)
        if self.ratio:  # after / before, written so that a fall counts as one for negative losses too
            measurable = np.abs(before) > _MIN_DENOMINATOR
            return 1 + np.divide(after - before, np.abs(before), out=np.zeros_like(after), where=measurable)
        return after - before if self.diff else after

    def _record_entropy(self) -> None:
        # Factors are independent, so neither figure needs the joint grid.
        entropy = np.mean(sum(-(np.exp(logits) * logits).sum(axis=-1) for logits in self._logits))
        mle = np.mean(np.exp(sum(logits.max(axis=-1) for logits in self._logits)))
        self._traces["entropy"].append(0.0 if self.stopped else float(entropy) + 0.0)
        self._traces["mle"].append(1.0 if self.stopped else float(mle))


def _advantages(scores: np.ndarray, finite: np.ndarray, baseline: float) -> np.ndarray:
    """Each client's score less the baseline. One that diverged does worse than every other."""
    spread = np.abs(scores[finite] - baseline).max(initial=0.0)
    # The penalty follows the losses' own scale, so that their unit still does not matter.
    penalty = 2 * spread if spread > ROUNDING_ERROR * abs(baseline) else abs(baseline) or 1.0
    return np.where(finite, scores - baseline, penalty)


def draw_generator(seed: int, round_index: int, key: tuple[int, ...]) -> np.random.Generator:
    """The source of one draw. It gives a uniform number for each factor."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(round_index, *key)))


def choose(theta: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """The choice at each of these quantiles: of one distribution, or each of its own row of `theta`."""
    cumulative = theta.cumsum(axis=-1)
    cumulative = cumulative / cumulative[..., -1:]
    if theta.ndim == 1:
        return cumulative.searchsorted(uniforms, side="right")
    return (cumulative <= uniforms[:, None]).sum(axis=1)
