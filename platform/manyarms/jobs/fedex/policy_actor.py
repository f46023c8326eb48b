"""The policy, in an actor of its own."""

from copy import copy
from functools import cache, partial

from manyarms.jobs.fedex.hyperparameters import Hyperparameters
from manyarms.jobs.fedex.messages import Arms, Assignment, PolicyStats
from manyarms.runtime.actors import ActorPool
from manyarms_models.fedex import ClientReport, Decision, PFedExPolicy, SearchSpace, restore_policy
from manyarms_models.fedex.rate_tuner import Losses, RateTuner
from manyarms_models.state import State


class PolicyActor:
    """The server's handle on the policy, which lives in this process when `remote` is false.

    Attributes:
        state: The FedEx policy's, as of the last round that it learnt. A lost actor is built again from this.
        tuner: Likewise a copy of the rate's tuner, once an auto-tuned run has started one.
    """

    def __init__(self, state: State, tuner: State | None, defaults: Hyperparameters, *, remote: bool) -> None:
        self.state = state
        self.tuner = None if tuner is None else RateTuner(**tuner)
        # It computes next to nothing, so it takes no CPU away from the clients.
        options = {"num_cpus": 0} if remote else None
        self._actor = ActorPool(partial(_Policies, state, self.tuner), 1, options, "FedExPolicy")
        space = SearchSpace(state["space"])
        self._hyperparameters = cache(lambda arms: defaults.varied(space.config(arms)))

    def assign(
        self, clients: list[int], *, lr: float | None = None, lr_factor: float = 1
    ) -> list[Assignment]:
        """A draw for each client, with its rate replaced by `lr` or scaled by `lr_factor`."""
        return self._assignments(clients, self._actor.broadcast(_Policies.draw, clients)[0], lr, lr_factor)

    def likeliest(
        self, clients: list[int], unseen: list[int], *, lr: float | None = None
    ) -> list[Assignment]:
        """Each client's likeliest configuration."""
        chosen = self._actor.broadcast(_Policies.likeliest, clients, len(unseen))[0]
        return self._assignments(clients + unseen, chosen, lr, 1)

    def learn(self, reports: list[ClientReport]) -> PolicyStats:
        """Update the FedEx policy."""
        stats, self.state = self._actor.broadcast(_Policies.learn, reports)[0]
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

    def _assignments(
        self, clients: list[int], chosen: list[Arms], lr: float | None, lr_factor: float
    ) -> list[Assignment]:
        configs = {arms: self._hyperparameters(arms) for arms in set(chosen)}
        if lr is not None or lr_factor != 1:
            configs = {
                arms: config.model_copy(update={"lr": lr_factor * (config.lr if lr is None else lr)})
                for arms, config in configs.items()
            }
        return [Assignment(client, arms, configs[arms]) for client, arms in zip(clients, chosen, strict=True)]


class _Policies:
    """What the actor holds."""

    def __init__(self, state: State, tuner: RateTuner | None, _index: int) -> None:
        self._fedex = restore_policy(state)
        self._tuner = copy(tuner)

    def draw(self, clients: list[int]) -> list[Arms]:
        return [self._fedex.sample(client).arms for client in clients]

    def likeliest(self, clients: list[int], unseen: int) -> list[Arms]:
        """A personalised policy knows nothing of an unseen client, which gets the likeliest overall."""
        overall = tuple(int(theta.argmax()) for theta in self._fedex.mean_theta)
        if not isinstance(self._fedex, PFedExPolicy):
            return [overall] * (len(clients) + unseen)
        own = zip(*(theta[clients].argmax(axis=1).tolist() for theta in self._fedex.theta), strict=True)
        return [*own, *[overall] * unseen]

    def learn(self, reports: list[ClientReport]) -> tuple[PolicyStats, State]:
        policy = self._fedex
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
        stats = PolicyStats(
            traces["global"][-1], traces["refine"][-1], policy.entropy, policy.mle, probabilities
        )
        return stats, policy.get_state()

    def start_tuner(self, tuner: RateTuner) -> None:
        self._tuner = copy(tuner)

    def decide(self, losses: Losses, density: float | None) -> tuple[Decision, RateTuner]:
        assert self._tuner is not None
        return self._tuner.decide(losses, density), copy(self._tuner)
