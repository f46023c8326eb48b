"""The server's side of a round under either tuner: who takes part, and how their updates move the model."""

import logging
import math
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
from manyarms_models.federated import AutoFedPolicy, Decision, RangeTest, restore_policy
from manyarms_models.federated.aggregation import Reports, ServerOptimizer, mean_loss, robust_average
from manyarms_models.federated.privacy import VOTES, PrivateAggregator, noise_multiplier
from manyarms_models.federated.range_test import MAX_PROBES, PROBE_CLIENTS, usual_rate
from manyarms_models.state import State, Stateful

_LOG_NORMS = np.arange(-8, 8.1, 0.25)
logger = logging.getLogger(__name__)

_MIN_VALIDATORS = 5
_PRIVATE_RATES = np.arange(-2, 1.6, 0.5)  # decades from the optimiser's usual rate
_PRIVATE_SGD_RATES = np.arange(-5, 1.6, 0.5)
_PRIVATE_MAX_GROWTH = 3
_PRIVATE_RATE_FACTOR = 1 / 3  # the rate that is best for one client is too high for their average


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
        self._set_up(settings, initial, trainable)

    @abstractmethod
    def _set_up(self, settings: FedExSettings, initial: np.ndarray, trainable: int) -> None:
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

    def _set_up(self, settings: FedExSettings, initial: np.ndarray, trainable: int) -> None:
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


