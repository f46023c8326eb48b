"""The federated job: its data and actors, its evaluations, and its result. `rounds.py` runs each round."""

import math
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from manyarms.core.job import Exportable, Metrics, Result, Tunable
from manyarms.core.text import read_bytes
from manyarms.errors import SettingError
from manyarms.federated.clients import Capacity, ClientPool, require_room
from manyarms.federated.evaluation import Evaluations, ScoreReader
from manyarms.federated.export import traceable_model, write_adapter, write_model, write_personal
from manyarms.federated.hyperparameters import varied_names
from manyarms.federated.policy import PolicyActor, initial_policy
from manyarms.federated.report import REPORTER
from manyarms.federated.rounds import AutoRounds, FedExRounds, privacy_cost
from manyarms.federated.search import EVERY_ROUND, complete_trial
from manyarms.federated.settings import FedExSettings
from manyarms.federated.training.looped import LoopedTrainer
from manyarms.federated.training.losses import NO_ACCURACY
from manyarms.federated.training.models import count_built_in_weights, load_for_training
from manyarms.federated.training.weights import stored_tensors
from manyarms.tables.labelled import digest
from manyarms_models.exporting import Traceable
from manyarms_models.federated import PFedExPolicy, SearchSpace, restore_policy
from manyarms_models.seeding import CPU
from manyarms_models.state import State, Stateful

_DEFAULT_COHORT = 10
_PRIVATE_COHORT = (400, 2000)  # a fifth of the clients, within these bounds, because the noise is shared
_CLIENTS_EVALUATED_PER_CLIENT_TRAINED = 10
_MAX_CLIENTS_IN_SPREAD = 10_000
_COUNTS = ("updates", "diverged", "dropped", "drop_outs", "stragglers")
_COVERED_KEYS = {"tuner", "rounds", "stopped_early", "clients", "privacy", "best_config", "usual_config"}
_COVERED_KEYS |= {"optimizer", "lr", "initial_lr", "range_test", "roll_backs", "restarts", "entropy", "mle"}


