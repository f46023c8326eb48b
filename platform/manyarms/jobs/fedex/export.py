"""A finished run's model, ready to serve: raw features in, predictions in the target's units out."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from manyarms.experiment.source import Source
from manyarms.experiment.text import read_bytes
from manyarms.jobs.fedex.data import load_federation
from manyarms.jobs.fedex.settings import FedExSettings
from manyarms.jobs.fedex.training.models import build_model


@dataclass(frozen=True)
class TrainedModel:
    """A module in evaluation mode, and what a caller must know to use it.

    Attributes:
        module: It gives logits, or a regression's predictions.
        example: The module's positional inputs, for two rows.
        metadata: JSON values: a table's `features`, in input order, and `classes`; a text's `alphabet`.
    """

    module: nn.Module
    example: tuple[Tensor, ...]
    metadata: dict[str, Any]


def trained_model(run_folder: Path) -> TrainedModel:
    """Rebuild the last model of a finished run.

    A table's model takes one float for each numeric column, unscaled and NaN if missing, and a 0 or 1 for
    each `column=category`. The table itself is not read again; other data is, for an example of its rows.
    """
    settings = Source.of(run_folder / "experiment.yaml").settings(FedExSettings)
    stored = run_folder / "encoding.json"
    encoding = json.loads(read_bytes(stored)) if stored.exists() else {}
    if "features" in encoding:
        columns = _columns(encoding["features"])
        outputs = len(encoding.get("classes") or [None])
        network = build_model(settings.model, settings.folder, len(columns), outputs)
        module: nn.Module = _OnRawFeatures(network, list(columns.values()), encoding.get("target"))
        example = (torch.zeros(2, len(columns)),)
        metadata = {"features": list(columns), "classes": encoding.get("classes")}
    else:
        federation = load_federation(settings.data, settings.seed, settings.folder)
        network = build_model(settings.model, settings.folder, federation.features, federation.outputs)
        module = network
        example = (torch.tensor(federation.x[[0, -1]]),)
        metadata = encoding
    # Extra state is no tensor, so it was not stored.
    network.load_state_dict(
        safetensors.torch.load(read_bytes(run_folder / "model.safetensors")), strict=False
    )
    return TrainedModel(module.eval(), example, metadata)


def _columns(recipe: list[dict[str, Any]]) -> dict[str, tuple[float, float, float]]:
    """Each input's stand-in for a missing value, its mean and its scale, by name."""
    columns = {}
    for step in recipe:
        if "categories" in step:
            columns |= {f"{step['column']}={name}": (0.0, 0.0, 1.0) for name in step["categories"]}
        else:
            columns[step["column"]] = (step["missing"], step["mean"], step["scale"])
    return columns


class _OnRawFeatures(nn.Module):
    missing: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(
        self, network: nn.Module, columns: list[tuple[float, float, float]], target: dict[str, float] | None
    ) -> None:
        super().__init__()
        self.network = network
        self.target = target
        for name, values in zip(("missing", "mean", "scale"), torch.tensor(columns).T, strict=True):
            self.register_buffer(name, values.clone())

    def forward(self, features: Tensor) -> Tensor:
        output = self.network(
            (torch.where(features.isnan(), self.missing, features) - self.mean) / self.scale
        )
        return output if self.target is None else output * self.target["scale"] + self.target["mean"]
