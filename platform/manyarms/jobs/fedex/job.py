"""The FedEx job: the server's side of each round."""

import math
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from manyarms.data.labelled import digest
from manyarms.errors import SettingError
from manyarms.experiment.job import Exportable, Metrics, Result, Tunable
from manyarms.experiment.text import read_bytes
from manyarms.jobs.fedex.availability import Availability
from manyarms.jobs.fedex.clients import ClientPool
from manyarms.jobs.fedex.data import load_federation
from manyarms.jobs.fedex.evaluation import Evaluations, as_metrics
from manyarms.jobs.fedex.export import trained_model
from manyarms.jobs.fedex.first_policy import first_policy
from manyarms.jobs.fedex.guard import within_norm
from manyarms.jobs.fedex.hyperparameters import varied_names
from manyarms.jobs.fedex.policy_actor import PolicyActor, restore
from manyarms.jobs.fedex.report import REPORTER
from manyarms.jobs.fedex.search import EVERY_ROUND, complete_trial
from manyarms.jobs.fedex.server import Server
from manyarms.jobs.fedex.settings import FedExSettings
from manyarms.jobs.fedex.training.looped import LoopedTrainer
from manyarms_models.exporting import Traceable
from manyarms_models.fedex import PFedExPolicy, SearchSpace
from manyarms_models.seeding import CPU
from manyarms_models.state import State

_DEFAULT_CLIENTS_PER_ROUND = 10
_CLIENTS_EVALUATED_FOR_EACH_TRAINED = 10
_COUNTS = ("updates", "diverged", "dropped", "drop_outs", "stragglers")


