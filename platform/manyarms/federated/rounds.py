"""The server's side of a round under either tuner: who takes part, and how their updates move the model."""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from manyarms.core.job import Metrics, Result
from manyarms.errors import as_setting_error
from manyarms.federated.clients import ClientPool
from manyarms.federated.data.federation import Roster
from manyarms.federated.policy import PolicyActor
from manyarms.federated.settings import FedExSettings
from manyarms.federated.streams import Stream
from manyarms.federated.training.looped import LoopedTrainer
from manyarms.federated.worker import Assignments
from manyarms_models.federated import AutoFedPolicy, Decision, RangeTest
from manyarms_models.federated.aggregation import Reports, ServerOptimizer, mean_loss, robust_average
from manyarms_models.federated.fedex import ArmSampler
from manyarms_models.federated.range_test import MAX_PROBES, PROBE_CLIENTS
from manyarms_models.state import State, Stateful

logger = logging.getLogger(__name__)

_MIN_VALIDATORS = 5


class Outcome(NamedTuple):
    """The result of one round of local training."""

    clients: np.ndarray
    """The clients that answered."""
    reports: Reports
    update: np.ndarray | None
    """The clients' combined update, or `None` if all were rejected. Privacy noise is not yet added."""
    metrics: Metrics


class Rounds(Stateful, ABC):
    """The base class for running rounds, shared by `tuner: fedex` and `tuner: auto`.

    Args:
        settings: The experiment, with `clients_per_round` filled in.
        roster: Which clients there are.
        model: The initial model.
        pool: The clients.
        policy: The FedEx policy.
        aggregator: In a private run, the aggregator that adds the noise.
    """

    def __init__(
        self,
        settings: FedExSettings,
        roster: Roster,
        model: LoopedTrainer,
        pool: ClientPool,
        policy: PolicyActor,
        aggregator: Any,
    ) -> None:
        self._settings = settings
        self._roster = roster
        self._initial = model.initial
        self._trainable = model.weights.trainable  # the parameters come first, and then the buffers
        self._pool = pool
        self._policy = policy
        self._aggregator = aggregator
        self._cohort_size = settings.clients_per_round or 1
        spread = settings.availability.spread
        self._slowness = Stream.SPEED.rng(settings.seed).lognormal(0, spread, roster.clients)
        self._set_up()

    @abstractmethod
    def _set_up(self) -> None:
        """Build the tuner's own state."""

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
        # A shallow copy is enough, because a client's state is replaced and never changed.
        return super().get_state() | {"client_states": dict(self._pool.states)}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._pool.states = dict(state["client_states"])

    def fine_tuning_assignments(self) -> Assignments:
        """Assign every client its likeliest configuration."""
        roster = self._roster
        arms = self._policy.likeliest(roster.seen, len(roster.unseen))
        return Assignments(np.concatenate([roster.seen, roster.unseen]), arms)

    def result(self) -> Result:
        """Return what the tuner adds to the job's result."""
        return {}

    def _sample(self, size: int, round_index: int) -> np.ndarray:
        """Sample the clients that are asked to take part."""
        rng = Stream.COHORT.rng(self._settings.seed, round_index)
        return np.sort(rng.choice(self._roster.seen, size, replace=False))

    def _assign(self, clients: np.ndarray) -> Assignments:
        return self._pool.draw(ArmSampler.of(self._policy.current, clients))

    def _absence_rng(self, round_index: int) -> np.random.Generator:
        return Stream.ABSENCE.rng(self._settings.seed, round_index)

    def _answering(self, assignments: Assignments, round_index: int) -> tuple[Assignments, dict[str, int]]:
        """Simulate drop-outs and stragglers.

        Return the assignments that are answered in time, and the absences by cause.

        A client's simulated time is the rows that it trains on, times its device's slowness, times random
        noise for the round. No real clock is read.
        """
        settings = self._settings.availability
        rng = self._absence_rng(round_index)
        gone = rng.random(len(assignments)) < settings.drop_out
        late = np.zeros(len(assignments), bool)
        if settings.deadline is not None:
            steps, batch_sizes = self._pool.planner.lengths(assignments)
            times = steps * batch_sizes * self._slowness[assignments.clients]
            times *= rng.lognormal(0, settings.spread, len(assignments))
            late = ~gone & (times > settings.deadline * np.median(times))
        return assignments[~(gone | late)], {"drop_outs": int(gone.sum()), "stragglers": int(late.sum())}

    def _train(self, weights: np.ndarray, assignments: Assignments, round_index: int) -> Outcome:
        """Train the clients that answer, update the FedEx policy, and combine the clients' updates."""
        noise: np.ndarray | float = 0.0
        if deviation := self._settings.server.noise:
            draws = Stream.NOISE.rng(self._settings.seed, round_index).normal(0, deviation, self._trainable)
            noise = np.pad(draws, (0, len(weights) - self._trainable))
        answering, absences = self._answering(assignments, round_index)
        arms, reports = self._pool.train(weights + noise, answering, round_index)
        metrics = self._update_policy(answering.clients, arms, reports)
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

    def _update_policy(self, clients: np.ndarray, arms: np.ndarray, reports: Reports) -> Metrics:
        return self._policy.learn(clients, arms, reports)

    def _combine(self, reports: Reports) -> tuple[np.ndarray | None, int]:
        """Combine the latest updates, and return the result with the number of updates accepted."""
        factors = reports.guarded(self._settings.norm_guard)
        if not factors.any():
            return None, 0
        if self._settings.aggregate == "mean":
            update = self._pool.weighted_sum(reports.shares(factors))
        else:
            update = robust_average(self._pool.updates(factors > 0), self._settings.aggregate)
        return update, int(np.count_nonzero(factors))

    def _probe(self, weights: np.ndarray, assignments: Assignments) -> Reports:
        """Train clients for the range test, on the same batches every time, without changing their state."""
        return self._pool.train(weights, assignments, 0, Stream.RANGE_TEST)[1]


