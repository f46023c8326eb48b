"""Measuring the global model now and then, keeping the best one, and knowing when to stop."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from manyarms.core.imports import Reference
from manyarms.core.job import Metrics
from manyarms.errors import SettingError
from manyarms.federated.data.columns import IGNORED
from manyarms.federated.data.federation import Federation
from manyarms.federated.messages import Score
from manyarms.federated.settings import EvaluationSettings, FedExSettings
from manyarms_models.state import State


class ScoreReader:
    """Turns the workers' sums into the figures that users see."""

    def __init__(self, settings: FedExSettings, federation: Federation) -> None:
        self._federation = federation
        self._loss_unit = settings.loss_unit(federation.target_scale)
        self._is_squared_error = not (federation.classifies or settings.model.loss)
        name = settings.evaluation.metric
        self._metric = None if name is None else Reference("evaluation.metric", name, settings.folder).load()

    def metrics(self, scores: dict[str, Score], prefix: str = "") -> Metrics:
        """For each set of rows: its `_loss`, and where known its `_rmse` or `_accuracy`, and `_metric`."""
        metrics: Metrics = {}
        for name, score in scores.items():
            loss = score.mean_loss(self._loss_unit)
            metrics[f"{prefix}{name}_loss"] = loss
            if self._is_squared_error:
                metrics[f"{prefix}{name}_rmse"] = math.sqrt(loss)
            elif score.labels and not math.isnan(score.correct):
                metrics[f"{prefix}{name}_accuracy"] = score.correct / score.labels
            if score.outputs:
                metrics[f"{prefix}{name}_metric"] = self._own_metric(score)
        return metrics

    def _own_metric(self, score: Score) -> float:
        """On all the rows at once, since a metric such as AUC is no mean over batches."""
        assert self._metric is not None
        rows, outputs, targets = zip(*score.outputs, strict=True)
        order = np.concatenate(rows).argsort(kind="stable")
        output = _joined(outputs, 0)[order]
        y = _joined(targets, IGNORED)[order]
        if np.isnan(output).any():
            return math.nan
        if output.shape == (*y.shape, 1):
            output = output[..., 0]
        if target := self._federation.encoding.get("target"):
            output, y = (values * target["scale"] + target["mean"] for values in (output, y))
        value = self._metric(torch.from_numpy(output), torch.from_numpy(y))
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise SettingError(
                "evaluation.metric", f"it must give one number, but gave {value!r:.80}."
            ) from None


def _joined(batches: Sequence[np.ndarray], fill: int) -> np.ndarray:
    """Sequences were padded batch by batch, so pad them all to the longest."""
    shape = np.max([batch.shape for batch in batches], axis=0)
    gaps = ([(0, 0), *((0, gap) for gap in (shape - batch.shape)[1:])] for batch in batches)
    return np.concatenate([np.pad(*pair, constant_values=fill) for pair in zip(batches, gaps, strict=True)])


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
