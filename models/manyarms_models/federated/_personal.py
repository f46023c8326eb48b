"""pFedEx: a FedEx policy with a distribution for each client."""

import copy
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from manyarms_models import checks
from manyarms_models.federated._base import Draw, FirstBaseline, Policy
from manyarms_models.federated._feedback import Feedback
from manyarms_models.federated._hypernetwork import CODE_WIDTH, Adam, Hypernetwork
from manyarms_models.federated._policy import FedExPolicy
from manyarms_models.state import State

_MIN_PROBABILITY = 1e-8


class PFedExPolicy(Policy):
    """A hypernetwork maps each client's fixed random code to its own probabilities θ(c) (FederatedScope).

    A round is one Adam step that lowers Σ w (s − λ) ln θ(c)[a] over the clients c and their choices a, with
    s, w and λ as in `FedExPolicy`. A code says nothing of a client's data, so nothing carries over to
    new clients.

    Args:
        space: A factored or a flat space; see `SearchSpace`.
        clients: How many there are. They are numbered from 0.
        lr: Adam's step.
        gamma: How much of the baseline's past each round keeps, from 0 to 1.
        diff: Score the change in loss, not the loss after training.
        ratio: Score the loss after training divided by the loss before.
        cutoff: Learning stops for good once the clients' mean entropy, in nats, falls under this.
        first_baseline: The baseline while there is no past: the `round`'s own mean, or `zero`.
        seed: Seeds the network, the codes and the draws.

    Raises:
        ValueError: If the space is malformed, or an option is out of range.

    Example:
        >>> policy = PFedExPolicy({"lr": [0.01, 0.1]}, clients=3)
        >>> arms = [policy.sample(client).arms for client in (0, 2)]
        >>> policy.update(arms, before=[1, 1], after=[0.9, 0.4], counts=[50, 50], clients=[0, 2])
        >>> len(policy.client_configs)
        3
    """

    def __init__(
        self,
        space: Mapping[str, Any],
        clients: int,
        *,
        lr: float = 0.01,
        gamma: float = 0.0,
        diff: bool = False,
        ratio: bool = False,
        cutoff: float = 0.0,
        first_baseline: FirstBaseline = "round",
        seed: int | None = 0,
    ) -> None:
        super().__init__(space, gamma, diff, ratio, cutoff, first_baseline, seed)
        self.clients = checks.whole_number("clients", clients, at_least=1)
        self.lr = checks.number("lr", lr, at_least=0, at_most=1e3)
        rng = np.random.default_rng(self.seed)
        self._network = Hypernetwork.random(self.space.sizes, rng)
        self._adam = Adam({}, {})
        self._codes = rng.normal(0, math.sqrt(1 / CODE_WIDTH), (self.clients, CODE_WIDTH))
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
            client: Its number.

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
        """Learn from one round. A NaN or infinite loss penalises that client's choices and no more.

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

    def get_state(self) -> State:
        """Take a snapshot.

        Returns:
            Everything that `from_state` needs to go on with identical draws.
        """
        state = super().get_state()
        own = {"codes": self._codes, "network": vars(self._network), "adam": vars(self._adam)}
        return state | {"options": state["options"] | {"lr": self.lr}} | copy.deepcopy(own)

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
        state = copy.deepcopy(state)
        policy = cls(state["space"], len(state["codes"]), **state["options"])
        policy._network = Hypernetwork(**state["network"])
        policy._adam = Adam(**state["adam"])
        policy._codes = state["codes"]
        policy._logits = policy._network.logits(policy._codes)
        sizes = tuple(logits.shape[1] for logits in policy._logits)
        if sizes != policy.space.sizes:
            raise ValueError(
                f"The stored policy has {sizes} choices, but its space has {policy.space.sizes}."
            )
        policy._restore(state)
        if not policy._traces["entropy"]:  # weights that come with no history
            policy._record_entropy()
        return policy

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
