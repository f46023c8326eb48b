"""FedEx: a distribution over clients' hyperparameters, learnt from their validation losses."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field
from scipy.special import log_softmax

from manyarms_models import checks
from manyarms_models.federated.aggregation import mean_loss
from manyarms_models.federated.space import SearchSpace
from manyarms_models.settings import Configured, NonNegative, Probability, checked_settings
from manyarms_models.state import State

# A larger loss counts as diverged, so that squared gradients stay finite.
_MAX_LOSS = 1e50
FirstBaseline = Literal["round", "zero"]
Schedule = Literal["constant", "auto", "adaptive", "aggressive", "scale"]

_ROUNDING_ERROR = 1e-14
_MIN_DENOMINATOR = 1e-12
_MIN_PROBABILITY = 1e-100


@dataclass(frozen=True)
class Feedback:
    """The reports of the clients that validated on at least one row."""

    arms: np.ndarray  # (clients, factors)
    before: np.ndarray
    after: np.ndarray
    counts: np.ndarray
    probabilities: np.ndarray | None  # (clients, factors)
    clients: np.ndarray
    """The client that sent each report. All 0 if the policy does not tell clients apart."""

    @classmethod
    def validated(
        cls,
        sizes: tuple[int, ...],
        arms: ArrayLike,
        before: ArrayLike,
        after: ArrayLike,
        counts: ArrayLike,
        probabilities: ArrayLike | None = None,
        senders: tuple[ArrayLike, int] | None = None,
    ) -> "Feedback":
        """Check the reports and build a `Feedback`, or raise `ValueError`.

        `senders` holds the client of each report, and the total number of clients.
        """
        counts = as_counts(counts)
        shape = (len(counts), len(sizes))
        arms = as_numbers("arms", arms, shape)
        for client, factor in np.argwhere(~((arms >= 0) & (arms < sizes) & (arms == arms.round())))[:1]:
            raise ValueError(
                f"arms[{client}][{factor}] is {arms[client, factor]:g}; "
                f"it must be a whole number from 0 to {sizes[factor] - 1}."
            )
        before = as_numbers("before", before, shape[:1])
        after = as_numbers("after", after, shape[:1])
        kept = counts > 0
        if probabilities is not None:
            probabilities = as_numbers("probabilities", probabilities, shape)
            if not ((probabilities > 0) & (probabilities <= 1)).all():
                raise ValueError("probabilities must all be above 0 and at most 1.")
            probabilities = probabilities[kept]
        clients = np.zeros(len(counts))
        if senders is not None:
            clients = as_numbers("clients", senders[0], shape[:1])
            if not ((clients >= 0) & (clients < senders[1]) & (clients == clients.round())).all():
                raise ValueError(f"clients must all be whole numbers from 0 to {senders[1] - 1}.")
        arms = arms.astype(np.int64)
        clients = clients.astype(np.int64)
        return cls(arms[kept], before[kept], after[kept], counts[kept], probabilities, clients[kept])

    @property
    def finite(self) -> np.ndarray:
        """Which clients did not diverge."""
        return (np.abs(self.before) <= _MAX_LOSS) & (np.abs(self.after) <= _MAX_LOSS)

    def mean(self, losses: np.ndarray) -> float:
        """Average the losses of the clients that did not diverge, by validation rows. NaN if none."""
        return mean_loss(losses, self.counts, self.finite)


def as_counts(counts: ArrayLike) -> np.ndarray:
    """Convert each client's number of validation rows, or raise `ValueError`."""
    array = as_numbers("counts", counts)
    if array.ndim != 1 or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError("counts must hold one finite number, 0 or more, for each client.")
    return array


def as_numbers(name: str, values: ArrayLike, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Convert to floats, or raise `ValueError`. NaN and infinity are allowed: they report divergence."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers only, in rows of equal length.") from None
    if shape is None or array.shape == shape:
        return array
    # With one factor, or no clients, a flat list is unambiguous.
    if array.ndim == 1 and len(array) == shape[0] == np.prod(shape):
        return array.reshape(shape)
    axes = "(clients,)" if len(shape) == 1 else "(clients, factors)"
    raise ValueError(f"{name} has shape {array.shape}; it must be {axes}, which is {shape}.")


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