class FedExRounds(Rounds):
    """The rounds of `tuner: fedex`, in which the experiment sets the rates and the server's optimiser."""

    stored = ("_server", "_aggregator")

    def _set_up(self) -> None:
        options = self._settings.server.model_dump(exclude={"noise"})
        self._server = ServerOptimizer(self._initial, self._trainable, **options)

    @property
    def weights(self) -> np.ndarray:
        return self._server.weights

    def run(self, round_index: int) -> Metrics:
        """Run one round: assign, train, learn from the reports, step."""
        cohort = self._cohort(round_index)
        outcome = self._train(self._server.weights, cohort, round_index)
        if (update := self._server_update(outcome)) is not None:
            self._server.step(update, round_index)
        return outcome.metrics | (
            {} if self._settings.train.schedule.is_flat else {"lr_factor": cohort.lr_factor}
        )

    def saved_policy(self) -> object:
        return self._policy.current

    def _cohort(self, round_index: int) -> Assignments:
        factor = self._settings.train.schedule.factor(round_index, self._settings.rounds)
        return replace(self._assign(self._sample(self._cohort_size, round_index)), lr_factor=factor)

    def _server_update(self, outcome: Outcome) -> np.ndarray | None:
        return outcome.update


class AutoRounds(Rounds):
    """The rounds of `tuner: auto`.

    The first round begins with a learning-rate range test, and the last ends with an extra evaluation on
    clients. The range test's client updates count against the run's budget, so the rounds' cohorts shrink by
    that many clients in total.
    """

    stored = ("_auto", "_summary", "_aggregator")

    def _set_up(self) -> None:
        self._auto = AutoFedPolicy(self._settings.rounds, optimizers=self._settings.optimizers)
        self._buffers = np.arange(len(self._initial)) >= self._trainable
        self._summary: Result = {"roll_backs": 0, "restarts": 0}

    @property
    def weights(self) -> np.ndarray:
        return self._auto.averaged

    def run(self, round_index: int) -> Metrics:
        """Run one round: train from the live model, vote on the rate, and step or roll back."""
        auto = self._auto
        if round_index == 0:
            test, updates = self._range_test()
            probes = [
                {"optimizer": each.optimizer, "lr": each.lr, "loss": each.losses[2]} for each in test.probes
            ]
            self._summary |= {"initial_lr": test.lr, "range_test": probes, "range_test_updates": updates}
            logger.info("The range test chose %s at the rate %.3g.", test.optimizer, test.lr)
        lr = auto.lr
        cohort = self._assign(self._sample(self._cohort_size - self._repayment(round_index), round_index))
        outcome = self._train(auto.live, cohort.using(auto.optimizer, lr), round_index)
        averaged = self._pool.validate(auto.averaged, outcome.clients)
        decisions = [self._decide(outcome, averaged)]
        if round_index + 1 == self._settings.rounds:
            decisions.append(self._last_visit())

        actions = [decision.action for decision in decisions]
        undone = {"roll_backs": actions.count("roll_back"), "restarts": actions.count("restart")}
        if any(undone.values()):
            logger.info("Round %d was undone; the rate is now %.3g.", round_index + 1, auto.lr)
        self._summary |= {key: self._summary[key] + count for key, count in undone.items()}
        metrics = outcome.metrics | {"lr": lr, "vote": decisions[0].vote} | undone
        metrics["updates"] += 0 if round_index else self._summary["range_test_updates"]
        if outcome.reports.validation_rows.any():
            metrics["averaged_loss"] = mean_loss(averaged, outcome.reports.validation_rows)
        return metrics

    def fine_tuning_assignments(self) -> Assignments:
        return super().fine_tuning_assignments().using(self._auto.optimizer, self._auto.lr)

    def result(self) -> Result:
        return {"optimizer": self._auto.optimizer, "lr": self._auto.lr} | self._summary

    def saved_policy(self) -> AutoFedPolicy:
        return AutoFedPolicy.from_state(self._auto.get_state() | {"fedex": self._policy.state})

    def _decide(self, outcome: Outcome, averaged: np.ndarray) -> Decision:
        update, reports = outcome.update, outcome.reports
        if len(outcome.clients) and update is None:  # every client diverged
            update = np.full_like(self._initial, math.nan)
        return self._auto.update(update, reports.before, averaged, reports.validation_rows, reports.after)

    def _last_visit(self) -> Decision:
        """Evaluate the final live model on clients, so that the tuner can add it to the averaged model."""
        auto = self._auto
        validators = self._validators(self._settings.rounds)
        live, averaged = (self._pool.validate(weights, validators) for weights in (auto.live, auto.averaged))
        return auto.update(None, live, averaged, self._roster.validation_rows[validators])

    def _range_test(self) -> tuple[RangeTest, int]:
        """Run the learning-rate range test, and return it with the number of client updates that it used."""
        allowance = self._settings.rounds * self._cohort_size // 3
        validators = self._validators(0)
        counts = self._roster.validation_rows[validators]
        clients = validators[: max(1, min(PROBE_CLIENTS, allowance // MAX_PROBES))]
        trainers = self._assign(clients)

        def train(weights: np.ndarray, lr: float) -> np.ndarray:
            update = self._combine(self._probe(weights, trainers.using(self._auto.optimizer, lr)))[0]
            return np.full_like(weights, math.nan) if update is None else update

        def evaluate(weights: np.ndarray) -> float:
            return mean_loss(self._pool.validate(weights, validators), counts)

        with as_setting_error("model"):
            probes = min(MAX_PROBES, allowance)
            test = self._auto.start(self._initial, train, evaluate, buffers=self._buffers, max_probes=probes)
        return test, len(test.probes) * len(trainers)

    def _repayment(self, round_index: int) -> int:
        """Return how many clients this round gives up, to pay for the range test's updates."""
        spent = self._summary["range_test_updates"]
        rounds = self._settings.rounds
        return spent * (round_index + 1) // rounds - spent * round_index // rounds

    def _validators(self, round_index: int) -> np.ndarray:
        """Sample a cohort of clients that have validation rows. These clients never drop out or run late."""
        able = self._roster.with_validation
        size = min(len(able), max(self._cohort_size, _MIN_VALIDATORS))
        return Stream.RANGE_TEST.rng(self._settings.seed, round_index).choice(able, size, replace=False)
