"""Building a federation from one dataset per client: from a factory, npz files, or Python objects."""

import hashlib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from manyarms.core.imports import Reference
from manyarms.core.migrations.v2.federated import seed_numpy_as_released
from manyarms.errors import InputError, SettingError, did_you_mean
from manyarms.federated.data.columns import (
    Column,
    Ragged,
    as_classes,
    concatenate,
    first_non_finite,
    is_continuous,
    values_of,
)
from manyarms.federated.data.datasets import TARGET_NAMES, Examples, read_examples
from manyarms.federated.data.federation import (
    Federation,
    Roster,
    Rows,
    Shard,
    Split,
    Splitter,
    client_names,
    row_counts,
    split_client,
)
from manyarms.federated.data.folders import KEY, PARTS, ClientFiles
from manyarms.federated.data.settings import FederationData
from manyarms.federated.streams import Stream
from manyarms.federated.user_code import UserCode
from manyarms_models.seeding import CPU, seed_globals, seeded_globals, state_of_globals

_MAX_CLIENTS = 10**7


def from_factory(data: FederationData, seed: int, code: UserCode) -> Federation:
    """Build a federation from the user's factory.

    The factory is called once for all clients, or, if `data.clients` is set, each time a client is needed.
    """
    assert data.factory is not None
    reference = code.reference("data.factory", data.factory)
    collator = None if data.collator is None else code.reference("data.collator", data.collator)
    if data.clients is not None and data.clients > _MAX_CLIENTS:
        raise SettingError("data.clients", f"a federation may have at most {_MAX_CLIENTS:,} clients.")
    with seeded_globals(seed):
        _seed(seed, data)
        unused = state_of_globals()
        if data.clients is None:
            clients = _by_name(reference.call(data.options, "data.options", seed=seed), reference.key)
            is_random = state_of_globals() != unused
            federation = from_datasets(clients, data, seed, reference.key, data.factory, collator=collator)
        else:
            make = _ClientFactory(reference, data, seed)
            make.function(client=0)
            is_random = state_of_globals() != unused
            source = DatasetSource(make, client_names(data.clients), data, seed, reference.key, collator)
            federation = source.federation(data.factory, lazy=True)
    if is_random or "seed" in inspect.signature(reference.load()).parameters:  # each seed has its own rows
        return replace(federation, identity=data.factory)
    return federation


def _by_name(clients: Any, key: str) -> Mapping[Any, Any]:
    if isinstance(clients, str) or not isinstance(clients, Iterable):
        raise SettingError(
            key, f"the function returned a {type(clients).__name__}, not a list or a dict of datasets."
        )
    if isinstance(clients, Mapping):
        return clients
    datasets = list(clients)
    return dict(zip(client_names(len(datasets)), datasets, strict=True))


def from_datasets(
    clients: Mapping[Any, Any],
    data: FederationData,
    seed: int,
    key: str,
    title: str,
    *,
    collator: Reference | None = None,
    unseen: Collection[str] = (),
    shuffle: bool = True,
) -> Federation:
    """Read datasets that are in memory already, by client name. See `DatasetSource`."""
    if not clients:
        raise SettingError(key, "it gave no client.")
    names = list(map(str, clients))
    source = DatasetSource(list(clients.values()).__getitem__, names, data, seed, key, collator, shuffle)
    return source.federation(title, lazy=False, unseen=[n for n, name in enumerate(names) if name in unseen])


def from_archives(files: ClientFiles, data: FederationData, seed: int, *, lazy: bool) -> Federation:
    """Read a folder of npz files."""
    data.forbid("sheet", "categorical", "numeric", "standardize", because="only tables take it")
    source = DatasetSource(files.read_archives, files.names, data, seed, KEY)
    return source.federation(files.folder.name, lazy=lazy)


