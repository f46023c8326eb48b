"""Handing a batch to a model in the way that its `forward` asks for it."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyarms.federated.data.columns import Ragged
from manyarms.federated.data.federation import Federation

Batch = dict[str, Tensor]

_LENGTH_ARGUMENTS = ("lengths", "mask", "attention_mask", "padding_mask")
_Parameter = inspect.Parameter


class ModelInputs:
    """Loads batches, and matches their fields with the model's parameters.

    Named fields go by name if the model uses those names, and otherwise in order. A model of one parameter
    gets several fields as one tuple or dict. Beside sequences, it may also ask for `_LENGTH_ARGUMENTS`.
    """

    def __init__(self, model: nn.Module, federation: Federation, device: torch.device) -> None:
        self._named = federation.has_named_inputs
        self._device = device
        self.use(federation)

        parameters = _parameters(next(iter(model.values()), model) if type(model) is nn.ModuleDict else model)
        offered = set(_LENGTH_ARGUMENTS) - self._columns.keys() if self._sequences is not None else set()
        # A positional field fills the parameter at its place, whatever that is called.
        later = parameters[1 if self._named else len(self._columns) :]
        self._derived = [each.name for each in later if each.name in offered]
        kinds = {each.kind for each in parameters}
        variadic = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
        free = [each for each in parameters if each.name not in self._derived and each.kind not in variadic]
        required = {each.name for each in free if each.default is each.empty}
        matched = [each.name for each in free if self._named and each.name in self._columns]
        self._keywords = []
        if self._named and required <= set(matched) and (matched or kinds == {_Parameter.VAR_KEYWORD}):
            self._keywords = list(self._columns) if _Parameter.VAR_KEYWORD in kinds else matched
        self._takes_one = len(free) == 1 and _Parameter.VAR_POSITIONAL not in kinds
        # Rows of the form ((a, b), y) are read as one array when a and b are alike.
        self._unbinds = len(self._columns) == 1 < len(required) and federation.x.shape[1:2] == (
            len(required),
        )

    def use(self, federation: Federation) -> None:
        """Load this federation's rows from now on."""
        self._columns = federation.inputs
        self._targets = federation.y
        self._sequences = next((each for each in self._columns.values() if isinstance(each, Ragged)), None)

    def load(self, rows: np.ndarray) -> tuple[Batch, Tensor]:
        """The inputs and the targets of these rows. Sequences are padded to the longest among them."""
        batch = {name: self._tensor(column[rows]) for name, column in self._columns.items()}
        if self._derived and self._sequences is not None:
            lengths = self._sequences.lengths[rows]
            mask = self._tensor(np.arange(lengths.max()) < lengths[:, None])
            # `pack_padded_sequence` wants its lengths on the CPU.
            special = {"lengths": torch.from_numpy(lengths), "padding_mask": ~mask}
            batch |= {name: special.get(name, mask) for name in self._derived}
        return batch, self._tensor(self._targets[rows])

    def as_given(self, batch: Batch) -> Any:
        """The inputs in the form of the dataset's rows: one tensor, a tuple or a dict."""
        fields = {name: batch[name] for name in self._columns}
        if len(fields) == 1:
            return next(iter(fields.values()))
        return fields if self._named else tuple(fields.values())

    def arguments(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Tensor]]:
        """The positional and the keyword arguments of the model's call."""
        keywords = {name: batch[name] for name in (*self._keywords, *self._derived)}
        if self._keywords:
            return (), keywords
        if self._unbinds:
            return self.as_given(batch).unbind(dim=1), keywords
        if self._takes_one:
            return (self.as_given(batch),), keywords
        return tuple(batch[name] for name in self._columns), keywords

    def call(self, model: nn.Module, batch: Batch) -> Any:
        """The model's output."""
        positional, keywords = self.arguments(batch)
        return model(*positional, **keywords)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # TorchScript has no signature to show
        return [_Parameter("inputs", _Parameter.VAR_POSITIONAL)]
