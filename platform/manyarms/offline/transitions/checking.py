"""Checking pieces and joining them, a block at a time, so that memory holds little beside the result."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import psutil

from manyarms.errors import InputError
from manyarms.offline.transitions.actions import ActionReader
from manyarms.offline.transitions.pieces import FLAGS, VECTORS, Fit, Piece, Role, loose
from manyarms.tables.tables import LARGEST
from manyarms_models.spaces import MAX_FEATURES, OneHot

Arrays: TypeAlias = dict[Role, np.ndarray]
Checked: TypeAlias = tuple[Arrays, tuple[str, ...] | None]
"""With the names of the actions, if they have any."""

_BLOCK_BYTES = 2**20
_TYPES: dict[Role, Any] = (
    dict.fromkeys((*VECTORS, "actions", "rewards"), np.float32)
    | dict.fromkeys(FLAGS, np.bool_)
    | dict.fromkeys(("episode", "step"), np.int64)
)


def joined(pieces: Iterable[Piece], fit: Fit, where: str) -> Checked:
    """The checked arrays of all the pieces, end to end."""
    buffers: dict[Role, bytearray] = {}  # which grow in place, unlike arrays
    first = None
    total = 0
    for piece in pieces:
        if not (rows := _checked_shapes(piece, fit)):
            continue
        if first is None:
            first = piece
            actions = ActionReader(fit, piece)
        _require_alike(piece, first)
        total += rows
        values = _features(first, fit) + _width(first, "actions") // 2
        require_memory(where, total, values, held=sum(map(len, buffers.values())))
        for role in piece.arrays:
            buffer = buffers.setdefault(role, bytearray())
            for block in _blocks(piece, role, fit, actions):
                buffer += block.data.cast("B")
    if first is None:
        raise InputError(f"{where}: it holds no transitions.")
    if len(buffers.get("step", b"")) < 8 * total:  # some pieces number no steps, so the rows keep their order
        buffers.pop("step", None)
    flat = {role: np.frombuffer(buffer, _TYPES[role]) for role, buffer in buffers.items()}
    arrays = {role: array.reshape(total, -1) if role in VECTORS else array for role, array in flat.items()}
    arrays["actions"], names = actions.finish(arrays["actions"].reshape(total, -1))
    return arrays, names


def checked_in_place(piece: Piece, fit: Fit) -> Checked:
    """The same for arrays in memory. If they all have the right form already, only the actions are copied."""
    arrays: Arrays = {role: np.asarray(array) for role, array in piece.arrays.items() if role != "actions"}
    ready = all(a.dtype == _TYPES[role] and a.ndim == 1 + (role in VECTORS) for role, a in arrays.items())
    if not ready or not _checked_shapes(piece, fit) or _categories(piece, fit):
        return joined([piece], fit, piece.where)
    actions = ActionReader(fit, piece)
    for role in arrays:
        for _ in _blocks(piece, role, fit, actions):
            pass
    arrays["actions"], names = actions.finish(np.concatenate(list(_blocks(piece, "actions", fit, actions))))
    return arrays, names


def _categories(piece: Piece, fit: Fit) -> OneHot | None:
    as_given = fit.categories and _width(piece, "observations") == len(fit.categories.counts) != fit.features
    return piece.categories or (fit.categories if as_given else None)


def _features(piece: Piece, fit: Fit) -> int:
    """The length of an observation, once any categories are expanded."""
    categories = _categories(piece, fit)
    return categories.features if categories else _width(piece, "observations")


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
        if array.dtype.kind not in ("biufSUO" if role in ("episode", "actions") else "biuf"):
            raise InputError(f"{piece.place(0)}: {name} holds {array.dtype}; it must hold numbers.")
        if role not in (*VECTORS, "actions"):
            if width != 1:
                raise InputError(f"{shaped}. It must be one value a step.")
        elif not 0 < (length := width if role == "actions" else _features(piece, fit)) <= MAX_FEATURES:
            raise InputError(f"{shaped}, which makes {length:,} values; it must be 1 to {MAX_FEATURES:,}.")
        elif role in VECTORS and fit.features not in (None, length):
            raise InputError(f"{shaped}, but {fit.owner}'s observations have ({fit.features},).")
        elif role in VECTORS and width != features:
            raise InputError(f"{shaped}, but the observations have ({features},).")
    return rows


def _require_alike(piece: Piece, first: Piece) -> None:
    for role in sorted((piece.arrays.keys() ^ first.arrays.keys()) - {"step"}):
        has, lacks = (piece, first) if role in piece.arrays else (first, piece)
        raise InputError(f"{lacks.place(0)}: {has.names[role]} is missing, though {has.place(0)} has it.")
    for role in ("observations", "actions"):
        if (width := _width(piece, role)) != (wanted := _width(first, role)):
            raise InputError(
                f"{piece.place(0)}: {piece.names[role]} has {width} values, "
                f"but {first.place(0)} has {wanted}."
            )
        for here, there in zip(piece.columns.get(role, ()), first.columns.get(role, ()), strict=False):
            if loose(here) != loose(there):
                raise InputError(
                    f"{piece.where}: it has {here} where {first.where} has {there}. "
                    f"List the columns in columns.{role}, which then gives their order."
                )


def require_memory(where: str, rows: int, features: int, held: int = 0) -> None:
    """A few bytes of a file can declare any shape. `held` is what the rows read so far take."""
    needed = rows * (8 * features + 32)
    if needed > 64 * _BLOCK_BYTES and needed > (free := psutil.virtual_memory().available + held):
        raise InputError(
            f"{where}: {rows:,} transitions need {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB "
            "is free. Use fewer."
        )


def _blocks(piece: Piece, role: Role, fit: Fit, actions: ActionReader) -> Iterator[np.ndarray]:
    array = piece.arrays[role]
    categories = _categories(piece, fit) if role in VECTORS else None
    size = max(1, _BLOCK_BYTES // (8 * (categories.features if categories else _width(piece, role))))
    for start in range(0, array.shape[0], size):
        block = array[start : start + size]
        block = block.reshape(len(block), -1)
        describe = partial(_describe, piece, role, block, start)
        for faulty, advice in _rules(role, block, categories):
            if faulty.any():
                raise InputError(f"{describe(*np.argwhere(faulty)[0].tolist())} {advice}")
        if role == "episode":
            yield _episode_codes(block[:, 0])
        elif role == "actions":
            yield np.ascontiguousarray(actions.convert(block, describe))
        else:
            yield categories.encode(block) if categories else np.ascontiguousarray(block, _TYPES[role])


def _describe(piece: Piece, role: Role, block: np.ndarray, start: int, row: int, column: int) -> str:
    name = piece.names[role] + (f"[{column}]" if block.shape[1] > 1 else "")
    name = piece.columns[role][column] if role in piece.columns else name
    return f"{piece.place(start + row)}: {name} is {str(block[row, column])[:60] or 'blank'}."


def _rules(role: Role, block: np.ndarray, categories: OneHot | None) -> Iterator[tuple[np.ndarray, str]]:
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
    elif categories:
        yield categories.unknown(block), "It is none of the observation space's categories."


def _episode_codes(names: np.ndarray) -> np.ndarray:
    """Numbers that are equal where the names are, in whichever block they come."""
    kind = names.dtype.kind
    if kind in "biu" or (kind == "f" and np.abs(names).max() < 2.0**62 and not (names % 1).any()):
        return names.astype(np.int64)
    return pd.util.hash_array(names.astype(str).astype(object)).view(np.int64)
