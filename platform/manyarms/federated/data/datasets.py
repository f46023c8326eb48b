"""Reading one client's dataset from any of the usual torch, Hugging Face, pandas and numpy forms."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch.utils import data as torch_data

from manyarms.errors import SettingError, did_you_mean
from manyarms.federated.data.columns import IGNORED, Column, as_array, as_column
from manyarms.federated.data.settings import FederationData

TARGET_NAMES = ("label", "labels", "target", "targets", "y")
_PASSES_OF_AN_ENDLESS_SAMPLER = 20
_DEFAULT_COLLATORS = (torch_data.default_collate, torch_data.default_convert)


@dataclass(frozen=True)
class Collator:
    """The user's function from a list of rows to a batch."""

    function: Callable[[list[Any]], Any]
    data: FederationData

    def __call__(self, rows: list[Any]) -> tuple[dict[str, Any], Any]:
        """Return a batch's inputs by name, and its targets."""
        batch = self.function(rows)
        batch = batch if isinstance(batch, Mapping) else tuple(batch)
        nested = isinstance(batch, tuple) and len(batch) == 2 and isinstance(batch[0], Mapping | tuple)
        inputs, targets, _ = _by_role(_fields(batch, nested=nested), self.data)
        return inputs, targets


class Original(NamedTuple):
    """A row as its dataset gave it, and the collator that makes batches of such rows."""

    row: Any
    collator: Collator


@dataclass(frozen=True)
class Examples:
    """One dataset's rows by column. Inputs that come without names are called 0, 1 and so on."""

    inputs: dict[str, Column]
    targets: Column
    text_fields: tuple[str, ...] = ()
    """The fields that are left out, such as the sentence beside its tokens."""
    originals: tuple[Original, ...] = ()


def read_examples(dataset: Any, data: FederationData, collate: Callable[..., Any] | None = None) -> Examples:
    """Read every row once. With a collator, each row is collated alone and the results are stored.

    Raises:
        ValueError, TypeError: With the reason, if the dataset has no form that can be read.
    """
    if isinstance(dataset, torch_data.DataLoader):
        if (
            data.version > 1
            and dataset.batch_sampler is not None
            and dataset.collate_fn not in _DEFAULT_COLLATORS
        ):
            collate = collate or dataset.collate_fn
        picked = _sampled_rows(dataset)
        dataset = dataset.dataset if picked is None else torch_data.Subset(dataset.dataset, picked)
    if collate is not None:
        return _collated(_rows_of(dataset), Collator(collate, data))
    if not (fields := _columns_of(dataset, data)):
        return Examples({}, np.zeros(0))
    kept, labels, texts = _by_role(fields, data)
    inputs = {name: as_column(rows) for name, rows in kept.items()}
    targets = as_column(labels)
    for column in inputs.values():
        if len(column) != len(targets):
            raise ValueError(f"it has {len(column):,} inputs and {len(targets):,} targets")
    return Examples(inputs, targets, texts)


def _columns_of(dataset: Any, data: FederationData) -> dict[str, Any]:
    if isinstance(dataset, torch_data.TensorDataset):
        dataset = dataset.tensors
    if isinstance(dataset, pd.DataFrame):
        inputs, targets, texts = _by_role({str(name): dataset[name] for name in dataset}, data)
        if texts:
            raise ValueError(f"its column {texts[0]} holds text; encode it, or name it in data.drop")
        return {"0": np.column_stack(list(inputs.values())), "": targets} | dict.fromkeys(data.drop)
    if isinstance(dataset, tuple | Mapping):
        nested = isinstance(dataset, tuple) and len(dataset) == 2 and _is_several_columns(*dataset)
        return _fields(dataset, nested=nested)
    fields: dict[str, list[Any]] = {}
    for number, row in enumerate(_rows_of(dataset)):
        row = row if isinstance(row, Mapping) else tuple(row)
        own = _fields(row, nested=isinstance(row, tuple) and len(row) == 2 and _is_several_inputs(row[0]))
        if number and own.keys() != fields.keys():
            raise ValueError(f"example {number} has the fields {list(own)}, but the first has {list(fields)}")
        for name, value in own.items():
            fields.setdefault(name, []).append(value)
    return fields