class AutoRounds(Rounds):
    """The first round begins with a range test, and the last ends with a visit that only measures.

    The test's client updates come out of the run's budget: later cohorts are that much smaller in all.
    """

    stored = ("_auto", "_summary", "_aggregator")

    def _set_up(self, settings: FedExSettings, initial: np.ndarray, trainable: int) -> None:
        self._auto = AutoFedPolicy(settings.rounds, optimizers=settings.optimizers)
        self._buffers = np.arange(len(initial)) >= trainable
        self._summary: Result = {"roll_backs": 0, "restarts": 0}

    @property
    def weights(self) -> np.ndarray:
        return self._auto.averaged

    def run(self, round_index: int) -> Metrics:
        """Run one round: train from the live model, vote on the rate, and step or roll back."""
        auto = self._auto
        if round_index == 0:
            test, updates = self._range_test() if self._aggregator is None else self._private_range_test()
            probes = [
                {"optimizer": each.optimizer, "lr": each.lr, "loss": each.losses[2]} for each in test.probes
            ]
            self._summary |= {"initial_lr": test.lr, "range_test": probes, "range_test_updates": updates}
            logger.info("The range test chose %s at the rate %.3g.", test.optimizer, test.lr)
        lr = auto.lr
        cohort = self._cohort(self._cohort_size - self._repayment(round_index), round_index)
        outcome = self._train(auto.live, cohort.using(auto.optimizer, lr), round_index)
        averaged = self._pool.validate(auto.averaged, outcome.clients)
        decisions = [
            self._learn(outcome, averaged) if self._aggregator is None else self._vote(outcome, averaged)
        ]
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
        return {"optimizer": self._auto.optimizer, "lr": self._auto.lr} | self._summary | super().result()

    def saved_policy(self) -> AutoFedPolicy:
        return AutoFedPolicy.from_state(self._auto.get_state() | {"fedex": self._policy.state})

    def _learn(self, outcome: Outcome, averaged: np.ndarray) -> Decision:
        update, reports = outcome.update, outcome.reports
        if len(outcome.clients) and update is None:  # every client diverged
            update = np.full_like(self._initial, math.nan)
        return self._auto.update(update, reports.before, averaged, reports.validation_rows, reports.after)

    def _vote(self, outcome: Outcome, averaged: np.ndarray) -> Decision:
        """Decide a private round by the clients' noisy votes. One without validation rows abstains."""
        assert self._aggregator is not None
        with np.errstate(all="ignore"):
            live = np.where(np.isfinite(averaged), np.nan_to_num(outcome.reports.before, nan=np.inf), np.nan)
            excess = (live - averaged) / np.abs(averaged)
        update, (better, diverged) = self._release(outcome, np.column_stack([-excess, np.sign(excess - 2)]))
        error = self._aggregator.vote_error
        vote = int(np.sign(better)) if abs(better) > error else 0
        # Bounded votes favour a model that is confident, even if it is very wrong for a few clients.
        if self._auto.lr >= _PRIVATE_MAX_GROWTH * self._summary["initial_lr"]:
            vote = min(vote, 0)
        decision = Decision(vote, "roll_back" if diverged > 2 * error else "average")
        decision = decision if self._auto.rounds else Decision(0, "step")
        self._auto.apply(decision, update)
        return decision

    def _last_visit(self) -> Decision:
        """Let the last live model enter the average: once it is measured, or in a private run at once."""
        auto = self._auto
        if self._aggregator is not None:
            auto.apply(decision := Decision(0, "average"), None)
            return decision
        validators = self._validators(self._settings.rounds)
        live, averaged = (self._pool.validate(weights, validators) for weights in (auto.live, auto.averaged))
        return auto.update(None, live, averaged, self._roster.validation_rows[validators])

    def _range_test(self) -> tuple[RangeTest, int]:
        """Start the tuner, and count the client updates that this takes."""
        allowance = self._settings.rounds * self._cohort_size // 3
        validators = self._validators(0)
        counts = self._roster.validation_rows[validators]
        clients = validators[: max(1, min(PROBE_CLIENTS, allowance // MAX_PROBES))]
        trainers = self._pool.draw(self._policy.sampler(clients))

        def train(weights: np.ndarray, lr: float) -> np.ndarray:
            _, reports = self._pool.train(
                weights, trainers.using(self._auto.optimizer, lr), 0, Stream.RANGE_TEST
            )
            update = self._combine(reports)[0]
            return np.full_like(weights, math.nan) if update is None else update

        def evaluate(weights: np.ndarray) -> float:
            return mean_loss(self._pool.validate(weights, validators), counts)

        with as_setting_error("model"):
            probes = min(MAX_PROBES, allowance)
            test = self._auto.start(self._initial, train, evaluate, buffers=self._buffers, max_probes=probes)
        return test, len(test.probes) * len(trainers)

    def _private_range_test(self) -> tuple[RangeTest, int]:
        """Let each client of a sample find its own best rate, and start from their noisy median."""
        assert self._aggregator is not None
        optimizer = self._auto.optimizer
        grid = math.log10(usual_rate(optimizer)) + (
            _PRIVATE_SGD_RATES if optimizer == "sgd" else _PRIVATE_RATES
        )
        sample = self._cohort(self._cohort_size, 0)
        sample = sample[self._roster.validation_rows[sample.clients] > 0]
        gains = []
        for lr in 10**grid:
            _, reports = self._pool.train(
                self._initial, sample.using(optimizer, float(lr)), 0, Stream.RANGE_TEST
            )
            gains.append(np.nan_to_num(reports.before - reports.after, nan=-np.inf))
        # The lowest rate with most of a client's best gain, since a higher one may only have wiped the model.
        best = np.max(gains, axis=0)
        chosen = np.where(best > 0, grid[(np.array(gains) >= 0.8 * best).argmax(axis=0)], np.nan)
        median = self._aggregator.median(chosen, grid)
        lr = usual_rate(optimizer) if median is None else _PRIVATE_RATE_FACTOR * 10**median
        test = RangeTest(optimizer, lr, initial_loss=0, density=0, probes=[])
        self._auto.start_with(self._initial, test, buffers=self._buffers)
        clip_updates = self._find_clip(self._cohort(self._cohort_size, 0).using(optimizer, lr))
        return test, len(grid) * len(sample) + clip_updates

    def _repayment(self, round_index: int) -> int:
        """Return this round's share of the range test's updates."""
        spent = self._summary["range_test_updates"]
        rounds = self._settings.rounds
        return spent * (round_index + 1) // rounds - spent * round_index // rounds

    def _validators(self, round_index: int) -> np.ndarray:
        """Sample a cohort in which every client has validation rows. The server waits for all of these."""
        able = self._roster.with_validation
        size = min(len(able), max(self._cohort_size, _MIN_VALIDATORS))
        return Stream.RANGE_TEST.rng(self._settings.seed, round_index).choice(able, size, replace=False)
