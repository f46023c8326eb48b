"""The FedEx job: the server's side of each round."""

import math
from typing import Any, ClassVar

import numpy as np
import torch

from manyarms.experiment.errors import SettingError, blaming
from manyarms.experiment.job import Job, Metrics, Result
from manyarms.jobs.fedex import report
from manyarms.jobs.fedex.clients import ClientPool
from manyarms.jobs.fedex.federation import Federation
from manyarms.jobs.fedex.guard import within_norm
from manyarms.jobs.fedex.hyperparameters import varied_names
from manyarms.jobs.fedex.models import seeded_torch
from manyarms.jobs.fedex.policy_actor import PolicyActor
from manyarms.jobs.fedex.settings import FedExSettings
from manyarms.jobs.fedex.trainer import Trainer
from manyarms_models.devices import resolve_device
from manyarms_models.fedex import FedExPolicy, SearchSpace
from manyarms_models.state import State

_DEFAULT_CLIENTS_PER_ROUND = 10
_CPU = torch.device("cpu")


class FedExJob(Job[FedExSettings]):
    settings_type = FedExSettings
    unit = "round"
    objectives: ClassVar = {
        "global_loss": "min",
        "refine_loss": "min",
        "test_loss": "min",
        "test_accuracy": "max",
        "entropy": "min",
        "mle": "max",
    }
    summary = staticmethod(report.summary)
    figures = staticmethod(report.figures)

    def __init__(self, settings: FedExSettings) -> None:
        if not settings.workers:
            with blaming("device"):
                resolve_device(settings.device)
        self._federation = Federation.load(settings.data, settings.seed)
        self._server = Trainer(settings, self._federation, _CPU)
        self._cohort = settings.clients_per_round or min(_DEFAULT_CLIENTS_PER_ROUND, self._federation.clients)
        super().__init__(settings.model_copy(update={"clients_per_round": self._cohort}))
        self._check_fit()
        self._initial_weights = self._server.weights.read()
        layout = [(name, tuple(tensor.shape)) for name, tensor in self._server.model.state_dict().items()]
        self.fingerprint = f"{self._federation.fingerprint} {layout}"
        self.total, self.description = settings.rounds, self._federation.description
        self._parties: list[PolicyActor | ClientPool] = []

    def start(self, state: State | None) -> None:
        settings = self.settings
        state = state or {
            "round": 0,
            "weights": self._initial_weights,
            "policy": FedExPolicy(
                settings.space, seed=settings.seed, **settings.fedex.model_dump()
            ).get_state(),
            "latest": {},
            "counts": {"diverged": 0, "dropped": 0},
        }
        self.done, self._weights, self._latest = state["round"], state["weights"], state["latest"]
        self._counts = dict(state["counts"])
        self._pool = ClientPool(settings, self._federation, self.resources())
        self._policy = PolicyActor(state["policy"], remote=settings.workers > 0)
        self._parties = [self._pool, self._policy]

    def step(self) -> Metrics:
        """Run one round: assign, train, learn from the reports, average."""
        assignments = self._policy.assign(self.done, self._sample_clients())
        reports = self._pool.train(self._weights, assignments)
        exploration = self._policy.learn(self.done, reports)
        accepted = within_norm(reports, self.settings.norm_guard)
        self._weights = self._weights + self._pool.average(accepted)
        self.done += 1

        diverged = sum(report.diverged for report in reports)
        counts = {"diverged": diverged, "dropped": len(reports) - diverged - len(accepted)}
        self._counts = {name: self._counts[name] + count for name, count in counts.items()}
        self._latest = self._test() | {
            "global_loss": exploration.global_loss,
            "refine_loss": exploration.refine_loss,
            "entropy": exploration.entropy,
            "mle": exploration.mle,
        }
        return {
            "round": self.done,
            **self._latest,
            **counts,
            "unvalidated": sum(not report.validation_rows for report in reports),
            "probabilities": exploration.probabilities,
        }

    def get_state(self) -> State:
        return {
            "round": self.done,
            "weights": self._weights,
            "policy": self._policy.get_state(),
            "latest": self._latest,
            "counts": self._counts,
        }

    def result(self) -> Result:
        policy = FedExPolicy.from_state(self._policy.get_state())
        return {
            "data": self.description,
            "rounds": self.done,
            **self._latest,
            "best_config": policy.best_config,
            "usual_config": policy.usual_config,
            "clients": self._federation.clients,
            "clients_without_validation": self._federation.clients_without_validation,
            "updates": self.done * self._cohort,
            "diverged_updates": self._counts["diverged"],
            "dropped_updates": self._counts["dropped"],
            "timing": {"hosts": self._pool.hosts()},
        }

    def products(self) -> dict[str, Any]:
        self._server.weights.write(self._weights)
        return {
            "model.safetensors": {
                name: t.numpy().copy() for name, t in self._server.model.state_dict().items()
            },
            "policy.safetensors": FedExPolicy.from_state(self._policy.get_state()),
            "encoding.json": self._federation.encoding,
        }

    def close(self) -> None:
        while self._parties:
            self._parties.pop().close()

    def _sample_clients(self) -> list[int]:
        rng = np.random.default_rng(np.random.SeedSequence(self.settings.seed, spawn_key=(1, self.done)))
        return sorted(rng.choice(self._federation.clients, self._cohort, replace=False).tolist())

    def _test(self) -> Metrics:
        self._server.weights.write(self._weights)
        with seeded_torch(0, _CPU):  # a model may draw even when it only predicts
            test = self._server.evaluate(self._federation.test)
        metrics = {"test_loss": test.loss, "test_accuracy": test.accuracy}
        return metrics | ({"test_rmse": math.sqrt(test.loss)} if test.accuracy is None else {})

    def _check_fit(self) -> None:
        settings, federation = self.settings, self._federation
        if self._cohort > federation.clients:
            raise SettingError(
                "clients_per_round", f"it is {self._cohort}, but there are {federation.clients} clients."
            )
        if federation.clients_without_validation == federation.clients:
            raise SettingError(
                "data",
                "no client has enough rows to validate on, so the policy could learn nothing. "
                "Use fewer clients, or a larger validation_fraction.",
            )
        varied = "dropout" in varied_names(SearchSpace(settings.space))
        if (varied or settings.train.dropout) and not self._server.dropouts:
            raise SettingError(
                "space" if varied else "train.dropout",
                "dropout would do nothing, as the model has no nn.Dropout.",
            )
