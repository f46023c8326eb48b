"""Building the federated model, and moving its weights as one vector."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from manyarms.experiment.errors import SettingError
from manyarms.experiment.imports import Reference
from manyarms.jobs.fedex.settings import ModelSettings

_MOST_WEIGHTS = 2**29


@contextmanager
def seeded_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Initialisers and dropout draw from torch's global generator. This seeds it, and then puts it back."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        yield


def build_model(settings: ModelSettings, folder: Path, features: int, outputs: int) -> nn.Module:
    if settings.factory is not None:
        return _from_factory(
            Reference("model.factory", settings.factory, folder), settings, features, outputs
        )
    widths = [features, *(settings.hidden or [])]
    if sum(a * b for a, b in pairwise([*widths, outputs])) > _MOST_WEIGHTS:
        raise SettingError("model.hidden", f"the model may have at most {_MOST_WEIGHTS:,} weights.")
    layers: list[nn.Module] = []
    for inputs, width in pairwise(widths):
        layers += [nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(0.0)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


def _from_factory(reference: Reference, settings: ModelSettings, features: int, outputs: int) -> nn.Module:
    factory = reference.load()
    signature = inspect.signature(factory)
    for sizes in ((features, outputs), ()):
        try:
            signature.bind(*sizes, **settings.options)
        except TypeError:
            continue
        model = factory(*sizes, **settings.options)
        if not isinstance(model, nn.Module):
            raise SettingError(reference.key, f"it gave a {type(model).__name__}, not a torch.nn.Module.")
        return model
    raise SettingError(
        reference.key, f"it takes {signature}, but is called with (features, outputs) and then model.options."
    )


class FlatWeights:
    """A model's parameters and buffers as one float64 vector. The trainable ones come first."""

    def __init__(self, model: nn.Module) -> None:
        # Tied weights appear under several names, and must be counted once.
        unique = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
        self._tensors: list[Tensor] = sorted(unique.values(), key=lambda tensor: not tensor.requires_grad)
        self.trainable = sum(tensor.numel() for tensor in self._tensors if tensor.requires_grad)

    def read(self) -> np.ndarray:
        return torch.cat([tensor.detach().reshape(-1).double() for tensor in self._tensors]).cpu().numpy()

    @torch.no_grad()
    def write(self, weights: np.ndarray) -> None:
        pieces = torch.tensor(weights).split([tensor.numel() for tensor in self._tensors])
        for tensor, piece in zip(self._tensors, pieces, strict=True):
            tensor.copy_((piece if tensor.is_floating_point() else piece.round()).view(tensor.shape))
