"""A federation from the user's own function, which gives a dataset for each client."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from manyarms.errors import SettingError, did_you_mean
from manyarms.experiment.imports import Reference
from manyarms.jobs.fedex.data.federation import IGNORED, Federation, Shard, Split, numbered, validation_rows
from manyarms.jobs.fedex.data.settings import FederationData
from manyarms.jobs.fedex.streams import Stream
from manyarms_models.seeding import seeded_globals

_KEY = "data.factory"
_PARTS = ("train", "validation", "test")
_MAX_CLASSES = 2**20


def from_factory(data: FederationData, seed: int, folder: Path) -> Federation:
    """Every dataset is read once, whole. Targets of an integer type are classes."""
    assert data.factory is not None
    rng = Stream.SPLIT.rng(seed)
    rows = _Rows()
    with seeded_globals(seed):
        clients = Reference(_KEY, data.factory, folder).call(data.options, "data.options", seed=seed)
        if isinstance(clients, str) or not isinstance(clients, Iterable):
            raise SettingError(_KEY, f"it gave a {type(clients).__name__}, not a list or a dict of datasets.")
        if not isinstance(clients, Mapping):
            datasets = list(clients)
            clients = dict(zip(numbered(len(datasets)), datasets, strict=True))
        shards = [_shard(str(name), dataset, rows, data, rng) for name, dataset in clients.items()]
    if not shards:
        raise SettingError(_KEY, "it gave no client.")
    x = np.concatenate(rows.inputs)
    y = np.concatenate(rows.targets)
    if y.dtype.kind == "f":
        outputs = y[0].size
        task = "regression"
    elif ((y >= 0) | (y == IGNORED) & (y.ndim > 1)).all() and (
        outputs := max(2, int(y.max()) + 1)
    ) <= _MAX_CLASSES:
        task = f"{outputs:,} classes"
    else:
        raise SettingError(
            _KEY,
            f"its targets run from {y.min()} to {y.max()}. Number classes from 0, or give floats to regress.",
        )
    description = f"{data.factory}: {len(y):,} rows of shape {x.shape[1:]}, {task}, {len(shards):,} clients"
    return Federation(x, y, outputs, Split.of(shards, data, seed), list(map(str, clients)), {}, description)


class _Rows:
    """The datasets read so far, which must all be alike."""

    def __init__(self) -> None:
        self.inputs: list[np.ndarray] = []
        self.targets: list[np.ndarray] = []
        self._count = 0

    def add(self, whose: str, dataset: Any) -> np.ndarray:
        """Gives the numbers of the new rows."""
        x, y = _arrays(whose, dataset)
        if len(x):
            if self.inputs and _layout(x, y) != (first := _layout(self.inputs[0], self.targets[0])):
                raise SettingError(_KEY, f"{whose} has {_layout(x, y)}, but the first client has {first}.")
            self.inputs.append(x)
            self.targets.append(y)
            self._count += len(x)
        return np.arange(self._count - len(x), self._count)


def _shard(name: str, dataset: Any, rows: _Rows, data: FederationData, rng: np.random.Generator) -> Shard:
    given = dataset if isinstance(dataset, Mapping) else {"train": dataset}
    for part in given.keys() - set(_PARTS):
        raise SettingError(_KEY, f"{name} has a part named {part}. {did_you_mean(str(part), _PARTS)}")
    parts = {part: rows.add(name, given[part]) for part in _PARTS if part in given}
    if not len(training := rng.permutation(parts.get("train", 0))):
        raise SettingError(_KEY, f"{name} has no rows to train on. Leave that client out.")
    if "test" not in parts:
        kept = len(training) - len(Shard.by_position(training, data).test)
        parts["test"] = training[kept:]
        training = training[:kept]
    if "validation" not in parts:
        kept = len(training) - validation_rows(len(training), data)
        parts["validation"] = training[kept:]
        training = training[:kept]
    return Shard(training, parts["validation"], parts["test"])


def _arrays(whose: str, dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        if isinstance(dataset, torch.utils.data.DataLoader):
            if isinstance(dataset.sampler, torch.utils.data.SubsetRandomSampler):
                dataset = torch.utils.data.Subset(dataset.dataset, dataset.sampler.indices)
            else:
                dataset = dataset.dataset  # its batch size is the policy's business
        if isinstance(dataset, torch.utils.data.TensorDataset):
            dataset = dataset.tensors
        if isinstance(dataset, tuple):
            x, y = map(_numbers, dataset)
        else:
            indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
            pairs = (dataset[index] for index in range(len(dataset))) if indexed else dataset
            examples = [(_numbers(x), _numbers(y)) for x, y in pairs]
            x, y = (_numbers([example[side] for example in examples]) for side in (0, 1))
        if len(x) != len(y):
            raise ValueError(f"it has {len(x):,} inputs and {len(y):,} targets")
    except (TypeError, ValueError) as error:
        raise SettingError(
            _KEY,
            f"{whose} must be a tuple of arrays (x, y), or a dataset of (x, y) pairs of one shape: {error}",
        ) from None
    for name, values in (("input", x), ("target", y)):
        for row in np.argwhere(~np.isfinite(values))[:1, 0]:
            raise SettingError(_KEY, f"{whose}, example {row}: its {name} is not finite.")
    if y.dtype.kind == "f":
        return x, y
    return x, (y[:, 0] if y.shape[1:] == (1,) else y).astype(np.int64)


def _numbers(values: Any) -> np.ndarray:
    array = values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype}, not numbers")
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def _layout(x: np.ndarray, y: np.ndarray) -> str:
    return f"{x.dtype} inputs of shape {x.shape[1:]} and {y.dtype} targets of shape {y.shape[1:]}"
