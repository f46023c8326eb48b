"""A finished run's model, ready to serve: raw features in, predictions in the target's units out."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from manyarms.core.source import Source
from manyarms.core.text import read_bytes
from manyarms.federated.data.columns import Ragged
from manyarms.federated.data.federation import Dimensions
from manyarms.federated.preparation import load_for_training
from manyarms.federated.settings import FedExSettings
from manyarms.federated.training.inputs import ModelInputs
from manyarms.federated.training.losses import label_kind, load_loss, logits_of
from manyarms.federated.training.models import build_model
from manyarms_models.seeding import CPU


@dataclass(frozen=True)
class TrainedModel:
    """A module in evaluation mode, and what a caller must know to use it.

    Attributes:
        module: It gives logits, or a regression's predictions.
        example: The module's positional inputs, for two rows.
        metadata: JSON values: a table's `features`, in input order, and `classes`; a text's `alphabet`;
            the names of several `inputs`.
        takes_sequences: Whether the inputs' second axis may have any length.
    """

    module: nn.Module
    example: tuple[Tensor, ...]
    metadata: dict[str, Any]
    takes_sequences: bool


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
        is_binary = label_kind(load_loss(settings.model.loss, settings.folder)) == "binary"
        outputs = 1 if is_binary or "target" in encoding else len(encoding["classes"])
        network = build_model(settings.model, settings.folder, Dimensions(len(columns), outputs))
        module: nn.Module = _OnRawFeatures(network, list(columns.values()), encoding.get("target"))
        example: tuple[Tensor, ...]
        example = (torch.zeros(2, len(columns)),)
        takes_sequences = False
        metadata = {"features": list(columns), "classes": encoding.get("classes")}
    else:
        settings, federation = load_for_training(settings)
        network = build_model(settings.model, settings.folder, federation.dimensions)
        inputs = ModelInputs(network, federation, CPU)
        longest = federation.x.lengths.argmax() if isinstance(federation.x, Ragged) else -1
        batch = inputs.load(np.array([0, longest]))[0]
        module = _OnPositionalInputs(network, inputs, list(batch))
        example = tuple(batch.values())
        takes_sequences = federation.is_ragged or "alphabet" in encoding
        metadata = encoding | ({"inputs": list(batch)} if len(batch) > 1 else {})
    # Extra state is no tensor, so it was not stored.
    network.load_state_dict(
        safetensors.torch.load(read_bytes(run_folder / "model.safetensors")), strict=False
    )
    return TrainedModel(module.eval(), example, metadata, takes_sequences)


def _columns(recipe: list[dict[str, Any]]) -> dict[str, tuple[float, float, float]]:
    """Each input's stand-in for a missing value, its mean and its scale, by name."""
    columns: dict[str, tuple[float, float, float]] = {}
    for step in recipe:
        if "categories" in step:
            columns |= {f"{step['column']}={name}": (0.0, 0.0, 1.0) for name in step["categories"]}
        else:
            columns[step["column"]] = (step["missing"], step["mean"], step["scale"])
    return columns


def _predict(network: nn.Module, call: Callable[[nn.Module], Any]) -> Any:
    """Several models predict by their mean output."""
    if type(network) is nn.ModuleDict:
        return torch.stack([call(member) for member in network.values()]).mean(dim=0)
    return logits_of(call(network))


class _OnPositionalInputs(nn.Module):
    def __init__(self, network: nn.Module, inputs: ModelInputs, names: list[str]) -> None:
        super().__init__()
        self.network = network
        self.inputs = inputs
        self.names = names

    def forward(self, *tensors: Tensor) -> Any:
        batch = dict(zip(self.names, tensors, strict=True))
        return _predict(self.network, lambda member: self.inputs.call(member, batch))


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
        standardized = (torch.where(features.isnan(), self.missing, features) - self.mean) / self.scale
        output = _predict(self.network, lambda member: member(standardized))
        return output if self.target is None else output * self.target["scale"] + self.target["mean"]
