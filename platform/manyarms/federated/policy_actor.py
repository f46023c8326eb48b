"""The policy, in an actor of its own."""

from copy import copy
from functools import partial

import numpy as np

from manyarms.distributed.actors import ActorPool
from manyarms.federated.messages import PolicyStats
from manyarms_models.federated import Decision, PFedExPolicy, Reports, restore_policy
from manyarms_models.federated.rate_tuner import Losses, RateTuner
from manyarms_models.federated.sampling import ArmSampler
from manyarms_models.state import State


class PolicyActor:
    """The server's handle on the policy, which lives in this process when `remote` is false.

    Attributes:
        state: The FedEx policy's, as of the last round that it learnt. A lost actor is built again from this.
        tuner: Likewise a copy of the rate's tuner, once an auto-tuned run has started one.
    """

    def __init__(self, state: State, tuner: State | None, *, remote: bool) -> None:
        self.state = state
        self.tuner = None if tuner is None else RateTuner(**tuner)
        # It computes next to nothing, so it takes no CPU away from the clients.
        options = {"num_cpus": 0} if remote else None
        self._actor = ActorPool(partial(_Policies, state, self.tuner), 1, options, "FedExPolicy")

    def sampler(self, clients: np.ndarray) -> ArmSampler:
        """This round's probabilities for these clients."""
        return self._actor.broadcast(_Policies.sampler, clients)[0]

    def likeliest(self, seen: np.ndarray, unseen: int) -> np.ndarray:
        """The likeliest arms of each client that trains, and then of so many that do not."""
        return self._actor.broadcast(_Policies.likeliest, seen, unseen)[0]

    def learn(self, clients: np.ndarray, arms: np.ndarray, reports: Reports) -> PolicyStats:
        """Update the FedEx policy."""
        stats, self.state = self._actor.broadcast(_Policies.learn, clients, arms, reports)[0]
        return stats

    def start_tuner(self, tuner: RateTuner) -> None:
        """Hand the actor the rate's tuner."""
        self._actor.broadcast(_Policies.start_tuner, tuner)
        self.tuner = tuner

    def decide(self, losses: Losses, density: float | None) -> Decision:
        """See `RateTuner.decide`."""
        decision, self.tuner = self._actor.broadcast(_Policies.decide, losses, density)[0]
        return decision

    def close(self) -> None:
        self._actor.close()


class _Policies:
    """What the actor holds."""

    def __init__(self, state: State, tuner: RateTuner | None, _index: int) -> None:
        self._fedex = restore_policy(state)
        self._tuner = copy(tuner)

    def sampler(self, clients: np.ndarray) -> ArmSampler:
        return ArmSampler.of(self._fedex, clients)

    def likeliest(self, seen: np.ndarray, unseen: int) -> np.ndarray:
        """A personalised policy knows nothing of an unseen client, which gets the likeliest overall."""
        arms = np.tile([theta.argmax() for theta in self._fedex.mean_theta], (len(seen) + unseen, 1))
        if isinstance(self._fedex, PFedExPolicy):
            arms[: len(seen)] = np.column_stack([theta[seen].argmax(axis=1) for theta in self._fedex.theta])
        return arms

    def learn(self, clients: np.ndarray, arms: np.ndarray, reports: Reports) -> tuple[PolicyStats, State]:
        policy = self._fedex
        feedback = (arms, reports.before, reports.after, reports.validation_rows)
        if isinstance(policy, PFedExPolicy):
            policy.update(*feedback, clients=clients)
        else:
            policy.update(*feedback)
        traces = policy.traces
        probabilities = {
            factor.name: dict(zip(factor.labels, theta.tolist(), strict=True))
            for factor, theta in zip(policy.space.factors, policy.mean_theta, strict=True)
        }
        stats = PolicyStats(
            traces["global"][-1], traces["refine"][-1], policy.entropy, policy.mle, probabilities
        )
        return stats, policy.get_state()

    def start_tuner(self, tuner: RateTuner) -> None:
        self._tuner = copy(tuner)

    def decide(self, losses: Losses, density: float | None) -> tuple[Decision, RateTuner]:
        assert self._tuner is not None
        return self._tuner.decide(losses, density), copy(self._tuner)
