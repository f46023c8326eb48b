"""Building the federated model."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from manyarms.errors import SettingError
from manyarms.federated.data.federation import Dimensions
from manyarms.federated.settings import FedExSettings, ModelSettings

_MAX_WEIGHTS = 2**29
_EMBEDDING_WIDTH = 16


class Perceptron(nn.Sequential):
    """A perceptron, whose state dict is that of an `nn.Sequential` of Linear, ReLU, Dropout, ..."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1).float() if x.ndim > 1 else x[:, None].float())


class SequenceModel(nn.Module):
    """An LSTM over tokens or vectors, with an output at each position or after the last."""

    def __init__(self, dimensions: Dimensions, hidden: list[int]) -> None:
        super().__init__()
        widths = [_step_width(dimensions), *hidden]
        self.per_position = dimensions.per_position
        self.embedding = nn.Embedding(dimensions.tokens, _EMBEDDING_WIDTH) if dimensions.tokens else None
        self.layers = nn.ModuleList(nn.LSTM(a, b, batch_first=True) for a, b in pairwise(widths))
        self.dropout = nn.Dropout(0.0)
        self.head = nn.Linear(widths[-1], dimensions.outputs)

    def forward(self, sequences: Tensor, lengths: Tensor | None = None) -> Tensor:
        hidden = torch.atleast_3d(sequences) if self.embedding is None else self.embedding(sequences.long())
        for layer in self.layers:
            hidden = self.dropout(layer(hidden.float())[0])
        if not self.per_position:
            hidden = hidden[:, -1] if lengths is None else hidden[torch.arange(hidden.shape[0]), lengths - 1]
        return self.head(hidden)


class DropoutRates:
    """Every dropout rate in a model: of its dropout modules, between an RNN's layers, and in attention."""

    def __init__(self, model: nn.Module) -> None:
        self._own: dict[tuple[nn.Module, str], float] = {}
        for module in model.modules():
            if isinstance(module, nn.modules.dropout._DropoutNd):
                self._own[module, "p"] = module.p
            elif isinstance(module, nn.MultiheadAttention) or (
                isinstance(module, nn.RNNBase) and module.num_layers > 1
            ):
                self._own[module, "dropout"] = module.dropout

    def __len__(self) -> int:
        return len(self._own)

    def rates(self, chosen: float | None) -> list[float]:
        """Return the rates that `set` would give them."""
        return [own if chosen is None else chosen for own in self._own.values()]

    def set(self, chosen: float | None) -> None:
        """Give all of them one rate, or with `None` the rates that they were built with."""
        for (module, name), rate in zip(self._own, self.rates(chosen), strict=True):
            setattr(module, name, rate)


def build_model(experiment: FedExSettings, dimensions: Dimensions) -> nn.Module:
    """Build the model, with fresh weights from torch's global generator."""
    settings = experiment.model
    if settings.factory is not None:
        reference = experiment.code.reference("model.factory", settings.factory)
        sizes = {"features": dimensions.features, "outputs": dimensions.outputs}
        model = reference.call(settings.options, "model.options", **sizes)
        if not isinstance(model, nn.Module):
            raise SettingError(reference.key, f"it gave a {type(model).__name__}, not a torch.nn.Module.")
        return model
    count_built_in_weights(settings, dimensions)
    hidden = settings.hidden or []
    if settings.kind == "lstm":
        return SequenceModel(dimensions, hidden)
    widths = [dimensions.features, *hidden]
    layers: list[nn.Module] = []
    for inputs, width in pairwise(widths):
        layers += [nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(0.0)]
    return Perceptron(*layers, nn.Linear(widths[-1], dimensions.outputs))


def count_built_in_weights(settings: ModelSettings, dimensions: Dimensions) -> int:
    """Estimate a built-in model's weights without building it, and refuse too many."""
    hidden = settings.hidden or []
    if settings.kind == "lstm":
        widths = [_step_width(dimensions), *hidden]
        count = sum(4 * b * (a + b) for a, b in pairwise(widths)) + widths[-1] * dimensions.outputs
        count += _EMBEDDING_WIDTH * dimensions.tokens
    else:
        count = sum(a * b for a, b in pairwise([dimensions.features, *hidden, dimensions.outputs]))
    if count > _MAX_WEIGHTS:
        raise SettingError("model.hidden", f"the model may have at most {_MAX_WEIGHTS:,} weights.")
    return count


def _step_width(dimensions: Dimensions) -> int:
    return _EMBEDDING_WIDTH if dimensions.tokens else dimensions.step_features