class FedExJob(Tunable[FedExSettings], Exportable):
    settings_type = FedExSettings
    unit = "round"
    objectives: ClassVar = {
        "best_validation_loss": "min",
        "validation_loss": "min",
        "validation_accuracy": "max",
        "finetuned_validation_loss": "min",
        "finetuned_validation_accuracy": "max",
        "global_loss": "min",
        "refine_loss": "min",
        "test_loss": "min",
        "test_accuracy": "max",
        "entropy": "min",
        "mle": "max",
    }
    reporter = REPORTER
    complete_trial = staticmethod(complete_trial)

    def __init__(self, settings: FedExSettings) -> None:
        if not settings.workers:
            settings.device_here()
        federation = self._federation = load_federation(settings.data, settings.seed, settings.folder)
        seen = len(federation.split.seen)
        self._cohort = settings.clients_per_round or min(_DEFAULT_CLIENTS_PER_ROUND, seen)
        self._every = settings.evaluation.every or math.ceil(
            seen / self._cohort / _CLIENTS_EVALUATED_FOR_EACH_TRAINED
        )
        evaluation = settings.evaluation.model_copy(update={"every": self._every})
        super().__init__(
            settings.model_copy(update={"clients_per_round": self._cohort, "evaluation": evaluation})
        )
        self._own = LoopedTrainer(settings, federation, CPU)
        self._check_fit()
        self._first_state: State = {
            "round": 0,
            "server": {"weights": self._own.weights.read()},
            "policy": first_policy(settings, federation.split.clients),
            "evaluations": None,
            "latest": dict.fromkeys(EVERY_ROUND),
            "counts": dict.fromkeys(_COUNTS, 0),
        }
        layout = [(name, tuple(tensor.shape)) for name, tensor in self._own.weights.by_name().items()]
        self.fingerprint = f"{federation.fingerprint} {layout}"
        if settings.fedex.start_from is not None:
            self.fingerprint += digest(np.frombuffer(read_bytes(settings.fedex.start_from), np.uint8))
        self.total = settings.rounds
        self.description = federation.description
        self._availability = Availability(settings.availability, federation.split, settings.seed)
        self._evaluations = Evaluations(evaluation, None)
        self._parties: list[PolicyActor | ClientPool] = []

    @property
    def finished(self) -> bool:
        return super().finished or self._evaluations.out_of_patience

    def check_objective(self, metric: str, by: float) -> None:
        if metric not in EVERY_ROUND and min(self._every, self.total) > math.ceil(by):
            raise SettingError(
                "evaluation.every",
                f"trials are compared after {math.ceil(by)} round(s), before {metric} is known. Lower it.",
            )
        if metric.startswith("finetuned") and not self.settings.evaluation.finetune:
            raise SettingError("tune.metric", f"{metric} needs evaluation.finetune: true.")
        if metric.endswith("accuracy") and not self._federation.classifies:
            raise SettingError("tune.metric", "a regression has no accuracy; rank by a loss.")

    def start(self, state: State | None) -> None:
        settings = self.settings
        state = state or self._first_state
        self.done = state["round"]
        self._latest = state["latest"]
        self._counts = state["counts"]
        self._server = Server(settings.server, settings.seed, self._own.weights.trainable, state["server"])
        self._evaluations = Evaluations(settings.evaluation, state["evaluations"])
        self._pool = ClientPool(settings, self._federation, self.settings.resources())
        self._policy = PolicyActor(state["policy"], settings.train, remote=settings.workers > 0)
        self._parties = [self._pool, self._policy]

    def step(self) -> Metrics:
        """Run one round: assign, train, learn from the reports, average."""
        assignments = self._policy.assign(self._availability.cohort(self._cohort, self.done))
        answering, absences = self._availability.answering(assignments, self.done)
        reports = self._pool.train(self._server.broadcast(self.done), answering, self.done)
        exploration = self._policy.learn(reports)
        accepted = within_norm(reports, self.settings.norm_guard)
        self._server.step(self._pool.average(accepted), self.done)
        self.done += 1

        diverged = sum(report.diverged for report in reports)
        counts = {
            "updates": len(reports),
            "diverged": diverged,
            "dropped": len(reports) - diverged - len(accepted),
        }
        self._counts = {name: self._counts[name] + count for name, count in (counts | absences).items()}
        measured = {"entropy": exploration.entropy, "mle": exploration.mle}
        if any(report.validation_rows for report in reports):
            measured |= {"global_loss": exploration.global_loss, "refine_loss": exploration.refine_loss}
        self._latest = self._latest | measured
        return {
            "round": self.done,
            **measured,
            **(self.evaluate() if self.done % self._every == 0 or self.done == self.total else {}),
            **counts,
            **absences,
            "unvalidated": sum(not report.validation_rows for report in reports),
            "probabilities": exploration.probabilities,
        }

    def get_state(self) -> State:
        return {
            "round": self.done,
            "server": self._server.get_state(),
            "policy": self._policy.state,
            "evaluations": self._evaluations.get_state(),
            "latest": self._latest,
            "counts": self._counts,
        }

    def result(self) -> Result:
        policy = restore(self._policy.state)
        federation = self._federation
        split = self._federation.split
        result = {
            "data": self.description,
            "rounds": self.done,
            "stopped_early": self.done < self.total,
            "test_accuracy": None,
            **self._evaluations.latest,
            **self._latest,
            "best_model": self._evaluations.best,
            "best_config": policy.best_config,
            "usual_config": policy.usual_config,
            "clients": split.clients,
            "clients_without_validation": split.without_validation,
            "unseen_clients": [federation.names[client] for client in split.unseen],
            **{name: self._counts[name] for name in ("updates", "drop_outs", "stragglers")},
            **{f"{name}_updates": self._counts[name] for name in ("diverged", "dropped")},
        }
        if isinstance(policy, PFedExPolicy):
            configs = policy.client_configs
            result["client_configs"] = {federation.names[client]: configs[client] for client in split.seen}
        if "finetuned_test_rmse" in result:
            result["client_mean_rmse"] = federation.client_mean_rmse()
        return result | {"timing": {"hosts": self._pool.hosts()}}

    @staticmethod
    def traceable(folder: Path) -> Traceable:
        model = trained_model(folder)
        inputs = {
            f"inputs_{index}" if index else "inputs": tensor for index, tensor in enumerate(model.example)
        }
        free_axes = (1,) if "alphabet" in model.metadata else ()
        return Traceable(model.module, inputs, "outputs", free_axes=free_axes, metadata=model.metadata)

    def artifacts(self) -> dict[str, Any]:
        models = {"model": self._server.weights, "best_model": self._evaluations.best_weights}
        artifacts: dict[str, Any] = {
            f"{name}.safetensors": self._state_dict(weights)
            for name, weights in models.items()
            if weights is not None
        }
        encoding = {"encoding.json": self._federation.encoding} if self._federation.encoding else {}
        return artifacts | encoding | {"policy.safetensors": restore(self._policy.state)}

    def close(self) -> None:
        while self._parties:
            self._parties.pop().close()

    def evaluate(self) -> Metrics:
        """Measure the global model on the held-out rows, and keep it if it is the best so far."""
        settings = self.settings
        federation = self._federation
        weights = self._server.weights
        scores = {"": self._pool.score(weights)}
        metrics = Metrics()
        if settings.evaluation.finetune:
            everyone = self._policy.likeliest(
                federation.split.seen.tolist(), federation.split.unseen.tolist()
            )
            scores["finetuned_"], metrics["finetuned_diverged"] = self._pool.fine_tune(
                weights, everyone, self.done
            )
        unit = settings.loss_unit(federation.target_scale)
        squared = not (federation.classifies or settings.model.loss)
        for prefix, measured in scores.items():
            metrics |= as_metrics(measured, prefix, unit, squared_error=squared)
        return self._evaluations.record(self.done, self._counts["updates"], metrics, weights)

    def _state_dict(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        self._own.receive(weights)
        return {name: tensor.numpy().copy() for name, tensor in self._own.weights.by_name().items()}

    def _check_fit(self) -> None:
        settings = self.settings
        split = self._federation.split
        if self._cohort > len(split.seen):
            raise SettingError(
                "clients_per_round",
                f"it is {self._cohort}, but there are {len(split.seen)} clients that train.",
            )
        if split.without_validation == len(split.seen):
            raise SettingError(
                "data",
                "no client has enough rows to validate on, so the policy could learn nothing. "
                "Use fewer clients, or a larger validation_fraction.",
            )
        if not len(split.pooled.test):
            raise SettingError("data", "no client that trains has a test row. Use a larger test_fraction.")
        varied = "dropout" in varied_names(SearchSpace(settings.space))
        if (varied or settings.train.dropout) and not self._own.dropouts:
            raise SettingError(
                "space" if varied else "train.dropout",
                "dropout would do nothing, as the model has no nn.Dropout.",
            )
