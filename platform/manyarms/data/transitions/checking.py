"""Checking pieces and joining them, a block at a time, so that memory holds little beside the result."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import psutil

from manyarms.data.tables import LARGEST
from manyarms.data.transitions.pieces import FLAGS, VECTORS, Piece, Role, loose
from manyarms.errors import InputError

Arrays: TypeAlias = dict[Role, np.ndarray]

MAX_ACTIONS = 100_000
DISCRETE_ONLY = "Only discrete actions, one whole number a step, are supported; continuous actions are not."
_MAX_FEATURES = 10**6
_BLOCK_BYTES = 2**20
_TYPES: dict[Role, Any] = (
    dict.fromkeys((*VECTORS, "rewards"), np.float32)
    | dict.fromkeys(FLAGS, np.bool_)
    | dict.fromkeys(("actions", "episode", "step"), np.int64)
)


@dataclass(frozen=True)
class Fit:
    """What the log must fit, where that is known."""

    owner: str = ""
    features: int | None = None
    actions: int | None = None


def joined(pieces: Iterable[Piece], fit: Fit, where: str) -> Arrays:
    """The checked arrays of all the pieces, end to end."""
    buffers: dict[Role, bytearray] = {}  # which grow in place, unlike arrays
    first = None
    features = 0
    total = 0
    for piece in pieces:
        if not (rows := _checked_shapes(piece, fit)):
            continue
        if first is None:
            first = piece
            features = _width(piece, "observations")
        _require_alike(piece, first)
        total += rows
        require_memory(where, total, features, held=sum(map(len, buffers.values())))
        for role in piece.arrays:
            buffer = buffers.setdefault(role, bytearray())
            for block in _blocks(piece, role, fit):
                buffer += block.data.cast("B")
    if first is None:
        raise InputError(f"{where}: it holds no transitions.")
    if len(buffers.get("step", b"")) < 8 * total:  # some pieces number no steps, so the rows keep their order
        buffers.pop("step", None)
    flat = {role: np.frombuffer(buffer, _TYPES[role]) for role, buffer in buffers.items()}
    return {role: array.reshape(-1, features) if role in VECTORS else array for role, array in flat.items()}


def checked_in_place(piece: Piece, fit: Fit) -> Arrays:
    """The same for arrays in memory. If they all have the right form already, none is copied."""
    arrays = {role: array for role, array in piece.arrays.items() if isinstance(array, np.ndarray)}
    ready = all(a.dtype == _TYPES[role] and a.ndim == 1 + (role in VECTORS) for role, a in arrays.items())
    if not ready or not _checked_shapes(piece, fit):
        return joined([piece], fit, piece.where)
    for role in arrays:
        for _ in _blocks(piece, role, fit):
            pass
    return arrays


def _width(piece: Piece, role: Role) -> int:
    return math.prod(piece.arrays[role].shape[1:])


def _checked_shapes(piece: Piece, fit: Fit) -> int:
    """The number of rows."""
    for role, array in piece.arrays.items():
        if not array.shape:
            raise InputError(f"{piece.where}: {piece.names[role]} is one value. It needs one for each step.")
    rows = piece.arrays["observations"].shape[0]
    features = _width(piece, "observations")
    for role, array in piece.arrays.items():
        name = piece.names[role]
        width = _width(piece, role)
        if (length := array.shape[0]) != rows:
            raise InputError(
                f"{piece.place(min(rows, length))}: {name} has {length:,} rows, but "
                f"{piece.names['observations']} has {rows:,}. Every array needs one row for each step."
            )
        if not rows:
            continue
        shaped = f"{piece.place(0)}: {name} has the shape {array.shape[1:]}"
        if array.dtype.kind not in ("biufSUO" if role == "episode" else "biuf"):
            raise InputError(f"{piece.place(0)}: {name} holds {array.dtype}; it must hold numbers.")
        if role in VECTORS:
            if len(array.shape) > 2 or not 0 < width <= _MAX_FEATURES:
                raise InputError(f"{shaped}; it must be a vector of 1 to {_MAX_FEATURES:,}. Flatten it.")
            if width != (wanted := fit.features or features):
                owner = f"{fit.owner}'s observations have" if fit.features else "the observations have"
                raise InputError(f"{shaped}, but {owner} ({wanted},).")
        elif width != 1:
            raise InputError(
                f"{shaped}. {DISCRETE_ONLY if role == 'actions' else 'It must be one value a step.'}"
            )
    return rows


def _require_alike(piece: Piece, first: Piece) -> None:
    for role in sorted((piece.arrays.keys() ^ first.arrays.keys()) - {"step"}):
        has, lacks = (piece, first) if role in piece.arrays else (first, piece)
        raise InputError(f"{lacks.place(0)}: {has.names[role]} is missing, though {has.place(0)} has it.")
    if (width := _width(piece, "observations")) != (wanted := _width(first, "observations")):
        raise InputError(
            f"{piece.place(0)}: {piece.names['observations']} has {width} values, but {first.place(0)} "
            f"has {wanted}."
        )
    named = (each.columns.get("observations", ()) for each in (piece, first))
    for here, there in zip(*named, strict=False):
        if loose(here) != loose(there):
            raise InputError(
                f"{piece.where}: it has {here} where {first.where} has {there}. "
                "List the columns in columns.observations, which then gives their order."
            )


def require_memory(where: str, rows: int, features: int, held: int = 0) -> None:
    """A few bytes of a file can declare any shape. `held` is what the rows read so far take."""
    needed = rows * (8 * features + 32)
    if needed > 64 * _BLOCK_BYTES and needed > (free := psutil.virtual_memory().available + held):
        raise InputError(
            f"{where}: {rows:,} transitions need {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB "
            "is free. Use fewer."
        )


def _blocks(piece: Piece, role: Role, fit: Fit) -> Iterator[np.ndarray]:
    array = piece.arrays[role]
    size = max(1, _BLOCK_BYTES // (8 * _width(piece, role)))
    for start in range(0, array.shape[0], size):
        block = array[start : start + size]
        block = block.reshape(len(block), -1)
        for faulty, advice in _rules(role, block, fit):
            if faulty.any():
                row, column = np.argwhere(faulty)[0]
                name = piece.names[role] + (f"[{column}]" if block.shape[1] > 1 else "")
                name = piece.columns[role][column] if role in piece.columns else name
                raise InputError(f"{piece.place(start + int(row))}: {name} is {block[row, column]}. {advice}")
        yield _episode_codes(block[:, 0]) if role == "episode" else np.ascontiguousarray(block, _TYPES[role])


def _rules(role: Role, block: np.ndarray, fit: Fit) -> Iterator[tuple[np.ndarray, str]]:
    """Which values break each rule, and what to do about it."""
    floats = block.dtype.kind == "f"
    if role == "episode":
        yield pd.isna(block), "Every step needs its episode."
        return
    if floats:
        yield ~(np.abs(block) <= np.float32(LARGEST)), f"It must be a number within ±{LARGEST:g}."
    if role in FLAGS and block.dtype != bool:
        yield (block != 0) & (block != 1), "It must be true or false, or 1 or 0."
    elif role == "step":
        yield (
            (block != np.trunc(block)) | (np.abs(block) > 2.0**62),
            "A step's number must be a whole one. If this is something else, rename it.",
        )
    elif role == "actions":
        if floats:
            yield block != np.trunc(block), DISCRETE_ONLY
        count = fit.actions or MAX_ACTIONS
        limit = f"{fit.owner} has the actions" if fit.actions else "Actions are numbered within"
        yield (block < 0) | (block >= np.int64(count)), f"{limit} 0 to {count - 1:,}."


def _episode_codes(names: np.ndarray) -> np.ndarray:
    """Numbers that are equal where the names are, in whichever block they come."""
    kind = names.dtype.kind
    if kind in "biu" or (kind == "f" and np.abs(names).max() < 2.0**62 and not (names % 1).any()):
        return names.astype(np.int64)
    return pd.util.hash_array(names.astype(str).astype(object)).view(np.int64)
