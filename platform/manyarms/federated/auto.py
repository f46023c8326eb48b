"""The rounds of a run with `tuner: auto`. `AutoFedPolicy` describes the method."""

import logging
import math

import numpy as np

from manyarms.core.job import Metrics, Result
from manyarms.errors import as_setting_error
from manyarms.federated.clients import ClientPool
from manyarms.federated.data.federation import Roster
from manyarms.federated.policy import PolicyActor
from manyarms.federated.rounds import Outcome, Rounds
from manyarms.federated.settings import FedExSettings
from manyarms.federated.streams import Stream
from manyarms.federated.worker import Assignments
from manyarms_models.federated import AutoFedPolicy, Decision, RangeTest
from manyarms_models.federated.aggregation import mean_loss
from manyarms_models.federated.range_test import MAX_PROBES, PROBE_CLIENTS, usual_rate

logger = logging.getLogger(__name__)

_MIN_VALIDATORS = 5
_PRIVATE_RATES = np.arange(-2, 1.6, 0.5)  # decades from the optimiser's usual rate
_PRIVATE_SGD_RATES = np.arange(-5, 1.6, 0.5)
_PRIVATE_RATE_FACTOR = 1 / 3  # the rate that is best for one client is too high for their average


class AutoRounds(Rounds):
    """The first round begins with a range test, and the last ends with a visit that only measures.

    The test's client updates come out of the run's budget: later cohorts are that much smaller in all.
    """

    stored = ("_auto", "_summary", "_aggregator")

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
        test = RangeTest(
            optimizer,
            usual_rate(optimizer) if median is None else _PRIVATE_RATE_FACTOR * 10**median,
            0,
            0,
            [],
        )
        self._auto.start_with(self._initial, test, buffers=self._buffers)
        return test, len(grid) * len(sample) + self._find_clip(
            self._cohort(self._cohort_size, 0).using(optimizer, test.lr)
        )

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
