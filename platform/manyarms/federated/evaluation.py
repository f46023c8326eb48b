"""Evaluating the global model periodically, keeping the best model, and stopping early."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from manyarms.core.job import Metrics
from manyarms.errors import SettingError
from manyarms.federated.data.columns import IGNORED
from manyarms.federated.data.federation import Federation
from manyarms.federated.settings import FedExSettings
from manyarms.federated.training.tasks import Score
from manyarms_models.state import Stateful

_MAX_NAMED_CLIENTS = 10


class ScoreReader:
    """Turns the workers' summed scores into metrics such as loss and accuracy."""

    def __init__(self, settings: FedExSettings, federation: Federation, has_default_loss: bool) -> None:
        self._target = federation.encoding.get("target")
        self._loss_unit = settings.loss_unit(federation.target_scale)
        self._is_squared_error = has_default_loss and not federation.rows.classifies
        self._metric = settings.code.load("evaluation.metric", settings.evaluation.metric)

    def metrics(self, scores: dict[str, Score], prefix: str = "") -> Metrics:
        """Compute the metrics of each held-out set, under names such as `test_loss` and `test_accuracy`."""
        figures = {name: self._figures(score) for name, score in scores.items()}
        return {f"{prefix}{name}_{key}": value for name, own in figures.items() for key, value in own.items()}

    def spread(self, scores: list[Score], names: list[str]) -> Metrics:
        """Summarise how the test accuracy, or else the RMSE or the loss, varies across clients."""
        figures = list(map(self._figures, scores))
        measure = next(key for key in ("accuracy", "rmse", "loss") if any(key in each for each in figures))
        measured = {name: each[measure] for name, each in zip(names, figures, strict=True) if measure in each}
        values = np.array(list(measured.values()))
        worst = np.argsort(values if measure == "accuracy" else -values, kind="stable")[
            : math.ceil(len(values) / 10)
        ]
        with np.errstate(invalid="ignore"):  # a diverged model's losses are infinite
            return {
                "measure": measure,
                "clients": len(values),
                "mean": float(values.mean()),
                "std": float(values.std()),
                "worst_tenth": float(values[worst].mean()),
                "worst_clients": np.array(list(measured))[worst[:_MAX_NAMED_CLIENTS]].tolist(),
                "deciles": np.percentile(values, range(0, 101, 10)).tolist(),
            }

    def _figures(self, score: Score) -> dict[str, float]:
        figures = {"loss": score.mean_loss(self._loss_unit)}
        if self._is_squared_error:
            figures["rmse"] = math.sqrt(figures["loss"])
        elif score.labels and not math.isnan(score.correct):
            figures["accuracy"] = score.correct / score.labels
            if score.log_loss:
                figures["perplexity"] = math.exp(min(score.log_loss / score.labels, 700))
        return figures | ({"metric": self._own_metric(score)} if score.outputs else {})

    def _own_metric(self, score: Score) -> float:
        """Call the user's metric on all rows at once, since a metric such as AUC is not a batch mean."""
        assert self._metric is not None
        rows, outputs, targets = zip(*score.outputs, strict=True)
        order = np.concatenate(rows).argsort(kind="stable")
        output = _joined(outputs, 0)[order]
        y = _joined(targets, IGNORED)[order]
        if np.isnan(output).any():
            return math.nan
        if output.shape == (*y.shape, 1):
            output = output[..., 0]
        if target := self._target:
            output, y = (values * target["scale"] + target["mean"] for values in (output, y))
        value = self._metric(torch.from_numpy(output), torch.from_numpy(y))
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise SettingError(
                "evaluation.metric", f"the function must give one number, but gave {value!r:.80}."
            ) from None


def _joined(batches: Sequence[np.ndarray], fill: int) -> np.ndarray:
    """Join batches of sequences, padding them all to the longest."""
    shape = np.max([batch.shape for batch in batches], axis=0)
    gaps = ([(0, 0), *((0, gap) for gap in (shape - batch.shape)[1:])] for batch in batches)
    return np.concatenate([np.pad(*pair, constant_values=fill) for pair in zip(batches, gaps, strict=True)])


class Evaluations(Stateful):
    """Keeps the model with the lowest validation loss.

    A private run keeps no best model, because the choice would leak the exact losses.
    """

    stored = ("latest", "best", "best_weights", "_since_best", "_updates")

    def __init__(self, settings: FedExSettings) -> None:
        self._settings = settings.evaluation
        self._is_private = settings.privacy is not None
        self.latest: Metrics = {}
        self.best: Metrics | None = None
        self.best_weights: np.ndarray | None = None
        self._since_best = 0
        self._updates = 0

    @property
    def out_of_patience(self) -> bool:
        return self._settings.patience is not None and self._since_best >= self._settings.patience

    def record(self, rounds: int, updates: int, metrics: Metrics, weights: np.ndarray) -> Metrics:
        """Record an evaluation, and keep the weights if they are the best so far.

        `updates` is the total number of client updates. An evaluation with no new updates since the last does
        not count against `patience`.
        """
        key = self._settings.select_by
        if metrics[key] < (self.best[key] if self.best else math.inf):
            self.best = {"round": rounds} | metrics
            self.best_weights = None if self._is_private else weights
            self._since_best = 0
        elif updates > self._updates:
            self._since_best += 1
        self._updates = updates
        self.latest = metrics | {"best_validation_loss": self.best[key] if self.best else math.nan}
        return self.latest
