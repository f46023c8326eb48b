"""The server's side of a round: who takes part, how their updates are combined, and the server's step."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from manyarms.core.job import Metrics, Result
from manyarms.errors import as_setting_error
from manyarms.federated.clients import ClientPool
from manyarms.federated.data.federation import Roster
from manyarms.federated.policy import PolicyActor
from manyarms.federated.settings import FedExSettings
from manyarms.federated.streams import Stream
from manyarms.federated.worker import Assignments
from manyarms_models.federated import restore_policy
from manyarms_models.federated.aggregation import Reports, ServerOptimizer, mean_loss, robust_average
from manyarms_models.federated.privacy import VOTES, PrivateAggregator, noise_multiplier
from manyarms_models.state import State, Stateful

_LOG_NORMS = np.arange(-8, 8.1, 0.25)


def privacy_cost(settings: FedExSettings, clients: int) -> tuple[float, float]:
    """Return the noise multiplier of each step of a private run, and the epsilon that the run spends.

    Besides its rounds, a run pays for its first clipping norm, and under `auto` for its first rate.
    """
    assert settings.privacy is not None
    assert settings.clients_per_round is not None
    steps = settings.rounds + (2 if settings.tuner == "auto" else 1)
    with as_setting_error("privacy"):
        return noise_multiplier(
            settings.privacy.epsilon, settings.privacy.delta, settings.clients_per_round / clients, steps
        )


class Outcome(NamedTuple):
    """What the clients made of one model."""

    clients: np.ndarray
    """Those who answered."""
    reports: Reports
    update: np.ndarray | None
    """Their combined change, or `None` if none was accepted. In a private run it has no noise yet."""
    metrics: Metrics


class Rounds(Stateful, ABC):
    """What the rounds of both tuners share.

    Args:
        settings: With `clients_per_round` filled in.
        roster: Which clients there are.
        initial: The initial weights.
        trainable: How many of them, from the first, are parameters and not buffers.
        pool: The clients.
        policy: The FedEx policy.
    """

    def __init__(
        self,
        settings: FedExSettings,
        roster: Roster,
        initial: np.ndarray,
        trainable: int,
        pool: ClientPool,
        policy: PolicyActor,
    ) -> None:
        self._settings = settings
        self._roster = roster
        self._initial = initial
        self._trainable = trainable
        self._pool = pool
        self._policy = policy
        self._cohort_size = settings.clients_per_round or 1
        self._slowness = Stream.SPEED.rng(settings.seed).lognormal(
            0, settings.availability.spread, roster.clients
        )
        self._aggregator: PrivateAggregator | None = None
        if settings.privacy is not None:
            seen = len(roster.seen)
            self._aggregator = PrivateAggregator(
                privacy_cost(settings, seen)[0], seen, self._cohort_size / seen
            )

    @property
    @abstractmethod
    def weights(self) -> np.ndarray:
        """The model to evaluate and to keep."""

    @abstractmethod
    def run(self, round_index: int) -> Metrics:
        """Run one round."""

    @abstractmethod
    def saved_policy(self) -> object:
        """Return the learner for `policy.safetensors`."""

    def get_state(self) -> State:
        return super().get_state() | {
            "client_states": dict(self._pool.states)
        }  # each is replaced, never changed

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._pool.states = dict(state["client_states"])

    def fine_tuning_assignments(self) -> Assignments:
        """Assign every client its likeliest configuration."""
        roster = self._roster
        arms = self._policy.likeliest(roster.seen, len(roster.unseen))
        return self._pool.assign(np.concatenate([roster.seen, roster.unseen]), arms)

    def result(self) -> Result:
        """Return what the tuner and the privacy add to the job's result."""
        if self._aggregator is None or self._settings.privacy is None:
            return {}
        privacy = {
            "epsilon": privacy_cost(self._settings, len(self._roster.seen))[1],
            "delta": self._settings.privacy.delta,
            "noise_multiplier": self._aggregator.update_noise,
            "sampling_rate": self._cohort_size / len(self._roster.seen),
            "clip": self._aggregator.clip,
        }
        return {"privacy": privacy}

    def _cohort(self, size: int, round_index: int) -> Assignments:
        """Sample the clients that are asked to take part, and draw their configurations."""
        if self._aggregator is not None:
            clients = self._roster.seen[self._aggregator.sample()]
        else:
            clients = np.sort(
                Stream.COHORT.rng(self._settings.seed, round_index).choice(self._roster.seen, size, False)
            )
        return self._pool.draw(self._policy.sampler(clients))

    def _answering(self, assignments: Assignments, round_index: int) -> tuple[Assignments, dict[str, int]]:
        """Return those who answer in time, and how many did not, by cause. No clock is read.

        A client's time is the rows that it trains on, times its device's slowness, times a round's noise.
        """
        settings = self._settings.availability
        # In a private run, one client's presence must not shift the others' draws.
        rng = (
            np.random.default_rng()
            if self._aggregator
            else Stream.ABSENCE.rng(self._settings.seed, round_index)
        )
        gone = rng.random(len(assignments)) < settings.drop_out
        late = np.zeros(len(assignments), bool)
        if settings.deadline is not None:
            times = assignments.steps * assignments.batch_sizes * self._slowness[assignments.clients]
            times *= rng.lognormal(0, settings.spread, len(assignments))
            late = ~gone & (times > settings.deadline * np.median(times))
        return assignments[~(gone | late)], {"drop_outs": int(gone.sum()), "stragglers": int(late.sum())}

    def _train(self, weights: np.ndarray, assignments: Assignments, round_index: int) -> Outcome:
        """Train those who answer, let the FedEx policy learn, and combine the updates."""
        settings = self._settings
        noise: np.ndarray | float = 0.0
        if settings.server.noise:
            draws = Stream.NOISE.rng(settings.seed, round_index).normal(
                0, settings.server.noise, self._trainable
            )
            noise = np.pad(draws, (0, len(weights) - self._trainable))
        answering, absences = self._answering(assignments, round_index)
        arms, reports = self._pool.train(weights + noise, answering, round_index)
        heard = slice(0 if self._aggregator else None)  # a private run's policy must hold no exact loss
        metrics = self._policy.learn(
            answering.clients[heard], arms[heard], Reports(*(each[heard] for each in reports))
        )
        update, accepted = self._combine(reports)
        if reports.validation_rows.any():
            is_finite = np.isfinite(reports.before + reports.after)
            metrics["global_loss"] = mean_loss(reports.before, reports.validation_rows, is_finite)
            metrics["refine_loss"] = mean_loss(reports.after, reports.validation_rows, is_finite)
        diverged = int(reports.diverged.sum())
        metrics |= {
            "updates": len(answering),
            "diverged": diverged,
            "dropped": len(answering) - diverged - accepted,
            **absences,
            "unvalidated": int((reports.validation_rows == 0).sum()),
        }
        return Outcome(answering.clients, reports, None if update is None else update + noise, metrics)

    def _combine(self, reports: Reports) -> tuple[np.ndarray | None, int]:
        """Combine the last updates, and count those that went in."""
        if self._aggregator is not None:
            shares = self._aggregator.shares(np.where(reports.diverged, np.nan, reports.norm))
            update = np.zeros(len(self._initial)) + self._pool.weighted_sum(shares)
            update[self._trainable :] = 0  # buffers never leave a client
            return update, int(np.count_nonzero(shares))
        factors = reports.guarded(self._settings.norm_guard)
        if not factors.any():
            return None, 0
        if self._settings.aggregate == "mean":
            update = self._pool.weighted_sum(reports.shares(factors))
        else:
            update = robust_average(self._pool.updates(factors > 0), self._settings.aggregate)
        return update, int(np.count_nonzero(factors))

    def _find_clip(self, assignments: Assignments) -> int:
        """Set a private run's first clipping norm to a new sample's median, and count the updates spent."""
        assert self._aggregator is not None
        norms = self._pool.train(self._initial, assignments, 0, Stream.RANGE_TEST)[1].norm
        median = self._aggregator.median(np.log10(norms.clip(1e-30)), _LOG_NORMS)
        self._aggregator.clip = 0.1 if median is None else 10**median
        return len(assignments)

    def _release(self, outcome: Outcome, votes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a private round's update and mean votes, with their noise."""
        assert self._aggregator is not None
        assert outcome.update is not None
        outcome.metrics["clip"] = self._aggregator.clip
        trained, votes = self._aggregator.round(
            outcome.update[: self._trainable], outcome.reports.norm, votes
        )
        return np.concatenate([trained, outcome.update[self._trainable :]]), votes


class FedExRounds(Rounds):
    """The rounds of `tuner: fedex`, in which the experiment sets the rates and the server's optimiser."""

    stored = ("_server", "_aggregator")

    def __init__(
        self,
        settings: FedExSettings,
        roster: Roster,
        initial: np.ndarray,
        trainable: int,
        pool: ClientPool,
        policy: PolicyActor,
    ) -> None:
        super().__init__(settings, roster, initial, trainable, pool, policy)
        self._server = ServerOptimizer(initial, trainable, **settings.server.model_dump(exclude={"noise"}))

    @property
    def weights(self) -> np.ndarray:
        return self._server.weights

    def run(self, round_index: int) -> Metrics:
        """Run one round: assign, train, learn from the reports, step."""
        schedule = self._settings.train.schedule
        factor = schedule.factor(round_index, self._settings.rounds)

        def cohort() -> Assignments:
            return replace(self._cohort(self._cohort_size, round_index), lr_factor=factor)

        probes = self._find_clip(cohort()) if self._aggregator and round_index == 0 else 0
        outcome = self._train(self._server.weights, cohort(), round_index)
        update = outcome.update
        if self._aggregator is not None:
            update = self._release(outcome, np.zeros((len(outcome.clients), VOTES)))[0]
        if update is not None:
            self._server.step(update, round_index)
        outcome.metrics["updates"] += probes
        return outcome.metrics | ({} if schedule.is_flat else {"lr_factor": factor})

    def saved_policy(self) -> object:
        return restore_policy(self._policy.state)