@dataclass
class DatasetSource:
    """A `ClientSource` for datasets of any form that `read_examples` takes.

    Attributes:
        dataset: Returns a client's dataset, or a dict of its datasets keyed by the names in `PARTS`.
        names: The clients' names.
        data: The settings.
        seed: Decides the split.
        key: The setting to name in errors.
        collator: The user's function from rows to a batch.
        shuffle: Whether held-out rows are drawn at random. Otherwise a client's last rows are held out.
    """

    dataset: Callable[[int], Any]
    names: list[str]
    data: FederationData
    seed: int
    key: str
    collator: Reference | None = None
    shuffle: bool = True

    def load(self, clients: list[int]) -> tuple[Rows, list[Shard]]:
        with seeded_globals(self.seed):
            parts, shards = self._read(clients)
        return _joined(parts), shards

    def federation(self, title: str, *, lazy: bool, unseen: Collection[int] = ()) -> Federation:
        """Read and check every client, and build the federation.

        If `lazy`, keep only a sample of clients in memory: those with extreme values, such as the longest
        sequence.
        """
        if lazy:
            with seeded_globals(self.seed):
                roster, digest, identity, sample = self._survey()
                parts, shards = self._read(sample)
            split = Split.of(shards)
        else:
            parts, shards = self._read(range(len(self.names)))
            roster = Roster.of(row_counts(shards), self.data, self.seed, list(unseen))
            split, digest, identity = Split.of(shards, roster.unseen), "", _digest(parts).hex()
        rows = _joined(parts)
        y, outputs = self._targets(rows.y)
        shapes = " and ".join(map(_shape, rows.inputs.values()))
        task = "regression" if is_continuous(y) else f"{outputs:,} classes"
        description = (
            f"{title}: {roster.counts.sum():,} rows of shape {shapes}, {task}, {roster.clients:,} clients"
        )
        if texts := parts[0].text_fields:
            description += f"; text left out: {', '.join(texts)}"
        source = self if lazy else None
        return Federation(
            roster, self.names, replace(rows, y=y), split, outputs, description, {}, source, digest, identity
        )

    def _survey(self) -> tuple[Roster, str, str, list[int]]:
        """Scan all clients without keeping their rows.

        Return the roster, digests of the rows with and without their split, and the clients to keep as a
        sample.
        """
        first, _ = self._read([0])
        if _digest(first) != _digest(self._read([0])[0]):
            problem = f"the factory gave different rows for {self.names[0]} when called again."
            raise SettingError(self.key, f"{problem} Seed it by client and seed.")
        counts = np.empty((len(self.names), 3), np.int64)
        hashed = hashlib.sha256()
        extremes: dict[tuple[str, str], tuple[float, int]] = {}
        for client in range(len(self.names)):
            parts, shards = self._read([client], like=first[0])
            counts[client] = row_counts(shards)[0]
            hashed.update(_digest(parts))
            for trait, value in _traits(parts):
                if trait not in extremes or value > extremes[trait][0]:
                    extremes[trait] = (value, client)
        roster = Roster.of(counts, self.data, self.seed)
        identity = hashed.hexdigest()
        hashed.update(np.r_[0, roster.counts.cumsum()].tobytes())
        validating = int(counts[:, 1].astype(bool).argmax())
        sample = sorted({validating, *(client for _, client in extremes.values())})
        return roster, hashed.hexdigest(), identity, sample

    def _read(
        self, clients: Iterable[int], like: Examples | None = None
    ) -> tuple[list[Examples], list[Shard]]:
        """Read the clients' datasets, check that their layouts match, and split each client's rows."""
        collate = self.collator.load() if self.collator else None
        parts: list[Examples] = []
        shards = []
        count = 0
        for client in clients:
            name = self.names[client]
            numbers = {}
            for part, dataset in self._by_part(name, self.dataset(client)).items():
                examples = self._examples(name, dataset, collate)
                numbers[part] = count + np.arange(len(examples.targets))
                if len(examples.targets):
                    like = like or examples
                    self._check(name, examples, like)
                    parts.append(examples)
                    count += len(examples.targets)
            if not len(numbers.get("train", ())):
                raise SettingError(self.key, f"{name} has no rows to train on. Leave that client out.")
            shards.append(split_client(self._splitter, client, numbers, shuffle=self.shuffle))
        return parts, shards

    @cached_property
    def _splitter(self) -> Any:
        return Splitter.of(self.data, self.seed)

    def _by_part(self, name: str, dataset: Any) -> dict[str, Any]:
        columns = (*TARGET_NAMES, "input_ids", str(self.data.label or self.data.target).lower())
        if not isinstance(dataset, Mapping) or any(str(key).lower() in columns for key in dataset):
            return {"train": dataset}
        for part in dataset.keys() - set(PARTS):
            advice = (
                f"{did_you_mean(str(part), PARTS)} If it is a column, name the one to predict as data.label."
            )
            raise SettingError(self.key, f"{name} has a part named {part}. {advice}")
        return {part: dataset[part] for part in PARTS if part in dataset}

    def _examples(self, name: str, dataset: Any, collate: Callable[..., Any] | None) -> Examples:
        try:
            examples = read_examples(dataset, self.data, collate)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            problem = f"{name} must be a tuple or dict of arrays, or a dataset of such rows: {error}"
            raise SettingError(self.key, problem) from None
        y = examples.targets
        if isinstance(y, np.ndarray) and not is_continuous(y) and y.shape[1:] == (1,):
            return replace(examples, targets=y[:, 0])
        return examples

    def _check(self, name: str, examples: Examples, first: Examples) -> None:
        for role, column in (*(("input", x) for x in examples.inputs.values()), ("target", examples.targets)):
            if (row := first_non_finite(column)) is not None:
                raise SettingError(self.key, f"{name}, example {row}: its {role} is not finite.")
        if bool(examples.originals) != bool(first.originals):
            raise SettingError(
                self.key, f"only one of {name} and the first client has a collate_fn. Give both."
            )
        if not (
            examples.inputs.keys() == first.inputs.keys()
            and all(_alike(column, first.inputs[field]) for field, column in examples.inputs.items())
            and _alike(examples.targets, first.targets)
        ):
            problem = f"{name} has {_layout(examples)}, but the first client has {_layout(first)}."
            raise SettingError(self.key, problem)

    def _targets(self, y: Column) -> tuple[Column, int]:
        """Return the targets and the model's number of outputs. Whole numbers are classes by default."""
        if self.data.label is not None or (not is_continuous(y) and self.data.target is None):
            return as_classes(y, self.key)
        if isinstance(y, Ragged):
            problem = "its float targets differ in length; only class labels may. Pad them yourself."
            raise SettingError(self.key, problem)
        return y if is_continuous(y) else y.astype(np.float32), y[0].size


