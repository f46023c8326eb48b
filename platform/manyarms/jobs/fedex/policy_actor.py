"""The FedEx policy in an actor of its own."""

from functools import cache, partial

from manyarms.jobs.fedex.hyperparameters import Hyperparameters
from manyarms.jobs.fedex.messages import Arms, Assignment, Exploration, Report
from manyarms.runtime.actors import ActorPool
from manyarms_models.fedex import FedExPolicy, PFedExPolicy, SearchSpace
from manyarms_models.state import State

AnyPolicy = FedExPolicy | PFedExPolicy


class PolicyActor:
    """The server's handle on the policy, which lives in this process when `remote` is false."""

    def __init__(self, state: State, train: Hyperparameters, *, remote: bool) -> None:
        self.state = state
        """As of the last round that it learnt. A lost actor is built again from this."""
        # It computes next to nothing, so it takes no CPU away from the clients.
        self._actor = ActorPool(
            partial(restore, state), 1, {"num_cpus": 0} if remote else None, "FedExPolicy"
        )
        space = SearchSpace(state["space"])
        self._hyperparameters = cache(lambda arms: train.varied(space.config(arms)))

    def assign(self, clients: list[int]) -> list[Assignment]:
        """A draw for each client."""
        return self._assignments(clients, self._actor.broadcast(_draw, clients)[0])

    def likeliest(self, clients: list[int], unseen: list[int]) -> list[Assignment]:
        return self._assignments(clients + unseen, self._actor.broadcast(_likeliest, clients, len(unseen))[0])

    def learn(self, reports: list[Report]) -> Exploration:
        exploration, self.state = self._actor.broadcast(_learn, reports)[0]
        return exploration

    def close(self) -> None:
        self._actor.close()

    def _assignments(self, clients: list[int], chosen: list[Arms]) -> list[Assignment]:
        return [
            Assignment(c, arms, self._hyperparameters(arms)) for c, arms in zip(clients, chosen, strict=True)
        ]


def restore(state: State, _index: int = 0) -> AnyPolicy:
    return (PFedExPolicy if "network" in state else FedExPolicy).from_state(state)


def _draw(policy: AnyPolicy, clients: list[int]) -> list[Arms]:
    return [policy.sample(client).arms for client in clients]


def _likeliest(policy: AnyPolicy, clients: list[int], unseen: int) -> list[Arms]:
    """A personalised policy has learnt nothing of an unseen client, which gets what is likeliest overall."""
    overall = tuple(int(theta.argmax()) for theta in policy.mean_theta)
    if isinstance(policy, FedExPolicy):
        return [overall] * (len(clients) + unseen)
    own = zip(*(theta[clients].argmax(axis=1).tolist() for theta in policy.theta), strict=True)
    return [*own, *[overall] * unseen]


def _learn(policy: AnyPolicy, reports: list[Report]) -> tuple[Exploration, State]:
    feedback = (
        [report.arms for report in reports],
        [report.before for report in reports],
        [report.after for report in reports],
        [report.validation_rows for report in reports],
    )
    if isinstance(policy, PFedExPolicy):
        policy.update(*feedback, clients=[report.client for report in reports])
    else:
        policy.update(*feedback)
    traces = policy.traces
    probabilities = {
        factor.name: dict(zip(factor.labels, theta.tolist(), strict=True))
        for factor, theta in zip(policy.space.factors, policy.mean_theta, strict=True)
    }
    losses = traces["global"][-1], traces["refine"][-1]
    return Exploration(*losses, policy.entropy, policy.mle, probabilities), policy.get_state()
