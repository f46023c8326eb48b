"""Measuring the global model now and then, keeping the best one, and knowing when to stop."""

import math

import numpy as np

from manyarms.experiment.job import Metrics
from manyarms.jobs.fedex.messages import Score
from manyarms.jobs.fedex.settings import EvaluationSettings
from manyarms_models.state import State


def as_metrics(scores: dict[str, Score], prefix: str, loss_unit: float, *, squared_error: bool) -> Metrics:
    metrics: Metrics = {}
    for name, score in scores.items():
        loss = metrics[f"{prefix}{name}_loss"] = score.mean_loss(loss_unit)
        if squared_error:
            metrics[f"{prefix}{name}_rmse"] = math.sqrt(loss)
        elif score.rows and not math.isnan(score.correct):
            metrics[f"{prefix}{name}_accuracy"] = score.correct / score.rows
    return metrics


class Evaluations:
    """The best model is the one with the lowest validation loss. The test rows have no say."""

    def __init__(self, settings: EvaluationSettings, state: State | None) -> None:
        self._settings = settings
        state = state or {"latest": {}, "best": None, "best_weights": None, "since_best": 0, "updates": 0}
        self.latest: Metrics = state["latest"]
        self.best: Metrics | None = state["best"]
        self.best_weights: np.ndarray | None = state["best_weights"]
        self._since_best: int = state["since_best"]
        self._updates: int = state["updates"]

    @property
    def out_of_patience(self) -> bool:
        return self._settings.patience is not None and self._since_best >= self._settings.patience

    def record(self, rounds: int, updates: int, metrics: Metrics, weights: np.ndarray) -> Metrics:
        """`updates` counts the clients' answers so far. Rounds without any cost no patience."""
        key = self._settings.select_by
        if metrics[key] < (self.best[key] if self.best else math.inf):
            self.best = {"round": rounds} | metrics
            self.best_weights = weights
            self._since_best = 0
        elif updates > self._updates:
            self._since_best += 1
        self._updates = updates
        self.latest = metrics | {"best_validation_loss": self.best[key] if self.best else math.nan}
        return self.latest

    def get_state(self) -> State:
        best = {"best": self.best, "best_weights": self.best_weights}
        return {"latest": self.latest, "since_best": self._since_best, "updates": self._updates} | best
