"""pFedEx: a FedEx policy with a distribution for each client."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field
from scipy.special import log_softmax

from manyarms_models import checks
from manyarms_models.federated.aggregation import Reports
from manyarms_models.federated.fedex import Draw, FedExPolicy, Feedback, FirstBaseline, HyperparameterPolicy
from manyarms_models.settings import NonNegative, Probability, checked_settings
from manyarms_models.state import State, Stateful

Arrays = dict[str, np.ndarray]

_CODE_WIDTH = 8
_TRUNK = {"trunk.0": (64, _CODE_WIDTH), "trunk.1": (32, 64)}
_HIDDEN_WIDTH = 32
_WEIGHT_DECAY = 1e-5
_BETAS = (0.9, 0.999)
_EPSILON = 1e-8
_MIN_PROBABILITY = 1e-8


class PFedExPolicy(HyperparameterPolicy):
    """A hypernetwork maps each client's fixed random code to its own probabilities θ(c) (FederatedScope).

    A round is one Adam step that lowers Σ w (s − λ) ln θ(c)[a] over the clients c and their choices a, with
    s, w and λ as in `FedExPolicy`. A code says nothing of a client's data, so nothing carries over to
    new clients.

    Args:
        space: A factored or a flat space; see `SearchSpace`.
        clients: The number of clients. They are numbered from 0.
        lr: Adam's learning rate.
        gamma: The discount on earlier rounds in the baseline, from 0 to 1.
        diff: Score the change in loss, not the loss after training.
        ratio: Score the loss after training divided by the loss before.
        cutoff: Learning stops for good once the clients' mean entropy, in nats, falls under this.
        first_baseline: The baseline in the first round: the `round`'s own mean, or `zero`.
        seed: Seeds the network, the codes and the draws.

    Raises:
        ValueError: If the space is malformed, or an option is out of range.

    Examples:
        >>> policy = PFedExPolicy({"lr": [0.01, 0.1]}, clients=3)
        >>> arms = [policy.sample(client).arms for client in (0, 2)]
        >>> policy.update(arms, before=[1, 1], after=[0.9, 0.4], counts=[50, 50], clients=[0, 2])
        >>> len(policy.client_configs)
        3
    """

    stored = (*HyperparameterPolicy.stored, "_codes", "_network", "_adam")
    lr: float

    @checked_settings
    def __init__(
        self,
        space: Mapping[str, Any],
        clients: int,
        *,
        lr: Annotated[float, Field(ge=0, le=1e3)] = 0.01,
        gamma: Probability = 0.0,
        diff: bool = False,
        ratio: bool = False,
        cutoff: NonNegative = 0.0,
        first_baseline: FirstBaseline = "round",
        seed: int | None = 0,
    ) -> None:
        super().__init__(space, seed)
        self.clients = checks.whole_number("clients", clients, at_least=1)
        rng = np.random.default_rng(self.seed)
        self._network = _Hypernetwork.random(self.space.sizes, rng)
        self._adam = _Adam({}, {})
        self._codes = rng.normal(0, math.sqrt(1 / _CODE_WIDTH), (self.clients, _CODE_WIDTH))
        self._logits = self._network.logits(self._codes)
        self._record_entropy()

    @property
    def client_configs(self) -> list[dict[str, Any]]:
        """Each client's likeliest configuration."""
        arms = np.column_stack([logits.argmax(axis=1) for logits in self._logits])
        return [self.space.config(row) for row in arms.tolist()]

    def sample(self, client: int) -> Draw:
        """Draw a client's configuration. It depends only on the seed, the round and the client.

        Args:
            client: The client's number.

        Returns:
            The configuration, with the arms to report back.

        Raises:
            ValueError: If there is no such client.
        """
        if checks.whole_number("client", client, at_least=0) >= self.clients:
            raise ValueError(f"client is {client}; the clients are 0 to {self.clients - 1}.")
        return self._draw([logits[client] for logits in self._logits], (1, int(client)))

    def update(
        self, arms: ArrayLike, before: ArrayLike, after: ArrayLike, counts: ArrayLike, *, clients: ArrayLike
    ) -> None:
        """Learn from one round. A NaN or infinite loss only penalises that client's choices.

        Args:
            arms: Each client's `Draw.arms`.
            before: Each client's validation loss with the model it received.
            after: The same with the model it trained.
            counts: Each client's number of validation rows. A client with none is ignored.
            clients: Each client's number.

        Raises:
            ValueError: If the lengths differ, or an arm, a count or a client is out of range.
        """
        self._learn(
            Feedback.validated(self.space.sizes, arms, before, after, counts, senders=(clients, self.clients))
        )

    def arguments(self) -> State:
        """List the constructor's arguments.

        Returns:
            JSON values, by keyword.
        """
        return super().arguments() | {"clients": self.clients}

    def set_state(self, state: State) -> None:
        """Replace what has been learnt.

        Args:
            state: What `get_state` returned for a policy over the same space and clients.

        Raises:
            ValueError: If the state has other numbers of choices than the space.
        """
        super().set_state(state)
        self._logits = self._network.logits(self._codes)
        if not len(self._traces["entropy"]):  # imported weights come with no history
            self._record_entropy()

    def _gradient_step(self, feedback: Feedback, advantages: np.ndarray, baseline: float) -> None:
        clients = feedback.clients
        arms = feedback.arms
        log_probabilities = np.column_stack(
            [logits[clients, arms[:, j]] for j, logits in enumerate(self._logits)]
        )
        weighted = feedback.counts / feedback.counts.sum() * advantages
        # Probabilities are clipped from below, and there the loss is flat.
        factors = weighted[:, None] * (log_probabilities >= math.log(_MIN_PROBABILITY))
        gradients = self._network.gradients(self._codes[clients], arms, factors)
        self._adam.step(self._network.weights, gradients, self.lr)
        self._network.power_iteration()
        self._logits = self._network.logits(self._codes)