def _rows_of(dataset: Any) -> Iterable[Any]:
    if isinstance(dataset, Mapping):
        return (dict(zip(dataset, row, strict=True)) for row in zip(*dataset.values(), strict=True))
    if isinstance(dataset, tuple):
        return zip(*dataset, strict=True)
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if is_indexed and not isinstance(dataset, torch_data.IterableDataset):
        return (dataset[index] for index in range(len(dataset)))
    return dataset


def _collated(rows: Iterable[Any], collator: Collator) -> Examples:
    originals = tuple(Original(row, collator) for row in rows)
    batches = [collator([original.row]) for original in originals]
    if not batches:
        return Examples({}, np.zeros(0))
    inputs = {name: as_column([batch[name][0] for batch, _ in batches]) for name in batches[0][0]}
    return Examples(inputs, as_column([targets[0] for _, targets in batches]), originals=originals)


def _by_role(fields: dict[str, Any], data: FederationData) -> tuple[dict[str, Any], Any, tuple[str, ...]]:
    """Return the inputs, the targets, and the names of the text fields, which are left out."""
    target = _target_name(list(fields), data)
    targets = _own_tokens(fields) if target is None else fields.pop(target)
    for name in data.drop:
        if name not in fields:
            raise SettingError("data.drop", f"the rows have no input {name}. {did_you_mean(name, fields)}")
    kept = {name: rows for name, rows in fields.items() if name not in data.drop}
    texts = tuple(name for name, rows in kept.items() if not name.isdigit() and _is_text(rows))
    if len(texts) == len(kept):
        raise ValueError("it has no input made of numbers; tokenize its text, or give a data.collator")
    return {name: rows for name, rows in kept.items() if name not in texts}, targets, texts


def _own_tokens(fields: dict[str, Any]) -> Any:
    """Use a language model's tokens as its labels, with padding ignored. The model shifts them itself."""
    if "attention_mask" not in fields:
        return fields["input_ids"]
    pairs = zip(fields["input_ids"], fields["attention_mask"], strict=True)
    return [np.where(as_array(mask), as_array(tokens).astype(np.int64), IGNORED) for tokens, mask in pairs]


def _fields(row: tuple[Any, ...] | Mapping[Any, Any], *, nested: bool) -> dict[str, Any]:
    """Name a row's values, or a dataset's columns. A tuple's last item is the target, whose name is empty."""
    if isinstance(row, Mapping):
        return {str(name): value for name, value in row.items()}
    if len(row) < 2:
        raise ValueError("it must have an input and a target")
    inputs = row[0] if nested else row[:-1]
    named = inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs)
    return {str(name): value for name, value in named} | {"": row[-1]}


def _is_several_inputs(x: Any) -> bool:
    """Tell whether the x of a row (x, y) holds several inputs.

    A tuple whose items all have the same shape and type counts as one array.
    """
    if isinstance(x, tuple):
        arrays = [as_array(part) for part in x]
        return (
            any(each.ndim for each in arrays) and len({(each.shape, each.dtype.kind) for each in arrays}) > 1
        )
    return isinstance(x, Mapping)


def _is_several_columns(x: Any, y: Any) -> bool:
    """Tell whether the x of a dataset (x, y) holds several inputs.

    A tuple with one entry for each target is a sequence of rows instead.
    """
    return isinstance(x, Mapping) or (isinstance(x, tuple) and len(x) != len(y))


def _is_text(rows: Any) -> bool:
    return any(isinstance(row, str | bytes) for row in islice(rows, 1))


def _target_name(names: list[str], data: FederationData) -> str | None:
    """Return the name of the field to predict, or `None` if the rows' own tokens are the targets."""
    if "" in names:
        return ""
    key = "data.label" if data.target is None else "data.target"
    if (given := data.label or data.target) is not None:
        if given not in names:
            raise SettingError(key, f"the rows have no field {given}. {did_you_mean(given, names)}")
        return given
    usual = [name for name in names if name.lower() in TARGET_NAMES and name not in data.drop]
    if not usual and "input_ids" in names:
        return None
    if len(usual) != 1:
        raise SettingError(
            key, f"name the field to predict, here or as data.target: one of {', '.join(names)}."
        )
    return usual[0]


def _sampled_rows(loader: torch_data.DataLoader[Any]) -> Sequence[int] | None:
    """List the row indices that a loader's sampler can yield, or return `None` for an iterable dataset."""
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
