"""The federated job: its data and actors, its evaluations, and its result. `rounds.py` runs each round."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from manyarms.core.job import Exportable, Metrics, Result, Tunable
from manyarms.core.search import Point, TuneSettings
from manyarms.core.settings import Block
from manyarms.core.text import read_bytes
from manyarms.errors import SettingError
from manyarms.federated.clients import Capacity, ClientPool, require_room
from manyarms.federated.evaluation import Evaluations, ScoreReader
from manyarms.federated.export import traceable_model, write_adapter, write_model, write_personal
from manyarms.federated.hyperparameters import varied_names
from manyarms.federated.policy import PolicyActor, initial_policy
from manyarms.federated.privacy import Budget, PrivateAutoRounds, PrivateFedExRounds
from manyarms.federated.report import REPORTER
from manyarms.federated.rounds import AutoRounds, FedExRounds
from manyarms.federated.settings import NO_RANGES, FedExSettings, Perturbation
from manyarms.federated.streams import Stream
from manyarms.federated.training.looped import LoopedTrainer
from manyarms.federated.training.losses import NO_ACCURACY
from manyarms.federated.training.models import count_built_in_weights, load_for_training
from manyarms.federated.training.weights import stored_tensors
from manyarms.tables.labelled import digest
from manyarms_models.exporting import Traceable
from manyarms_models.federated import PFedExPolicy, SearchSpace
from manyarms_models.federated.space import neighbours
from manyarms_models.seeding import CPU
from manyarms_models.state import State, Stateful

_DEFAULT_COHORT = 10
# A fifth of the clients, within these bounds: a larger cohort dilutes the noise.
_PRIVATE_COHORT = (400, 2000)
_CLIENTS_EVALUATED_PER_CLIENT_TRAINED = 10
_MAX_CLIENTS_IN_SPREAD = 10_000
_COUNTS = ("updates", "diverged", "dropped", "drop_outs", "stragglers")
_EVERY_ROUND = ("global_loss", "refine_loss", "entropy", "mle")  # the objectives that need no evaluation
_ROUNDS = {"fedex": FedExRounds, "auto": AutoRounds}
_PRIVATE_ROUNDS = {"fedex": PrivateFedExRounds, "auto": PrivateAutoRounds}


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
    stored = ("done", "_rounds", "_evaluations", "_latest", "_counts")

    def __init__(self, settings: FedExSettings) -> None:
        settings, federation = load_for_training(settings)
        settings = _with_defaults(settings, len(federation.roster.seen))
        super().__init__(settings)
        self._federation = federation
        self._every = settings.evaluation.every or 1
        self._check_roster()
        if settings.model.kind is not None and not settings.workers:  # before the model takes the memory
            weights = count_built_in_weights(settings.model, federation.dimensions)
            self._require_room([Capacity.here()], weights)
        self._local = local = LoopedTrainer(settings, federation, CPU)
        try:
            (score,) = local.score([federation.split.pooled.training[:2]], detailed=True)
            self._has_accuracy = not math.isnan(score.correct)
        finally:
            local.restore()
        if not settings.workers:
            self._require_room([Capacity.here()], local.weights.size)
        self._check_dropout()
        self._budget = Budget(settings, federation) if settings.privacy else None
        self._encodes_privately = settings.privacy is not None and "features" in federation.encoding
        self._initial_policy = initial_policy(settings, federation.roster.clients)
        self._reader = ScoreReader(settings, federation, local.objective.is_default)
        layout = [(name, tuple(tensor.shape)) for name, tensor in stored_tensors(local.model).items()]
        frozen = local.frozen.checksum if local.frozen.tensors else ""
        self.fingerprint = f"{federation.fingerprint} {layout}{frozen}"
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
        if metric not in _EVERY_ROUND and min(self._every, self.total) > math.ceil(by):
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
            problem = "a search compares exact losses, and each trial spends the budget again."
            raise SettingError("privacy", f"{problem} Give single values.")

    @staticmethod
    def complete_trial(point: Point, tune: TuneSettings) -> Point:
        """Give a grid trial its own search space, and evaluate every round if a scheduler needs that."""
        evaluation = point.source.values.get("evaluation") or {}
        compares_evaluations = tune.scheduler != "none" and tune.metric not in _EVERY_ROUND
        if compares_evaluations and isinstance(evaluation, dict) and evaluation.get("every") is None:
            point = replace(point, source=point.source.overridden({"evaluation.every": 1}))
        return _with_neighbours(point, tune)

    def start(self, state: State | None) -> None:
        if self._encodes_privately:
            self._encode_privately(state and state["encoding"])
        settings, local = self.settings, self._local
        self._actors.callback(local.restore)
        self._pool = ClientPool(settings, self._federation, local)
        self._actors.callback(self._pool.close)
        policy = state["policy"] if state else self._initial_policy
        self._policy = PolicyActor(policy, remote=settings.workers > 0)
        self._actors.callback(self._policy.close)
        if settings.workers:
            self._require_room(self._pool.capacities(), local.weights.size)
        kind = (_PRIVATE_ROUNDS if self._budget else _ROUNDS)[settings.tuner]
        aggregator = self._budget and self._budget.aggregator
        self._rounds = kind(settings, self._federation.roster, local, self._pool, self._policy, aggregator)
        self.done = 0
        self._evaluations = Evaluations(settings)
        self._latest: Metrics = dict.fromkeys(_EVERY_ROUND)
        self._counts = dict.fromkeys(_COUNTS, 0)
        if state is not None:
            self.set_state(state)

    def step(self) -> Metrics:
        """Run one round, and evaluate the model if that is due."""
        metrics = self._rounds.run(self.done)
        self.done += 1
        self._counts = {name: self._counts[name] + metrics[name] for name in _COUNTS}
        self._latest |= {name: metrics[name] for name in _EVERY_ROUND if name in metrics}
        if self.done == 1:
            self._latest["initial_loss"] = metrics.get("global_loss")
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
            likeliest = self._rounds.fine_tuning_assignments()
            scores, diverged = self._pool.fine_tune(weights, likeliest, self.done)
            metrics |= self._reader.metrics(scores, prefix="finetuned_") | {"finetuned_diverged": diverged}
        return self._evaluations.record(self.done, self._counts["updates"], metrics, weights)

    def get_state(self) -> State:
        noisy = {"encoding": self._federation.encoding} if self._encodes_privately else {}
        return super().get_state() | {"policy": self._policy.state} | noisy

    def result(self) -> Result:
        policy = self._policy.current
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
        if self._budget is not None:
            result["privacy"] = self._budget.result(result, list(self.artifacts()), federation.encoding)
        return result | {"timing": {"hosts": self._pool.hosts()}}

    def artifacts(self) -> dict[str, Any]:
        local, weights = self._local, self._rounds.weights
        artifacts: dict[str, Any] = {"model.safetensors": partial(write_model, local, weights)}
        if (best := self._evaluations.best_weights) is not None:
            artifacts["best_model.safetensors"] = partial(write_model, local, best)
        if hasattr(local.model, "peft_config"):
            artifacts["adapter"] = partial(write_adapter, local, weights)
        if local.personal.size:
            names = self._federation.names
            states = {names[int(client)]: state for client, state in self._pool.states.items()}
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

    def _encode_privately(self, stored: dict[str, Any] | None) -> None:
        """Replace the exact table encoding by a differentially private one, and rebuild the model.

        The exact encoding was used only for the initial checks.
        """
        assert self._budget is not None
        if stored == self._federation.encoding:  # as after a lost worker
            return
        refit = self._budget.encoding if stored is None else lambda *_: stored
        self._federation = federation = load_for_training(self.settings, refit)[1]
        self._local = LoopedTrainer(self.settings, federation, CPU)
        self._reader = ScoreReader(self.settings, federation, self._local.objective.is_default)
        self.description = federation.description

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
        configs = map(self.settings.client_defaults.varied, chain(*(each.choices for each in factors)))
        visits = max(config.local_steps(rows) * min(rows, config.batch_size) for config in configs)
        require_room(workers, cohort, weights, visits * cohort)

    def _check_dropout(self) -> None:
        varied = "dropout" in varied_names(SearchSpace(self.settings.search_space))
        if (varied or self.settings.train.dropout) and not self._local.dropout:
            raise SettingError(
                self.settings.space_key if varied else "train.dropout",
                "dropout would do nothing, as the model has no nn.Dropout, attention or multi-layer RNN.",
            )


def _with_defaults(settings: FedExSettings, clients: int) -> FedExSettings:
    """Fill in the settings whose defaults depend on how many clients train."""
    usual = int(np.clip(clients // 5, *_PRIVATE_COHORT)) if settings.privacy else _DEFAULT_COHORT
    cohort = settings.clients_per_round or min(usual, clients)
    every = settings.evaluation.every or math.ceil(clients / cohort / _CLIENTS_EVALUATED_PER_CLIENT_TRAINED)
    evaluation = settings.evaluation.model_copy(update={"every": every})
    return settings.model_copy(update={"clients_per_round": cohort, "evaluation": evaluation})


class _WithPerturbation(Block):
    perturb: Perturbation


def _with_neighbours(point: Point, tune: TuneSettings) -> Point:
    """Replace `perturb` by a `space` of nearby configurations, so that the trial can run on its own."""
    values = dict(point.source.values)
    if (given := values.pop("perturb", None)) is None:
        return point
    perturb = replace(point.source, values={"perturb": given}).validated(_WithPerturbation).perturb
    ranges = {
        key.removeprefix("train."): each
        for key, each in point.ranges.items()
        if key.startswith("train.") and not key.startswith("train.schedule")
    }
    if not ranges:
        raise SettingError("perturb", NO_RANGES)
    for key in values.keys() & {"space", "arms"}:
        raise SettingError(key, "perturb makes each trial's space; remove one of the two.")
    if "test" in str(tune.metric):
        raise SettingError("tune.metric", "this search must not select on the test set. Use validation_loss.")
    rng = Stream.NEIGHBOURS.rng(tune.seed or 0, point.sample)
    values["space"] = neighbours(values["train"], ranges, perturb.arms, perturb.eps, rng)
    values["train"] = {name: value for name, value in values["train"].items() if name not in ranges}
    return replace(point, source=replace(point.source, values=values))
