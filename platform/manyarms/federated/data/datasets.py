"""Reading one client's dataset, in any of the forms that torch, Hugging Face and numpy users keep it in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from manyarms.errors import SettingError, did_you_mean
from manyarms.federated.data.columns import Column, as_array, as_column
from manyarms.federated.data.settings import FederationData

TARGET_NAMES = ("label", "labels", "target", "targets", "y")
_PASSES_OF_AN_ENDLESS_SAMPLER = 20


@dataclass(frozen=True)
class Examples:
    """Rows by column. Inputs that come without names are called 0, 1 and so on."""

    inputs: dict[str, Column]
    targets: Column
    text_fields: tuple[str, ...] = ()
    """Those left out, such as the sentence beside its tokens."""


def read_examples(dataset: Any, data: FederationData) -> Examples:
    """Read every row, once. Raises `ValueError` or `TypeError` with the reason if that cannot be done."""
    if isinstance(dataset, torch_data.DataLoader):  # its batch size is the policy's business
        rows = _sampled_rows(dataset)
        dataset = dataset.dataset if rows is None else torch_data.Subset(dataset.dataset, rows)
    if isinstance(dataset, torch_data.TensorDataset):
        dataset = dataset.tensors
    if isinstance(dataset, tuple) and len(dataset) == 2 and _is_several_columns(*dataset):
        fields = _fields(dataset, nested=True)
    elif isinstance(dataset, tuple | Mapping):
        fields = _fields(dataset, nested=False)
    else:
        fields = _transposed(dataset)
    if not fields:
        return Examples({}, np.zeros(0))
    target = _target_name(list(fields), data)
    targets = as_column(fields.pop(target))
    for name in data.drop:
        if name not in fields:
            raise SettingError("data.drop", f"the rows have no input {name}. {did_you_mean(name, fields)}")
    kept = {name: rows for name, rows in fields.items() if name not in data.drop}
    texts = tuple(name for name, rows in kept.items() if not name.isdigit() and _is_text(rows))
    inputs = {name: as_column(rows) for name, rows in kept.items() if name not in texts}
    if not inputs:
        raise ValueError("it has no input made of numbers")
    for column in inputs.values():
        if len(column) != len(targets):
            raise ValueError(f"it has {len(column):,} inputs and {len(targets):,} targets")
    return Examples(inputs, targets, texts)


def _transposed(dataset: Any) -> dict[str, Any]:
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    indexed = indexed and not isinstance(dataset, torch_data.IterableDataset)
    fields: dict[str, list[Any]] = {}
    for number, row in enumerate((dataset[index] for index in range(len(dataset))) if indexed else dataset):
        if not isinstance(row, Mapping):
            row = tuple(row)
        own = _fields(row, nested=isinstance(row, tuple) and len(row) == 2 and _is_several_inputs(row[0]))
        if number and own.keys() != fields.keys():
            raise ValueError(f"example {number} has the fields {list(own)}, but the first has {list(fields)}")
        for name, value in own.items():
            fields.setdefault(name, []).append(value)
    return fields


def _fields(row: tuple[Any, ...] | Mapping[Any, Any], *, nested: bool) -> dict[str, Any]:
    """A row's values, or a dataset's columns, by name. A tuple's last is the target, with no name."""
    if isinstance(row, Mapping):
        return {str(name): value for name, value in row.items()}
    if len(row) < 2:
        raise ValueError("it must have an input and a target")
    inputs = row[0] if nested else row[:-1]
    named = inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs)
    return {str(name): value for name, value in named} | {"": row[-1]}


def _is_several_inputs(x: Any) -> bool:
    """In a row (x, y). A tuple of like things, such as numbers, is one array."""
    if isinstance(x, tuple):
        arrays = [as_array(part) for part in x]
        return (
            any(each.ndim for each in arrays) and len({(each.shape, each.dtype.kind) for each in arrays}) > 1
        )
    return isinstance(x, Mapping)


def _is_several_columns(x: Any, y: Any) -> bool:
    """In a dataset (x, y). A tuple with an entry for each target holds rows."""
    return isinstance(x, Mapping) or (isinstance(x, tuple) and len(x) != len(y))


def _is_text(rows: Any) -> bool:
    return any(isinstance(row, str | bytes) for row in islice(rows, 1))


def _target_name(names: list[str], data: FederationData) -> str:
    if "" in names:
        return ""
    key = "data.label" if data.target is None else "data.target"
    if (given := data.label or data.target) is not None:
        if given not in names:
            raise SettingError(key, f"the rows have no field {given}. {did_you_mean(given, names)}")
        return given
    usual = [name for name in names if name.lower() in TARGET_NAMES and name not in data.drop]
    if len(usual) != 1:
        raise SettingError(
            key, f"name the field to predict, here or as data.target: one of {', '.join(names)}."
        )
    return usual[0]


def _sampled_rows(loader: torch_data.DataLoader[Any]) -> Sequence[int] | None:
    """The rows that a loader can give, or `None` if that is all of them."""
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return None
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while type(sampler) is torch_data.BatchSampler:  # which would drop a last, short batch
        sampler = sampler.sampler
    if type(sampler) is torch_data.SubsetRandomSampler:
        return list(map(int, sampler.indices))
    if type(sampler) is torch_data.WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()
    if type(sampler) in (torch_data.RandomSampler, torch_data.SequentialSampler):
        return range(len(sampler.data_source))
    picks: Iterable[Any] = sampler
    if not hasattr(sampler, "__len__"):
        picks = islice(sampler, _PASSES_OF_AN_ENDLESS_SAMPLER * len(loader.dataset))  # type: ignore[arg-type]
    with torch.random.fork_rng(devices=[]):
        return sorted({row for pick in picks for row in as_array(pick).ravel().tolist()})
