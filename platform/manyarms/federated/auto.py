"""The rounds of a run with `tuner: auto`. `AutoFedPolicy` describes the method."""

import logging
import math

import numpy as np

from manyarms.core.job import Metrics, Result
from manyarms.errors import as_setting_error
from manyarms.federated.assignments import Assignments
from manyarms.federated.rounds import Rounds
from manyarms.federated.streams import Stream
from manyarms_models.federated import AutoFedPolicy
from manyarms_models.federated.averaging import AveragedModel
from manyarms_models.federated.losses import mean_loss
from manyarms_models.federated.lr_range import MAX_PROBES, PROBE_CLIENTS, range_test
from manyarms_models.federated.rate_tuner import Decision, Losses, RateTuner
from manyarms_models.state import State

logger = logging.getLogger(__name__)

_MIN_VALIDATORS = 5


class AutoRounds(Rounds):
    """The first round begins with a range test, and the last ends with a visit that only measures.

    The test's client updates come out of the run's budget: later cohorts are that much smaller in all.
    The rate is steered in the policy actor, and the weights stay here.
    """

    _model: AveragedModel
    _summary: Result

    @property
    def weights(self) -> np.ndarray:
        return self._model.averaged

    def run(self, round_index: int) -> Metrics:
        """Run one round: train from the live model, vote on the rate, and step or roll back."""
        probe_updates = self._run_range_test() if round_index == 0 else 0
        lr = self._tuner.lr
        cohort = self._availability.cohort(self._cohort_size - self._repayment(round_index), round_index)
        clients, reports, update, metrics = self._train(
            self._model.live, self._assign(cohort).with_rate(lr), round_index
        )
        if len(clients) and update is None:  # every client diverged
            update = np.full_like(self._model.live, math.nan)
        losses = self._losses(clients, live=reports.before, trained=reports.after)
        decision = self._decide(losses, update)
        actions = [decision.action]
        if round_index + 1 == self._settings.rounds:
            validators = self._validators(round_index + 1)
            live = self._pool.validate(self._model.live, validators)
            last = self._losses(validators, live, trained=np.full_like(live, math.nan))
            actions.append(self._decide(last, None).action)
        metrics |= {
            "updates": metrics["updates"] + probe_updates,
            "lr": lr,
            "vote": decision.vote,
            "roll_backs": actions.count("roll_back"),
            "restarts": actions.count("restart"),
        }
        if metrics["roll_backs"] or metrics["restarts"]:
            logger.info("Round %d was undone; the rate is now %.3g.", round_index + 1, self._tuner.lr)
        self._summary = self._summary | {
            key: self._summary[key] + metrics[key] for key in ("roll_backs", "restarts")
        }
        if losses.counts.any():
            metrics["averaged_loss"] = mean_loss(losses.averaged, losses.counts)
        return metrics

    def fine_tuning_assignments(self) -> Assignments:
        return super().fine_tuning_assignments().with_rate(self._tuner.lr)

    def get_state(self) -> State:
        return {"model": dict(vars(self._model)), "summary": self._summary}

    def result(self) -> Result:
        return {"lr": self._tuner.lr} | self._summary

    def saved_policy(self) -> AutoFedPolicy:
        parts = {"tuner": vars(self._tuner), "model": vars(self._model), "fedex": self._policy.state}
        return AutoFedPolicy.from_state({"rounds": self._settings.rounds} | parts)

    @property
    def _tuner(self) -> RateTuner:
        assert self._policy.tuner is not None
        return self._policy.tuner

    def _restore(self, state: State) -> None:
        if "model" in state:
            self._model = AveragedModel(**state["model"])
        else:
            trainable = np.arange(len(state["weights"])) < self._trainable
            self._model = AveragedModel.of(state["weights"], trainable, self._settings.rounds)
        self._summary = state.get("summary", {"roll_backs": 0, "restarts": 0})

    def _losses(self, clients: np.ndarray, live: np.ndarray, trained: np.ndarray) -> Losses:
        """Let these clients measure the averaged model too."""
        averaged = self._pool.validate(self._model.averaged, clients)
        return Losses(live, averaged, trained, self._roster.validation_rows[clients])

    def _decide(self, losses: Losses, update: np.ndarray | None) -> Decision:
        decision = self._policy.decide(losses, self._model.density(update))
        self._model.apply(decision.action, update)
        return decision

    def _run_range_test(self) -> int:
        """Start the tuner at the rate that the test finds, and give the number of client updates spent."""
        allowance = self._settings.rounds * self._cohort_size // 3
        validators = self._validators(0)
        counts = self._roster.validation_rows[validators]
        trainers = self._assign(validators[: max(1, min(PROBE_CLIENTS, allowance // MAX_PROBES))])

        def train(weights: np.ndarray, lr: float) -> np.ndarray:
            _, reports = self._pool.train(weights, trainers.with_rate(lr), 0, Stream.RANGE_TEST)
            update = self._pool.average(reports, reports.within_norm(self._settings.norm_guard))
            return np.full_like(weights, math.nan) if update is None else update

        def evaluate(weights: np.ndarray) -> float:
            return mean_loss(self._pool.validate(weights, validators), counts)

        with as_setting_error("model"):
            test = range_test(
                self._model.initial, self._model.trainable, train, evaluate, min(MAX_PROBES, allowance)
            )
        self._policy.start_tuner(RateTuner.after(test, self._settings.rounds))
        updates = len(test.probes) * len(trainers)
        probes = [{"lr": lr, "loss": loss} for lr, loss in test.probes]
        self._summary = self._summary | {
            "initial_lr": test.lr,
            "range_test": probes,
            "range_test_updates": updates,
        }
        logger.info("The range test tried %d rates, and chose %.3g.", len(probes), test.lr)
        return updates

    def _repayment(self, round_index: int) -> int:
        """This round's share of the range test's updates."""
        spent = self._summary["range_test_updates"]
        rounds = self._settings.rounds
        return spent * (round_index + 1) // rounds - spent * round_index // rounds

    def _validators(self, round_index: int) -> np.ndarray:
        """A cohort in which every client has validation rows. The server waits for all of these."""
        able = self._roster.with_validation
        size = min(len(able), max(self._cohort_size, _MIN_VALIDATORS))
        return Stream.RANGE_TEST.rng(self._settings.seed, round_index).choice(able, size, replace=False)
