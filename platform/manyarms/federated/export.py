"""Writing a run's model, and rebuilding it to take raw features and predict in the target's units."""

import errno
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from manyarms.core.files import as_write_error, atomic_write
from manyarms.core.source import Source
from manyarms.core.text import read_bytes
from manyarms.errors import WriteError
from manyarms.federated.data.encoding import InputColumn, input_columns
from manyarms.federated.data.federation import Dimensions
from manyarms.federated.settings import FedExSettings
from manyarms.federated.training.inputs import ModelInputs
from manyarms.federated.training.looped import LoopedTrainer
from manyarms.federated.training.losses import label_kind, load_loss, logits_of
from manyarms.federated.training.models import build_model, load_for_training
from manyarms.federated.training.tasks import ClientState
from manyarms.federated.training.weights import copy_of, named_tensors, stored_tensors
from manyarms_models.exporting import Traceable
from manyarms_models.seeding import CPU


def write_model(local: LoopedTrainer, weights: np.ndarray, path: Path) -> None:
    """Write the model's whole state dict with these weights. Personal parameters are the initial ones."""
    local.receive(weights)
    local.become({})
    _write_tensors(stored_tensors(local.model), path)


def write_adapter(local: LoopedTrainer, weights: np.ndarray, path: Path) -> None:
    """Write a PEFT model's adapter as a folder that PEFT loads."""
    local.receive(weights)
    local.become({})
    with as_write_error(path):
        local.model.save_pretrained(path, save_embedding_layers=False)  # type: ignore[operator]


def write_personal(local: LoopedTrainer, states: dict[str, ClientState], path: Path) -> None:
    """Write the personal tensors of each client that has trained, under the names `CLIENT/TENSOR`."""
    tensors: dict[str, Tensor] = {}
    for client, state in sorted(states.items()):
        local.become(state)
        own = named_tensors(local.model)
        tensors |= {f"{client}/{name}": own[name].detach().clone() for name in local.personal_names}
    _write_tensors(tensors, path)


def _write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    storages = set()
    separate = {}
    for name, tensor in tensors.items():  # the format has no tied weights, and no complex128
        tensor = tensor.detach().to(torch.complex64 if tensor.is_complex() else tensor.dtype).contiguous()
        separate[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(tensor.untyped_storage().data_ptr())
    with atomic_write(path) as file:
        try:
            safetensors.torch.save_file(separate, file.name, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise WriteError(errno.EIO, str(error), str(path)) from None


def traceable_model(run_folder: Path) -> Traceable:
    """Rebuild the last model of a finished run.

    A table's model takes one float for each numeric column, unscaled and NaN if missing, and a 0 or 1 for
    each `column=category`. The table itself is not read again; other data is, for an example of its rows.
    """
    settings = Source.of(run_folder / "experiment.yaml").settings(FedExSettings)
    stored = run_folder / "encoding.json"
    encoding = json.loads(read_bytes(stored)) if stored.exists() else {}
    if "features" in encoding:
        columns = input_columns(encoding["features"])
        is_binary = label_kind(load_loss(settings)) == "binary"
        outputs = 1 if is_binary or "target" in encoding else len(encoding["classes"])
        network = _own_model(settings, Dimensions(len(columns), outputs))
        module: nn.Module = _OnRawFeatures(network, list(columns.values()), encoding.get("target"))
        example: tuple[Tensor, ...]
        example = (torch.zeros(2, len(columns)),)
        takes_sequences = False
        metadata = {"features": list(map("=".join, columns)), "classes": encoding.get("classes")}
    else:
        settings, federation = load_for_training(settings)
        network = _own_model(settings, federation.dimensions)
        inputs = ModelInputs(network, federation.rows, CPU)
        batch = inputs.sample()[0]
        module = _OnPositionalInputs(network, inputs, list(batch))
        example = tuple(batch.values())
        takes_sequences = federation.rows.is_ragged or "alphabet" in encoding
        metadata = encoding | ({"inputs": list(batch)} if len(batch) > 1 else {})
    saved = safetensors.torch.load(read_bytes(run_folder / "model.safetensors"))
    network.load_state_dict(saved, strict=False)  # whatever is no tensor was not stored
    named = {f"inputs_{index}" if index else "inputs": tensor for index, tensor in enumerate(example)}
    return Traceable(module.eval(), named, "outputs", free_axes=(1,) * takes_sequences, metadata=metadata)


def _own_model(settings: FedExSettings, dimensions: Dimensions) -> nn.Module:
    """Build the model and copy it, since the user's factory may return an existing module."""
    return copy_of(build_model(settings, dimensions), lambda *_: None)


def _predict(network: nn.Module, call: Callable[[nn.Module], Any]) -> Any:
    """Return the output, or for several models their mean output."""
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
    limit: Tensor

    def __init__(
        self, network: nn.Module, columns: list[InputColumn], target: dict[str, float] | None
    ) -> None:
        super().__init__()
        self.network = network
        self.target = target
        for name, values in zip(InputColumn._fields, torch.tensor(columns).T, strict=True):
            self.register_buffer(name, values.clone())

    def forward(self, features: Tensor) -> Tensor:
        standardized = (torch.where(features.isnan(), self.missing, features) - self.mean) / self.scale
        output = _predict(self.network, lambda member: member(standardized.clamp(-self.limit, self.limit)))
        return output if self.target is None else output * self.target["scale"] + self.target["mean"]
