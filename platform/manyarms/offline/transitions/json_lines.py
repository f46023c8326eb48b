"""RLlib's JSON lines: a batch of steps on each line, or one step."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from manyarms.errors import InputError
from manyarms.offline.transitions.pieces import PICKLE_ADVICE, VECTORS, Naming, Piece, Role, find_roles
from manyarms.tables.files import numbered_lines

_CHUNK_LINES = 4096
_ONE_AGENT = "Only logs of one agent are read. Write each agent's steps to a log of its own."


def json_pieces(path: Path, naming: Naming) -> Iterator[Piece]:
    singles: dict[int, dict[str, Any]] = {}  # by line
    keys: list[str] = []
    names: dict[Role, str] = {}
    for number, record in _records(path):
        where = f"{path}, line {number}"
        same_keys = bool(names) and list(record) == keys
        is_batch = same_keys and isinstance(record[names["rewards"]], list)
        if singles and (is_batch or not same_keys or len(singles) == _CHUNK_LINES):
            yield _single_steps(singles, names, path)
            singles = {}
        if not same_keys:
            keys = list(record)
            names = find_roles(record, naming, where)
        if isinstance(record[names["rewards"]], list):
            yield _piece(where, {role: record[name] for role, name in names.items()}, names, "row {}".format)
        else:
            singles[number] = record
    if singles:
        yield _single_steps(singles, names, path)


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in numbered_lines(path):
        if line.strip():
            yield number, _record(line, f"{path}, line {number}")


def _record(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", "it is too deep or too long")
        raise InputError(
            f"{where}: this is not JSON ({problem}). Each line must be one whole object."
        ) from None
    if isinstance(record, dict) and isinstance(batches := record.get("policy_batches"), dict):
        if len(batches) != 1:
            raise InputError(f"{where}: it has batches of {len(batches)} policies. {_ONE_AGENT}")
        (record,) = batches.values()
    if not isinstance(record, dict):
        raise InputError(f'{where}: each line must be one object, such as {{"obs": ..., "actions": ...}}.')
    if isinstance(agents := record.get("agent_index"), list) and any(agent != agents[0] for agent in agents):
        raise InputError(f"{where}: agent_index shows several agents. {_ONE_AGENT}")
    return record


def _single_steps(records: dict[int, dict[str, Any]], names: dict[Role, str], path: Path) -> Piece:
    lines = list(records)
    columns = {role: [record[name] for record in records.values()] for role, name in names.items()}
    return _piece(str(path), columns, names, lambda row: f"line {lines[row]}")


def _piece(
    where: str, columns: dict[Role, Any], names: dict[Role, str], label: Callable[[int], str]
) -> Piece:
    arrays: dict[Role, np.ndarray] = {}
    piece = Piece(where, arrays, names, label)
    for role, values in columns.items():
        if role in VECTORS and isinstance(values[0] if values and isinstance(values, list) else values, str):
            raise InputError(f"{piece.place(0)}: {names[role]} is compressed. {PICKLE_ADVICE}")
        arrays[role] = as_array(values, role, piece)
    return piece


def as_array(values: Any, role: Role, piece: Piece) -> np.ndarray:
    """Convert nested lists to an array. An error names the first row whose shape differs."""
    try:
        array = np.asarray(values)
        if array.dtype.kind in "biuf" or role == "episode" or not array.ndim:
            return array
        if role == "actions" and array.ndim == 1:  # names
            return array
    except ValueError:
        pass
    shapes = (_numeric_shape(value) for value in values)
    first = next(shapes, None)
    row = 0 if first is None else next((row for row, shape in enumerate(shapes, 1) if shape != first), 0)
    rule = "numbers" if first is None else f"of the shape {first}, as the first is" if first else "a number"
    raise InputError(f"{piece.place(row)}: {piece.names[role]} is {values[row]!r:.60}; it must be {rule}.")


def _numeric_shape(value: Any) -> tuple[int, ...] | None:
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array.shape if array.dtype.kind in "biuf" else None