class HyperparameterPolicy(Configured, ABC):
    """What FedEx and pFedEx share: the draws, the scores, the baseline and the traces.

    Attributes:
        stopped: Whether the entropy has fallen under `cutoff`, which ends the learning.
        diverged: How many reports held a loss that was NaN or infinite.
    """

    stored: ClassVar[tuple[str, ...]] = ("_theta_sums", "_baseline", "stopped", "diverged", "_traces")
    gamma: float
    diff: bool
    ratio: bool
    cutoff: float
    first_baseline: FirstBaseline
    _logits: list[np.ndarray]  # for each factor: (choices,), or (clients, choices) if each has its own

    def __init__(self, space: Mapping[str, Any], seed: int | None) -> None:
        if self.diff and self.ratio:
            raise ValueError("diff and ratio are two ways to score a client; choose one.")
        self.space = SearchSpace(space)
        self.seed = checks.seed_or_entropy(seed)
        self.stopped = False
        self.diverged = 0
        self._theta_sums = [np.zeros(size) for size in self.space.sizes]
        self._baseline = [0.0, 0.0]  # a discounted sum of the rounds' scores, and of their weights
        self._traces = {name: np.zeros(0) for name in ("entropy", "mle", "global", "refine")}

    @property
    def rounds(self) -> int:
        """How many times `update` has been called."""
        return len(self._traces["global"])

    @property
    def theta(self) -> list[np.ndarray]:
        """The probability of each choice, as one array for each factor. pFedEx has a row for each client."""
        return [np.exp(logits) for logits in self._logits]

    @property
    def mean_theta(self) -> list[np.ndarray]:
        """The probability of each choice, on average over the clients."""
        return [np.atleast_2d(theta).mean(axis=0) for theta in self.theta]

    @property
    def entropy(self) -> float:
        """The entropy of a client's draws in nats: 0 from the round after the policy has stopped."""
        return float(self._traces["entropy"][-1])

    @property
    def mle(self) -> float:
        """The probability of a client's likeliest configuration."""
        return float(self._traces["mle"][-1])

    @property
    def best_config(self) -> dict[str, Any]:
        """The likeliest configuration."""
        return self.space.config([int(theta.argmax()) for theta in self.mean_theta])

    @property
    def usual_config(self) -> dict[str, Any]:
        """The configuration with the highest probability, averaged over the rounds.

        This is steadier than `best_config`, which can still swing in the last rounds, because the
        `aggressive` schedule never shrinks its steps.
        """
        return self.space.config([int(total.argmax()) for total in self._theta_sums])

    @property
    def traces(self) -> dict[str, list[float]]:
        """The history of training, by name.

        `global` and `refine` are the mean losses before and after local training, with one entry for each
        round. `entropy` and `mle` begin with the initial policy, and so have one entry more.
        """
        return {name: trace.tolist() for name, trace in self._traces.items()}

    def arguments(self) -> State:
        """List the constructor's arguments.

        Returns:
            JSON values, by keyword.
        """
        return super().arguments() | {"space": self.space.definition, "seed": self.seed}

    def set_state(self, state: State) -> None:
        """Replace what has been learnt.

        Args:
            state: What `get_state` returned for a policy over the same space.

        Raises:
            ValueError: If the state has other numbers of choices than the space.
        """
        if (sizes := tuple(map(len, state["theta_sums"]))) != self.space.sizes:
            raise ValueError(f"The stored policy has {sizes} choices, but its space has {self.space.sizes}.")
        super().set_state(state)

    @abstractmethod
    def _gradient_step(self, feedback: Feedback, advantages: np.ndarray, baseline: float) -> None:
        """Move the log-probabilities away from the choices of clients with a positive advantage."""

    def _draw(self, logits: Sequence[np.ndarray], key: tuple[int, ...]) -> Draw:
        if self.stopped:
            arms = tuple(int(row.argmax()) for row in logits)
            return Draw(arms, self.space.config(arms), (1.0,) * len(arms))
        rng = _draw_generator(self.seed, self.rounds, key)
        thetas = [np.exp(row) for row in logits]
        arms = tuple(int(_choose(theta, np.array(rng.random()))) for theta in thetas)
        probabilities = tuple(float(theta[arm]) for theta, arm in zip(thetas, arms, strict=True))
        return Draw(arms, self.space.config(arms), probabilities)

    def _learn(self, feedback: Feedback) -> None:
        scores = self._scores(feedback)
        mean_score = feedback.mean(scores)
        total, weight = self._baseline
        if not self.stopped and len(feedback.counts):
            first = mean_score if self.first_baseline == "round" and not math.isnan(mean_score) else 0.0
            baseline = total / weight if weight else first
            self._gradient_step(feedback, _advantages(scores, feedback.finite, baseline), baseline)
        if not math.isnan(mean_score):
            self._baseline = [self.gamma * total + mean_score, self.gamma * weight + 1]
        self.diverged += int((~feedback.finite).sum())
        self._theta_sums = [total + now for total, now in zip(self._theta_sums, self.mean_theta, strict=True)]
        self._record("global", feedback.mean(feedback.before))
        self._record("refine", feedback.mean(feedback.after))
        self._record_entropy()
        self.stopped = self.stopped or self.entropy < self.cutoff

    def _scores(self, feedback: Feedback) -> np.ndarray:
        """Score each client; lower is better. The scores of diverged clients are meaningless."""
        before = np.where(feedback.finite, feedback.before, 0)
        after = np.where(feedback.finite, feedback.after, 0)
        if self.ratio:  # after / before, written so that a fall also scores lower for negative losses
            measurable = np.abs(before) > _MIN_DENOMINATOR
            return 1 + np.divide(after - before, np.abs(before), out=np.zeros_like(after), where=measurable)
        return after - before if self.diff else after

    def _record_entropy(self) -> None:
        # Factors are independent, so neither figure needs the joint grid.
        entropy = np.mean(sum(-(np.exp(logits) * logits).sum(axis=-1) for logits in self._logits))
        mle = np.mean(np.exp(sum(logits.max(axis=-1) for logits in self._logits)))
        self._record("entropy", 0.0 if self.stopped else float(entropy) + 0.0)
        self._record("mle", 1.0 if self.stopped else float(mle))

    def _record(self, name: str, value: float) -> None:
        self._traces[name] = np.append(self._traces[name], value)