class FedExJob(Stateful, Tunable[FedExSettings], Exportable):
    """Simulated clients train one model while a tuner chooses how they do it."""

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
    stored = ("done", "_rounds", "_evaluations", "_latest", "_counts")

    def __init__(self, settings: FedExSettings) -> None:
        settings, federation = load_for_training(settings)
        settings = _with_defaults(settings, len(federation.roster.seen))
        super().__init__(settings)
        self._federation = federation
        self._every = settings.evaluation.every or 1
        self._check_roster()
        if settings.model.kind is not None and not settings.workers:
            self._require_room(
                [Capacity.here()], count_built_in_weights(settings.model, federation.dimensions)
            )
        self._local = local = LoopedTrainer(settings, federation, CPU)
        try:
            shard = federation.split.shard(int(federation.split.roster.seen[0]))
            self._has_accuracy = not math.isnan(local.score([shard.training[:2]], detailed=True)[0].correct)
        finally:
            local.restore()
        if not settings.workers:
            self._require_room([Capacity.here()], local.weights.size)
        self._check_dropout()
        if settings.privacy is not None:
            privacy_cost(settings, clients := len(federation.roster.seen))
            if settings.privacy.delta >= 1 / clients:
                problem = f"A privacy.delta of 1 / {clients:,} or more allows a whole client to be exposed."
                warnings.warn(
                    f"{problem} Use one well under that, such as {0.01 / clients:.0e}.", stacklevel=1
                )
        self._initial_policy = initial_policy(settings, federation.roster.clients)
        self._reader = ScoreReader(settings, federation, local.objective.is_default)
        layout = [(name, tuple(tensor.shape)) for name, tensor in stored_tensors(local.model).items()]
        self.fingerprint = (
            f"{federation.fingerprint} {layout}{local.frozen.checksum if local.frozen.tensors else ''}"
        )
        if settings.fedex.start_from is not None:
            self.fingerprint += digest(np.frombuffer(read_bytes(settings.fedex.start_from), np.uint8))
        self.total = settings.rounds
        self.description = federation.description
        self._evaluations = Evaluations(settings)
        self._actors = ExitStack()

    @property
    def finished(self) -> bool:
        return super().finished or self._evaluations.out_of_patience

    @property
    def data_identity(self) -> str:
        return self._federation.identity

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
        if metric.endswith("accuracy") and not self._has_accuracy:
            raise SettingError("tune.metric", f"rank by a loss: there is no accuracy, as {self._no_accuracy}")
        if self.settings.privacy is not None:
            problem = (
                "a search compares exact losses, and each trial spends the budget again. Give single values."
            )
            raise SettingError("privacy", problem)

    def start(self, state: State | None) -> None:
        settings, local = self.settings, self._local
        self._actors.callback(local.restore)
        self._pool = ClientPool(settings, self._federation, local)
        self._actors.callback(self._pool.close)
        self._policy = PolicyActor(
            state["policy"] if state else self._initial_policy, remote=settings.workers > 0
        )
        self._actors.callback(self._policy.close)
        if settings.workers:
            self._require_room(self._pool.capacities(), local.weights.size)
        kind = AutoRounds if settings.tuner == "auto" else FedExRounds
        roster = self._federation.roster
        self._rounds = kind(
            settings, roster, local.initial, local.weights.trainable, self._pool, self._policy
        )
        self.done = 0
        self._evaluations = Evaluations(settings)
        self._latest: Metrics = dict.fromkeys(EVERY_ROUND)
        self._counts = dict.fromkeys(_COUNTS, 0)
        if state is not None:
            self.set_state(state)

    def step(self) -> Metrics:
        """Run one round, and evaluate the model if that is due."""
        metrics = self._rounds.run(self.done)
        self.done += 1
        self._counts = {name: self._counts[name] + metrics[name] for name in _COUNTS}
        self._latest |= {name: metrics[name] for name in EVERY_ROUND if name in metrics}
        if self.done % self._every == 0 or self.done == self.total:
            metrics |= self.evaluate()
        if self.finished:
            metrics["client_spread"] = self._latest["client_spread"] = self._client_spread()
        return {"round": self.done} | metrics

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
        return super().get_state() | {"policy": self._policy.state}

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
            "clients_without_validation": len(roster.seen) - len(roster.with_validation),
            "unseen_clients": [federation.names[client] for client in roster.unseen],
            "federated_weights": self._local.weights.size,
            **{name: self._counts[name] for name in ("updates", "drop_outs", "stragglers")},
            **{f"{name}_updates": self._counts[name] for name in ("diverged", "dropped")},
        }
        if result["test_accuracy"] is None:
            result["no_accuracy_reason"] = self._no_accuracy
        if isinstance(policy, PFedExPolicy):
            configs = policy.client_configs
            result["client_configs"] = {federation.names[client]: configs[client] for client in roster.seen}
        if "finetuned_test_rmse" in result:
            result["client_mean_rmse"] = federation.client_mean_rmse()
        if "privacy" in result:
            covered = [name for name in self.artifacts() if name.startswith(("model", "policy", "adapter"))]
            result["privacy"] |= {"covered": covered, "not_covered": sorted(result.keys() - _COVERED_KEYS)}
            public = ["the number of clients", "the numbers of features, classes and tokens"]
            result["privacy"]["public"] = [*public, "encoding.json"] if federation.encoding else public
        return result | {"timing": {"hosts": self._pool.hosts()}}

    def artifacts(self) -> dict[str, Any]:
        local, weights = self._local, self._rounds.weights
        artifacts: dict[str, Any] = {"model.safetensors": partial(write_model, local, weights)}
        if (best := self._evaluations.best_weights) is not None:
            artifacts["best_model.safetensors"] = partial(write_model, local, best)
        if hasattr(local.model, "peft_config"):
            artifacts["adapter"] = partial(write_adapter, local, weights)
        if local.personal.size:
            states = {
                self._federation.names[int(client)]: state for client, state in self._pool.states.items()
            }
            artifacts["personal.safetensors"] = partial(write_personal, local, states)
        if self._federation.encoding:
            artifacts["encoding.json"] = self._federation.encoding
        return artifacts | {"policy.safetensors": self._rounds.saved_policy()}

    @staticmethod
    def traceable(folder: Path) -> Traceable:
        return traceable_model(folder)

    def close(self) -> None:
        self._actors.close()

    @property
    def _no_accuracy(self) -> str:
        is_regression = self._local.objective.is_default and not self._federation.rows.classifies
        return "the task is a regression." if is_regression else NO_ACCURACY

    def _client_spread(self) -> Metrics:
        roster = self._federation.roster
        tested = roster.seen[roster.counts[roster.seen, 2] > 0]
        tested = tested[:: math.ceil(len(tested) / _MAX_CLIENTS_IN_SPREAD)]
        names = [self._federation.names[client] for client in tested]
        return self._reader.spread(self._pool.test(self._rounds.weights, tested), names)

    def _check_roster(self) -> None:
        roster, cohort = self._federation.roster, self.settings.clients_per_round or 1
        if cohort > len(roster.seen):
            problem = f"it is {cohort}, but there are {len(roster.seen)} clients that train."
            raise SettingError("clients_per_round", problem)
        if not len(roster.with_validation):
            raise SettingError(
                "data",
                "no client has enough rows to validate on, so the tuner could learn nothing. "
                "Use fewer clients, or a larger validation_fraction.",
            )
        if not roster.held_out_rows["test"]:
            raise SettingError("data", "no client that trains has a test row. Use a larger test_fraction.")

    def _require_room(self, workers: list[Capacity], weights: int) -> None:
        roster, cohort = self._federation.roster, self.settings.clients_per_round or 1
        rows = int(roster.training_rows[roster.seen].mean())
        factors = SearchSpace(self.settings.search_space).factors
        configs = (
            self.settings.client_defaults.varied(choice) for each in factors for choice in each.choices
        )
        visits = max(config.local_steps(rows) * min(rows, config.batch_size) for config in configs)
        require_room(workers, cohort, weights, visits * cohort)

    def _check_dropout(self) -> None:
        varied = "dropout" in varied_names(SearchSpace(self.settings.search_space))
        if (varied or self.settings.train.dropout) and not self._local.dropout:
            raise SettingError(
                ("space" if self.settings.arms is None else "arms") if varied else "train.dropout",
                "dropout would do nothing, as the model has no nn.Dropout, attention or multi-layer RNN.",
            )


def _with_defaults(settings: FedExSettings, clients: int) -> FedExSettings:
    """Fill in the settings whose defaults depend on how many clients train."""
    usual = int(np.clip(clients // 5, *_PRIVATE_COHORT)) if settings.privacy else _DEFAULT_COHORT
    cohort = settings.clients_per_round or min(usual, clients)
    every = settings.evaluation.every or math.ceil(clients / cohort / _CLIENTS_EVALUATED_PER_CLIENT_TRAINED)
    evaluation = settings.evaluation.model_copy(update={"every": every})
    return settings.model_copy(update={"clients_per_round": cohort, "evaluation": evaluation})
