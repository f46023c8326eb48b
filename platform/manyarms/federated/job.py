"""The FedEx job: its data and actors, its evaluations, and its result. `rounds.py` runs each round."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from manyarms.core.job import Exportable, Metrics, Result, Tunable
from manyarms.core.text import read_bytes
from manyarms.errors import SettingError
from manyarms.federated.auto import AutoRounds
from manyarms.federated.clients import ClientPool
from manyarms.federated.evaluation import Evaluations, ScoreReader
from manyarms.federated.export import trained_model
from manyarms.federated.hyperparameters import varied_names
from manyarms.federated.initial_policy import initial_policy
from manyarms.federated.memory import Capacity, require_room
from manyarms.federated.policy_actor import PolicyActor
from manyarms.federated.preparation import check_roster, load_for_training
from manyarms.federated.report import REPORTER
from manyarms.federated.rounds import Rounds
from manyarms.federated.search import EVERY_ROUND, complete_trial
from manyarms.federated.settings import FedExSettings
from manyarms.federated.training.looped import LoopedTrainer
from manyarms.federated.training.models import count_built_in_weights
from manyarms.tables.labelled import digest
from manyarms_models.exporting import Traceable
from manyarms_models.federated import PFedExPolicy, SearchSpace, restore_policy
from manyarms_models.seeding import CPU
from manyarms_models.state import State

_DEFAULT_CLIENTS_PER_ROUND = 10
_CLIENTS_EVALUATED_PER_CLIENT_TRAINED = 10
_COUNTS = ("updates", "diverged", "dropped", "drop_outs", "stragglers")


class FedExJob(Tunable[FedExSettings], Exportable):
    """Simulated clients train one model while a policy tunes how they do it."""

    settings_type = FedExSettings
    unit = "round"
    objectives: ClassVar = {
        "best_validation_loss": "min",
        "validation_loss": "min",
        "validation_accuracy": "max",
        "validation_metric": "max",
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
        settings, federation = load_for_training(settings)
        seen = len(federation.roster.seen)
        self._federation = federation
        self._cohort_size = settings.clients_per_round or min(_DEFAULT_CLIENTS_PER_ROUND, seen)
        self._every = settings.evaluation.every or math.ceil(
            seen / self._cohort_size / _CLIENTS_EVALUATED_PER_CLIENT_TRAINED
        )
        evaluation = settings.evaluation.model_copy(update={"every": self._every})
        super().__init__(
            settings.model_copy(update={"clients_per_round": self._cohort_size, "evaluation": evaluation})
        )
        check_roster(federation.roster, self._cohort_size)
        if settings.model.kind is not None and not settings.workers:
            self._require_room(
                [Capacity.here()], count_built_in_weights(settings.model, federation.dimensions)
            )
        self._local = LoopedTrainer(settings, federation, CPU)
        if not settings.workers:
            self._require_room([Capacity.here()], self._local.weights.size)
        self._check_dropout()
        self._initial_state: State = {
            "round": 0,
            "server": {"weights": self._local.weights.read()},
            "policy": initial_policy(settings, federation.roster.clients),
            "evaluations": None,
            "latest": dict.fromkeys(EVERY_ROUND),
            "counts": dict.fromkeys(_COUNTS, 0),
        }
        self._reader = ScoreReader(settings, federation)
        self._sample_score = self._local.score(federation.split.pooled.validation[:2])
        layout = [(name, tuple(tensor.shape)) for name, tensor in self._local.weights.by_name().items()]
        self.fingerprint = f"{federation.fingerprint} {layout}"
        if settings.fedex.start_from is not None:
            self.fingerprint += digest(np.frombuffer(read_bytes(settings.fedex.start_from), np.uint8))
        self.total = settings.rounds
        self.description = federation.description
        self._evaluations = Evaluations(evaluation, None)
        self._actors = ExitStack()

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
        if metric.endswith("metric") and self.settings.evaluation.metric is None:
            raise SettingError("tune.metric", f"{metric} needs a function in evaluation.metric.")
        if metric.endswith("accuracy") and math.isnan(self._sample_score.correct):
            raise SettingError(
                "tune.metric", f"rank by a loss: there is no accuracy, as {self._local.accuracy.reason}"
            )

    def start(self, state: State | None) -> None:
        settings = self.settings
        state = state or self._initial_state
        self.done = state["round"]
        self._latest = state["latest"]
        self._counts = state["counts"]
        self._evaluations = Evaluations(settings.evaluation, state["evaluations"])
        self._pool = ClientPool(settings, self._federation, settings.resources())
        self._actors.callback(self._pool.close)
        self._policy = PolicyActor(state["policy"], state.get("tuner"), remote=settings.workers > 0)
        self._actors.callback(self._policy.close)
        if settings.workers:
            self._require_room(self._pool.capacities(), self._local.weights.size)
        self._rounds = (AutoRounds if settings.tuner == "auto" else Rounds)(
            settings,
            self._federation.roster,
            self._local.weights.trainable,
            self._pool,
            self._policy,
            state["server"],
        )

    def step(self) -> Metrics:
        """Run one round, and evaluate the model if that is due."""
        metrics = self._rounds.run(self.done)
        self.done += 1
        self._counts = {name: self._counts[name] + metrics[name] for name in _COUNTS}
        self._latest = self._latest | {name: metrics[name] for name in EVERY_ROUND if name in metrics}
        is_due = self.done % self._every == 0 or self.done == self.total
        return {"round": self.done} | metrics | (self.evaluate() if is_due else {})

    def evaluate(self) -> Metrics:
        """Measure the global model on the held-out rows, and keep it if it is the best so far."""
        weights = self._rounds.weights
        metrics = self._reader.metrics(self._pool.score(weights))
        if self.settings.evaluation.finetune:
            scores, diverged = self._pool.fine_tune(
                weights, self._rounds.fine_tuning_assignments(), self.done
            )
            metrics |= self._reader.metrics(scores, prefix="finetuned_") | {"finetuned_diverged": diverged}
        return self._evaluations.record(self.done, self._counts["updates"], metrics, weights)

    def get_state(self) -> State:
        return {
            "round": self.done,
            "server": self._rounds.get_state(),
            "policy": self._policy.state,
            "tuner": self._policy.tuner and vars(self._policy.tuner),
            "evaluations": self._evaluations.get_state(),
            "latest": self._latest,
            "counts": self._counts,
        }

    def result(self) -> Result:
        policy = restore_policy(self._policy.state)
        federation = self._federation
        roster = federation.roster
        result = {
            "data": self.description,
            "tuner": self.settings.tuner,
            "rounds": self.done,
            "stopped_early": self.done < self.total,
            "test_accuracy": None,
            **self._evaluations.latest,
            **self._latest,
            **self._rounds.result(),
            "best_model": self._evaluations.best,
            "best_config": policy.best_config,
            "usual_config": policy.usual_config,
            "clients": roster.clients,
            "clients_without_validation": roster.without_validation,
            "unseen_clients": [federation.names[client] for client in roster.unseen],
            **{name: self._counts[name] for name in ("updates", "drop_outs", "stragglers")},
            **{f"{name}_updates": self._counts[name] for name in ("diverged", "dropped")},
        }
        if result["test_accuracy"] is None:
            result["no_accuracy_reason"] = self._local.accuracy.reason
        if isinstance(policy, PFedExPolicy):
            configs = policy.client_configs
            result["client_configs"] = {federation.names[client]: configs[client] for client in roster.seen}
        if "finetuned_test_rmse" in result:
            result["client_mean_rmse"] = federation.client_mean_rmse()
        return result | {"timing": {"hosts": self._pool.hosts()}}

    def artifacts(self) -> dict[str, Any]:
        models = {"model": self._rounds.weights, "best_model": self._evaluations.best_weights}
        artifacts: dict[str, Any] = {
            f"{name}.safetensors": self._state_dict(weights)
            for name, weights in models.items()
            if weights is not None
        }
        encoding = {"encoding.json": self._federation.encoding} if self._federation.encoding else {}
        return artifacts | encoding | {"policy.safetensors": self._rounds.saved_policy()}

    @staticmethod
    def traceable(folder: Path) -> Traceable:
        model = trained_model(folder)
        inputs = {
            f"inputs_{index}" if index else "inputs": tensor for index, tensor in enumerate(model.example)
        }
        free_axes = (1,) if model.takes_sequences else ()
        return Traceable(model.module, inputs, "outputs", free_axes=free_axes, metadata=model.metadata)

    def close(self) -> None:
        self._actors.close()

    def _state_dict(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        self._local.receive(weights)
        return {name: tensor.numpy().copy() for name, tensor in self._local.weights.by_name().items()}

    def _require_room(self, workers: list[Capacity], weights: int) -> None:
        roster = self._federation.roster
        rows = int(roster.training_rows[roster.seen].mean())
        space = SearchSpace(self.settings.search_space)
        configs = (
            self.settings.client_defaults.varied(choice) for each in space.factors for choice in each.choices
        )
        visits = max(config.local_steps(rows) * min(rows, config.batch_size) for config in configs)
        require_room(workers, self._cohort_size, weights, visits * self._cohort_size)

    def _check_dropout(self) -> None:
        varied = "dropout" in varied_names(SearchSpace(self.settings.search_space))
        if (varied or self.settings.train.dropout) and not self._local.dropout:
            raise SettingError(
                ("space" if self.settings.arms is None else "arms") if varied else "train.dropout",
                "dropout would do nothing, as the model has no nn.Dropout, attention or multi-layer RNN.",
            )
