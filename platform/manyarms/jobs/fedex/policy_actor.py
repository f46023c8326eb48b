"""The FedEx policy in an actor of its own."""

from functools import partial

from manyarms.jobs.fedex.messages import Assignment, Exploration, Report
from manyarms.runtime.actors import Pool
from manyarms_models.fedex import FedExPolicy
from manyarms_models.state import State


class PolicyActor:
    """The server's handle on the policy, which lives in this process when `remote` is false."""

    def __init__(self, state: State, *, remote: bool) -> None:
        # It computes next to nothing, so it takes no CPU away from the clients.
        options = {"num_cpus": 0} if remote else None
        self._actor = Pool(partial(_restore, state), 1, options, "FedExPolicy")

    def assign(self, round_index: int, clients: list[int]) -> list[Assignment]:
        return self._actor.broadcast(_assign, round_index, clients)[0]

    def learn(self, round_index: int, reports: list[Report]) -> Exploration:
        return self._actor.broadcast(_learn, round_index, reports)[0]

    def get_state(self) -> State:
        return self._actor.broadcast(FedExPolicy.get_state)[0]

    def close(self) -> None:
        self._actor.close()


def _restore(state: State, _index: int) -> FedExPolicy:
    return FedExPolicy.from_state(state)


def _assign(policy: FedExPolicy, round_index: int, clients: list[int]) -> list[Assignment]:
    _require_round(policy, round_index)
    return [Assignment(round_index, client, policy.sample(client)) for client in clients]


def _learn(policy: FedExPolicy, round_index: int, reports: list[Report]) -> Exploration:
    _require_round(policy, round_index)
    policy.update(
        arms=[report.assignment.draw.arms for report in reports],
        before=[report.before for report in reports],
        after=[report.after for report in reports],
        counts=[report.validation_rows for report in reports],
        probabilities=[report.assignment.draw.probabilities for report in reports],
    )
    traces = policy.traces
    probabilities = {
        factor.name: dict(zip(factor.labels, theta.tolist(), strict=True))
        for factor, theta in zip(policy.space.factors, policy.theta, strict=True)
    }
    return Exploration(traces["global"][-1], traces["refine"][-1], policy.entropy, policy.mle, probabilities)


def _require_round(policy: FedExPolicy, round_index: int) -> None:
    if policy.rounds != round_index:
        raise RuntimeError(
            f"The policy has learnt {policy.rounds} rounds, but the server has run {round_index}."
        )