class _ClientFactory:
    """The user's function that makes one client. Each process imports it for itself, once."""

    def __init__(self, reference: Reference, data: FederationData, seed: int) -> None:
        self._arguments = (reference, data, seed)

    def __call__(self, client: int) -> Any:
        _, data, seed = self._arguments
        _seed(int(Stream.SPLIT.rng(seed, client).integers(2**63)), data)
        return self.function(client=client)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ClientFactory, self._arguments

    @cached_property
    def function(self) -> Callable[..., Any]:
        reference, data, seed = self._arguments
        function = reference.load()
        signature = inspect.signature(function)
        given = ({"seed": seed} if "seed" in signature.parameters else {}) | data.options
        try:
            signature.bind(client=0, **given)
        except TypeError as error:
            raise SettingError(
                reference.key,
                f"it takes {signature}. Beside data.clients it makes one client, and is called with that "
                f"one's number as client, and with data.options, so: {error}.",
            ) from None
        return partial(function, **given)


def _seed(seed: int, data: FederationData) -> None:
    seed_globals(seed, CPU)
    if data.version == 1:
        seed_numpy_as_released(seed)


def _joined(parts: list[Examples]) -> Rows:
    inputs = {name: concatenate([part.inputs[name] for part in parts]) for name in parts[0].inputs}
    originals = [original for part in parts for original in part.originals]
    return Rows(inputs, concatenate([part.targets for part in parts]), originals)


def _digest(parts: list[Examples]) -> bytes:
    hashed = hashlib.sha256()
    for part in parts:
        for column in (*part.inputs.values(), part.targets):
            hashed.update(values_of(column).tobytes())
            if isinstance(column, Ragged):
                hashed.update(column.lengths.tobytes())
    return hashed.digest()


def _traits(parts: list[Examples]) -> Iterator[tuple[tuple[str, str], float]]:
    """Yield a client's extremes, such as its longest sequence and highest token, and its dtypes.

    The model and the columns' types must allow for the extremes of all clients.
    """
    for part in parts:
        for name, column in (part.inputs | {"": part.targets}).items():
            values = values_of(column)
            yield (name, values.dtype.str), 0
            if column.ndim > 1:
                shortest = column.lengths.min() if isinstance(column, Ragged) else column.shape[1]
                yield (name, "longest"), column.shape[1]
                yield (name, "shortest"), -shortest
            may_count = values.dtype.kind in ("biu" if name else "biuf")  # tokens, or targets
            if values.size and may_count:
                yield (name, "highest"), float(values.max())
                yield (name, "lowest"), -float(values.min())
                yield (name, "fractional"), float(is_continuous(values) and (values % 1).any())


def _alike(one: Column, other: Column) -> bool:
    """Tell whether two columns match in shape and type. Only sequences may differ in length."""
    if is_continuous(one) != is_continuous(other) or one.ndim != other.ndim:
        return False
    ragged = isinstance(one, Ragged) or isinstance(other, Ragged)
    fixed_from = 2 if ragged or not is_continuous(one) or one.ndim == 3 else 1
    return one.shape[fixed_from:] == other.shape[fixed_from:]


def _shape(column: Column) -> str:
    if isinstance(column, Ragged):
        lengths = f"{column.lengths.min()} to {column.lengths.max()}"
        return f"({', '.join([lengths, *map(str, column.shape[2:])])})"
    return str(column.shape[1:])


def _layout(part: Examples) -> str:
    inputs = (
        f"{column.dtype} {'inputs' if name.isdigit() else name} of shape {_shape(column)}"
        for name, column in part.inputs.items()
    )
    return f"{', '.join(inputs)} and {part.targets.dtype} targets of shape {_shape(part.targets)}"