class FedExPolicy(HyperparameterPolicy):
    """A distribution over clients' hyperparameters, learnt from their validation losses (Khodak et al. 2021).

    Each factor keeps log-probabilities z. A round moves them by exponentiated gradient,
    z ← logsoftmax(z − η g), where g[i] = Σ w (s − λ) / θ[i] over the clients that drew choice i. Here s is
    a client's score (lower is better), w its share of the validation rows and λ the baseline.

    Args:
        space: A factored or a flat space; see `SearchSpace`.
        sched: The step-size schedule.
        eta0: The base step. `None`, 0 or less means √(2 ln k) for a factor of k choices.
        gamma: The discount on earlier rounds in the baseline, from 0 to 1.
        diff: Score the change in loss, not the loss after training.
        ratio: Score the loss after training divided by the loss before.
        cutoff: Learning stops for good once the entropy, in nats, falls under this.
        first_baseline: The baseline in the first round: the `round`'s own mean, or `zero`.
        seed: Seeds the draws.

    Raises:
        ValueError: If the space is malformed, or an option is out of range.

    Examples:
        >>> policy = FedExPolicy({"lr": [0.01, 0.1, 1.0]})
        >>> for _ in range(20):
        ...     draws = [policy.sample(client) for client in range(10)]
        ...     after = [abs(draw.config["lr"] - 0.1) for draw in draws]  # the clients' validation losses
        ...     policy.update([draw.arms for draw in draws], before=[1] * 10, after=after, counts=[50] * 10)
        >>> policy.best_config
        {'lr': 0.1}
    """

    stored = (*HyperparameterPolicy.stored, "_logits", "_accumulators", "_unkeyed_draws")
    sched: Schedule
    eta0: float | None

    @checked_settings
    def __init__(
        self,
        space: Mapping[str, Any],
        *,
        sched: Schedule = "aggressive",
        eta0: Annotated[float, Field(le=1e50)] | None = None,
        gamma: Probability = 0.0,
        diff: bool = False,
        ratio: bool = False,
        cutoff: NonNegative = 0.0,
        first_baseline: FirstBaseline = "round",
        seed: int | None = 0,
    ) -> None:
        super().__init__(space, seed)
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
        """Learn from one round. A NaN or infinite loss only penalises that client's choices.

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

    def _gradient_step(self, feedback: Feedback, advantages: np.ndarray, baseline: float) -> None:
        weights = feedback.counts / feedback.counts.sum()
        for factor, theta in enumerate(self.theta):
            drawn = feedback.arms[:, factor]
            probability = (
                theta[drawn] if feedback.probabilities is None else feedback.probabilities[:, factor]
            )
            importance = weights / np.maximum(probability, _MIN_PROBABILITY)
            gradient = np.bincount(drawn, importance * advantages, len(theta))
            # Two schedules divide by the gradient's size, and would turn a rounding error into a full step.
            magnitude = np.bincount(drawn, importance * (np.abs(advantages) + abs(baseline)), len(theta))
            gradient[np.abs(gradient) <= _ROUNDING_ERROR * magnitude] = 0.0
            step = self._step_size(factor, gradient) * gradient
            self._logits[factor] = log_softmax(self._logits[factor] - step)

    def _step_size(self, factor: int, gradient: np.ndarray) -> float:
        natural = math.sqrt(2 * math.log(len(gradient)))
        base = self.eta0 if self.eta0 is not None and self.eta0 > 0 else natural
        largest = float(np.abs(gradient).max())
        self._accumulators[factor] += {"auto": 1, "adaptive": largest**2}.get(self.sched, 0)
        match self.sched:
            case "constant":
                return base
            case "scale":
                return base * natural
        divisor = largest if self.sched == "aggressive" else math.sqrt(self._accumulators[factor])
        return base / divisor if divisor else 0.0


@dataclass(frozen=True)
class ArmSampler:
    """Draws many clients' arms as the policy's `sample` would, in a process that does not hold the policy."""

    clients: np.ndarray
    theta: list[np.ndarray]
    """One array for each factor, shaped (choices,) or with a row for each of `clients`."""
    seed: int
    round_index: int
    stopped: bool

    @classmethod
    def of(cls, policy: HyperparameterPolicy, clients: np.ndarray) -> Self:
        """Build a sampler for these clients from the probabilities of the policy's next round."""
        return cls(clients, _rows(policy.theta, clients), policy.seed, policy.rounds, policy.stopped)

    def __getitem__(self, places: np.ndarray | slice) -> Self:
        return replace(self, clients=self.clients[places], theta=_rows(self.theta, places))

    def likeliest(self) -> np.ndarray:
        """Return each client's likeliest arms, as (clients, factors)."""
        return np.column_stack(
            [np.broadcast_to(each.argmax(axis=-1), len(self.clients)) for each in self.theta]
        )

    def draw(self) -> np.ndarray:
        """Draw each client's arms, as (clients, factors)."""
        arms = self.likeliest()
        if self.stopped or all(theta.shape[-1] == 1 for theta in self.theta):
            return arms
        uniforms = np.empty(arms.shape)
        for row, client in zip(uniforms, self.clients.tolist(), strict=True):
            _draw_generator(self.seed, self.round_index, (1, client)).random(out=row)
        for factor, theta in enumerate(self.theta):
            arms[:, factor] = _choose(theta, uniforms[:, factor])
        return arms


def _rows(thetas: list[np.ndarray], rows: np.ndarray | slice) -> list[np.ndarray]:
    return [theta if theta.ndim == 1 else theta[rows] for theta in thetas]


def _advantages(scores: np.ndarray, finite: np.ndarray, baseline: float) -> np.ndarray:
    """Subtract the baseline from each score. A client that diverged does worse than every other."""
    spread = np.abs(scores[finite] - baseline).max(initial=0.0)
    # The penalty follows the losses' own scale, so that their unit still does not matter.
    penalty = 2 * spread if spread > _ROUNDING_ERROR * abs(baseline) else abs(baseline) or 1.0
    return np.where(finite, scores - baseline, penalty)


def _draw_generator(seed: int, round_index: int, key: tuple[int, ...]) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(round_index, *key)))


def _choose(theta: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Sample a choice for each uniform number by inverse CDF. `theta` has one row, or one for each."""
    cumulative = theta.cumsum(axis=-1)
    cumulative = cumulative / cumulative[..., -1:]
    if theta.ndim == 1:
        return cumulative.searchsorted(uniforms, side="right")
    return (cumulative <= uniforms[:, None]).sum(axis=1)