def restore_policy(state: State) -> FedExPolicy | PFedExPolicy:
    """Rebuild a FedEx policy of either kind.

    Args:
        state: What its `get_state` gave.

    Returns:
        The policy.
    """
    return (PFedExPolicy if "network" in state else FedExPolicy).from_state(state)


def state_after_update(policy: Any, clients: np.ndarray, arms: np.ndarray, reports: Reports) -> State:
    """Update a FedEx policy of either kind with these clients' reports, and return its new state."""
    senders = {"clients": clients} if isinstance(policy, PFedExPolicy) else {}
    policy.update(arms, reports.before, reports.after, reports.validation_rows, **senders)
    return policy.get_state()


@dataclass
class _Hypernetwork(Stateful):
    """Two spectrally normalised layers with ReLU and no bias, and then one softmax head a factor.

    It is a few small matrices, so it uses numpy, and the policy's actor starts without torch.
    """

    stored = ("weights", "left", "right")
    weights: Arrays
    """`trunk.0`, `trunk.1`, and `head.J` and `bias.J` for each factor J."""
    left: Arrays
    right: Arrays
    """The estimates of each trunk layer's leading singular vectors."""

    @classmethod
    def random(cls, sizes: Sequence[int], rng: np.random.Generator) -> Self:
        def uniform(shape: tuple[int, ...], inputs: int) -> np.ndarray:
            return rng.uniform(-1, 1, shape) / math.sqrt(inputs)

        weights = {name: uniform(shape, shape[1]) for name, shape in _TRUNK.items()}
        for factor, size in enumerate(sizes):
            weights[f"head.{factor}"] = uniform((size, _HIDDEN_WIDTH), _HIDDEN_WIDTH)
            weights[f"bias.{factor}"] = uniform((size,), _HIDDEN_WIDTH)
        network = cls(weights, {name: _unit(rng.normal(size=shape[0])) for name, shape in _TRUNK.items()}, {})
        network.power_iteration()
        return network

    def power_iteration(self) -> None:
        for name in _TRUNK:
            self.right[name] = _unit(self.left[name] @ self.weights[name])
            self.left[name] = _unit(self.weights[name] @ self.right[name])

    def logits(self, codes: np.ndarray) -> list[np.ndarray]:
        """Return the log-probabilities, as one (clients, choices) array for each factor."""
        return self._heads(self._trunk(codes)[-1])

    def gradients(self, codes: np.ndarray, arms: np.ndarray, factors: np.ndarray) -> Arrays:
        """Differentiate Σ factors[c, j] ln θⱼ(c)[arms[c, j]], over clients c and heads j."""
        layers = self._trunk(codes)
        gradients = {}
        upstream = np.zeros_like(layers[-1])
        for head, logits in enumerate(self._heads(layers[-1])):
            error = (np.eye(logits.shape[1])[arms[:, head]] - np.exp(logits)) * factors[:, head, None]
            gradients[f"head.{head}"] = error.T @ layers[-1]
            gradients[f"bias.{head}"] = error.sum(axis=0)
            upstream += error @ self.weights[f"head.{head}"]
        for depth, name in reversed(list(enumerate(_TRUNK))):
            error = upstream * (layers[depth + 1] > 0)
            norm = self._norm(name)
            normalised = self.weights[name] / norm
            gradient = error.T @ layers[depth]
            through_norm = (gradient * normalised).sum() * np.outer(self.left[name], self.right[name])
            gradients[name] = (gradient - through_norm) / norm
            upstream = error @ normalised
        return gradients

    def _norm(self, name: str) -> float:
        return float(self.left[name] @ self.weights[name] @ self.right[name]) or 1.0

    def _trunk(self, codes: np.ndarray) -> list[np.ndarray]:
        layers = [codes]
        for name in _TRUNK:
            layers.append(np.maximum(layers[-1] @ (self.weights[name].T / self._norm(name)), 0))
        return layers

    def _heads(self, hidden: np.ndarray) -> list[np.ndarray]:
        heads = range(sum(name.startswith("head") for name in self.weights))
        scores = (hidden @ self.weights[f"head.{j}"].T + self.weights[f"bias.{j}"] for j in heads)
        return [log_softmax(score, axis=1) for score in scores]


@dataclass
class _Adam(Stateful):
    """Adam as torch defines it, with weight decay added to the gradient."""

    stored = ("means", "squares", "steps")
    means: Arrays
    squares: Arrays
    steps: int = 0

    def step(self, weights: Arrays, gradients: Arrays, lr: float) -> None:
        self.steps += 1
        first, second = _BETAS
        for name, weight in weights.items():
            gradient = gradients[name] + _WEIGHT_DECAY * weight
            mean = self.means[name] = first * self.means.get(name, 0) + (1 - first) * gradient
            square = self.squares[name] = second * self.squares.get(name, 0) + (1 - second) * gradient**2
            spread = np.sqrt(square / (1 - second**self.steps)) + _EPSILON
            weights[name] = weight - lr * mean / (1 - first**self.steps) / spread


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
