"""Building the federated model."""

from itertools import pairwise
from pathlib import Path

from torch import Tensor, nn

from manyarms.errors import SettingError
from manyarms.experiment.imports import Reference
from manyarms.jobs.fedex.settings import ModelSettings

_MAX_WEIGHTS = 2**29
_EMBEDDING_WIDTH = 16


class Perceptron(nn.Sequential):
    """Its state dict is that of a plain `nn.Sequential` of Linear, ReLU, Dropout, ..., Linear."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(len(x), -1).float())


class CharacterModel(nn.Module):
    """(rows, positions) characters → (rows, positions, alphabet) logits for the next one."""

    def __init__(self, alphabet: int, hidden: list[int]) -> None:
        super().__init__()
        widths = [_EMBEDDING_WIDTH, *hidden]
        self.embedding = nn.Embedding(alphabet, _EMBEDDING_WIDTH)
        self.layers = nn.ModuleList(nn.LSTM(a, b, batch_first=True) for a, b in pairwise(widths))
        self.dropout = nn.Dropout(0.0)
        self.head = nn.Linear(widths[-1], alphabet)

    def forward(self, characters: Tensor) -> Tensor:
        hidden = self.embedding(characters)
        for layer in self.layers:
            hidden = self.dropout(layer(hidden)[0])
        return self.head(hidden)


def build_model(settings: ModelSettings, folder: Path, features: int, outputs: int) -> nn.Module:
    if settings.factory is not None:
        reference = Reference("model.factory", settings.factory, folder)
        model = reference.call(settings.options, "model.options", features=features, outputs=outputs)
        if not isinstance(model, nn.Module):
            raise SettingError(reference.key, f"it gave a {type(model).__name__}, not a torch.nn.Module.")
        return model
    hidden = settings.hidden or []
    recurrent = 4 * sum(width**2 for width in hidden) if settings.kind == "lstm" else 0
    if recurrent + sum(a * b for a, b in pairwise([features, *hidden, outputs])) > _MAX_WEIGHTS:
        raise SettingError("model.hidden", f"the model may have at most {_MAX_WEIGHTS:,} weights.")
    if settings.kind == "lstm":
        return CharacterModel(outputs, hidden)
    widths = [features, *hidden]
    layers: list[nn.Module] = []
    for inputs, width in pairwise(widths):
        layers += [nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(0.0)]
    return Perceptron(*layers, nn.Linear(widths[-1], outputs))
