"""Parquet, with vectors in list columns as RLlib writes them, or with a column for each feature."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyarms.errors import InputError
from manyarms.offline.transitions.checking import require_memory
from manyarms.offline.transitions.pieces import PICKLE_ADVICE, VECTORS, Naming, Piece, Role
from manyarms.offline.transitions.tabular import column_roles, table_piece
from manyarms.tables.parquet import open_parquet


def parquet_pieces(path: Path, naming: Naming) -> Iterator[Piece]:
    with open_parquet(path) as file:
        if file.names in (["item"], ["bytes"]):
            raise InputError(
                f"{path}: it holds RLlib's packed episodes. Write the log again with "
                "output_write_episodes=False and output_compress_columns=[]."
            )
        require_memory(str(path), 1, file.values_per_row)
        columns = column_roles(file.names, naming, str(path))
        wanted = list(dict.fromkeys(name for names in columns.values() for name in names))
        for first, batch in file.batches(wanted):
            yield _piece(batch, columns, str(path), first)


def _piece(batch: Any, columns: dict[Role, list[str]], where: str, first: int) -> Piece:
    """A row is a step, or else a whole batch of steps, as RLlib's older writer has it."""
    rewards = _storage(batch[columns["rewards"][0]])
    owners = pc.list_parent_indices(rewards).to_numpy() if _is_list(rewards) else None
    arrays: dict[Role, np.ndarray] = {}
    piece = table_piece(where, columns, arrays, lambda row: f"row {first + _owner(owners, row)}")
    for role, parts in columns.items():
        values = [_values(batch[name], name, role, piece, owners is not None) for name in parts]
        arrays[role] = values[0] if len(values) == 1 else np.column_stack(values)
    return piece


def _owner(owners: np.ndarray | None, step: int) -> int:
    return step if owners is None else int(owners[min(step, len(owners) - 1)]) if len(owners) else 0


def _values(column: Any, name: str, role: Role, piece: Piece, batched: bool) -> np.ndarray:
    column = _storage(column)
    if batched and _is_list(column):
        column = _storage(column.flatten())
    shape = [len(column)]
    while _is_list(column):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        shape.append(int(lengths[0]) if len(lengths) else 0)
        for odd in np.flatnonzero(lengths != shape[-1])[:1]:
            raise InputError(
                f"{piece.place(int(odd) * shape[0] // len(lengths))}: {name} has {lengths[odd]} values, but "
                f"{piece.label(0)} has {shape[-1]}."
            )
        column = _storage(column.flatten())
    kind = column.type
    if pa.types.is_dictionary(kind):
        column = column.dictionary_decode()
        kind = kind.value_type
    is_name = role == "actions" and (pa.types.is_string(kind) or pa.types.is_large_string(kind))
    if is_name or (role == "episode" and not pa.types.is_nested(kind)):
        return column.to_numpy(zero_copy_only=False).reshape(shape)
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        packed = role in VECTORS and not pa.types.is_nested(kind)
        raise InputError(
            f"{piece.place(0)}: {name} holds {kind}, not numbers. {PICKLE_ADVICE * packed}".strip()
        )
    if column.null_count:
        column = column.cast(pa.float64())  # where a gap is NaN, which is refused with its row
    return column.to_numpy(zero_copy_only=False).reshape(shape)


def _storage(column: Any) -> Any:
    """Ray's tensors are lists underneath, and its objects are bytes. An extension's own code never runs."""
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def _is_list(column: Any) -> bool:
    return isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
