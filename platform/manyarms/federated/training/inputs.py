"""Passing a batch to a model in the form that its `forward` expects."""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyarms.federated.data.columns import Ragged, as_array
from manyarms.federated.data.federation import Rows

Batch = dict[str, Tensor]

_LENGTH_ARGUMENTS = ("lengths", "mask", "attention_mask", "padding_mask")
_COST_OF_A_PASS = 40  # in sequence positions; each pass reads all of a large model's weights from memory
_Parameter = inspect.Parameter


class ModelInputs:
    """Loads batches, and matches their fields with the model's parameters.

    Named fields go by name if the model uses those names, and otherwise in order. A model of one parameter
    gets several fields as one tuple or dict. Beside sequences, it may also ask for `_LENGTH_ARGUMENTS`.
    """

    def __init__(self, model: nn.Module, rows: Rows, device: torch.device) -> None:
        self._named = rows.has_named_inputs
        self._device = device
        self._dtype = next(
            (each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32
        )
        model = next(iter(members_of(model)), model)
        if callable(unwrap := getattr(model, "get_base_model", None)):  # of a PEFT model
            model = unwrap()
        config = getattr(model, "config", None)  # of a Hugging Face model
        self._pad_token = getattr(config, "pad_token_id", None)
        self.use(rows)

        parameters = _parameters(model)
        self.takes_labels = any(each.name == "labels" for each in parameters)
        pads = self._sequences is not None and not rows.originals
        offered = set(_LENGTH_ARGUMENTS) - self._columns.keys() if pads else set()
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
            takes_any = _Parameter.VAR_KEYWORD in kinds and not (matched and hasattr(config, "model_type"))
            self._keywords = list(self._columns) if takes_any else matched
        self._takes_one = len(free) == 1 and _Parameter.VAR_POSITIONAL not in kinds
        # Rows of the form ((a, b), y) were read as one array if a and b are alike, so split that array again.
        self._unbinds = len(self._columns) == 1 < len(required) and rows.x.shape[1:2] == (len(required),)

    def use(self, rows: Rows) -> None:
        """Load from these rows from now on."""
        self._rows = rows
        self._columns = dict(rows.inputs)
        tokens = "input_ids" if self._named else "0"
        if self._pad_token is not None and isinstance(column := self._columns.get(tokens), Ragged):
            self._columns[tokens] = replace(column, fill=self._pad_token)
        self._sequences = next((each for each in self._columns.values() if isinstance(each, Ragged)), None)

    def load(self, rows: np.ndarray) -> tuple[Batch, Tensor]:
        """Return the inputs and the targets of these rows. Sequences are padded to the longest among them."""
        if originals := self._rows.originals:
            fields, y = originals[rows[0]].collator([originals[row].row for row in rows])
            targets = as_array(y).astype(self._rows.y.dtype, copy=False)
            targets = targets.reshape(len(rows)) if self._rows.y.ndim == 1 else targets
            return {name: self._input(as_array(each)) for name, each in fields.items()}, self._tensor(targets)
        batch = {name: self._input(column[rows]) for name, column in self._columns.items()}
        if self._derived and self._sequences is not None:
            lengths = self._sequences.lengths[rows]
            mask = self._tensor(np.arange(lengths.max()) < lengths[:, None])
            # `pack_padded_sequence` wants its lengths on the CPU.
            special = {"lengths": torch.from_numpy(lengths), "padding_mask": ~mask}
            batch |= {name: special.get(name, mask) for name in self._derived}
        return batch, self._tensor(self._rows.y[rows])

    def sample(self) -> tuple[Batch, Tensor]:
        """Load two rows to test a model on: the first row, and the longest if lengths vary."""
        x = self._rows.x
        return self.load(np.array([0, x.lengths.argmax() if isinstance(x, Ragged) else 1 % len(x)]))

    def by_length(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split rows into groups of similar length, if the padding saved outweighs an extra pass."""
        if self._sequences is None:
            return [rows]
        rows = rows[self._sequences.lengths[rows].argsort(kind="stable")]
        lengths = self._sequences.lengths[rows]
        saved = np.arange(1, len(rows) + 1) * (lengths[-1] - lengths)
        if saved.max() <= _COST_OF_A_PASS:
            return [rows]
        return [group for part in np.split(rows, [saved.argmax() + 1]) for group in self.by_length(part)]

    def as_given(self, batch: Batch) -> Any:
        """Return the inputs in the form of the dataset's rows: one tensor, a tuple or a dict."""
        fields = {name: batch[name] for name in self._columns}
        if len(fields) == 1:
            return next(iter(fields.values()))
        return fields if self._named else tuple(fields.values())

    def arguments(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Tensor]]:
        """Return the positional and the keyword arguments of the model's call."""
        keywords = {name: batch[name] for name in (*self._keywords, *self._derived)}
        if self._keywords:
            return (), keywords
        if self._unbinds:
            return self.as_given(batch).unbind(dim=1), keywords
        if self._takes_one:
            return (self.as_given(batch),), keywords
        return tuple(batch[name] for name in self._columns), keywords

    def call(self, model: nn.Module, batch: Batch, **more: Tensor) -> Any:
        """Return the model's output."""
        positional, keywords = self.arguments(batch)
        return model(*positional, **keywords, **more)

    def _input(self, array: np.ndarray) -> Tensor:
        dtype = self._dtype if array.dtype.kind == "f" else None
        return torch.from_numpy(array).to(self._device, dtype)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def members_of(model: nn.Module) -> list[nn.Module]:
    """List the models in an `nn.ModuleDict`, which train independently, or else the single model."""
    return list(model.values()) if type(model) is nn.ModuleDict else [model]


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # TorchScript has no signature to show
        return [_Parameter("inputs", _Parameter.VAR_POSITIONAL)]
